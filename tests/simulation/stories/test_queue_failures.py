"""A queue's delivery state outlasts its brokers, and only the present leader changes it."""

import asyncio

from floodmark.config.declaration import HOUR_MS
from tests.simulation.queues.unclean import Tally
from tests.simulation.stories.driver import LONG_LEASES, NO_LAG_LIMIT, A, B, C
from tests.simulation.stories.queue import (
    ACCEPT,
    GROUP,
    JOBS,
    LETTERS,
    REJECT,
    RULES,
    queue_story,
    seen,
)
from tests.simulation.stories.test_elections import UNCLEAN
from tests.simulation.stories.test_queues import TAKES_LETTERS
from tests.simulation.stories.test_restores import roll_back_and_recover
from tests.simulation.transactions import OFFSETS

PATIENT = LONG_LEASES | NO_LAG_LIMIT


async def cut_power_everywhere(play):
    for machine in play.machines.values():
        machine.cut_power()
    await play.start(*play.machines)
    await play.settle()


def give_up_the_promise(play, queue):
    play.checker.forgive_losses()
    play.checker.inspect = lambda: None
    queue.ledger = Tally(GROUP, RULES)


@queue_story("acknowledgement answered before commit")
async def test_accepted_job_does_not_come_again_after_every_machine_loses_power(play, queue):
    await queue.put("accepted", "held")
    consumer = await queue.join("consumer")
    accepted, _ = await consumer.take()
    assert await consumer.tell(ACCEPT, [accepted]) == "NONE"
    await cut_power_everywhere(play)
    assert await consumer.finish(1) == [("held", 2)]
    assert await consumer.gets_nothing()


@queue_story("handed out before commit", settings=PATIENT)
async def test_job_is_not_handed_out_until_its_delivery_is_counted(play, queue):
    consumer = await queue.join("consumer")
    assert await consumer.gets_nothing(1)
    await queue.put("a")
    play.hang_disk(B, 5)
    for _ in range(2):
        assert not await consumer.fetch()
    assert await consumer.finish(1) == [("a", 1)]


@queue_story("counts forgotten at load", "poison travels in company")
async def test_job_that_kills_its_consumers_reaches_the_limit_alone_across_restarts(play, queue):
    await queue.put("before", "poison", "after")
    for count in range(1, RULES.delivery_limit + 1):
        consumer = await queue.join(f"consumer{count}")
        while ("poison", count) not in seen(held := await consumer.take()):
            assert await consumer.tell(ACCEPT, held) == "NONE"
        consumer.die()
        if count % 2:
            await cut_power_everywhere(play)
    survivor = await queue.join("survivor")
    while queue.waiting:
        if held := await survivor.fetch():
            assert await survivor.tell(ACCEPT, held) == "NONE"
    assert queue.letters == [1]


@queue_story("letter before the state", settings=PATIENT)
async def test_no_letter_is_written_until_the_rejection_is_committed(play, queue):
    await play.create_topic(LETTERS, [(A,)], TAKES_LETTERS)
    await queue.put("bad")
    consumer = await queue.join("consumer")
    held = await consumer.take()
    play.cut(A, B)
    assert await consumer.tell(REJECT, held) != "NONE"
    assert not queue.letters
    play.heal()
    await play.until(lambda: not queue.waiting)
    assert queue.letters == [0]


@queue_story("letter's commit not awaited", settings=PATIENT, coordinators=(B,))
async def test_job_is_not_done_while_only_one_broker_has_its_letter(play, queue):
    await play.create_topic(LETTERS, [(A, C)], TAKES_LETTERS)
    await queue.put("bad")
    consumer = await queue.join("consumer")
    play.hang_disk(C, 8)
    assert await consumer.tell(REJECT, await consumer.take()) == "NONE"
    await play.elapse(7)
    assert queue.waiting == [0]
    await play.until(lambda: not queue.waiting)
    assert queue.ledger.letters == [(JOBS, 0)]


