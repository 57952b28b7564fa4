"""Deletes the old data of the partitions that this broker leads. Followers do as their leader has.

A retention that someone set is obeyed. Where no time was set, data past the default is kept until
every group that reads its topic is known to have read it, or a replica's disk is nearly full.
"""

import asyncio
import collections
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any

from floodmark.cluster.records import OFFSETS_TOPIC
from floodmark.cluster.view import ClusterView
from floodmark.config.layers import ConfigSource
from floodmark.partition.maintenance.reports import AskedTopic, Hold, Inquiry, Position, Report
from floodmark.partition.maintenance.steady_time import SteadyTime
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records import batches
from floodmark.runtime.tasks import paced
from floodmark.storage.errors import DamageFound
from floodmark.storage.log.log import NEVER
from floodmark.storage.log.reader import ReadRange
from floodmark.storage.log.retention import (
    deletion_cutoff_ms,
    end_of_segments_older_than,
    new_start_offset,
)
from floodmark.storage.log.segment import Segment
from floodmark.storage.space import CROWDED_PERCENT

logger = logging.getLogger(__name__)

#: Asks every broker, this one too. Gives the reports that came, by node id.
Gather = Callable[[Inquiry], Awaitable[Mapping[int, Report]]]

REMEDIES = (
    "Let the group catch up, or delete it with `floodmark groups delete`, or set retention.ms"
    " for the topic"
)

#: A disk that is full, or nearly so, is not left to wait for the next regular check.
_URGENT_INTERVAL_S = 5.0
_PARTITIONS_AT_ONCE = 32
_PEEK_BYTES = 256 << 10
_CLOCKS_APART_MS = 60_000


