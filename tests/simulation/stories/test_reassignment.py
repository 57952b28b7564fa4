"""Stories of partitions that move, of throttles, and of elections on request."""

import asyncio

from floodmark.cluster.controller.partition_requests import TopicPartition
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.records import batches
from tests.simulation.stories.driver import LONG_LEASES, NO_LAG_LIMIT, TOPIC, A, B, C, story

D = 4
PARTITION = TopicPartition(TOPIC, 0)


async def request(play, work, node=None):
    """The error that one partition gets, or None."""
    machines = [play.machines[node]] if node else play.machines.values()
    machine = next(machine for machine in machines if machine.is_ready)
    error = (await machine.execute(work(machine.broker.partition_requests)))[PARTITION]
    return error and error.code


async def move(play, *target, node=None):
    return await request(play, lambda r: r.reassign({PARTITION: target or None}), node)


def holds_log(play, node):
    return any(path.endswith(".log") for path, _ in play.machines[node].disk.files())


@story("move ends before the new replicas catch up", brokers=4, settings=NO_LAG_LIMIT)
async def test_move_grows_catches_up_and_only_then_shrinks(play):
    await play.write("m1")
    play.cut(D, A)
    await move(play, D, B, C)
    await play.elapse(3)
    assert (play.state.replicas, play.state.isr) == ((D, B, C, A), (B, C, A))
    await play.write("m2")
    play.heal()
    await play.until_leads(D)
    await play.ends_with("m1", "m2")
    assert play.state.replicas == (D, B, C) and not holds_log(play, A)


@story("move ends below the minimum ISR")
async def test_move_waits_while_it_would_leave_too_few_in_sync(play):
    await play.write("m1")
    play.kill(B)
    await play.until_isr(A, C)
    await move(play, A, B)
    await play.elapse(3)
    assert play.state.isr == (A, C)
    await play.write("m2")
    await play.ends_with("m1", "m2")
    assert play.state.replicas == (A, B)


@story("added replicas raise the minimum", replicas=(A,), settings=NO_LAG_LIMIT)
async def test_raising_the_replication_factor_never_refuses_a_write(play):
    play.cut(A, B, C)
    await move(play, A, B, C)
    await play.elapse(1)
    await play.write("m1")
    await play.ends_with("m1")
    assert (play.state.isr, play.state.min_isr) == ((A, B, C), 2)


@story(brokers=4, settings=NO_LAG_LIMIT, replicas=(B, C))
async def test_move_survives_a_change_of_controller(play):
    await play.write("m1")
    play.cut(D, B, C)
    await move(play, D, B)
    controller = play.cluster.image.controller.node_id
    play.machines[controller].cut_power()
    await play.until(lambda: (now := play.cluster.image.controller) and now.node_id != controller)
    assert play.state.target == (D, B)
    await play.ends_with("m1")
    assert play.state.replicas == (D, B)


@story(brokers=4)
async def test_cancelling_restores_the_replicas_and_their_order(play):
    await play.write("m1")
    play.kill(D)
    image = play.cluster.image
    await play.until(lambda: image.controller and image.controller.node_id != D)
    await move(play, C, D)
    assert play.state.target == (C, D)
    assert await move(play) is None
    assert (play.state.replicas, play.state.target) == ((A, B, C), ())
    assert await move(play) == ErrorCode.NO_REASSIGNMENT_IN_PROGRESS
    await play.ends_with("m1")


@story("removal keeps the epoch", settings=NO_LAG_LIMIT | LONG_LEASES)
async def test_replica_that_is_removed_and_added_again_must_copy_again(play):
    await play.write("m1")
    play.machines[A].pause()  # So that it may see both changes at once.
    play.cut_from_store(A)
    play.cluster.store.wake_watches()
    play.cut(A, C)
    for target in ((A, B), (A, B, C)):
        play.reassign(target)
        await play.until(lambda: holds_log(play, C) is False)
    play.machines[A].resume()
    play.cluster.store.cut_off.clear()
    await play.elapse(5)
    assert C not in play.state.isr
    await play.ends_with("m1")


@story()
async def test_bad_targets_change_nothing(play):
    before = play.state
    for target in ((A, 9), (A, A)):
        assert await move(play, *target) == ErrorCode.INVALID_REPLICA_ASSIGNMENT
    assert play.state.revision == before.revision


@story()
async def test_preferred_leader_is_elected_on_request_once_it_is_in_sync(play):
    def elect(requests):
        return requests.elect_preferred([PARTITION])

    assert await request(play, elect) == ErrorCode.ELECTION_NOT_NEEDED
    play.kill(A)
    await play.until_leads(B)
    await play.write("m1")
    assert await request(play, elect) == ErrorCode.PREFERRED_LEADER_NOT_AVAILABLE
    await play.ends_with("m1")
    assert await request(play, elect) is None
    await play.until_leads(A)


@story(settings={"leader.imbalance.check.interval.seconds": "5"})
async def test_preferred_leader_is_elected_by_itself(play):
    play.elect(B)
    await play.until_leads(B)
    await play.until_leads(A)


@story(
    settings={
        "leader.imbalance.check.interval.seconds": "5",
        "auto.leader.rebalance.enable": "false",
    }
)
async def test_leaders_stay_where_balancing_is_off(play):
    play.elect(B)
    await play.elapse(15)
    assert play.state.leader == B


@story()
async def test_unclean_election_on_request_serves_what_is_left(play):
    def elect(requests):
        return requests.elect_unclean([PARTITION])

    assert await request(play, elect) == ErrorCode.ELECTION_NOT_NEEDED
    await play.write("kept")
    play.kill(C)
    await play.until_isr(A, B)
    assert await play.send(A, "lost") == 1
    play.checker.forgive_losses()
    play.kill(A, B)
    await play.start(C)
    await play.until(lambda: play.state.leader == -1 and play.state.reports)
    assert await request(play, elect) is None
    assert any("committed records that it lacks are lost" in s for s in play.cluster.trace.lines)
    await play.ends_with("kept")


RATE = 100_000
BIG = {"log.segment.bytes": "1000000"}


async def write_bulk(play, size, count):
    for _ in range(count):
        record = batches.build([batches.Record(b"bulk", bytes(size))])
        assert isinstance(await play.send(play.state.leader, record), int)


def throttled(*roles):
    @story(
        "no throttle",
        replicas=(A, B),
        settings=BIG | {f"{r}.replication.throttled.rate": str(RATE) for r in roles},
        topic={f"{role}.replication.throttled.replicas": "*" for role in roles},
    )
    async def test(play):
        clock = asyncio.get_running_loop().time
        started = clock()
        await write_bulk(play, 10_000, 100)
        assert clock() - started < 5  # B is in sync, and is not held to the ten seconds.
        started = clock()
        await move(play, A, B, C)
        await play.until(lambda: not play.state.target)
        assert 0.9 < play.log(C).size_bytes / (clock() - started) / RATE < 1.1

    return test


test_leader_throttle_holds_a_move_to_its_rate = throttled("leader")
test_follower_throttle_holds_a_move_to_its_rate = throttled("follower")
test_both_throttles_together_still_reach_the_rate = throttled("leader", "follower")