@queue_story("letter insists on its time")
async def test_letter_is_written_though_its_brokers_clocks_are_hours_apart(play, queue):
    await play.create_topic(LETTERS, [(C, B, A)], TAKES_LETTERS)
    await queue.put("bad")
    consumer = await queue.join("consumer")
    play.machines[A].clock.skew_ms = 2 * HOUR_MS
    assert await consumer.tell(REJECT, await consumer.take()) == "NONE"
    await play.elapse(1)
    assert queue.letters == [0] and not queue.waiting


async def leave_a_letter_to(play, queue, successor):
    """B coordinates the group, which has no consumer any more."""
    await play.create_topic(LETTERS, [(A, B, C)])
    await queue.put("bad")
    consumer = await queue.join("consumer")
    assert await consumer.tell(REJECT, await consumer.take()) == "NONE"
    await consumer.close()
    play.elect(successor)
    await play.until_leads(successor)
    await play.configure(TAKES_LETTERS, LETTERS)
    await play.elapse(8)
    assert queue.letters == [0] and not queue.waiting


@queue_story("new leader not reminded")
async def test_new_leader_writes_a_letter_that_is_due_with_no_consumer_to_ask(play, queue):
    await leave_a_letter_to(play, queue, C)


@queue_story("new leader not reminded")
async def test_coordinator_that_comes_to_lead_writes_a_letter_that_is_due(play, queue):
    await leave_a_letter_to(play, queue, B)


@queue_story()
async def test_leader_that_dies_between_a_letter_and_its_state_costs_a_second_letter(play, queue):
    await queue.put("bad")
    consumer = await queue.join("consumer")
    play.cluster.on_commit.append(lambda _: queue.letters and play.kill(A))
    assert await consumer.tell(REJECT, await consumer.take()) == "NONE"
    await play.until_leads(B)
    assert queue.waiting == [0] and await consumer.gets_nothing()
    await play.until(lambda: not queue.waiting)
    assert queue.ledger.letters == [(JOBS, 0)] * 2


@queue_story("failed acceptance keeps its lock for good", settings=PATIENT)
async def test_lock_that_runs_out_while_its_acceptance_fails_has_one_outcome(play, queue):
    await queue.put("a")
    first, second = await queue.join("first"), await queue.join("second")
    held = await first.take()
    await play.elapse(RULES.lock_ms / 1000 - 0.5)
    play.cut(A, B)
    assert await first.tell(ACCEPT, held) == "COORDINATOR_NOT_AVAILABLE"
    play.heal()
    assert await second.finish(1) == [("a", 2)]
    assert await first.gets_nothing() and not queue.waiting


@queue_story("no fence on state writes", settings=PATIENT, coordinators=(C,))
async def test_state_writes_of_a_replaced_leader_are_fenced(play, queue):
    """The coordinator has not heard of the election either."""
    await queue.put("a", "b")
    old, new = await queue.join("old"), await queue.join("new")
    held = await old.take()
    play.cut_from_store(A)
    play.cut_from_store(C)
    play.elect(B)
    await play.until_leads(B)
    assert await new.finish(2) == [("a", 2), ("b", 2)]
    assert await old.tell(REJECT, held, A) == "NOT_LEADER_OR_FOLLOWER"
    assert not await old.fetch(A)
    assert not queue.waiting and not queue.letters


@queue_story("no fence on state writes")
async def test_reset_replaces_the_state_that_a_leader_still_has(play, queue):
    await queue.put("a", "b")
    first = await queue.join("first")
    await first.finish(2)
    await first.close()
    await queue.reset(1)
    await queue.put("c")
    assert await (await queue.join("second")).finish(2) == [("b", 1), ("c", 1)]


@queue_story("idle leader never looks again")
async def test_reset_is_noticed_by_a_leader_that_has_nothing_to_write(play, queue):
    await queue.put("a")
    consumer = await queue.join("consumer")
    await consumer.finish(1)
    await consumer.leave()
    await queue.reset(0)
    await consumer.beat()
    assert await consumer.finish(1) == [("a", 1)]


