"""This broker's replica of one partition, and its changes of role. Kafka's `Partition`.

The invariant: a replica leads only while the metadata names this very process as the leader, its
log is intact, and no later epoch has written to that log.
"""

import asyncio
import functools
import zlib
from collections.abc import Hashable
from typing import Final, Protocol, cast

from floodmark.cluster.records import INTERNAL_TOPICS, PartitionState
from floodmark.config import TopicSettings
from floodmark.partition.append import AppendPath, Traffic
from floodmark.partition.leadership import Leadership
from floodmark.partition.throttling import WritePriority, is_listed
from floodmark.partition.waiters import Waiter
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records.compression import Compression
from floodmark.protocol.records.validation import AS_PRODUCED, BatchRules
from floodmark.protocol.schema import Buffer
from floodmark.runtime.environment import Environment
from floodmark.storage.log.log import Log, LogConfig
from floodmark.storage.log.reader import ReadRange
from floodmark.storage.log_manager import LogManager

_CODECS: Final[dict[str, int]] = {
    "producer": AS_PRODUCED,
    "uncompressed": Compression.NONE,
    "gzip": Compression.GZIP,
    "snappy": Compression.SNAPPY,
    "lz4": Compression.LZ4,
    "zstd": Compression.ZSTD,
}


class Manager(Protocol):
    """What a partition uses of the `ReplicaManager` that holds it."""

    node_id: int
    incarnation: int
    environment: Environment
    storage: LogManager
    write_priority: WritePriority
    traffic: dict[bytes, Traffic]

    def role_changed(self, partition: "Partition") -> None: ...

    def review(self, partition: "Partition") -> None: ...

    def start_ticking(self, partition: "Partition") -> None: ...


