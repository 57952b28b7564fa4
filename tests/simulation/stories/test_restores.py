"""Restores of the metadata store and of data directories lose nothing that was acknowledged."""

import json
from dataclasses import replace

from floodmark.cluster.controller.config_edits import ResourceType
from floodmark.cluster.records import NO_LEADER, Acl, Overrides
from floodmark.cluster.stores.interface import Change
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.end_txn import EndTxnRequest
from floodmark.protocol.messages.init_producer_id import InitProducerIdRequest
from floodmark.storage.space import RESERVE_BYTES
from tests.simulation.clients import TRANSACTION_KEY, Client
from tests.simulation.restores import Rollback
from tests.simulation.stories.driver import LONG_LEASES, NO_LAG_LIMIT, TOPIC, A, B, C, batch, story

D = 4


async def leave_c_behind(play):
    """Returns a backup in which C is in sync, and from before `late` was acknowledged."""
    await play.write("early")
    await play.settle()
    play.kill(C)
    backup = play.cluster.store.snapshot()
    await play.until_isr(A, B)
    await play.write("late")
    return backup


async def stop_c_and_move_on(play):
    """C stops cleanly just after the backup, and so can lead alone on it."""
    await play.write("early")
    await play.settle()
    backup = play.cluster.store.snapshot()
    play.cut_from_store(C)
    await play.stop(C)
    play.heal()
    await play.until_isr(A, B)
    return backup


async def lead_and_append(play, twin, *values):
    await play.until(lambda: (replica := twin.replica(play.partition_id)) and replica.is_leader)

    async def append():
        for value in values:
            twin.replica(play.partition_id).append(batch(value), needs_min_isr=False)

    await twin.execute(append())
    await play.elapse(0.1)


async def recover(play, rollback, source=None):
    await rollback.copy(source)
    for machine in play.machines.values():
        machine.start()
    await play.until(lambda: all(machine.is_ready for machine in play.machines.values()))
    await play.settle()


async def roll_back_and_recover(play, backup):
    await recover(play, Rollback(play.cluster, backup))


async def new_producer_id(play, node):
    return (await play.ask(node, InitProducerIdRequest(None, 1000), 4)).producer_id


async def put_back_whole(play, disk, store):
    """A lone broker, and its clock too. The checker hears no more of the store."""
    machine = play.machines[A]
    machine.restore(disk)
    play.cluster.store.observers.clear()
    play.cluster.store.roll_back(store)
    machine.clock.skew_ms -= 1000
    machine.start()
    await play.cluster.until(lambda: machine.is_ready, "a start")


def pass_the_old_revision(play):
    for number in range(play.cluster.image.revision + 1):
        play.cluster.store.commit((), [Change("elsewhere", b"%d" % number)])


@story("rolled-back store joined")
async def test_brokers_that_are_ahead_of_the_store_refuse_to_start(play):
    backup = await stop_c_and_move_on(play)
    await play.write("late")
    play.kill(A, B)
    rollback = Rollback(play.cluster, backup)
    await lead_and_append(play, rollback.run_apart(C))
    pass_the_old_revision(play)
    play.machines[A].start()
    play.machines[B].start()
    await play.elapse(3)
    for node in (A, B):
        assert "metadata copy --from-backup" in str(rollback.failures.get(node))
    await recover(play, rollback)
    await play.ends_with("early", "late")


@story("rolled-back store followed")
async def test_running_brokers_stop_even_if_the_store_has_passed_its_old_revision(play):
    backup = await leave_c_behind(play)
    rollback = Rollback(play.cluster, backup)
    pass_the_old_revision(play)
    await play.elapse(3)
    for node in (A, B):
        assert "metadata copy --from-backup" in str(rollback.failures.get(node))
    await recover(play, rollback)
    await play.ends_with("early", "late")


@story("acts before its bookmark")
async def test_leader_acknowledges_under_a_smaller_isr_only_once_it_has_a_bookmark(play):
    await play.write("m1")
    held = play.hold_commit(A, b'"count"')
    play.kill(C)
    await play.until_isr(A, B)
    await play.write_uncommitted(A, "m2")
    held.reply(held.apply())
    await play.ends_with("m1", "m2")


async def leave_b_with_an_uncommitted_tail_of_a_later_epoch(play):
    play.cut(A, B, C)
    play.cut(B, C)
    await play.write_uncommitted(A, batch("m1", 7, 0))
    play.elect(B)
    await play.until_leads(B)
    await play.write_uncommitted(B, "tail")
    play.kill(B)
    play.elect(A)
    play.cluster.store.commit((), [play.cluster.image.brokers[B].delete()])
    play.heal()
    await play.until_isr(A, C)
    assert await play.send(A, batch("m1", 7, 0)) == 0  # A retry, so this epoch writes nothing.


