"""One Fetch request: waits for enough records, for memory and for the disk. Kafka's `DelayedFetch`.

The invariant: a consumer is told to change its position only by a leader that has proved, since the
request arrived, that it still leads.
"""

import asyncio
from typing import Final, Protocol

from floodmark.partition.fetch.read import EXAMINED_AT_ONCE_MAX, Answers, ReadPath, refusal
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.fetch.sessions import CachedPartition, FetchSession
from floodmark.partition.replica_manager import ReplicaManager, TopicKey
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.fetch import (
    FetchableTopicResponse,
    FetchRequest,
    FetchResponse,
    PartitionData,
)

READ_COMMITTED: Final = 1

_PAUSE_MIN_S: Final = 0.005


class Room(Protocol):
    """The memory for replies, which all who fetch share."""

    is_full: bool

    @property
    def room(self) -> int: ...

    async def wait_for_room(self, connection: int) -> None: ...


class Reader(Protocol):
    """The connection that a fetch came on."""

    number: int

    @property
    def replies(self) -> Room: ...

    @property
    def is_ending(self) -> bool: ...

    def hold_for_reply(self, size: int) -> None: ...


class DelayedFetch(ReadPath):
    def __init__(
        self,
        replicas: ReplicaManager,
        session: FetchSession,
        request: FetchRequest,
        bytes_max: int,
        reader: Reader | None,
    ) -> None:
        read_committed = request.isolation_level == READ_COMMITTED and not session.follower
        super().__init__(replicas, session, read_committed)
        self._reader = reader
        self._wait_max_s = request.max_wait_ms / 1000
        self._bytes_max = min(request.max_bytes, bytes_max)
        self._bytes_min = min(request.min_bytes, self._bytes_max)
        self._is_due = self._wait_max_s <= 0 or self._bytes_min <= 0 or not session.partitions
        self._denied: Answers = {}
        self._is_full = request.session_epoch <= 0
        self._lists_aborts = request.isolation_level == READ_COMMITTED
        #: The response's answers that hold an error, for the caller to explain.
        self.refused: list[tuple[TopicKey, PartitionData]] = []
        if session.copy_pace:
            session.copy_pace.end_step()

    def hurry(self) -> None:
        self._is_due = True
        self._session.woken.set()

    def use_rack(self, is_here: bool, nodes: tuple[int, ...]) -> None:
        """Take the `RackView` of a consumer."""
        session = self._session
        if session.is_in_rack and not is_here:
            session.pending.update(dict.fromkeys(session.partitions.values()))
        self._is_in_rack = session.is_in_rack = is_here
        self._rack_nodes = nodes

    def deny(self, cached: CachedPartition, code: ErrorCode) -> None:
        """Answer a partition with an error, so that it neither wakes this fetch nor fills it."""
        cached.watch(None)
        cached.last_sent = None
        self._session.pending.pop(cached, None)
        self._denied[cached] = refusal(cached.wanted.partition, code)
        if len(self._denied) == len(self._session.partitions):
            self.hurry()

    async def answer(self, read_index: ReadIndex) -> FetchResponse:
        """It begins with no task, and gets one only if it waits: see `TaskScope.start`."""
        session = self._session
        try:
            answers = await self._wait_and_read()
            if not self._follower and (self._refusals or read_index.doubted):
                await self._retract_if_replaced(read_index, answers)
            answers.update(self._denied)
            return self._respond(answers)
        finally:
            if session.session_id:
                # The next fetch looks at these again. A write does not make one jump the queue.
                unfinished = {c: None for c in (*self._refusals, *self._readable) if c.is_wanted}
                session.pending = unfinished | session.pending
                for cached in self._denied:
                    if cached.is_wanted:
                        session.pending[cached] = None
            else:
                session.close()
                # They refer back to it, and would be left to the cycle collector.
                session.partitions, session.pending = {}, {}

    async def _wait_and_read(self) -> Answers:
        session, reader, clock = self._session, self._reader, self._replicas.clock
        deadline = clock.monotonic() + self._wait_max_s
        # Enough to examine each partition, and a bound for a session in which they keep changing.
        turns_left = 2 * len(session.partitions) // EXAMINED_AT_ONCE_MAX + 1
        while not session.is_closed:
            session.woken.clear()
            if not self._examine():
                if (turns_left := turns_left - 1) >= 0:
                    await asyncio.sleep(0)
                continue
            is_due = self._is_due or bool(self._refusals or session.listeners)
            if is_due or self._may_be_enough():
                if self._readable and reader and reader.replies.is_full:
                    await reader.replies.wait_for_room(reader.number)
                    continue
                if await self._read() or is_due:
                    return self._finish_response()
                self._answers = {}
                self._hold(0)
            left_s = deadline - clock.monotonic()
            pause_s = self._held_back_s()
            if pause_s is not None and pause_s < left_s:
                await session.woken.wait(pause_s)
            elif not await session.woken.wait(left_s):
                self._is_due = True
        raise KafkaError(ErrorCode.FETCH_SESSION_ID_NOT_FOUND)

    def _respond(self, answers: Answers) -> FetchResponse:
        topics: list[FetchableTopicResponse] = []
        partitions: list[PartitionData] = []
        previous: TopicKey | None = None
        # Clients match a full response to their request by its order.
        for cached in list(self._session.partitions.values() if self._is_full else answers):
            if (answer := answers.get(cached)) is None:
                continue
            if cached.topic != previous:
                previous, partitions = cached.topic, []
                if isinstance(previous, str):
                    topics.append(FetchableTopicResponse(topic=previous, partitions=partitions))
                else:
                    topics.append(FetchableTopicResponse(topic_id=previous, partitions=partitions))
            if answer.error_code:
                self.refused.append((cached.topic, answer))
            elif not self._lists_aborts:
                answer.aborted_transactions = None
            partitions.append(answer)
        return FetchResponse(0, 0, self._session.session_id, topics)

    def _may_be_enough(self) -> bool:
        if self._bytes_min == 1:
            return bool(self._readable)
        available = 0
        for cached, partition in self._readable.items():
            log, offset = partition.log, cached.wanted.fetch_offset
            segment = log.segment_at(offset)
            if segment.index is None or segment is not log.segments[-1]:
                return True
            available += segment.size - segment.index.before(offset - segment.base_offset)[1]
        return available >= self._bytes_min

    async def _read(self) -> bool:
        """Read all that is readable, and say whether that is enough to answer with."""
        reader, storage = self._reader, self._replicas.storage
        bytes_max = min(self._bytes_max, reader.replies.room) if reader else self._bytes_max
        self._begin_response(bytes_max)
        while read := self._read_cached():
            if not read.is_done:
                self._hold(self._size + max(read.span.bytes_max, 0))
                try:
                    self._take(read, await storage.reader.read(read.partition.log, read.span))
                except KafkaError as error:
                    self._refuse(read.cached, error.code)
            if read.pause_s is not None:
                self._hold(self._size)
                await asyncio.sleep(read.pause_s)
        self._hold(self._size)
        is_enough = self._is_cut_short or self._size >= min(self._bytes_min, bytes_max)
        return is_enough or bool(self._refusals)

    def _hold(self, size: int) -> None:
        if self._reader:
            self._reader.hold_for_reply(size)

    def _held_back_s(self) -> float | None:
        """How soon to look again at records that wait only for a pause or the throttle, if any."""
        if self._catch_up and self._catch_up.has_skipped_move and (pace := self._session.copy_pace):
            return max(pace.pause_left_s(), _PAUSE_MIN_S)
        for partition in self._readable.values():
            is_behind = self._follower and self._follower.node_id not in partition.state.isr
            if is_behind and partition.throttles_leader:
                return max(self._replicas.throttle.wait_s(), _PAUSE_MIN_S)
        return None

    async def _retract_if_replaced(self, read_index: ReadIndex, answers: Answers) -> None:
        """A leader that has been replaced must neither move a consumer, nor leave it waiting.

        A follower proves nothing, so it leaves every move to the leader.
        """
        moved = [
            cached
            for cached, answer in answers.items()
            if answer.error_code == ErrorCode.OFFSET_OUT_OF_RANGE or answer.diverging_epoch
        ]
        unproven = await read_index.unproven([c.partition for c in moved if c.partition])
        retracted = [cached for cached in moved if cached.partition in unproven]
        if read_index.doubted:
            for cached in self._session.partitions.values():
                has_records = cached in answers and answers[cached].records
                if cached.partition in read_index.doubted and not has_records:
                    retracted.append(cached)
        for cached in retracted:
            answers[cached] = refusal(cached.wanted.partition, ErrorCode.NOT_LEADER_OR_FOLLOWER)
            cached.last_sent = None
            self._session.pending[cached] = None