class Retention:
    def __init__(self, view: ClusterView, replicas: ReplicaManager) -> None:
        self._view = view
        self._replicas = replicas
        self.time = SteadyTime(replicas.clock)
        #: As of the last check, largest first.
        self.holds: list[Hold] = []
        #: Deleted for the sake of a disk, though a group may have needed them.
        self.sacrificed_bytes = 0
        self._held: collections.Counter[tuple[str, str | None]] = collections.Counter()
        #: Segments dated in the future, with the size and elapsed time at which each was found.
        self._misdated: dict[Segment, tuple[int, int]] = {}
        #: The lead of the other brokers' clocks over the elapsed time, when any last answered.
        self._lead_elsewhere_ms: int | None = None
        #: Unread data goes only if a second look, after all else has gone, still asks for it.
        self._is_second_look = self._wants_second_look = False

    async def run(self, gather: Gather) -> None:
        clock, storage = self._replicas.clock, self._replicas.storage
        interval_s = self._view.settings.log_retention_check_interval_ms / 1000
        due = clock.monotonic() + interval_s
        while True:
            await asyncio.sleep(min(interval_s, _URGENT_INTERVAL_S))
            self.time.watch()
            if clock.monotonic() + 0.01 >= due or storage.is_full or self._wants_second_look:
                due = clock.monotonic() + interval_s
                self._is_second_look, self._wants_second_look = self._wants_second_look, False
                await self._check(gather)

    async def keep_expiring_producers(self) -> None:
        while True:
            await asyncio.sleep(self._view.settings.log_retention_check_interval_ms / 1000)
            expiration_ms = self._view.settings.producer_id_expiration_ms
            seen_before_ms = self.time.now_ms(expiration_ms) - expiration_ms
            async for partition in self._replicas.each_used():
                if partition.is_online:
                    partition.log.producers.expire(seen_before_ms)
            await self._replicas.storage.forget_idle_indexes()

    async def relief_ms(self) -> int:
        """The time up to which this broker's disk needs unread data to go, or 0."""
        surplus = self._replicas.storage.surplus()
        if max(surplus) <= 0:
            return 0
        unlimited = self._with_no_time_set(
            [each async for each in self._replicas.each_used() if _expires(each)]
        )
        each = paced(unlimited, self._replicas.clock)
        expired = [(r.log, self._expired_offset(r)) async for r in each if self._has_expired(r)]
        return deletion_cutoff_ms(expired, surplus)

    async def _check(self, gather: Gather) -> None:
        due: list[Partition] = []
        too_large: list[Partition] = []
        misdated: dict[Segment, tuple[int, int]] = {}
        async for partition in self._replicas.each_used():
            if _may_delete(partition):
                self._note_misdated(partition, misdated)
                if _offset_by_size(partition) > partition.log.log_start_offset:
                    too_large.append(partition)
                elif self._has_expired(partition):
                    due.append(partition)
        self._misdated = misdated

        async def trim(partition: Partition) -> None:
            reason = f"the partition exceeds retention.bytes={partition.settings.retention_bytes}"
            await self._delete(partition, _offset_by_size(partition), reason)
            if self._has_expired(partition):
                due.append(partition)

        await _each(trim, too_large)
        self._held.clear()
        if due:
            asked = self._with_no_time_set(due)
            reports = await gather(_inquiry(asked))
            latest_ms = self._latest_time_elsewhere(reports)
            positions = self._positions(reports)
            unlimited = dict.fromkeys(self._with_no_time_set(due))  # A setting may have changed.
            by_age = [each for each in due if each not in unlimited]
            by_reading = [each for each in asked if each in unlimited]
            await _each(lambda p: self._delete_expired(p, latest_ms), by_age)
            await _each(lambda p: self._delete_read(p, latest_ms, positions, reports), by_reading)
        self._publish_holds()

    async def _delete_expired(self, partition: Partition, latest_ms: int) -> None:
        reason = f"they are older than retention.ms={partition.settings.retention_ms}"
        await self._delete(partition, self._expired_offset(partition, latest_ms), reason)

    async def _delete_read(
        self,
        partition: Partition,
        latest_ms: int,
        positions: Mapping[PartitionId, Position] | None,
        reports: Mapping[int, Report],
    ) -> None:
        log, generation = partition.log, partition.log.generation
        group_id, needed = None, 0 if positions is None else NEVER
        if positions and (position := positions.get(partition.partition_id)):
            group_id = position.group_id
            needed = await self._first_record(partition, position.offset)
        unneeded = min(needed, self._expired_offset(partition, latest_ms))
        reason = "they are over seven days old, and no group needs them"
        await self._delete(partition, end_of_segments_older_than(log, unneeded, NEVER), reason)
        if generation != log.generation or not _may_delete(partition):
            return
        expired = self._expired_offset(partition, latest_ms)
        cutoffs = ((reports[n].relief_ms, n) for n in partition.state.replicas if n in reports)
        time_ms, node_id = max(cutoffs, default=(0, 0))
        if (offset := end_of_segments_older_than(log, expired, time_ms)) > log.log_start_offset:
            if self._is_second_look:
                await self._delete_unread(partition, offset, group_id, node_id)
            else:
                self._wants_second_look = True
        if size := sum(segment.size for segment in log.segments if segment.end_offset <= expired):
            self._held[partition.topic_name, group_id] += size

    async def _delete_unread(
        self, partition: Partition, offset: int, group_id: str | None, node_id: int
    ) -> None:
        log = partition.log
        reason = f"the disk of broker {node_id} is over {CROWDED_PERCENT}% full"
        loss = f"group {group_id!r} has not read them"
        logger.error(
            "%s: offsets %d to %d are over seven days old and %s, so they go though %s",
            *(partition, log.log_start_offset, offset - 1, reason),
            "a group may need them" if group_id is None else loss,
        )
        self.sacrificed_bytes += sum(s.size for s in log.segments if s.end_offset <= offset)
        await self._delete(partition, offset, reason)

    async def _delete(self, partition: Partition, offset: int, reason: str) -> None:
        is_due = _may_delete(partition) and offset > partition.log.log_start_offset
        if is_due and self._replicas.has_current_settings(partition):
            await self._replicas.storage.advance_log_start_offset(partition.log, offset, reason)
            partition.wake_watchers()

    async def _first_record(self, partition: Partition, offset: int) -> int:
        """A group that has read everything may still stand before markers and aborted records."""
        log = partition.log
        offset = max(offset, log.log_start_offset)
        while offset < self._expired_offset(partition) and _may_delete(partition):
            span = ReadRange(offset, log.high_watermark, _PEEK_BYTES)
            try:
                records = (await self._replicas.storage.reader.verify(log, span)).records
            except (KafkaError, DamageFound):
                break
            for header, _ in batches.split(records):
                is_aborted = any(
                    aborted.producer_id == header.producer_id
                    for aborted in log.aborted.overlapping(header.base_offset, header.end_offset)
                )
                if header.record_count and not (header.attributes & batches.CONTROL or is_aborted):
                    return offset
                offset = header.end_offset
            if not records:
                break
            await asyncio.sleep(0)
        return offset

    def _expired_offset(self, partition: Partition, latest_ms: int = NEVER) -> int:
        retention_ms = partition.settings.retention_ms
        elapsed_ms = self._replicas.clock.elapsed_ms()
        now_ms = min(self.time.now_ms(retention_ms), latest_ms)
        misdated = {
            segment
            for segment in (partition.log.segments if self._misdated else ())
            if (found := self._misdated.get(segment))
            and found[0] == segment.size
            and elapsed_ms - found[1] > retention_ms
        }
        return new_start_offset(partition.log, retention_ms, -1, now_ms, misdated)

    def _has_expired(self, partition: Partition) -> bool:
        return self._expired_offset(partition) > partition.log.log_start_offset

    def _note_misdated(self, partition: Partition, found: dict[Segment, tuple[int, int]]) -> None:
        """A segment dated in the future would stay until then, and so would all after it."""
        clock = self._replicas.clock
        now_ms = clock.wall_ms()
        for segment in partition.log.segments:
            if segment.appended_ms > now_ms:
                size, since_ms = self._misdated.get(segment, (-1, 0))
                since_ms = since_ms if size == segment.size else clock.elapsed_ms()
                found[segment] = segment.size, since_ms

    def _with_no_time_set(self, partitions: Iterable[Partition]) -> list[Partition]:
        view = self._view
        defaults = view.static.describe_topic({}, *view.overrides())
        if any(d.name == "retention.ms" and d.source != ConfigSource.DEFAULT for d in defaults):
            return []
        return [
            partition
            for partition in partitions
            if (topic := view.image.topics_by_id.get(partition.partition_id.topic_id))
            and "retention.ms" not in topic.settings
        ]

    def _latest_time_elsewhere(self, reports: Mapping[int, Report]) -> int:
        """A clock that was ahead from the start shows no jump. Only another broker's reveals it.

        Their times are remembered while they are away, or their restart would let this one delete.
        """
        elapsed_ms = self._replicas.clock.elapsed_ms()
        others = [report.wall_ms for node, report in reports.items() if node != self._view.node_id]
        if others:
            self._lead_elsewhere_ms = max(others) - elapsed_ms
        if self._lead_elsewhere_ms is None:
            return NEVER
        latest_ms = elapsed_ms + self._lead_elsewhere_ms
        if (lead_ms := self._replicas.clock.wall_ms() - latest_ms) > _CLOCKS_APART_MS:
            message = "This broker's clock is %d s ahead of all others. Retention goes by theirs"
            logger.warning(message, lead_ms // 1000)
        return latest_ms

    def _positions(self, reports: Mapping[int, Report]) -> dict[PartitionId, Position] | None:
        """The lowest in each partition that has any, or None unless every group was counted."""
        image = self._view.image
        counted: dict[int, int] = {}
        for shard in (shard for report in reports.values() for shard in report.shards):
            counted[shard.partition] = max(shard.leader_epoch, counted.get(shard.partition, -1))
        topic = image.topics.get(OFFSETS_TOPIC)
        for index in range(len(topic.assignment)) if topic else ():
            state = topic and image.partitions.get(PartitionId(topic.topic_id, index))
            if not state or counted.get(index, -1) < state.leader_epoch:
                return None
        positions = (position for report in reports.values() for position in report.positions)
        lowest_last = sorted(positions, key=lambda position: -position.offset)
        return {PartitionId(p.topic_id, p.partition): p for p in lowest_last}

    def _publish_holds(self) -> None:
        known = {(hold.topic_name, hold.group_id) for hold in self.holds}
        self.holds = [Hold(*key, size) for key, size in self._held.most_common()]
        for topic_name, group_id in (key for key in self._held if key not in known):
            cause = f"group {group_id!r} has not read it. {REMEDIES}"
            if group_id is None:
                cause = "a group coordinator is offline or does not tell what its groups have read"
            logger.warning("Keeping data of %s for over seven days, as %s", topic_name, cause)


def _expires(partition: Partition) -> bool:
    # An internal topic's old records may be the only ones for their keys.
    return partition.settings.deletes and not partition.is_internal


def _may_delete(partition: Partition) -> bool:
    return partition.is_leader and partition.is_online and _expires(partition)


def _offset_by_size(partition: Partition) -> int:
    return new_start_offset(partition.log, -1, partition.settings.retention_bytes, 0)


def _inquiry(partitions: Iterable[Partition]) -> Inquiry:
    topics: dict[tuple[str, bytes], list[int]] = {}
    for partition in partitions:
        key = partition.topic_name, partition.partition_id.topic_id
        topics.setdefault(key, []).append(partition.index)
    return Inquiry([AskedTopic(*key, indexes) for key, indexes in topics.items()])


async def _each(
    work: Callable[[Partition], Coroutine[Any, Any, None]], partitions: Sequence[Partition]
) -> None:
    for start in range(0, len(partitions), _PARTITIONS_AT_ONCE):
        await asyncio.gather(*map(work, partitions[start : start + _PARTITIONS_AT_ONCE]))