@story("uncommitted epoch ranks highest", settings=LONG_LEASES | NO_LAG_LIMIT)
async def test_uncommitted_tail_of_a_later_epoch_does_not_outrank_what_was_acknowledged(play):
    backup = play.cluster.store.snapshot()
    await leave_b_with_an_uncommitted_tail_of_a_later_epoch(play)
    await Rollback(play.cluster, backup).copy()
    await play.ends_with("m1")


@story("uncommitted epoch ranks highest", settings=LONG_LEASES | NO_LAG_LIMIT)
async def test_uncommitted_tail_does_not_win_because_its_broker_has_seen_the_store_since(play):
    backup = play.cluster.store.snapshot()
    await leave_b_with_an_uncommitted_tail_of_a_later_epoch(play)
    play.cut(B, A, C)
    await play.start(B)
    await Rollback(play.cluster, backup).copy()
    await play.ends_with("m1")


@story(settings={"authorizer.class.name": "standard", "super.users": "User:ANONYMOUS"})
async def test_topic_made_after_the_backup_comes_back_with_its_settings_and_closed(play):
    backup = play.cluster.store.snapshot()
    old_id, settings = play.partition_id.topic_id, {"retention.ms": "31536000000"}
    await play.administer(lambda admin: admin.delete_topic(old_id))
    await play.create_topic(TOPIC, [(B, C), (A, B)], settings)
    await play.settle()
    await play.write("new")
    await roll_back_and_recover(play, backup)
    await play.ends_with("new")
    topic = play.cluster.image.topics[TOPIC]
    assert (topic.assignment, topic.settings) == (((B, C), (A, B)), settings)
    deny_all = Acl(2, TOPIC, 3, "User:*", "*", 2, 2)
    assert list(play.cluster.image.acls.values()) == [deny_all]


@story(topic={"retention.ms": "60000"})
async def test_settings_and_partitions_do_not_go_back_to_those_of_the_backup(play):
    backup = play.cluster.store.snapshot()
    await play.configure({"retention.ms": "-1"})
    await play.administer(lambda admin: admin.grow_topic(TOPIC, 3))
    longer = {"log.retention.ms": "31536000000"}
    await play.configure(longer, "", ResourceType.BROKER)
    await play.settle()
    await play.elapse(0.1)
    await roll_back_and_recover(play, backup)
    topic = play.cluster.image.topics[TOPIC]
    assert (len(topic.assignment), topic.settings) == (3, {"retention.ms": "-1"})
    assert play.cluster.image.overrides(None) == Overrides(None, longer)


@story("only the backup's brokers are awaited", replicas=(A, B), brokers=4)
async def test_partition_that_moved_to_brokers_unknown_to_the_backup_is_waited_for(play):
    whole = play.cluster.store.snapshot()
    older = [entry for entry in whole.entries if not entry.key.endswith(("s/3", "s/4"))]
    play.reassign((C, D))
    await play.until(lambda: play.state.replicas == (C, D))
    await play.settle()
    await play.write("moved")
    await Rollback(play.cluster, whole._replace(entries=older)).copy()
    play.machines[A].start()
    play.machines[B].start()
    await play.elapse(5)
    assert play.times_logged("Waiting for broker 3, 4")
    await play.ends_with("moved")
    assert play.state.replicas == (C, D)


@story()
async def test_same_backup_restores_twice_and_survives_crashes_meanwhile(play):
    backup = await leave_c_behind(play)
    await roll_back_and_recover(play, backup)
    await play.write("between")
    epoch = play.state.leader_epoch
    await Rollback(play.cluster, backup).copy()
    for tenths in range(1, 12):
        for machine in play.machines.values():
            machine.start()
        await play.elapse(tenths * 0.004)
        for machine in play.machines.values():
            machine.cut_power()
    await play.ends_with("early", "late", "between")
    assert play.state.leader_epoch > epoch


@story()
async def test_crashes_never_look_like_a_rollback(play):
    failures, machine = [], play.machines[B]
    machine.on_exit = lambda machine, error: failures.append(error)
    for steps in range(1, 45):
        calls = iter(range(steps, -1000, -1))
        machine.kill()
        machine.disk.step = lambda call, path, calls=calls: next(calls) or machine.cut_power()
        machine.start()
        await play.elapse(0.1)
    machine.kill()
    await play.ends_with()
    assert not failures


