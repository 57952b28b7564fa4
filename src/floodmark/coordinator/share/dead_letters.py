"""Writes a share group's dead letters to their topic's leader, as an idempotent producer would.

An offset is reported as done only once its letter is committed, or the log has no record there. A
sequence number is only ever sent with one set of records, so a retry is written once and nothing
else is taken for one. A change of the records' leader forgets that, and may repeat a letter.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from floodmark.cluster.producer_ids import ProducerIdSource
from floodmark.cluster.records import NO_LEADER
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.share.state import Cause, StateBatch
from floodmark.coordinator.runtime.inter_broker import InterBrokerSender
from floodmark.coordinator.runtime.runtime import resolve
from floodmark.coordinator.share.letter_batch import LetterBatch
from floodmark.coordinator.share.letter_router import Destination, LetterRouter
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.partition.waiters import Callback
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.produce import (
    PartitionProduceData,
    PartitionProduceResponse,
    ProduceRequest,
    ProduceResponse,
    TopicProduceData,
)
from floodmark.protocol.records.batches import NO_TIMESTAMP
from floodmark.protocol.records.validation import scan_records
from floodmark.provenance.origins import Headers
from floodmark.runtime.backoff import backoff_s
from floodmark.runtime.environment import Environment
from floodmark.runtime.tasks import TaskScope

#: Of one batch. A single letter may be larger.
LETTERS_MAX = 500
BATCH_BYTES_MAX = 512 << 10
#: So many share-partitions are remembered. One that is forgotten takes a new producer id.
PRODUCERS_MAX = 1000
#: So many rejected records' exceptions await their letters. Each takes under 10 KiB.
EXCEPTIONS_MAX = 2000

_READ_BYTES = 256 << 10
_READS_MAX = 16
_REQUEST_OVERHEAD_BYTES = 128
_COMMIT_TIMEOUT_S = 5
_PRODUCE_VERSION = 13
#: A retry soon gets past these, as after an election, so they are not worth telling the caller.
_PASSING = (
    ErrorCode.LEADER_NOT_AVAILABLE,
    ErrorCode.NOT_LEADER_OR_FOLLOWER,
    ErrorCode.UNKNOWN_TOPIC_ID,
    ErrorCode.UNKNOWN_TOPIC_OR_PARTITION,
    ErrorCode.OFFSET_OUT_OF_RANGE,
    ErrorCode.INVALID_TIMESTAMP,
)
_QUIET_RETRIES = 6
_OUT_OF_STEP = (ErrorCode.OUT_OF_ORDER_SEQUENCE_NUMBER, ErrorCode.UNKNOWN_PRODUCER_ID)


@dataclass(slots=True)
class _Producer:
    """Writes the letters of one share-partition, during one leader epoch."""

    producer_id: int = -1
    sequence: int = 0
    target: PartitionId | None = None
    #: The offsets whose letters were sent with `sequence`, and may have been written.
    in_doubt: list[int] = field(default_factory=list)
    #: Offsets that are done, but have not been reported as an earlier one is not.
    done: set[int] = field(default_factory=set)
    #: Whether the topic's leader has refused this broker's time. The retry has no timestamp.
    is_time_refused: bool = False


class DeadLetterWriter:
    def __init__(
        self,
        environment: Environment,
        view: ClusterView,
        replicas: ReplicaManager,
        router: LetterRouter,
        producer_ids: ProducerIdSource,
        tasks: TaskScope,
    ) -> None:
        """The environment's network is that between brokers."""
        self._clock = environment.clock
        self._view = view
        self._replicas = replicas
        self._router = router
        self._producer_ids = producer_ids
        self._threads = replicas.storage.reader.workers
        self._sender = InterBrokerSender(environment.network, view, tasks, _to_request, _answers)
        #: The least recently used first.
        self._producers: dict[tuple[str, PartitionId, int], _Producer] = {}
        #: By share-partition, leader epoch and offset, the oldest first. They are not stored.
        self._exceptions: dict[tuple[str, PartitionId, int, int], Headers] = {}
        #: These bound the memory: one batch is on its way to each broker, and one is being made.
        self._sending: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._making = asyncio.Lock()

    def note_exception(
        self, group_id: str, partition: Partition, offset: int, exception: Headers
    ) -> None:
        """What a consumer gave as its reason for rejecting a record."""
        self._exceptions[*_key(group_id, partition), offset] = exception
        if len(self._exceptions) > EXCEPTIONS_MAX:
            del self._exceptions[next(iter(self._exceptions))]

    async def write(
        self, group_id: str, partition: Partition, batches: Sequence[StateBatch]
    ) -> int:
        """Write the first letters of these runs, and return the offset below which all are done."""
        offsets = (
            (o, run) for run in batches for o in range(run.first_offset, run.last_offset + 1)
        )
        wanted = dict(itertools.islice(offsets, LETTERS_MAX))
        key = _key(group_id, partition)
        producer = self._producers.pop(key, None) or _Producer()
        producer.done.intersection_update(wanted)
        failures = 0
        try:
            while batches[0].first_offset not in producer.done:
                try:
                    await self._write_some(group_id, partition, wanted, producer)
                except KafkaError as error:
                    if error.code not in _PASSING or failures == _QUIET_RETRIES:
                        raise
                    await asyncio.sleep(backoff_s(failures))
                    failures += 1
        finally:
            self._producers[key] = producer
            if len(self._producers) > PRODUCERS_MAX:
                del self._producers[next(iter(self._producers))]
        end = next((offset for offset in wanted if offset not in producer.done), max(wanted) + 1)
        producer.done = {offset for offset in producer.done if offset > end}
        return end

    async def _write_some(
        self,
        group_id: str,
        partition: Partition,
        wanted: Mapping[int, StateBatch],
        producer: _Producer,
    ) -> None:
        partition.check_leader()
        left = [offset for offset in wanted if offset not in producer.done]
        if gone := [offset for offset in left if offset < partition.log.log_start_offset]:
            producer.done.update(gone)  # These need no topic, so they must not wait for one.
            return
        # What may have been written goes again as it was, before anything else.
        offsets = [o for o in producer.in_doubt if o in wanted and o not in producer.done] or left
        destination = await self._router.destination(group_id, partition.partition_id)
        state = self._view.image.partitions.get(destination.partition_id)
        if state is None or state.leader == NO_LEADER:
            raise _not_taken(destination, KafkaError(ErrorCode.LEADER_NOT_AVAILABLE))
        bytes_max = min(
            self._view.topic_settings(destination.topic).max_message_bytes,
            self._view.settings.socket_request_max_bytes - _REQUEST_OVERHEAD_BYTES,
        )
        key = _key(group_id, partition)
        exceptions = {
            offset: found
            for offset in offsets
            if wanted[offset].cause == Cause.REJECTED
            and (found := self._exceptions.get((*key, offset)))
        }
        letters = LetterBatch(
            group_id,
            (partition.topic_name, partition.index),
            {offset: wanted[offset] for offset in offsets},
            copies_records=destination.copies_records,
            room_bytes=min(bytes_max, BATCH_BYTES_MAX),
            now_ms=NO_TIMESTAMP if producer.is_time_refused else self._clock.wall_ms(),
            exceptions=exceptions,
        )
        async with self._sending[state.leader]:
            async with self._making:
                await self._gather(partition, letters)
                if letters.offsets:
                    await self._number(producer, destination.partition_id, letters.offsets)
                    sequence = producer.sequence if producer.producer_id >= 0 else -1
                    build = partial(letters.build, producer.producer_id, sequence, bytes_max)
                    batch = await self._threads.run(build)
            if letters.offsets:
                if len(batch) > bytes_max and letters.offsets[0] in exceptions:
                    self._exceptions.pop((*key, letters.offsets[0]), None)  # It may fit without.
                    return
                _check_size(destination, len(batch), bytes_max)
                await self._send(state.leader, destination, batch, producer)
        for offset in offsets[: len(offsets) - len(letters.remaining)]:
            producer.done.add(offset)
            self._exceptions.pop((*key, offset), None)

    async def _gather(self, partition: Partition, letters: LetterBatch) -> None:
        log = partition.log
        for _ in range(_READS_MAX):
            letters.pass_below(log.log_start_offset)
            if not letters.remaining or letters.is_full:
                return
            if letters.remaining[0] >= log.log_end_offset:  # An unclean election has cut them off.
                partition.check_leader()
                letters.remaining.clear()
                return
            if not (data := await partition.read(letters.remaining[0], _READ_BYTES)):
                raise KafkaError(ErrorCode.KAFKA_STORAGE_ERROR, "The record cannot be read.")
            await self._threads.run(partial(letters.add, data))

    async def _number(self, producer: _Producer, target: PartitionId, offsets: list[int]) -> None:
        """Give the producer an id and a sequence under which no other letters have been sent."""
        is_in_step = producer.target == target and producer.in_doubt in ([], offsets)
        if not is_in_step or producer.producer_id < 0 or producer.sequence + LETTERS_MAX >= 2**31:
            producer.producer_id, producer.sequence, producer.target = -1, 0, target
            # While the metadata store is away, a repeated letter is better than a queue that stops.
            if self._view.is_following:
                with contextlib.suppress(KafkaError):
                    producer.producer_id = await self._producer_ids.take()
        producer.in_doubt = offsets

    async def _send(
        self, leader: int, destination: Destination, batch: bytearray, producer: _Producer
    ) -> None:
        try:
            if leader == self._view.node_id:
                await self._append(destination.partition_id, batch)
            else:
                await self._produce(leader, destination.partition_id, batch)
        except KafkaError as error:
            if error.code in _OUT_OF_STEP:
                producer.producer_id = -1
            producer.is_time_refused |= error.code == ErrorCode.INVALID_TIMESTAMP
            raise _not_taken(destination, error) from None
        producer.sequence += len(producer.in_doubt)
        producer.in_doubt, producer.is_time_refused = [], False

    async def _append(self, target: PartitionId, batch: bytearray) -> None:
        partition = self._replicas.leader(*target)
        scan = await self._threads.run(partial(scan_records, batch, partition.rules))
        end_offset = partition.append(batch, scan=scan).end_offset
        committed: asyncio.Future[ErrorCode] = asyncio.get_running_loop().create_future()
        partition.wait_for_commit(waiter := Callback(end_offset, partial(resolve, committed)))
        try:
            async with asyncio.timeout(_COMMIT_TIMEOUT_S):
                if code := await committed:
                    raise KafkaError(code)
        except TimeoutError:
            raise KafkaError(ErrorCode.REQUEST_TIMED_OUT) from None
        finally:
            partition.forget(waiter)

    async def _produce(self, leader: int, target: PartitionId, batch: bytearray) -> None:
        data = [PartitionProduceData(target.partition, batch)]
        answer = await self._sender.send(leader, TopicProduceData("", target.topic_id, data))
        if answer is None:
            raise KafkaError(ErrorCode.NETWORK_EXCEPTION, f"Broker {leader} does not answer.")
        if answer.error_code:
            raise KafkaError(ErrorCode(answer.error_code), answer.error_message)


def _key(group_id: str, partition: Partition) -> tuple[str, PartitionId, int]:
    return group_id, partition.partition_id, partition.leader_epoch


def _to_request(topics: Sequence[TopicProduceData]) -> tuple[ProduceRequest, int]:
    return ProduceRequest(None, -1, _COMMIT_TIMEOUT_S * 1000, topics), _PRODUCE_VERSION


def _answers(response: ProduceResponse) -> list[PartitionProduceResponse]:
    return [answer for topic in response.responses for answer in topic.partition_responses]


def _check_size(destination: Destination, size: int, bytes_max: int) -> None:
    if size > bytes_max:
        reason = (
            f"The letter has {size} bytes, and topic {destination.topic.name} takes {bytes_max}."
            " Raise its max.message.bytes, or else the brokers' socket.request.max.bytes."
        )
        raise KafkaError(ErrorCode.MESSAGE_TOO_LARGE, reason)


def _not_taken(destination: Destination, error: KafkaError) -> KafkaError:
    name = destination.topic.name
    reason = f"Topic {name} does not take it: {error} See `floodmark topics describe {name}`."
    return KafkaError(error.code, reason)
