"""The read path of a fetch: which partitions have something to send, and reading that from memory.

A consumer reads up to the high watermark, or the last stable offset. A follower reads up to the
log's end, synced or not, so that its sync can overlap the leader's. A follower's offset counts as
progress only if its log does not diverge. A consumer that names its rack is sent to a follower
there, and reads what that one knows to be committed. Kafka's `ReplicaManager.readFromLog`.

All waiting is in `delayed_fetch.py`.
"""

import itertools
from typing import Final

from floodmark.partition.fetch.catch_up import CatchUpLimits
from floodmark.partition.fetch.sessions import CachedPartition, FetchSession
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.fetch_codec import UNKNOWN_HIGH_WATERMARK
from floodmark.protocol.messages.fetch import AbortedTransaction, EpochEndOffset, PartitionData
from floodmark.storage.log.epochs import NO_EPOCH
from floodmark.storage.log.log import Log
from floodmark.storage.log.reader import ReadRange, ReadResult

Answers = dict[CachedPartition, PartitionData]

#: No leader has this epoch. A follower with a damaged log claims it, to be told that it diverges.
UNMATCHED_EPOCH: Final = 2**31 - 1
#: A fetch gives way to other work after examining this many partitions, or reading for this long.
EXAMINED_AT_ONCE_MAX: Final = 2000
_READ_TURN_S: Final = 0.01


class PartitionRead:
    """One partition's read, between setting its limits and getting its records."""

    __slots__ = ("answer", "began", "cached", "is_done", "limits", "partition", "pause_s", "span")

    def __init__(self, cached: CachedPartition, partition: Partition, span: ReadRange) -> None:
        self.cached = cached
        self.partition = partition
        self.span = span
        self.answer = _answer(cached, partition.log)
        self.began = 0.0
        #: How long to give way to other work after it, if at all.
        self.pause_s: float | None = None
        self.is_done = False
        self.limits: CatchUpLimits | None = None


