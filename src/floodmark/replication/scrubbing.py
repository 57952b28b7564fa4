"""Reads replicated logs through in the background, to find rot while another copy is sound.

A follower's log is otherwise never read until it leads. A log with no other copy in sync is left
alone: finding rot there would only take it offline.
"""

import asyncio

from floodmark.metadata.view import ClusterView
from floodmark.protocol.errors import KafkaError
from floodmark.replication.replica import Replica
from floodmark.replication.replicas import Replicas
from floodmark.runtime.environment import Environment
from floodmark.storage.reading import Span

_FIRST_PASS_S = 2.0
_BETWEEN_PASSES_S = 3600.0
_CHUNK_BYTES = 256 << 10
#: Small batches and a busy disk make a chunk slow, and it may take only this share of the time.
_TIME_SHARE_MAX = 0.05


async def keep_scrubbing(environment: Environment, view: ClusterView, replicas: Replicas) -> None:
    await asyncio.sleep(_FIRST_PASS_S)
    while rate := view.settings.log_scrub_bytes_per_second:
        # In a new order each time, so that frequent restarts do not always miss the same logs.
        order = list(replicas.local.values())
        environment.random.shuffle(order)
        for replica in order:
            await _scrub(replicas, replica, rate)
        await asyncio.sleep(_BETWEEN_PASSES_S)


async def _scrub(replicas: Replicas, replica: Replica, bytes_per_s: int) -> None:
    """The read itself reports any damage, and the replica then copies from its leader."""
    log, clock = replica.log, replicas.clock
    offset, end_offset = 0, log.end_offset
    while replica.is_fit and any(node != replicas.node_id for node in replica.state.isr):
        span = Span(max(offset, log.start_offset), min(end_offset, log.end_offset), _CHUNK_BYTES)
        started = clock.monotonic()
        try:
            records, offset = await replicas.storage.reads.read(log, span)
        except KafkaError:
            return
        if not records:
            return
        took_s = clock.monotonic() - started
        await asyncio.sleep(max(len(records) / bytes_per_s, took_s / _TIME_SHARE_MAX))