class Partition(AppendPath):
    """The whole replica: it appends by `AppendPath`, and adds its settings, role and health."""

    def __init__(
        self, manager: Manager, log: Log, state: PartitionState, settings: TopicSettings
    ) -> None:
        super().__init__(manager.environment, manager.write_priority, log, state)
        self._manager = manager
        self.partition_id = log.manifest.partition_id
        self.index = self.partition_id.partition
        self.topic_name = log.manifest.topic_name
        self.traffic = manager.traffic[self.partition_id.topic_id]
        self.is_internal = self.topic_name in INTERNAL_TOPICS
        #: Counts possible losses of data that the cluster has yet to be told of.
        self.unreported_losses = int(_may_have_lost_data(log))
        self.is_closed = False
        #: While a follower's log is being truncated, it neither follows nor leads.
        self.is_truncating = log.is_frozen
        #: While its coordinator reads it from the start, compaction keeps tombstones and markers.
        self.is_being_replayed = False
        #: Whether its leader's last answer showed that its log is a beginning of the leader's.
        self.is_following = False
        #: Whether consumers have read from it as a follower, in this epoch.
        self.has_readers = False
        #: How many times in a row its leadership has ended below the minimum ISR.
        self._failed_epochs = 0
        log.on_stored = self.advance_high_watermark
        log.on_damage = self._note_damage
        self.configure(settings)

    def __str__(self) -> str:
        return f"{self.topic_name}-{self.index}"

    @property
    def is_leader(self) -> bool:
        return self.leadership is not None

    @property
    def leader_epoch(self) -> int:
        return self.state.leader_epoch

    @property
    def high_watermark(self) -> int:
        return self.log.high_watermark

    @property
    def is_elected(self) -> bool:
        """Whether the store names this very process as the leader."""
        state, manager = self.state, self._manager
        return (state.leader, state.leader_incarnation) == (manager.node_id, manager.incarnation)

    @property
    def is_online(self) -> bool:
        is_suspect = self.unreported_losses or self.log.damage
        return not (self.is_closed or self.is_truncating or is_suspect)

    def is_in_sync_follower(self, current_leader_epoch: int) -> bool:
        """Whether consumers may read from it. All below its high watermark is committed."""
        is_in_sync = self.is_following and self._manager.node_id in self.state.isr
        is_in_epoch = current_leader_epoch < 0 or current_leader_epoch == self.state.leader_epoch
        return is_in_sync and is_in_epoch and self.is_online

    def follow(self, high_watermark: int) -> None:
        """The leader has answered a fetch, and found no divergence."""
        log = self.log
        self.is_following = True
        if log.high_watermark < (committed := min(high_watermark, log.log_end_offset)):
            log.high_watermark = committed
            if self.has_readers:
                self.wake_watchers()

    def stop_following(self) -> None:
        """Until the leader answers again, its consumers are sent back there."""
        self.is_following = False
        if self.has_readers:
            self.wake_watchers()

    def configure(self, settings: TopicSettings) -> None:
        self.settings = settings
        self.is_strict = settings.durability == "strict"
        self._is_compacted = settings.compacts
        self.rules = _batch_rules(settings, self.is_internal)
        own = self.index, self._manager.node_id
        self.throttles_leader = is_listed(settings.leader_replication_throttled_replicas, *own)
        self.throttles_follower = is_listed(settings.follower_replication_throttled_replicas, *own)
        self.log.configure(_log_config(settings, self.partition_id))

    def update(self, state: PartitionState) -> None:
        """Take the role that `state` gives, if the log allows it."""
        log, old, previous = self.log, self.leadership, self.state
        if old:  # Its bookmark covers `previous`, so a store that was rolled back never gets here.
            assert state.revision >= previous.revision, "the partition's revision went back"
            assert state.leader_epoch >= previous.leader_epoch, "the leader epoch went back"
        self.state = state
        leads = self.is_elected and state.leader_epoch >= log.epochs.latest_epoch and self.is_online
        if old and leads and old.epoch == state.leader_epoch:
            old.update(state)
        elif old or leads:
            if old:
                self._failed_epochs = 0 if old.has_min_isr else self._failed_epochs + 1
            self._make_leader() if leads else self._make_follower()
        self.advance_high_watermark()
        if len(state.isr) < state.min_isr <= len(previous.isr):
            self._manager.storage.remember_high_watermark(log)  # It may stand still over a restart.
        if self.leadership is not old:
            self.wake_watchers()
            self._manager.role_changed(self)
        elif self.has_readers:
            self.wake_watchers()  # It may have left the ISR.
        self.has_readers &= state.leader_epoch == previous.leader_epoch
        self._manager.review(self)

    def close(self) -> None:
        self.is_closed = True
        self.update(self.state)

    def note_fetch(self, node_id: int, incarnation: int, offset: int, start_offset: int) -> None:
        """A follower has stored everything below `offset`, and its log does not diverge."""
        leadership = self.check_leader()
        progress = leadership.progress.get(node_id)
        if progress is None or node_id == leadership.node_id:
            raise KafkaError(ErrorCode.NOT_LEADER_OR_FOLLOWER)
        progress.note_fetch(incarnation, offset, start_offset)
        progress.is_copying = progress.end_offset < self.log.purged_offset
        self.advance_high_watermark()
        if node_id not in self.state.isr:
            self._manager.review(self)

    def tick(self) -> bool:
        """A tenth of `replica.lag.time.max.ms` has passed. False if it needs no further tick."""
        leadership, log, state = self.leadership, self.log, self.state
        if leadership is None or len(state.replicas) == 1:
            return False
        is_full, end_offset = self._manager.storage.is_full, log.log_end_offset
        if is_full or log.high_watermark < end_offset or len(state.isr) < len(state.replicas):
            leadership.tick(end_offset, log.stored_end_offset, is_disk_full=is_full)
            self._manager.review(self)
            return True
        leadership.note_all_caught_up()
        return False

    def wake_watchers(self) -> None:
        for watcher in (*self.consumers, *self.followers):
            watcher.notify(urgent=True)

    def forget(self, waiter: Waiter) -> None:
        self._waiters.remove(waiter)
        self._local_waiters.remove(waiter)

    async def read(self, offset: int, bytes_max: int) -> Buffer:
        """For a coordinator that replays the log. It reads beyond the high watermark too."""
        self.check_leader()
        if not self.log.log_start_offset <= offset <= self.log.log_end_offset:
            raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)
        span = ReadRange(offset, self.log.log_end_offset, bytes_max)
        return (await self._manager.storage.reader.read(self.log, span)).records

    async def delete_records(self, offset: int, timeout_s: float) -> int:
        """Delete below `offset`, on every replica in sync, and return the lowest log start."""
        leadership, log, storage = self.check_leader(), self.log, self._manager.storage
        if self.is_internal:
            reason = "Internal topics keep their records."
            raise KafkaError(ErrorCode.INVALID_TOPIC_EXCEPTION, reason)
        if not self.settings.deletes:
            raise KafkaError(ErrorCode.POLICY_VIOLATION, "The topic's cleanup.policy lacks delete.")
        if offset == -1:
            offset = log.high_watermark
        if not 0 <= offset <= log.high_watermark:
            raise KafkaError(ErrorCode.OFFSET_OUT_OF_RANGE)
        if offset > log.log_start_offset:
            await storage.advance_log_start_offset(log, offset, "a client sent DeleteRecords")
            self.wake_watchers()
        deadline = self._clock.monotonic() + timeout_s
        while self.leadership is leadership:
            others = [n for n in self.state.isr if n != leadership.node_id]
            starts = [log.log_start_offset, *[leadership.progress[n].start_offset for n in others]]
            if min(starts) >= offset:
                return min(starts)
            if self._clock.monotonic() >= deadline:
                raise KafkaError(ErrorCode.REQUEST_TIMED_OUT)
            await asyncio.sleep(0.02)
        raise KafkaError(ErrorCode.NOT_LEADER_OR_FOLLOWER)

    def _start_ticking(self) -> None:
        self._manager.start_ticking(self)

    def _make_leader(self) -> None:
        """If it led already, its log is as it was, and what waits can commit in the new epoch."""
        log = self.log
        assert log.high_watermark <= log.log_end_offset, "a leader lacks committed records"
        log.accept_gaps()
        if self.leadership is None:
            self.late_requests.start_over(self._clock.monotonic())
        self.leadership = Leadership(self.state, log.log_end_offset, self._failed_epochs)

    def _make_follower(self) -> None:
        self.late_requests.start_over(self._clock.monotonic())
        self.leadership = None
        for waiter in self._waiters.take_all() + self._local_waiters.take_all():
            waiter.finish(ErrorCode.NOT_LEADER_OR_FOLLOWER)

    def _note_damage(self) -> None:
        self.unreported_losses += 1
        self.update(self.state)