class ReadPath:
    """The part of a `DelayedFetch` that never waits."""

    def __init__(
        self, replicas: ReplicaManager, session: FetchSession, read_committed: bool
    ) -> None:
        self._replicas = replicas
        self._session = session
        self._follower = session.follower
        self._read_committed = read_committed
        self._is_due = False
        #: For a consumer with a rack: whether that is this broker's, and else the brokers in it.
        self._is_in_rack = False
        self._rack_nodes: tuple[int, ...] = ()
        #: Errors, divergences and redirections, which the fetcher should hear of at once.
        self._refusals: Answers = {}
        self._readable: dict[CachedPartition, Partition] = {}
        self._caught_up: dict[CachedPartition, Partition] = {}
        self._catch_up: CatchUpLimits | None = None
        #: These belong to the response that is being made. The next to be read comes last.
        self._unread: list[tuple[CachedPartition, Partition]] = []
        self._answers: Answers = {}
        self._size = self._size_max = 0
        self._is_cut_short = False

    def _examine(self) -> bool:
        """Sort the partitions that have changed into the refused, readable and caught up.

        Returns False if it has left some for another turn.
        """
        session, room = self._session, EXAMINED_AT_ONCE_MAX
        while len(session.pending) and room:
            pending = list(itertools.islice(session.pending, room))
            room -= len(pending)
            for cached in pending:
                del session.pending[cached]
                self._readable.pop(cached, None)
                self._caught_up.pop(cached, None)
                try:
                    self._classify(cached)
                except KafkaError as error:
                    self._refuse(cached, error.code)
        return not session.pending

    def _classify(self, cached: CachedPartition) -> None:
        wanted, follower, partition = cached.wanted, self._follower, cached.partition
        if partition is None or partition.is_closed:
            partition = self._replicas.named(cached.topic, wanted.partition)
        self._check_role(partition, wanted.current_leader_epoch)
        cached.watch(partition)
        log, offset, last_epoch = partition.log, wanted.fetch_offset, wanted.last_fetched_epoch
        start_offset = self._start_offset(log)
        if last_epoch >= 0 and offset >= start_offset:
            epoch, end_offset = log.epochs.end_offset_for(last_epoch, log.log_end_offset)
            if follower and _cannot_compare(partition, follower.node_id, offset):
                end_offset = 0
            # An empty log has no epoch to differ in, and must not let a damaged one into the ISR.
            is_damaged = follower is not None and last_epoch == UNMATCHED_EPOCH
            if epoch < last_epoch or end_offset < offset or is_damaged:
                # This is no progress, however high the offset.
                answer = self._refusals[cached] = _answer(cached, log)
                answer.diverging_epoch = EpochEndOffset(epoch, end_offset)
                return
        if not start_offset <= offset <= log.log_end_offset:
            raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)
        if follower:
            partition.note_fetch(
                follower.node_id, follower.incarnation, offset, wanted.log_start_offset
            )
            if cached.last_sent and cached.last_sent[1] != log.log_start_offset:
                self._is_due = True
            cached.awaits_high_watermark = wanted.high_watermark != UNKNOWN_HIGH_WATERMARK
            if cached.awaits_high_watermark and cached.last_sent:
                self._is_due |= cached.last_sent[0] != log.high_watermark
        elif self._rack_nodes:
            node_id = partition.check_leader().best_follower(self._rack_nodes, offset)
            if node_id >= 0:
                answer = self._refusals[cached] = _answer(cached, log)
                answer.preferred_read_replica = node_id
                return
        if offset < self._end_offset(log):
            self._readable[cached] = partition
        else:
            self._caught_up[cached] = partition
            if follower and cached.last_sent is None:
                self._is_due = True  # It serves no consumer until it has an answer.

    def _check_role(self, partition: Partition, epoch: int) -> None:
        if self._is_in_rack and partition.is_in_sync_follower(epoch):
            partition.has_readers = True
        else:
            partition.check_leader(epoch)

    def _refuse(self, cached: CachedPartition, code: ErrorCode) -> None:
        self._readable.pop(cached, None)
        answer = refusal(cached.wanted.partition, code)
        if self._follower and cached.partition and code == ErrorCode.OFFSET_OUT_OF_RANGE:
            answer = _answer(cached, cached.partition.log)  # It needs the range to recover.
            answer.error_code = code
        self._refusals[cached] = answer

    def _start_offset(self, log: Log) -> int:
        # The log may start within a batch, and a follower can only copy that batch whole.
        return log.segments[0].base_offset if self._follower else log.log_start_offset

    def _end_offset(self, log: Log) -> int:
        if self._follower:
            return log.log_end_offset
        return log.last_stable_offset if self._read_committed else log.high_watermark

    def _begin_response(self, bytes_max: int) -> None:
        self._unread = list(self._readable.items())
        self._unread.reverse()
        self._answers = {}
        self._size, self._size_max = 0, bytes_max
        self._is_cut_short = False
        self._catch_up = None

    def _read_cached(self) -> PartitionRead | None:
        """Read on from the page cache. Stop at a read that needs the disk, or a pause after it."""
        reader, clock = self._replicas.storage.reader, self._replicas.clock
        turn_end = clock.monotonic() + _READ_TURN_S
        while self._unread:
            cached, partition = self._unread.pop()
            try:
                if read := self._plan(cached, partition):
                    read.began = clock.monotonic()
                    if read.began > turn_end:
                        read.pause_s = 0.0
                    if found := reader.read_cached(partition.log, read.span):
                        self._take(read, found)
                    if read.pause_s is not None or not read.is_done:
                        return read
            except KafkaError as error:
                self._refuse(cached, error.code)
        return None

    def _plan(self, cached: CachedPartition, partition: Partition) -> PartitionRead | None:
        log, wanted, follower = partition.log, cached.wanted, self._follower
        room = min(wanted.partition_max_bytes, self._size_max - self._size)
        at_least_one, limits = not self._size, None
        if follower and follower.node_id not in partition.state.isr:
            limits = self._catch_up or CatchUpLimits(self._replicas, self._session, self._readable)
            self._catch_up = limits
            if (allowed := limits.allow(partition, room, at_least_one)) is None:
                return None
            room, at_least_one = allowed
        self._check_role(partition, wanted.current_leader_epoch)  # A read may have waited.
        if not self._start_offset(log) <= wanted.fetch_offset <= log.log_end_offset:
            raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)
        if room <= 0 and not at_least_one:
            self._answers[cached] = _answer(cached, log)
            return None
        span = ReadRange(wanted.fetch_offset, self._end_offset(log), room, at_least_one)
        read = PartitionRead(cached, partition, span)
        read.limits = limits
        return read

    def _take(self, read: PartitionRead, found: ReadResult) -> None:
        answer, span, size = read.answer, read.span, len(found.records)
        answer.records = found.records or b""  # An empty view keeps its buffer.
        if self._read_committed:
            log = read.partition.log
            answer.aborted_transactions = _aborted(log, span.offset, found.next_offset)
        elif size and self._follower:
            _describe_for_copy(read.partition, span.offset, answer)
        self._answers[read.cached], read.is_done = answer, True
        self._size += size
        is_cut_short = found.next_offset < span.end_offset
        self._is_cut_short |= is_cut_short
        if read.limits:
            read.limits.spend(size, span.bytes_max, is_cut_short)
        elif is_cut_short and not self._follower:
            pause_s = self._replicas.write_priority.pause_after_read_s(size, read.began)
            read.pause_s = pause_s or read.pause_s

    def _finish_response(self) -> Answers:
        """Only the partitions that have news, which all have that are new to the session."""
        read, self._answers = self._answers, {}
        for cached, partition in self._caught_up.items():
            log = partition.log
            if cached.last_sent != (log.high_watermark, log.log_start_offset):
                try:
                    # A read may have waited. A later epoch's high watermark is not of this log.
                    self._check_role(partition, cached.wanted.current_leader_epoch)
                    read[cached] = _answer(cached, log)
                except KafkaError as error:
                    self._refuse(cached, error.code)
        answers: Answers = {}
        for cached, answer in read.items():
            bounds = answer.high_watermark, answer.log_start_offset
            if answer.records:
                # To the back of the queue, so that a busy partition cannot starve the others.
                partition = self._readable[cached] = self._readable.pop(cached)
                if not self._follower:
                    partition.traffic.bytes_out += len(answer.records)
            if answer.records or cached.last_sent != bounds:
                cached.last_sent, answers[cached] = bounds, answer
        for cached, answer in self._refusals.items():
            cached.last_sent, answers[cached] = None, answer
        return answers


