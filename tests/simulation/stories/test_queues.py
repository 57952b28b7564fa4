"""A queue's jobs come until they are accepted or dead-lettered, whatever their consumers do."""

from tests.simulation.groups.ownership import now_s
from tests.simulation.queues.books import Rules
from tests.simulation.stories.driver import A, B, C
from tests.simulation.stories.producer import STATES, Producer
from tests.simulation.stories.queue import (
    ACCEPT,
    GAP,
    LETTERS,
    LOCK_S,
    REJECT,
    RELEASE,
    RENEW,
    Queue,
    queue_story,
    seen,
)
from tests.simulation.stories.test_compaction import COMPACTED, compact, put

LONG_LOCKS = Rules(lock_ms=60_000)
TAKES_LETTERS = {"errors.deadletterqueue.group.enable": "true"}


@queue_story("lock released to nobody")
async def test_jobs_whose_lock_runs_out_go_to_another_consumer(play, queue):
    await queue.put("a", "b")
    first, second = await queue.join("first"), await queue.join("second")
    assert seen(await first.take()) == [("a", 1), ("b", 1)]
    taken_s = now_s()
    first.die(silently=True)
    assert await second.finish(2) == [("a", 2), ("b", 2)]
    assert now_s() - taken_s > LOCK_S


@queue_story(rules=LONG_LOCKS)
async def test_jobs_of_a_consumer_that_dies_do_not_wait_for_their_locks(play, queue):
    await queue.put("a")
    first, second = await queue.join("first"), await queue.join("second")
    await first.take()
    first.die()
    assert seen(await second.fetch()) == [("a", 2)]


@queue_story("renewal ignored")
async def test_renewed_lock_keeps_a_job_from_the_others(play, queue):
    await queue.put("a")
    slow, other = await queue.join("slow"), await queue.join("other")
    held = await slow.take()
    for _ in range(4):
        assert await other.gets_nothing(1)
        assert await slow.tell(RENEW, held) == "NONE"
    assert await slow.tell(ACCEPT, held) == "NONE"


@queue_story("only a session's first range released", rules=LONG_LOCKS)
async def test_closed_session_releases_all_its_ranges(play, queue):
    await queue.put(*"abcde")
    first, second = await queue.join("first"), await queue.join("second")
    held = await first.take()
    assert await first.tell(ACCEPT, held[1::2]) == "NONE"
    await first.close()
    assert seen(await second.fetch()) == [("a", 2), ("c", 2), ("e", 2)]


@queue_story("second acknowledgement accepted")
async def test_second_acknowledgement_is_refused_and_changes_nothing(play, queue):
    await queue.put("done", "again")
    consumer = await queue.join("consumer")
    done, again = await consumer.take()
    assert await consumer.tell(ACCEPT, [done]) == "NONE"
    assert await consumer.tell(RELEASE, [again]) == "NONE"
    for verdict, handout in ((ACCEPT, again), (ACCEPT, done), (RELEASE, done), (REJECT, done)):
        assert await consumer.tell(verdict, [handout]) == "INVALID_RECORD_STATE"
    assert await consumer.finish(1) == [("again", 2)]
    assert await consumer.gets_nothing() and not queue.letters


@queue_story("anyone may acknowledge")
async def test_consumer_whose_lock_has_passed_to_another_is_refused(play, queue):
    await queue.put("a")
    late, other = await queue.join("late"), await queue.join("other")
    old, new = await late.take(), await other.take()
    for verdict in (ACCEPT, RELEASE, REJECT, RENEW):
        assert await late.tell(verdict, old) == "INVALID_RECORD_STATE"
    assert await other.tell(ACCEPT, new) == "NONE"
    assert not queue.waiting and not queue.letters


@queue_story("no back-off", "back-off never doubles", rules=Rules(backoff_ms=1000))
async def test_jobs_that_are_released_at_once_back_off_for_longer_each_time(play, queue):
    await queue.put("a", "b")
    consumer, started_s = await queue.join("consumer"), now_s()
    for count in range(1, 5):
        held = await consumer.take()
        assert seen(held) == [("a", count), ("b", count)]
        assert await consumer.tell(RELEASE, held) == "NONE"
    assert await consumer.finish(2) == [("a", 5), ("b", 5)]
    assert now_s() - started_s > 1 + 2 + 4 + 8