@story()
async def test_broker_with_a_full_disk_follows_the_store(play):
    await play.write("m1")
    disk = play.machines[B].disk
    disk.capacity = disk.used_bytes() - RESERVE_BYTES
    await play.until(lambda: play.machines[B].broker.storage.is_full)
    assert not disk.free_bytes()
    play.elect(B)
    await play.until_leads(B)
    assert await play.read(B) == ["m1"]


@story()
async def test_broker_that_is_elected_with_a_hung_disk_gives_way(play):
    play.hang_disk(B, 20)
    play.elect(B)
    await play.elapse(3)
    assert play.state.leader != B
    await play.write("m1")


@story("crash trusted")
async def test_copy_from_the_same_run_is_not_elected_alone(play):
    await play.write("m1")
    backup = play.machines[A].disk.after_process_death()
    await play.write("m2")
    play.kill(B, C)
    play.machines[A].restore(backup)
    await play.start(A)
    await play.elapse(5)
    assert play.state.leader == NO_LEADER
    await play.start(B)
    await play.until_isr(A, B)
    assert await play.read() == ["m1", "m2"]


@story()
async def test_any_two_replicas_go_on_after_all_have_lost_power(play):
    await play.write("m1")
    play.kill(A, B, C)
    await play.start(A)
    await play.start(C)
    await play.until_isr(A, C)
    await play.write("m2")
    assert not play.times_logged("longest log")


@story()
async def test_replica_back_from_a_crash_leaves_no_leader_outside_the_isr(play):
    """Such a leader would wait for its bookmark in a loop that never yields."""
    await play.write("m1")
    store, image, states = play.cluster.store, play.cluster.image, []
    play.kill(B, C)
    play.machines[A].pause()
    store.commit((), [leased.delete() for leased in (*image.brokers.values(), image.controller)])
    store.observers.append(lambda update: states.append(play.state))
    await play.start(B)
    await play.until(lambda: B in play.state.unproven)
    assert all(state.leader in (NO_LEADER, *state.isr) for state in states)
    await play.ends_with("m1")


@story("producer ids go on from the store", replicas=(A,), brokers=1)
async def test_lone_broker_that_is_put_back_whole_repeats_no_producer_id(play):
    machine = play.machines[A]
    disk, store = machine.disk.after_process_death(), play.cluster.store.snapshot()
    taken = []
    for _ in range(3):
        taken += [await new_producer_id(play, A) for _ in range(3)]
        await put_back_whole(play, disk, store)
    machine.kill()
    assert len(set(taken)) == len(taken)


@story("epoch goes on from a restored log", replicas=(A,), brokers=1)
async def test_lone_broker_that_is_put_back_whole_gives_no_two_producers_one_epoch(play):
    async def admit():
        client = Client(play.cluster, "client")
        while True:
            node = await client.coordinator("billing", TRANSACTION_KEY)
            answer = await play.ask(node, InitProducerIdRequest("billing", 1000), 4)
            if not answer.error_code:
                return answer.producer_id, answer.producer_epoch

    machine = play.machines[A]
    await admit()
    disk, store = machine.disk.after_process_death(), play.cluster.store.snapshot()
    survivor = await admit()
    await put_back_whole(play, disk, store)
    assert await admit() != survivor
    play.kill(A)
    machine.start()
    await play.cluster.until(lambda: machine.is_ready, "a start")
    await admit()
    refusal = await play.ask(A, EndTxnRequest("billing", *survivor, True), 3)
    assert refusal.error_code == ErrorCode.PRODUCER_FENCED
    machine.kill()


@story()
async def test_running_broker_stops_when_the_metadata_gets_a_newer_format(play):
    failures = []
    for machine in play.machines.values():
        machine.on_exit = lambda machine, error: failures.append(str(error))
    play.cut_from_store(C)  # It learns from a snapshot, and the others from their watches.
    await play.elapse(0.1)
    play.cluster.store.commit((), [replace(play.cluster.image.cluster, format_version=99).put()])
    await play.elapse(1.5)
    play.heal()
    await play.elapse(3)
    assert [failure.endswith("Upgrade Floodmark") for failure in failures] == [True] * 3


@story()
async def test_fields_of_a_later_release_outlive_a_change_to_their_topic(play):
    store, key = play.cluster.store, play.cluster.image.topics[TOPIC].key
    store.commit((), [Change(key, store.entries[key].value[:-1] + b',"legal_hold":true}')])
    await play.elapse(0.1)
    await play.configure({"retention.ms": "-1"})
    stored = json.loads(store.entries[key].value)
    assert (stored["settings"], stored["legal_hold"]) == ({"retention.ms": "-1"}, True)
