"""Clients that write keys and tombstones, and that read committed data as real clients do."""

import asyncio
from typing import Any, NamedTuple

from floodmark.protocol import batches
from floodmark.protocol.compression import Compression
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import fetch, produce
from floodmark.protocol.schema import Request
from simulation.cluster import Cluster
from simulation.history import Violation, without_aborted
from simulation.invariants import Checker
from simulation.workloads import PRODUCE_TIMEOUT_MS, Workload

RETRIABLE = (
    ErrorCode.REQUEST_TIMED_OUT,
    ErrorCode.NOT_LEADER_OR_FOLLOWER,
    ErrorCode.UNKNOWN_TOPIC_OR_PARTITION,
    ErrorCode.NOT_ENOUGH_REPLICAS,
    ErrorCode.KAFKA_STORAGE_ERROR,
    ErrorCode.NOT_COORDINATOR,
    ErrorCode.COORDINATOR_NOT_AVAILABLE,
    ErrorCode.COORDINATOR_LOAD_IN_PROGRESS,
    ErrorCode.CONCURRENT_TRANSACTIONS,
    ErrorCode.OPERATION_NOT_ATTEMPTED,
)

_CODECS = (Compression.NONE,) * 4 + tuple(Compression)
_READ_COMMITTED = 1
_KEY_LIFE_S = 5.0


class Place(NamedTuple):
    topic: str
    partition: int = 0


STOCK = Place("stock")