def _batch_rules(settings: TopicSettings, is_internal: bool) -> BatchRules:
    rules = BatchRules(
        settings.max_message_bytes,
        settings.message_timestamp_type == "LogAppendTime",
        settings.message_timestamp_before_max_ms,
        settings.message_timestamp_after_max_ms,
        needs_keys=settings.compacts,
        needs_sequences=not is_internal,
        record_bytes_max=settings.max_decompressed_message_bytes,
        # Coordinators append on the event loop, which has no time for compression.
        codec=AS_PRODUCED if is_internal else int(_CODECS[settings.compression_type]),
        level=settings.compression_level,
    )
    return cast(BatchRules, _shared(rules))


def _log_config(settings: TopicSettings, partition_id: PartitionId) -> LogConfig:
    segment_ms = settings.segment_ms
    if jitter_ms := min(settings.segment_jitter_ms, segment_ms):
        # It follows from the partition, so that its replicas agree and a restart changes nothing.
        segment_ms -= (
            zlib.crc32(b"%d" % partition_id.partition, zlib.crc32(partition_id.topic_id))
            % jitter_ms
        )
    config = LogConfig(
        settings.durability == "strict",
        settings.segment_bytes,
        segment_ms,
        settings.index_interval_bytes,
        settings.flush_messages,
        settings.flush_ms,
    )
    return cast(LogConfig, _shared(config))


@functools.lru_cache(maxsize=256, typed=True)
def _shared(value: Hashable) -> Hashable:
    """An equal value that other partitions have, so that each need not hold its own."""
    return value


def _may_have_lost_data(log: Log) -> bool:
    return log.manifest.suspect or log.first_bad_offset is not None