def refusal(index: int, code: ErrorCode) -> PartitionData:
    return PartitionData(index, code, -1, aborted_transactions=())


def _answer(cached: CachedPartition, log: Log) -> PartitionData:
    return PartitionData(
        cached.wanted.partition, 0, log.high_watermark, log.last_stable_offset, log.log_start_offset
    )


def _cannot_compare(partition: Partition, node_id: int, offset: int) -> bool:
    """A log that was started afresh knows no epoch below its start.

    A follower's records there may diverge, and so may what it remembers of their producers. Unless
    it is known to have all that is committed, it must start afresh too.
    """
    if not offset or partition.check_leader().is_electable(node_id):
        return False
    return partition.log.epochs.span_at(offset - 1)[0] == NO_EPOCH


def _aborted(log: Log, offset: int, end_offset: int) -> list[AbortedTransaction]:
    if offset < log.log_start_offset:  # Retention came during the read, and the list went with it.
        raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)
    found = log.aborted.overlapping(offset, end_offset)
    return [AbortedTransaction(aborted.producer_id, aborted.first_offset) for aborted in found]


def _describe_for_copy(partition: Partition, offset: int, answer: PartitionData) -> None:
    """What a follower must know of the records from `offset`, and cannot read in them."""
    log = partition.log
    segment = log.segment_at(offset)
    if offset < segment.base_offset:  # Retention came during the read.
        raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)
    answer.appended_ms = segment.appended_ms
    answer.begins_segment = offset == segment.base_offset
    if log.purged_offset:
        # A replica that was elected uncleanly in the middle of a copy knows of more than it has.
        has_up_to = max(log.high_watermark, partition.check_leader().start_offset)
        answer.purged_offset = min(log.purged_offset, has_up_to)
    if offset < log.thinned_offset:
        answer.thinned_offset = log.thinned_offset
        answer.thinned_epoch, _ = log.epochs.span_at(log.thinned_offset - 1)
