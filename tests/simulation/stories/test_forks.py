"""A restore keeps the original history, and sets aside what a rolled-back store added to it."""

import itertools
from random import Random

from floodmark.cluster.records import NO_LEADER
from floodmark.cluster.stores.interface import Unknown
from floodmark.protocol.records import batches
from floodmark.storage.space import RESERVE_BYTES
from tests.simulation.contents import stored_bytes
from tests.simulation.restores import Rollback
from tests.simulation.stories.driver import LONG_LEASES, NO_LAG_LIMIT, A, B, C, batch, story
from tests.simulation.stories.test_compaction import COMPACTED
from tests.simulation.stories.test_disks import rot
from tests.simulation.stories.test_restores import (
    lead_and_append,
    leave_b_with_an_uncommitted_tail_of_a_later_epoch,
    recover,
    stop_c_and_move_on,
)

ALONE = {"min.insync.replicas": "1"}


def bytes_set_aside(disk):
    kept = [(path, size) for path, size in disk.files() if ".set-aside/" in path]
    return b"".join(disk.open(path).read(0, size) for path, size in kept if path.endswith(".log"))


def set_aside(play, node):
    found = batches.split(bytes_set_aside(play.machines[node].disk))
    return [record.key.decode() for _, one in found for record in batches.read_records(one)]


async def fork(play):
    """B leads epoch 1 of the original history, and C leads epoch 1 of the rolled-back store."""
    backup = await stop_c_and_move_on(play)
    play.elect(B)
    await play.until_leads(B)
    await play.write("late")
    play.kill(A, B)
    rollback = Rollback(play.cluster, backup)
    await lead_and_append(play, twin := rollback.run_apart(C), "stale 1", "stale 2")
    assert twin.replica(play.partition_id).leader_epoch >= play.state.leader_epoch
    return backup, rollback


@story("diverged log kept")
async def test_tail_written_under_a_rolled_back_store_is_set_aside(play):
    _, rollback = await fork(play)
    await recover(play, rollback)
    await play.ends_with("early", "late")
    assert set_aside(play, C) == ["stale 1", "stale 2"]
    assert not set_aside(play, A) and not set_aside(play, B)


@story("diverged log kept")
async def test_original_history_is_found_from_the_untouched_backup_too(play):
    backup, rollback = await fork(play)
    await recover(play, rollback, backup)
    await play.ends_with("early", "late")
    assert set_aside(play, C) == ["stale 1", "stale 2"]


@story("diverged log kept")
async def test_leader_that_is_put_back_along_with_the_store_is_outvoted_by_its_followers(play):
    await play.write("early")
    for node in (C, B, A):
        await play.stop(node)
    disk, backup = play.machines[A].disk.after_process_death(), play.cluster.store.snapshot()
    await play.start(A)
    await play.until_leads(A)
    await play.ends_with("early")
    await play.write("late")
    play.kill(B, C)
    play.machines[A].restore(disk)
    rollback = Rollback(play.cluster, backup)
    await lead_and_append(play, rollback.run_apart(A), "stale 1", "stale 2")
    await recover(play, rollback)
    await play.ends_with("early", "late")


@story("one bookmark in both histories", settings=LONG_LEASES)
async def test_bookmark_that_is_retried_across_a_rollback_does_not_pass_for_the_originals(play):
    await play.write("early")
    storage = play.machines[C].broker.storage
    held = play.hold_commit(C, b'"count"')
    await play.configure({"retention.ms": "-1"})
    await play.elapse(0.1)
    backup, before = play.cluster.store.snapshot(), storage.bookmark.count
    play.cut_from_store(C)
    held.apply()
    original = play.cluster.image.bookmark(C).count
    play.kill(A, B)
    rollback = Rollback(play.cluster, backup)
    play.heal()
    held.reply(Unknown("no answer"))
    await play.until(lambda: storage.bookmark.count > before)
    assert storage.bookmark.count > original
    await recover(play, rollback)
    await play.ends_with("early")


async def leader_among(play, twins):
    def leaders():
        return [t for t in twins if (one := t.replica(play.partition_id)) and one.is_leader]

    await play.until(leaders)
    return leaders()[0]