@queue_story("back-off forgotten between visits", rules=Rules(backoff_ms=10_000))
async def test_job_that_backs_off_comes_to_a_consumer_that_only_looks_in(play, queue):
    await queue.put("a")
    first = await queue.join("first")
    assert await first.tell(RELEASE, await first.take()) == "NONE"
    await first.close()
    await play.elapse(20)
    assert seen(await (await queue.join("second")).fetch()) == [("a", 2)]


@queue_story("suspects held together", rules=LONG_LOCKS)
async def test_job_that_is_fetched_ahead_does_not_go_with_one_that_kills(play, queue):
    """Each consumer asks for more while it works on what it has."""
    await queue.put("poison", "innocent")
    for number in range(LONG_LOCKS.delivery_limit):
        consumer = await queue.join(f"consumer{number}")
        assert seen(await consumer.take())[0] == ("poison", number + 1)
        await consumer.fetch()
        consumer.die()
        await play.elapse(2)
    assert queue.letters == [0]
    assert await (await queue.join("survivor")).finish(1) == [("innocent", 4)]


@queue_story(rules=LONG_LOCKS)
async def test_consumer_that_holds_a_suspect_gets_new_jobs_and_then_the_next_one(play, queue):
    await queue.put("a", "b")
    for number in range(3):
        consumer = await queue.join(f"consumer{number}")
        await consumer.take()
        await consumer.fetch()
        consumer.die()
        await play.elapse(2)
    survivor = await queue.join("survivor")
    held = await survivor.take()
    await queue.put("new")
    assert await survivor.finish(1) == [("new", 1)]
    assert await survivor.tell(ACCEPT, held) == "NONE"
    assert seen(await survivor.fetch()) == [("b", 4)]


@queue_story(rules=LONG_LOCKS)
async def test_full_partition_goes_on_when_its_limit_is_raised(play, queue):
    await queue.put(*map(str, range(LONG_LOCKS.locks_max + 1)))
    consumer = await queue.join("consumer")
    await consumer.take()
    assert await consumer.gets_nothing(1)
    queue.ledger.rules = LONG_LOCKS._replace(locks_max=200)
    await queue.configure({"share.partition.max.record.locks": "200"})
    assert not await consumer.gets_nothing(20)


@queue_story()
async def test_batch_that_is_larger_than_the_limits_of_a_fetch_is_delivered(play, queue):
    await queue.put("a", "b", "c", value=bytes(5000))
    await queue.put("d", "e", "f", value=bytes(5000))
    consumer = await queue.join("consumer")
    assert seen(await consumer.fetch(max_bytes=1, max_records=1)) == [(key, 1) for key in "abc"]
    assert seen(await consumer.fetch(max_bytes=1, max_records=1, is_strict=True)) == [("d", 1)]


@queue_story()
async def test_start_offset_may_lie_inside_a_batch(play, queue):
    await queue.put("a", "b", "c")
    await (await queue.join("first")).close()
    await queue.reset(1)
    assert await (await queue.join("second")).finish(2) == [("b", 1), ("c", 1)]
    assert not queue.waiting


@queue_story("aborted records acquired", "open transactions delivered")
async def test_only_committed_records_are_jobs(play, queue):
    await play.create_topic(STATES, [(B, C, A)])
    await play.settle()
    producer, consumer = Producer(play), await queue.join("consumer")
    assert await producer.init() == "NONE"
    await producer.write("aborted")
    await queue.put("plain")
    assert await consumer.gets_nothing(1)
    await producer.abort()
    await producer.write("committed")
    await producer.commit()
    assert await consumer.finish(2) == [("plain", 1), ("committed", 1)]
    assert await consumer.gets_nothing(1)
    assert (await queue.describe()).start_offset == play.log(A).log_end_offset


