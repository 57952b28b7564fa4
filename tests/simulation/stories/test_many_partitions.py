"""Stories of many partitions, in which the work must grow no faster than their number."""

import gc
from collections import Counter
from unittest import mock

import pytest

from floodmark.cluster.controller import plan
from floodmark.cluster.records import PartitionState
from floodmark.partition.maintenance import retention
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import KafkaError
from floodmark.runtime import sweeps
from tests.simulation.stories.driver import A, B, C, story

WIDE = [(A, B, C), (B, C, A), (C, A, B)] * 120


def spying(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def commits_seen_by(play, node):
    """The partition states of each commit from now on."""
    by_revision = {}

    def note(changed):
        for record in changed:
            if isinstance(record, PartitionState):
                by_revision.setdefault(record.revision, []).append(record)

    play.machines[node].broker.view.listeners.append(note)
    return by_revision.values()


@story()
async def test_failover_elects_first_and_fills_its_commits(play):
    await play.create_topic("wide", WIDE)
    await play.settle()
    states = play.cluster.image.partitions.values()
    commits = commits_seen_by(play, B)
    with spying(plan, "next_state") as planning:
        play.kill(A)
        await play.until(lambda: not any(A in state.isr for state in states))
        await play.elapse(0.5)
    assert len(commits) == 3
    assert sum(state.leader_epoch == 1 for state in next(iter(commits))) == len(WIDE) // 3 + 1
    assert planning.call_count <= 2 * len(states)  # Once to change it, and once to find it right.


@pytest.mark.interpreted
@story()
async def test_deleting_a_topic_costs_the_other_partitions_nothing(play):
    await play.create_topic("wide", WIDE[:30])
    await play.create_topic("doomed", [(A, B, C)])
    await play.settle()
    image, doomed = play.cluster.image, play.cluster.partition_id("doomed")
    with (
        spying(plan, "next_state") as planning,
        spying(Partition, "update") as updating,
        spying(ReplicaManager, "_is_given_up") as judging,
    ):
        await play.administer(lambda admin: admin.delete_topic(doomed.topic_id))
        await play.until(lambda: doomed not in image.partitions and not image.deletions)
    assert not planning.called
    assert {call.args[1] for call in judging.call_args_list} == {doomed}
    assert {call.args[0].topic_name for call in updating.call_args_list} == {"doomed"}


@story()
async def test_tallies_of_the_image_follow_growth_moves_and_deletion(play):
    await play.create_topic("a.b", WIDE[:3])
    await play.create_topic("c_d", [(C,)])
    await play.administer(lambda admin: admin.grow_topic("a.b", 5))
    play.reassign((B, C))
    await play.administer(lambda admin: admin.delete_topic(admin.topic("c_d").topic_id))
    await play.elapse(2)
    image = play.cluster.image
    assert image.layouts == Counter(state.replicas for state in image.partitions.values())
    assert image.partition_count == 6
    assert image.state_counts == Counter(key.topic_id for key in image.partitions)
    assert not image.unfinished_topics
    held = Counter(node for state in image.partitions.values() for node in state.replicas)
    assert image.replica_counts() == held
    assert image.flattened_names == {"orders": 1, "a_b": 1}


@pytest.mark.interpreted
@story()
async def test_only_partitions_with_work_left_are_ticked(play):
    await play.create_topic("wide", WIDE[:30])
    await play.settle()
    await play.write("m1")
    await play.elapse(3)
    with spying(Partition, "tick") as ticking:
        await play.elapse(3)
        assert not ticking.called
        play.block(C, A)
        await play.write_uncommitted(A, "m2")
        await play.until_isr(A, B)
    assert {call.args[0].topic_name for call in ticking.call_args_list} == {"orders"}


@story(settings={"log.retention.check.interval.ms": "1000"})
async def test_retention_passes_over_partitions_that_never_held_a_record(play):
    await play.create_topic("wide", WIDE[:30])
    await play.settle()
    await play.write("m1")
    with spying(retention, "new_start_offset") as judging:
        await play.elapse(3)
    assert {str(call.args[0]) for call in judging.call_args_list} == {"orders-0"}


def seen_at_change(play, look):
    """What `look` gives when broker A has just applied a change, before any task has run."""
    found = []
    play.machines[A].broker.view.listeners.append(lambda changed: found.append(look()))
    return found


@story(replicas=(A,))
async def test_settings_of_a_wide_topic_spread_in_slices_and_retention_waits_for_them(play):
    count = sweeps.AT_ONCE_MAX + 20
    await play.create_topic("wide", [(A,)] * count)
    await play.settle()
    replicas = play.machines[A].broker.replicas
    wide = [each for each in replicas.local.values() if each.topic_name == "wide"]
    stale = seen_at_change(play, lambda: sum(not replicas.has_current_settings(p) for p in wide))
    await play.configure({"retention.ms": "-1"}, "wide")
    await play.elapse(1)
    assert stale[0] == 20
    assert all(partition.settings.retention_ms == -1 for partition in wide)


@story(replicas=(A,))
async def test_wide_topic_gives_up_its_name_at_once_and_its_partitions_in_slices(play):
    count = sweeps.AT_ONCE_MAX + 20
    await play.create_topic("doomed", [(A,)] * count)
    await play.settle()
    replicas, image = play.machines[A].broker.replicas, play.cluster.image

    def look():
        with pytest.raises(KafkaError):
            replicas.named("doomed", count - 1)
        return len(replicas.local)

    last = replicas.named("doomed", count - 1)
    held, topic_id = seen_at_change(play, look), image.topics["doomed"].topic_id
    await play.administer(lambda admin: admin.delete_topic(topic_id))
    await play.until(lambda: len(image.partitions) == 1 and not image.deletions)
    assert held[0] == 1 + 20
    assert not any(
        last in gc.get_referents(hook) for hook in (last.log.on_stored, last.log.on_damage)
    )
    assert len(replicas.local) == len(replicas.storage.logs) == len(replicas.by_topic) / 2 == 1