async def leave_only_stale_a_ahead(play):
    await play.create_topic("other", [(A,)])
    play.elect(B)
    await play.until_leads(B)
    play.cut(A, B, C)
    await play.write_uncommitted(B, "m1")
    await play.until_isr(B, C)
    await play.write("m2")
    backup = play.cluster.store.snapshot()
    play.kill(B, C)
    await play.configure({}, "other")
    await play.elapse(0.1)
    play.kill(A)
    play.heal()
    rollback = Rollback(play.cluster, backup)
    twins = [rollback.run_apart(node) for node in (B, C)]
    await play.until(lambda: all(twin.is_ready for twin in twins))
    return rollback


@story("any broker that is ahead wins")
async def test_stale_replica_does_not_win_for_having_seen_other_changes(play):
    rollback = await leave_only_stale_a_ahead(play)
    await lead_and_append(play, await leader_among(play, rollback.twins.values()), "m3")
    await recover(play, rollback)
    await play.ends_with("m1", "m2", "m3")


@story()
async def test_stale_replica_does_not_win_for_the_loss_of_another_disk(play):
    rollback = await leave_only_stale_a_ahead(play)
    rollback.twins[C].wipe()
    await recover(play, rollback)
    await play.ends_with("m1", "m2")


async def is_served_after_the_restore(play, rollback, *values):
    await rollback.copy()
    play.heal()
    for machine in play.machines.values():
        machine.start()
    await play.elapse(5)
    assert play.state.leader != NO_LEADER
    await play.ends_with(*values)


@story("diverged log set aside whole", replicas=(A, C))
async def test_beginning_of_a_diverged_log_is_served_if_it_is_the_only_intact_copy(play):
    await play.write("early")
    await play.elapse(10)  # Past a checkpoint, so the journal cannot write the batch again.
    backup = play.cluster.store.snapshot()
    play.cut_from_store(C)
    await play.stop(C)
    play.heal()
    await play.until_isr(A)
    rot(play, A)
    await play.read(A)
    await play.elapse(0.1)
    play.kill(A, B)
    rollback = Rollback(play.cluster, backup)
    await lead_and_append(play, rollback.run_apart(C), "stale")
    await is_served_after_the_restore(play, rollback, "early")
    assert set_aside(play, C) == ["stale"]


@story("diverged log set aside whole", replicas=(A, C), settings=NO_LAG_LIMIT)
async def test_log_with_an_uncommitted_epoch_is_served_if_it_is_the_only_intact_copy(play):
    backup = play.cluster.store.snapshot()
    await play.write("early")
    await play.elapse(10)
    play.cut(A, C)
    play.elect(C)
    await play.until_leads(C)
    await play.write_uncommitted(C, "tail")
    play.kill(C)
    await play.until_leads(A)
    rot(play, A)
    await play.read(A)
    await play.elapse(0.1)
    await is_served_after_the_restore(play, Rollback(play.cluster, backup), "early")
    assert set_aside(play, C) == ["tail"]


@story("uncommitted epoch ranks highest", settings=LONG_LEASES | NO_LAG_LIMIT)
async def test_uncommitted_epoch_does_not_win_because_its_broker_ran_on_the_rolled_back_store(play):
    await leave_b_with_an_uncommitted_tail_of_a_later_epoch(play)
    backup = play.cluster.store.snapshot()
    play.elect(C)
    await play.until_leads(C)
    play.kill(A, C)
    rollback = Rollback(play.cluster, backup)
    twin = rollback.run_apart(B)
    await play.until(lambda: twin.replica(play.partition_id))
    await recover(play, rollback)
    await play.ends_with("m1")
    assert set_aside(play, B) == ["tail"]


