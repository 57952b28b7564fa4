"""What Produce and Fetch do on the event loop, and what they leave to a task or another thread."""

import asyncio
from unittest import mock

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import fetch, produce
from floodmark.protocol.records import batches
from floodmark.protocol.records.compression import Compression
from tests.simulation.stories.driver import TOPIC, A, B, batch, story

HUNG_S = 0.3


def expanding(key, size):
    return batches.build([batches.Record(key.encode(), bytes(size))], codec=Compression.ZSTD)


def watching_scans(play):
    scanner = play.machines[A].broker._scanner
    return mock.patch.object(scanner, "scan", wraps=scanner.scan)


async def send_all(play, *records):
    data = [produce.PartitionProduceData(0, each) for each in records]
    topics = [produce.TopicProduceData(TOPIC, partition_data=data)]
    response = await play.ask(A, produce.ProduceRequest(None, -1, 5000, topics), 11)
    return [a.error_code or a.base_offset for a in response.responses[0].partition_responses]


@story()
async def test_only_a_large_batch_is_scanned_on_a_thread_and_it_keeps_its_place(play):
    damaged = expanding("damaged", 2 << 20)
    damaged[batches.CRC_START - 1] ^= 1
    records = expanding("small", 1000), expanding("large", 2 << 20), damaged, batch("last")
    with watching_scans(play) as scan:
        assert await send_all(play, *records) == [0, 1, ErrorCode.CORRUPT_MESSAGE, 2]
    assert scan.call_count == 2
    await play.ends_with("small", "large", "last")


@story()
async def test_leader_that_is_replaced_during_a_scan_appends_nothing(play):
    with watching_scans(play) as scan:
        play.hang_disk(A, HUNG_S)  # Its threads stand still.
        sending = asyncio.ensure_future(send_all(play, expanding("late", 2 << 20)))
        await play.until(lambda: scan.called)
        play.elect(B)
        await play.until(lambda: play.replica(A).state.leader == B or sending.done())
    (outcome,) = await sending
    assert outcome in (ErrorCode.NOT_LEADER_OR_FOLLOWER, ErrorCode.REQUEST_TIMED_OUT)
    await play.ends_with()


@story(replicas=(A,))
async def test_fetch_gets_a_task_only_if_it_must_wait(play):
    await play.write("m1")
    machine, spawned = play.machines[A], []
    machine.disk.cold_read_chance = 0
    for offset in (0, 1):
        wanted = [fetch.FetchPartition(0, -1, offset, partition_max_bytes=1000)]
        topics = [fetch.FetchTopic(TOPIC, partitions=wanted)]
        handlers = machine.broker.handlers
        with mock.patch.object(handlers, "spawn", wraps=handlers.spawn) as spawn:
            await play.ask(A, fetch.FetchRequest(max_wait_ms=50, min_bytes=1, topics=topics), 12)
        spawned.append(spawn.call_count)
    assert spawned == [0, 1]


@story(replicas=(A,))
async def test_fetch_of_very_many_partitions_gives_way_and_answers_each(play):
    await play.write("m1")
    wanted = [fetch.FetchPartition(index, partition_max_bytes=1000) for index in range(5000)]
    request = fetch.FetchRequest(topics=[fetch.FetchTopic(TOPIC, partitions=wanted[::-1])])
    with mock.patch("asyncio.sleep", wraps=asyncio.sleep) as sleep:
        *unknown, known = (await play.ask(A, request, 12)).responses[0].partitions
    assert sleep.call_args_list.count(mock.call(0)) >= 2
    assert known.records and len(unknown) == 4999
    assert {answer.error_code for answer in unknown} == {ErrorCode.UNKNOWN_TOPIC_OR_PARTITION}