class Sequencer:
    """One epoch of one producer, which makes batches of random keys."""

    def __init__(self, cluster: Cluster, keys: int, producer_id: int, epoch: int = 0) -> None:
        self.producer_id = producer_id
        self.epoch = epoch
        self._random = cluster.random
        self._keys = keys
        self._sequences: dict[Place, int] = {}

    def next_batch(self, place: Place, attributes: int = 0) -> memoryview:
        random, first = self._random, self._sequences.get(place, 0)
        self._sequences[place] = first + random.randint(1, 1 + self._keys // 4)
        # Keys go out of use, so that no later write hides one that was lost or has come back.
        lowest_key = int(asyncio.get_running_loop().time() * self._keys / _KEY_LIFE_S)
        records = []
        for number in range(first, self._sequences[place]):
            value = b"%d:%d:%d:" % (self.producer_id, self.epoch, number)
            # Random, or compression would keep the segments from filling.
            value += random.randbytes(random.randrange(4000 // self._keys))
            key = b"key%d" % (lowest_key + random.randrange(self._keys))
            records.append(batches.Record(key, None if random.random() < 0.4 else value))
        return batches.build(
            records,
            codec=random.choice(_CODECS),
            attributes=attributes,
            producer_id=self.producer_id,
            producer_epoch=self.epoch,
            base_sequence=first,
        )


class Writer(Workload):
    """Sends one batch at a time."""

    def __init__(
        self, cluster: Cluster, checker: Checker, name: str, pause_s: float, keys: int
    ) -> None:
        super().__init__(cluster, checker, name, pause_s)
        self._keys = keys
        self._leaders: dict[Place, int] = {}

    async def _produce(
        self, place: Place, batch: memoryview, transactional_id: str | None = None
    ) -> ErrorCode:
        """Try until it is acknowledged, or refused for good."""
        request = produce_request(place, batch, transactional_id)
        partition_id = self._cluster.partition_id(*place)
        while True:
            leader = await self._leader(place)
            if self._is_stalling(0.05) and self._client.abandon(
                leader, request, 11, self._delay_s()
            ):
                self._cluster.trace.counts["late Produce requests"] += 1
            response, is_informed = await self._ask_leader(leader, place, request, 11)
            answer = response and response.responses[0].partition_responses[0]
            code = ErrorCode(answer.error_code) if answer else ErrorCode.REQUEST_TIMED_OUT
            if not code:
                self._checker.note_batch_acknowledged(partition_id, answer.base_offset, batch)
            if code == ErrorCode.OUT_OF_ORDER_SEQUENCE_NUMBER:
                if is_informed:
                    raise Violation(f"broker-{leader} has lost track: {answer.error_message}")
            elif code not in RETRIABLE:
                return code
            del self._leaders[place]
            await self._client.back_off()

    async def _ask_leader(
        self, node: int, place: Place, request: Request, version: int
    ) -> tuple[Any, bool]:
        """Also whether `node` knew of the last election. If not, it may answer from the past."""
        partition_id, machine = self._cluster.partition_id(*place), self._cluster.machines[node]
        epoch = self._cluster.image.partitions[partition_id].leader_epoch
        replica = machine.replica(partition_id)
        is_informed = replica is not None and replica.leader_epoch == epoch
        return await self._client.call(node, request, version), is_informed

    async def _leader(self, place: Place) -> int:
        if place not in self._leaders:
            self._leaders[place] = await self._client.leader(*place)
        return self._leaders[place]

    def _delay_s(self, most_s: float = 2.0) -> float:
        return self._cluster.random.random() * most_s

    def _is_stalling(self, chance: float) -> bool:
        return not self.is_ending and self._cluster.random.random() < chance


class KeyWriter(Writer):
    """Idempotent, and outside any transaction."""

    async def run(self) -> None:
        sequencer = Sequencer(self._cluster, self._keys, await self._producer_id())
        while True:
            is_last = self.is_ending
            if code := await self._produce(STOCK, sequencer.next_batch(STOCK)):
                raise Violation(f"a batch of keys was refused with {code.name}")
            if is_last:
                return
            await self._pause()


class CommittedReader(Workload):
    """Reads on from where it was, and now and then from some earlier offset."""

    def __init__(self, cluster: Cluster, checker: Checker, pause_s: float, place: Place) -> None:
        super().__init__(cluster, checker, "reader", pause_s)
        self._place = place

    async def run(self) -> None:
        client, random, (topic, partition) = self._client, self._cluster.random, self._place
        partition_id = self._cluster.partition_id(topic, partition)
        leader = await client.leader(topic, partition)
        offset = 0
        while True:
            is_last = self.is_ending
            if random.random() < 0.25:
                offset = random.choice((0, random.randint(0, offset)))
            offset = max(offset, self._checker.deletable_below(partition_id))
            request = committed_fetch(self._place, offset, random.choice((300, 30_000)))
            request.max_wait_ms = 0 if is_last else 600
            response = await client.call(leader, request, 12)
            answer = response and response.responses[0].partitions[0]
            if not answer or answer.error_code:
                await client.back_off()
                leader = await client.leader(topic, partition)
                continue
            if found := list(batches.split(answer.records)):
                aborted = aborted_in(answer)
                span = range(offset, found[-1][0].end_offset)
                self._checker.note_committed_read(
                    partition_id, span, without_aborted(found, aborted)
                )
                self._cluster.trace.counts["reads that skipped aborted data"] += bool(aborted)
                offset = span.stop
            if is_last:
                return
            await self._pause()


def produce_request(
    place: Place, batch: memoryview, transactional_id: str | None
) -> produce.ProduceRequest:
    data = [produce.PartitionProduceData(place.partition, batch)]
    topics = [produce.TopicProduceData(place.topic, partition_data=data)]
    return produce.ProduceRequest(transactional_id, -1, PRODUCE_TIMEOUT_MS, topics)


def committed_fetch(place: Place, offset: int, bytes_max: int) -> fetch.FetchRequest:
    wanted = fetch.FetchPartition(place.partition, -1, offset, partition_max_bytes=bytes_max)
    topics = [fetch.FetchTopic(place.topic, partitions=[wanted])]
    return fetch.FetchRequest(min_bytes=1, isolation_level=_READ_COMMITTED, topics=topics)


def aborted_in(answer: fetch.PartitionData) -> list[tuple[int, int]]:
    return [(each.producer_id, each.first_offset) for each in answer.aborted_transactions or ()]
