"""Reads every log in the background, to find damage while another copy or a backup is sound.

A follower's log is otherwise never read until it leads. Damage in the only copy in sync is logged,
and the log stays in service: going offline would mend nothing, and withhold all that is sound.
"""

import asyncio
import logging

from floodmark.cluster.view import ClusterView
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import KafkaError
from floodmark.runtime.environment import Environment
from floodmark.runtime.tasks import paced
from floodmark.storage.errors import Damage, DamageFound
from floodmark.storage.log.reader import ReadRange

logger = logging.getLogger(__name__)

_FIRST_PASS_S = 2.0
_BETWEEN_PASSES_S = 3600.0
_CHUNK_BYTES = 256 << 10
#: Small batches and a busy disk make a chunk slow, and it may take only this share of the time.
_TIME_SHARE_MAX = 0.05


async def keep_scrubbing(
    environment: Environment, view: ClusterView, replicas: ReplicaManager
) -> None:
    await asyncio.sleep(_FIRST_PASS_S)
    while rate := view.settings.log_scrub_bytes_per_second:
        # From a new place each time, so that frequent restarts do not always miss the same logs.
        used = [partition async for partition in replicas.each_used()]
        first = environment.random.randrange(len(used) or 1)
        order = [partition.partition_id for partition in used[first:] + used[:first]]
        del used  # A pass can take days, and must not keep deleted partitions in memory.
        async for partition_id in paced(order, replicas.clock):
            if partition := replicas.local.get(partition_id):
                await _scrub(replicas, partition, rate)
        await asyncio.sleep(_BETWEEN_PASSES_S)


async def _scrub(replicas: ReplicaManager, partition: Partition, bytes_per_s: int) -> None:
    log, clock = partition.log, replicas.clock
    offset, end_offset = 0, log.log_end_offset
    while partition.is_online:
        offset = max(offset, log.log_start_offset)
        span = ReadRange(offset, min(end_offset, log.log_end_offset), _CHUNK_BYTES)
        started = clock.monotonic()
        try:
            read = await replicas.storage.reader.verify(log, span)
            records, offset = read.records, read.next_offset
        except DamageFound as found:
            _report(replicas, partition, found.damage)
            offset = log.segment_at(span.offset).end_offset
            continue
        except KafkaError:
            return
        if not records:
            return
        took_s = clock.monotonic() - started
        await asyncio.sleep(max(len(records) / bytes_per_s, took_s / _TIME_SHARE_MAX))


def _report(replicas: ReplicaManager, partition: Partition, damage: Damage) -> None:
    log = partition.log
    if any(node != replicas.node_id for node in partition.state.isr):
        log.note_damage(damage)  # It then copies from the leader.
        return
    log.note_latent_damage(damage)
    logger.error(
        "Partition %s has rotted in %s, and no other copy is in sync. It is served until a reader"
        " gets there. Restore a backup, or stop the broker and run `floodmark log repair`",
        partition,
        damage.describe(log.directory),
    )