@story("fork's tail cut before its copy is synced")
async def test_power_cut_at_any_step_of_setting_a_tail_aside_loses_neither_part(play):
    _, rollback = await fork(play)
    twin = rollback.twins[C]
    tail = bytes(stored_bytes(twin.disk, twin.replica(play.partition_id).log))[
        len(batch("early")) :
    ]
    await rollback.copy()
    machine = play.machines[C]
    play.machines[A].start()
    play.machines[B].start()
    outcomes = []

    def cut_power_after(steps):
        """It counts from the first call that concerns the copy."""
        calls = []

        def step(call, path):
            if calls or ".set-aside" in path:
                calls.append(call)
                outcomes.append(machine.disk.after_power_loss(Random(len(outcomes))))
            if len(calls) > steps:
                machine.cut_power()

        machine.disk.step = step

    for steps in itertools.count():
        cut_power_after(steps)
        machine.start()
        await play.until(lambda: machine.is_ready or not machine.is_running)
        if machine.is_ready:
            break
    machine.cut_power()
    await play.ends_with("early", "late")
    assert steps > 5
    copies = bytes_set_aside(machine.disk)  # A crash between the copy and the cut makes another.
    assert tail in copies and not copies.replace(tail, b"")
    for disk in outcomes:  # A single cut may spare what was never synced.
        named = [path for path, _ in disk.files() if ".set-aside/" in path]
        assert bytes_set_aside(disk) == tail * len(named)


@story()
async def test_diverged_log_is_set_aside_whole_if_there_is_no_room_to_copy_its_tail(play):
    _, rollback = await fork(play)
    await rollback.copy()
    disk = play.machines[C].disk
    disk.capacity = disk.used_bytes() + RESERVE_BYTES // 2
    await play.ends_with("early", "late")
    assert set_aside(play, C) == ["early", "stale 1", "stale 2"]


@story("fork's deletions kept", topic=ALONE)
async def test_what_was_deleted_under_a_rolled_back_store_stays(play):
    await play.write("first")
    _, rollback = await fork(play)
    twin = rollback.twins[C]
    await twin.execute(twin.replica(play.partition_id).delete_records(1, 1))
    await recover(play, rollback)
    assert play.log(C).log_start_offset == 0
    await play.ends_with("first", "early", "late")


@story(
    "fork's compaction kept", settings={"log.cleaner.backoff.ms": "200"}, topic=COMPACTED | ALONE
)
async def test_value_that_was_replaced_under_a_rolled_back_store_stays(play):
    _, rollback = await fork(play)
    twin = rollback.twins[C]
    await lead_and_append(play, twin, "early", "x" * 1000)
    await play.until(lambda: twin.replica(play.partition_id).log.manifest.compacted_offset)
    await recover(play, rollback)
    await play.ends_with("early", "late")


async def leave_a_with_a_tail_of_an_old_epoch(play):
    """Its tail is committed under the rolled-back store, though no epoch of that has written."""
    await play.write("early")
    play.cut(A, B, C)
    await play.write_uncommitted(A, "tail")
    backup = play.cluster.store.snapshot()
    play.cut_from_store(A)
    await play.stop(A)
    play.heal()
    await play.until_isr(B, C)
    await play.write("late")
    play.kill(B, C)
    rollback = Rollback(play.cluster, backup)
    await lead_and_append(play, twin := rollback.run_apart(A))
    assert twin.replica(play.partition_id).high_watermark == 2
    return rollback


@story("follower deletes a fork's tail", topic=ALONE)
async def test_tail_that_only_the_fork_has_committed_is_set_aside_too(play):
    await recover(play, await leave_a_with_a_tail_of_an_old_epoch(play))
    await play.ends_with("early", "late")
    assert set_aside(play, A) == ["tail"]
    assert not play.log(A).manifest.is_forked


@story(topic=ALONE)
async def test_follower_keeps_such_a_tail_until_there_is_room_for_its_copy(play):
    await (await leave_a_with_a_tail_of_an_old_epoch(play)).copy()
    disk = play.machines[A].disk
    disk.capacity = disk.used_bytes() + RESERVE_BYTES // 2
    await play.start(A, B, C)
    await play.until(lambda: play.times_logged("until its disk has room"))
    assert play.stored(A) == ["early", "tail"]
    disk.capacity = None
    await play.ends_with("early", "late")
    assert set_aside(play, A) == ["tail"]