@queue_story()
async def test_coordinator_that_fails_over_amid_an_acceptance_loses_nothing(play, queue):
    await queue.put("a", "b")
    consumer = await queue.join("consumer")
    accepted, _ = await consumer.take()
    play.block(B, C)
    answer = asyncio.ensure_future(consumer.tell(ACCEPT, [accepted]))
    await play.elapse(0.1)
    play.elect(C, OFFSETS.topic)
    play.heal()
    assert await answer == "NONE"
    assert await consumer.finish(1) == [("b", 2)]


@queue_story()
async def test_restore_of_the_store_keeps_what_was_accepted_since_the_backup(play, queue):
    backup = play.cluster.store.snapshot()
    await queue.put("accepted", "rejected", "held")
    consumer = await queue.join("consumer")
    accepted, rejected, _ = await consumer.take()
    assert await consumer.tell(ACCEPT, [accepted]) == "NONE"
    assert await consumer.tell(REJECT, [rejected]) == "NONE"
    await play.until(lambda: queue.waiting == [2])
    await roll_back_and_recover(play, backup)
    await queue.put("new")
    assert sorted(await consumer.finish(2)) == [("held", 2), ("new", 1)]
    assert queue.letters == [1]


@queue_story("log created without its settings", replicas=(A,))
async def test_letter_topic_that_is_made_just_before_a_restore_keeps_its_settings(play, queue):
    await queue.put("bad")
    consumer, machine = await queue.join("consumer"), play.machines[A]
    backup = play.cluster.store.snapshot()
    assert await consumer.tell(REJECT, await consumer.take()) == "NONE"
    while all(log.manifest.topic_name != LETTERS for log in machine.broker.storage.logs.values()):
        await asyncio.sleep(0.0001)
    machine.cut_power()
    await roll_back_and_recover(play, backup)
    assert play.cluster.image.topics[LETTERS].settings.items() >= TAKES_LETTERS.items()
    await play.until(lambda: queue.letters == [0])


async def lose_what_only_a_had(play, queue):
    """The queue is at offset 3, and the log ends at 1. The coordinator has lost nothing."""
    await queue.put("kept")
    await play.stop(B)
    await queue.put("lost1", "lost2")
    consumer = await queue.join("first")
    held = await consumer.take()
    assert await consumer.tell(ACCEPT, held[:2]) == "NONE"
    give_up_the_promise(play, queue)
    play.kill(A)
    await play.start(B)
    await play.until_leads(B)
    return await queue.join("second")


TWO_COPIES = {
    "replicas": (A, B),
    "coordinators": (C,),
    "topic": UNCLEAN | {"min.insync.replicas": "1"},
}


@queue_story("state outlives its log", **TWO_COPIES)
async def test_jobs_that_take_finished_offsets_after_an_unclean_election_come(play, queue):
    consumer = await lose_what_only_a_had(play, queue)
    await queue.put("new1", "new2", "new3")
    assert seen(await consumer.take()) == [("new1", 1), ("new2", 1), ("new3", 1)]


@queue_story(**TWO_COPIES)
async def test_queue_goes_back_with_a_log_that_an_unclean_election_has_cut(play, queue):
    consumer = await lose_what_only_a_had(play, queue)
    assert await consumer.gets_nothing(1)
    await queue.put("new")
    assert seen(await consumer.fetch()) == [("new", 1)]


@queue_story(**TWO_COPIES)
async def test_offset_that_an_operator_set_goes_back_with_its_log_too(play, queue):
    await queue.put("kept")
    await play.stop(B)
    await queue.put("lost1", "lost2")
    await queue.reset(3)
    await play.elapse(10)
    give_up_the_promise(play, queue)
    play.kill(A)
    await play.start(B)
    await play.until_leads(B)
    await queue.put("new1", "new2", "new3")
    consumer = await queue.join("consumer")
    assert seen(await consumer.take()) == [("new1", 1), ("new2", 1), ("new3", 1)]
