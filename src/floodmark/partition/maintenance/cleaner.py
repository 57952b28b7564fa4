"""Compacts this broker's logs, one at a time, on followers too. Kafka's `LogCleanerManager`."""

import asyncio
import logging
from collections.abc import Iterable

from floodmark.cluster.view import ClusterView
from floodmark.partition.leadership import Progress
from floodmark.partition.maintenance.steady_time import SteadyTime
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.tasks import paced
from floodmark.storage.compaction import cleanable
from floodmark.storage.compaction.cleanable import CompactionPolicy
from floodmark.storage.compaction.offset_map import BYTES_PER_KEY
from floodmark.storage.log.log import NEVER

logger = logging.getLogger(__name__)

#: A coordinator replays its whole partition before it serves, the open segment too.
_INTERNAL_ROLL_BYTES = 64 << 10
_STALLED_COPY_MS = 600_000

#: A partition, a leader epoch, a follower, and how far it has copied.
_Copy = tuple[PartitionId, int, int, int]


async def keep_compacting(view: ClusterView, replicas: ReplicaManager, time: SteadyTime) -> None:
    due: list[Partition] = []
    copies: dict[_Copy, int] = {}
    while True:
        backoff_s = view.settings.log_cleaner_backoff_ms / 1000
        await asyncio.sleep(0 if due else backoff_s)
        keys_max = view.settings.log_cleaner_dedupe_buffer_size // BYTES_PER_KEY
        due = [each async for each in replicas.each_used() if each.settings.compacts]
        copies = _give_up_stalled(due, copies, replicas.clock.elapsed_ms())
        # One that is written as fast as it is compacted would keep the others waiting for ever.
        next_look = replicas.clock.monotonic() + backoff_s
        while due := [
            each
            async for each in paced(due, replicas.clock)
            if await _compact(replicas, each, keys_max, time)
        ]:
            if replicas.clock.monotonic() >= next_look:
                break


async def _compact(
    replicas: ReplicaManager, partition: Partition, keys_max: int, time: SteadyTime
) -> bool:
    """Returns whether it got further, and so may get further still."""
    log, settings, now_ms = partition.log, partition.settings, replicas.clock.wall_ms()
    if not (partition.is_online and settings.compacts) or log.is_frozen:
        return False
    if not replicas.has_current_settings(partition):
        return False
    # A pass would read latent damage, and so take the only copy offline.
    if replicas.storage.is_full or log.latent_damage:
        return False
    policy = CompactionPolicy(
        time.stretched_ms(settings.delete_retention_ms),
        time.stretched_ms(settings.min_compaction_lag_ms),
        settings.max_compaction_lag_ms,
        settings.min_cleanable_dirty_ratio,
        keys_max,
        expires=settings.deletes and settings.retention_ms >= 0 and not partition.is_internal,
    )
    last = log.segments[-1]
    roll_bytes = max(_INTERNAL_ROLL_BYTES, log.size_bytes // 2) if partition.is_internal else NEVER
    if last.size >= roll_bytes or cleanable.is_overdue(last, policy, now_ms):
        log.roll()
    if not cleanable.is_due(log, policy, now_ms):
        return False
    offset = log.manifest.compacted_offset
    sizes = {segment: segment.size for segment in log.segments}
    if await replicas.storage.compact(log, policy, _purge_limit(partition)):
        end_offset = log.manifest.rewritten_offset
        before = sum(size for segment, size in sizes.items() if segment.end_offset <= end_offset)
        after = sum(segment.size for segment in log.segments if segment.end_offset <= end_offset)
        logger.log(
            logging.DEBUG if partition.is_internal or after == before else logging.INFO,
            "%s: compacted offsets %d to %d, as its cleanup.policy asks, from %d bytes to %d",
            *(partition, log.log_start_offset, end_offset - 1, before, after),
        )
    return log.manifest.compacted_offset > offset


def _give_up_stalled(
    partitions: list[Partition], since_ms: dict[_Copy, int], now_ms: int
) -> dict[_Copy, int]:
    """Stop keeping tombstones for a copy that stands still. Returns since when each one has."""
    copies = {}
    for partition in partitions:
        for node_id, follower in _followers(partition) if partition.log.purged_offset else ():
            if follower.is_copying:
                copy = partition.partition_id, partition.leader_epoch, node_id, follower.end_offset
                copies[copy] = since_ms.get(copy, now_ms)
                follower.is_copying = now_ms - copies[copy] < _STALLED_COPY_MS
    return copies


def _purge_limit(partition: Partition) -> int:
    """The offset from which a reader that is under way may still need tombstones and markers.

    A follower that has been away is not waited for. It copies the log afresh, and from then on
    nothing goes until it is through, or it would never finish.
    """
    if partition.is_being_replayed:
        return 0
    limit = NEVER
    for _, follower in _followers(partition):
        if follower.is_copying:
            return 0
        if follower.is_active:
            limit = min(limit, follower.end_offset)
    return limit


def _followers(partition: Partition) -> Iterable[tuple[int, Progress]]:
    """The leader is among them, but it is never active or copying, as it does not fetch."""
    return partition.leadership.progress.items() if partition.leadership else ()