@queue_story(settings={"log.cleaner.backoff.ms": "200"}, topic=COMPACTED)
async def test_job_that_compaction_removes_leaves_a_gap_that_holds_nothing(play, queue):
    await put(play, "price", "old")
    consumer = await queue.join("consumer")
    held = await consumer.take()
    await put(play, "price", "older")
    await put(play, "price", "new")
    await compact(play, A)
    await consumer.tell(RELEASE, held)
    values = []
    while queue.waiting:
        handouts = await consumer.fetch()
        values += (handout.record.value for handout in handouts)
        assert not handouts or await consumer.tell(ACCEPT, handouts) == "NONE"
    assert [value for value in values if value in (b"old", b"older", b"new")] == [b"new"]
    assert not queue.letters


@queue_story("locks without bound", rules=LONG_LOCKS)
async def test_slow_job_stalls_the_start_offset_and_nothing_else(play, queue):
    await queue.put("slow")
    slow, other = await queue.join("slow"), await queue.join("other")
    held = await slow.take()
    await queue.put(*map(str, range(350)))
    taken = await other.take()
    assert len(taken) == LONG_LOCKS.locks_max - 1 and await other.gets_nothing(1)
    assert await other.tell(ACCEPT, taken) == "NONE"
    await other.finish(350 - len(taken))

    stall = await queue.describe()
    assert (queue.waiting, stall.start_offset, stall.lag, stall.in_flight) == ([0], 0, 1, 1)
    assert await slow.tell(ACCEPT, held) == "NONE"
    assert (await queue.describe()).start_offset == 351


@queue_story()
async def test_groups_whose_names_have_colons_keep_their_own_states(play, _):
    """Kafka joins a group, a topic's id and a partition with colons."""
    queues = [Queue(play, name) for name in ("eu", "eu:0", "eu:0:")]
    await queues[0].put("a", "b", "c")
    consumers = [await queue.join(f"consumer{n}") for n, queue in enumerate(queues)]
    for count, consumer in enumerate(consumers, 1):
        held = await consumer.take(max_records=count, is_strict=True)
        assert await consumer.tell(ACCEPT, held) == "NONE"
    play.kill(A, B, C)
    await play.start(A, B, C)
    await play.settle()
    assert [seen(await consumer.take()) for consumer in consumers[:2]] == [
        [("b", 1), ("c", 1)],
        [("c", 1)],
    ]
    assert await consumers[2].gets_nothing(1)


@queue_story("done before the letter")
async def test_rejected_job_waits_for_as_long_as_its_letter_cannot_be_committed(play, queue):
    await play.create_topic(LETTERS, [(C,)], TAKES_LETTERS)
    await queue.put("bad", "unreadable", "good")
    consumer = await queue.join("consumer")
    await play.stop(C)
    bad, unreadable, good = await consumer.take()
    for verdict, handout in ((REJECT, bad), (GAP, unreadable), (ACCEPT, good)):
        assert await consumer.tell(verdict, [handout]) == "NONE"
    assert await consumer.gets_nothing()
    assert (queue.waiting, queue.letters, (await queue.describe()).archiving) == ([0, 1], [], 2)

    await play.start(C)
    await play.until(lambda: not queue.waiting)
    assert queue.letters == [0, 1]


@queue_story()
async def test_letters_go_to_no_topic_that_has_not_asked_for_them(play, queue):
    await play.create_topic("payroll", [(A, B, C)])
    await queue.configure({"errors.deadletterqueue.topic.name": "payroll"})
    await queue.put("bad")
    consumer = await queue.join("consumer")
    assert await consumer.tell(REJECT, await consumer.take()) == "NONE"
    assert await consumer.gets_nothing()
    assert queue.waiting == [0] and end_of(play, "payroll") == 0

    await play.configure(TAKES_LETTERS, "payroll")
    await play.until(lambda: not queue.waiting)
    assert queue.letters == [0] and end_of(play, "payroll") == 1


@queue_story()
async def test_topic_that_has_the_default_name_already_is_not_adopted(play, queue):
    await play.create_topic(LETTERS, [(A, B, C)])
    await queue.put("bad")
    consumer = await queue.join("consumer")
    assert await consumer.tell(REJECT, await consumer.take()) == "NONE"
    assert await consumer.gets_nothing()
    assert queue.waiting == [0] and end_of(play, LETTERS) == 0


def end_of(play, topic):
    return play.checker.history(play.cluster.partition_id(topic)).end_offset
