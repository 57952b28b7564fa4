"""A share session with one leader: it fetches when told to, renews its locks, and acknowledges.

It has one request in flight, as the session's epoch demands. Every record that it acquires ends in
one of two ways: its acknowledgement is confirmed, or it is reported as lost. A broker releases a
session's records when the connection drops, so any doubt about the session drops the connection.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from floodmark.client.backoff import OUTAGE_BACKOFF, REQUEST_BACKOFF
from floodmark.client.errors import ClientError
from floodmark.client.share.brokers import PASSING, Brokers, cause_of, error_code
from floodmark.client.share.member import Member
from floodmark.client.share.policy import SHARE_VERSION
from floodmark.client.share.records import AcknowledgeType, ShareRecord, Unpacker
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages import share_acknowledge, share_fetch
from floodmark.protocol.schema import Request
from floodmark.runtime.peer import Peer
from floodmark.runtime.tasks import wait_for_event

_OPEN, _CLOSE = 0, -1
_RECORD_LIMIT_MODE = 1
FETCH_BYTES = 1 << 20
#: Long enough for a broker to go on without a replica, since giving up loses the session's locks.
_TIMEOUT_S = 40
#: The share of a lock's time after which it is renewed.
_RENEWED_AT = 1 / 3
#: How long an acknowledgement waits for a fetch to carry it, which spares the broker a commit.
_LINGER_S = 0.002
_IDLE_S = 0.5
#: After these the broker may still hold the lock for us, so the acknowledgement is sent again.
_UNDECIDED = (
    ErrorCode.UNKNOWN_SERVER_ERROR,
    ErrorCode.REQUEST_TIMED_OUT,
    ErrorCode.COORDINATOR_LOAD_IN_PROGRESS,
    ErrorCode.COORDINATOR_NOT_AVAILABLE,
    ErrorCode.NOT_COORDINATOR,
    ErrorCode.NOT_ENOUGH_REPLICAS,
    ErrorCode.KAFKA_STORAGE_ERROR,
)


class Listener(Protocol):
    def acquired(self, session: "Session", records: list[ShareRecord]) -> None: ...

    def lost(self, records: list[ShareRecord], cause: str) -> None: ...

    def fail(self, error: BaseException) -> None:
        """Of one partition. The session goes on, so that its records can be finished."""

    def changed(self) -> None:
        """A request has ended, or a connection is ready."""


@dataclass(eq=False)
class _Lock:
    partition: PartitionId
    offsets: range
    #: None for a gap.
    record: ShareRecord | None
    #: What to tell the broker next, and when at the latest.
    kind: AcknowledgeType
    due_at: float
    #: When it has surely run out. Apache Kafka refuses nothing for a record that others finished.
    ends_at: float
    #: A broker refuses all of a partition's acknowledgements for one that it cannot take.
    goes_alone: bool = False
    failures: int = 0


#: What a request said of each lock, by partition.
_Sent = dict[PartitionId, list[tuple[_Lock, AcknowledgeType]]]


class Session:
    def __init__(
        self, node: int, brokers: Brokers, member: Member, unpacker: Unpacker, listener: Listener
    ) -> None:
        self.node = node
        #: Those to fetch from, with their topics' names.
        self.partitions: dict[PartitionId, str] = {}
        #: How many records the fetch that is ordered, or under way, may bring.
        self.asked = 0
        self.fetched_at = -math.inf
        #: Whether the last fetch brought any.
        self.has_records = False
        self._wait_ms = 0
        self._brokers = brokers
        self._member = member
        self._unpacker = unpacker
        self._listener = listener
        self._peer: Peer | None = None
        self._epoch = _OPEN
        self._in_session: set[PartitionId] = set()
        self._locks: dict[tuple[PartitionId, int], _Lock] = {}
        self._lock_s = 0.0
        #: What went wrong in the last step.
        self._trouble: str | None = None
        self._wake = asyncio.Event()

    @property
    def can_fetch(self) -> bool:
        return self._peer is not None and bool(self.partitions)

    @property
    def holds_locks(self) -> bool:
        return bool(self._locks)

    @property
    def is_acknowledging(self) -> bool:
        return any(lock.kind != AcknowledgeType.RENEW for lock in self._locks.values())

    def assign(self, partitions: dict[PartitionId, str]) -> None:
        self.partitions = partitions
        self._wake.set()

    def fetch(self, count: int, wait_ms: int) -> None:
        self.asked, self._wait_ms = count, wait_ms
        self._wake.set()

    def hold(self, record: ShareRecord) -> None:
        self._add(record.partition, range(record.offset, record.offset + 1), record)

    def forget(self, record: ShareRecord) -> None:
        if self._lock_of(record) is not None:
            del self._locks[record.partition, record.offset]

    def acknowledge(self, record: ShareRecord, kind: AcknowledgeType) -> None:
        if (lock := self._lock_of(record)) is not None:
            lock.kind, lock.due_at = kind, time.monotonic() + _LINGER_S
            self._wake.set()

    async def run(self) -> None:
        subject, failures = f"broker {self.node}", 0
        try:
            while True:
                try:
                    self._trouble = None
                    is_tried, pause_s = await self._step(), 0.0
                except PASSING as error:
                    self._drop(cause_of(error))
                    self._trouble = f"Cannot fetch from {subject}: {cause_of(error)}."
                    is_tried, pause_s = True, OUTAGE_BACKOFF.after(failures + 1)
                if self._trouble is not None:
                    failures += 1
                    self._brokers.note_failure(subject, self._trouble)
                    self._member.metadata_is_stale.set()
                    await asyncio.sleep(pause_s)
                elif is_tried:
                    failures = 0
                    self._brokers.note_success(subject)
        except Exception as error:
            self._drop(cause_of(error))
            raise
        finally:
            if self._peer is not None:
                self._peer.close()

    async def close(self) -> None:
        """Releases the records that are still held. No other request may be under way."""
        if self._peer is not None and self._epoch != _OPEN:
            self._epoch = _CLOSE
            self._locks.clear()
            await self._send(share_acknowledge.ShareAcknowledgeRequest(*self._session()))

    async def _step(self) -> bool:
        """Whether it made a request, or has no use for the broker."""
        if self._peer is not None and not self._peer.is_open:
            raise ConnectionError("it hung up")
        if self._peer is None and self.partitions:
            if (address := self._brokers.addresses.get(self.node)) is None:
                raise ConnectionError("it has left the cluster")
            self._peer = await self._brokers.connect(address)
            self._listener.changed()
        now = time.monotonic()
        due_at = min((lock.due_at for lock in self._locks.values()), default=math.inf)
        if due_at > now and not self.asked:
            await wait_for_event(self._wake, min(due_at - now, _IDLE_S))
            return not self.partitions
        sent = self._select(now)
        renews = any(kind == AcknowledgeType.RENEW for each in sent.values() for _, kind in each)
        explains = any(_exception_of(*said) for each in sent.values() for said in each)
        # A fetch can do neither, and it reads from every partition that it names.
        can_carry = self.asked and sent.keys() <= self.partitions.keys()
        if renews or explains or (sent and not can_carry):
            await self._acknowledge(sent, renews)
        elif self.partitions:
            await self._fetch(sent)
        else:
            self.asked = 0
        self._listener.changed()
        return True

    def _select(self, now: float) -> _Sent:
        """What is due. Once a lock must be renewed, those that soon must be go with it."""
        locks, renew = self._locks.values(), AcknowledgeType.RENEW
        renews = any(lock.kind == renew and lock.due_at <= now for lock in locks)
        renewals_to = now + self._lock_s * _RENEWED_AT / 2 if renews else now
        due: dict[PartitionId, list[_Lock]] = {}
        for lock in locks:
            if lock.due_at <= (renewals_to if lock.kind == renew else now + _LINGER_S):
                due.setdefault(lock.partition, []).append(lock)
        sent = {}
        for partition, each in due.items():
            chosen = [lock for lock in each if lock.goes_alone][:1] or each
            chosen.sort(key=lambda lock: lock.offsets.start)
            sent[partition] = [(lock, lock.kind) for lock in chosen]
        return sent

    async def _acknowledge(self, sent: _Sent, renews: bool) -> None:
        api, began = share_acknowledge, time.monotonic()
        topics = [
            api.AcknowledgeTopic(
                topic_id,
                [
                    api.AcknowledgePartition(each.partition, _batches(api, sent[each]))
                    for each in of
                ],
            )
            for topic_id, of in _by_topic(sent).items()
        ]
        response = await self._send(api.ShareAcknowledgeRequest(*self._session(), renews, topics))
        codes = {partition: each.error_code for partition, each in _partitions_of(response)}
        self._settle(sent, codes, began)

    async def _fetch(self, sent: _Sent) -> None:
        api, names = share_fetch, self.partitions
        began = self.fetched_at = time.monotonic()
        topics = [
            api.FetchTopic(
                topic_id,
                [
                    api.FetchPartition(each.partition, _batches(api, sent.get(each, [])))
                    for each in of
                ],
            )
            for topic_id, of in _by_topic((names.keys() - self._in_session) | sent.keys()).items()
        ]
        forgotten = [
            api.ForgottenTopic(topic_id, [each.partition for each in of])
            for topic_id, of in _by_topic(self._in_session - names.keys()).items()
        ]
        request = api.ShareFetchRequest(
            *self._session(),
            max_wait_ms=self._wait_ms,
            min_bytes=1,
            max_bytes=FETCH_BYTES,
            max_records=self.asked,
            batch_size=self.asked,
            share_acquire_mode=_RECORD_LIMIT_MODE,
            topics=topics,
            forgotten_topics_data=forgotten,
        )
        response = await self._send(request)
        self._in_session = set(names)
        answers = {at: each for at, each in _partitions_of(response) if at in names}
        self._settle(sent, {at: each.acknowledge_error_code for at, each in answers.items()}, began)
        records = []
        for partition, answer in answers.items():
            topic = names[partition]
            try:
                self._brokers.check(answer.error_code, answer.error_message, topic)
            except KafkaError as error:
                self._trouble = f"Cannot fetch {topic}[{partition.partition}]: {cause_of(error)}."
                continue
            except ClientError as error:
                self._listener.fail(error)
                continue
            found, gaps = self._unpacker.unpack(
                topic, partition, answer.records, answer.acquired_records, self._listener.fail
            )
            records += found
            for gap in gaps:
                self._add(partition, gap, None)
        self.asked = 0
        self.has_records = any(answer.acquired_records for answer in answers.values())
        if records:
            self._listener.acquired(self, records)

    def _settle(self, sent: _Sent, codes: dict[PartitionId, int], began: float) -> None:
        for partition, said in sent.items():
            code, lost = error_code(codes.get(partition, ErrorCode.UNKNOWN_SERVER_ERROR)), []
            for lock, kind in said:
                key = partition, lock.offsets.start
                if self._locks.get(key) is not lock:
                    continue
                if began > lock.ends_at:
                    del self._locks[key]
                    lost.append(lock.record)
                elif code in _UNDECIDED:
                    self._trouble = f"Broker {self.node} takes no acknowledgement: {code.name}."
                    lock.failures += 1
                    lock.due_at = time.monotonic() + REQUEST_BACKOFF.after(lock.failures)
                elif code == ErrorCode.INVALID_RECORD_STATE and len(said) > 1:
                    lock.goes_alone, lock.due_at = True, began
                elif code or kind != AcknowledgeType.RENEW:
                    del self._locks[key]
                    lost.append(lock.record if code else None)
                else:
                    lock.ends_at = time.monotonic() + self._lock_s
                    lock.goes_alone, lock.failures = False, 0
                    if lock.kind == AcknowledgeType.RENEW:
                        lock.due_at = began + self._lock_s * _RENEWED_AT
            if records := [record for record in lost if record is not None]:
                self._listener.lost(records, code.name if code else "it ran out")

    async def _send(self, request: Request) -> Any:
        assert self._peer is not None
        async with asyncio.timeout(_TIMEOUT_S):
            response = await self._peer.send(request, SHARE_VERSION)
        self._brokers.check(response.error_code, response.error_message)
        self._epoch = self._epoch % (2**31 - 1) + 1
        self._lock_s = response.acquisition_lock_timeout_ms / 1000 or self._lock_s
        return response

    def _session(self) -> tuple[str, str, int]:
        return self._brokers.group, self._member.id, self._epoch

    def _lock_of(self, record: ShareRecord) -> _Lock | None:
        lock = self._locks.get((record.partition, record.offset))
        return lock if lock is not None and lock.record is record else None

    def _add(self, partition: PartitionId, offsets: range, record: ShareRecord | None) -> None:
        kind, due_at = AcknowledgeType.RENEW, self.fetched_at + self._lock_s * _RENEWED_AT
        if record is None:
            kind, due_at = AcknowledgeType.GAP, self.fetched_at
        lock = _Lock(partition, offsets, record, kind, due_at, time.monotonic() + self._lock_s)
        self._locks[partition, offsets.start] = lock

    def _drop(self, cause: str) -> None:
        if self._peer is not None:
            self._peer.close()
        lost = [lock.record for lock in self._locks.values() if lock.record is not None]
        self._peer, self._epoch, self._in_session, self._locks = None, _OPEN, set(), {}
        self.asked, self.has_records = 0, False
        if lost:
            self._listener.lost(lost, cause)
        self._listener.changed()


def _by_topic(partitions: Iterable[PartitionId]) -> dict[bytes, list[PartitionId]]:
    topics: dict[bytes, list[PartitionId]] = {}
    for partition in partitions:
        topics.setdefault(partition.topic_id, []).append(partition)
    return topics


def _batches(api: Any, said: list[tuple[_Lock, AcknowledgeType]]) -> list[Any]:
    """Each of the two APIs has a class of its own for them."""
    batches: list[Any] = []
    joinable = None
    for lock, kind in said:
        first, last, exception = lock.offsets[0], lock.offsets[-1], _exception_of(lock, kind)
        if (first, kind) == joinable and not exception:
            first = batches.pop().first_offset
        batches.append(api.AcknowledgementBatch(first, last, [int(kind)], *exception))
        joinable = last + 1, kind
    return batches


def _exception_of(lock: _Lock, kind: AcknowledgeType) -> Sequence[bytes | None]:
    return lock.record.exception if lock.record and kind == AcknowledgeType.REJECT else ()


def _partitions_of(response: Any) -> list[tuple[PartitionId, Any]]:
    return [
        (PartitionId(topic.topic_id, each.partition_index), each)
        for topic in response.responses
        for each in topic.partitions
    ]
