"""The periodic work on all replicas: watching for lag, retention, and expiring idle producers."""

import asyncio

from floodmark.metadata.view import ClusterView
from floodmark.replication.leadership import TICKS_PER_LAG_MAX
from floodmark.replication.replica import Replica
from floodmark.replication.replicas import Replicas
from floodmark.storage.retention import new_start_offset

#: A full disk is not left to wait for the next regular check.
_FULL_DISK_INTERVAL_S = 5.0
_REPLICAS_AT_ONCE = 32


async def watch_lag(view: ClusterView, replicas: Replicas) -> None:
    while True:
        await asyncio.sleep(view.settings.replica_lag_time_max_ms / 1000 / TICKS_PER_LAG_MAX)
        for replica in replicas.local.values():
            replica.tick()


async def keep_house(view: ClusterView, replicas: Replicas) -> None:
    clock, storage = replicas.clock, replicas.storage
    interval_s = view.settings.log_retention_check_interval_ms / 1000
    due = clock.monotonic() + interval_s
    while True:
        await asyncio.sleep(min(interval_s, _FULL_DISK_INTERVAL_S))
        if clock.monotonic() + 0.01 < due and not storage.is_full:
            continue
        due = clock.monotonic() + interval_s
        everything = list(replicas.local.values())
        for start in range(0, len(everything), _REPLICAS_AT_ONCE):
            some = everything[start : start + _REPLICAS_AT_ONCE]
            await asyncio.gather(*(_tidy(view, replicas, replica) for replica in some))
        storage.forget_idle_indexes()


async def _tidy(view: ClusterView, replicas: Replicas, replica: Replica) -> None:
    log, settings = replica.log, replica.settings
    if not replica.is_fit:
        return
    now_ms = replicas.clock.wall_ms()
    log.producers.expire(now_ms - view.settings.producer_id_expiration_ms)
    # An internal topic's old records may be the only ones for their keys. A follower goes by its
    # leader's log start, so that a clock that is wrong on one broker deletes nothing.
    if replica.is_leader and settings.deletes and not replica.is_internal:
        offset = new_start_offset(log, settings.retention_ms, settings.retention_bytes, now_ms)
        if offset > log.start_offset:
            await replicas.storage.advance_start(log, offset)
            replica.wake_watchers()
