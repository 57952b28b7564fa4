"""Where each metric's value comes from. What cannot be known is left out, and never reads as 0."""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, get_args

from floodmark import __version__
from floodmark.admin.health import copies_wanted
from floodmark.admin.lag import GroupOffsets, Logs
from floodmark.cluster.stores.space import StoreSpace
from floodmark.cluster.view import ClusterView
from floodmark.console.lookups import Lookups
from floodmark.console.queues import count_jobs
from floodmark.partition.maintenance.retention import Retention
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.runtime.environment import Clock, Environment
from floodmark.runtime.meters import ClientMeters, Histogram, Meters, QueueEvent, QuotaKind
from floodmark.runtime.tasks import paced
from floodmark.server.network.listeners import Listeners
from floodmark.server.registry import APIS
from floodmark.storage.log_manager import LogManager

#: Any client can make groups, so their number says nothing of what the operator has planned for.
LAG_SERIES_MAX = 10_000
_LABEL_CHARACTERS_MAX = 200
_DIGEST = re.compile("~[0-9a-f]{16}$")

Value = float | Histogram
#: By a metric's name: its value, or pairs of its label (a tuple, if it has several) and a value.
Readings = dict[str, Value | Iterable[tuple[str | tuple[str, ...], Value]]]


class Measured(NamedTuple):
    """The parts of a broker that the metrics read."""

    node_id: int
    data_dir: str
    environment: Environment
    view: ClusterView
    store_space: StoreSpace
    storage: LogManager
    replicas: ReplicaManager
    retention: Retention
    listeners: Listeners
    count_connections: Callable[[], int]


async def read(parts: Measured, lookups: Lookups, loop_lag: Histogram) -> Readings:
    clock = parts.environment.clock
    return {
        **await _group_lag(lookups, clock),  # First, since it may wait for another broker.
        **await _cluster(parts.view, clock, parts.node_id),
        **await _replicas(parts.view, clock, parts.replicas),
        **_counted(parts.environment.meters),
        **await _clients(parts.environment.meters.clients, clock),
        **_storage(parts),
        **_security(parts.listeners),
        "connections": parts.count_connections(),
        "event_loop_lag_seconds": loop_lag,
        "build_info": [(__version__, 1)],
    }


async def _cluster(view: ClusterView, clock: Clock, node_id: int) -> Readings:
    image = view.image
    total = offline = under_replicated = under_min_isr = 0
    states = (state for topic in list(image.topics.values()) for state in image.states(topic))
    async for state in paced(states, clock):
        total += 1
        offline += state.leader not in image.brokers
        under_replicated += len(state.isr) < copies_wanted(state)
        under_min_isr += len(state.isr) < state.min_isr
    down = sum(node not in image.brokers for node in image.members)
    return {
        "cluster_brokers": [("up", len(image.brokers)), ("down", down)],
        "cluster_partitions": total,
        "cluster_offline_partitions": offline,
        "cluster_under_replicated_partitions": under_replicated,
        "cluster_under_min_isr_partitions": under_min_isr,
        "controller": image.controller is not None and image.controller.node_id == node_id,
        "metadata_store_errors_total": view.interruptions,
    }


async def _replicas(view: ClusterView, clock: Clock, manager: ReplicaManager) -> Readings:
    replicas = list(manager.local.values())
    sizes: Counter[str] = Counter()
    leaders = corrupt = 0
    async for replica in paced(replicas, clock):
        sizes[replica.topic_name] += replica.log.size_bytes
        leaders += replica.is_leader
        corrupt += bool(replica.log.damage or replica.log.latent_damage)
    topics = view.image.topics_by_id
    named = [(topics[key].name, total) for key, total in manager.traffic.items() if key in topics]
    return {
        "replicas": [("leader", leaders), ("follower", len(replicas) - leaders)],
        "corrupt_replicas": corrupt,
        "topic_produced_records_total": ((name, total.records_in) for name, total in named),
        "topic_produced_bytes_total": ((name, total.bytes_in) for name, total in named),
        "topic_consumed_bytes_total": ((name, total.bytes_out) for name, total in named),
        "topic_size_bytes": sizes.items(),
    }


async def _group_lag(lookups: Lookups, clock: Clock) -> Readings:
    groups, omitted = await lookups.own_group_offsets()
    logs = await lookups.logs(groups.values())
    #: A heap, with the pair that has lost least and has least to read on top.
    largest: list[tuple[int, int, str, str]] = []
    async for group_id, offsets in paced(groups.items(), clock):
        for topic, lag in logs.by_topic(offsets).items():
            if lag is not None:
                heapq.heappush(largest, (lag.deleted, lag.waiting, group_id, topic))
            if len(largest) > LAG_SERIES_MAX:
                heapq.heappop(largest)
                omitted += 1
            omitted += lag is None
    served = [(name, topic) for _, _, name, topic in sorted(largest, reverse=True)]
    return {
        "group_lag_records": (((_label(g), topic), waiting) for _, waiting, g, topic in largest),
        "group_deleted_records": (((_label(g), topic), lost) for lost, _, g, topic in largest),
        "group_lags_omitted": omitted,
        **await _queues(lookups, clock, groups, logs, served),
    }


async def _queues(
    lookups: Lookups,
    clock: Clock,
    groups: Mapping[str, GroupOffsets],
    logs: Logs,
    served: list[tuple[str, str]],
) -> Readings:
    """Of the pairs of group and topic whose lag is served, so that one bound holds for both."""
    queues = {name: groups[name] for name, _ in served if groups[name].queue}
    counted = await count_jobs(lookups, clock, queues, logs, lambda topic: True)
    rows = [
        ((_label(name), topic), counted[name].by_topic[topic])
        async for name, topic in paced(served, clock)
        if name in counted
    ]

    def series(field: str) -> Iterable[tuple[tuple[str, ...], Value]]:
        values = ((labels, getattr(jobs, field)) for labels, jobs in rows)
        return ((labels, value) for labels, value in values if value is not None)

    return {
        "queue_members": ((_label(n), g.queue.members) for n, g in queues.items() if g.queue),
        "queue_waiting_records": series("waiting"),
        "queue_in_flight_records": series("in_flight"),
        "queue_redelivered_records": series("redelivered"),
        "queue_archiving_records": series("archiving"),
        "queue_oldest_age_seconds": series("oldest_age_s"),
    }


def _counted(meters: Meters) -> Readings:
    seconds = sorted(meters.request_seconds.items())
    return {
        "request_duration_seconds": [(APIS[key].name, histogram) for key, histogram in seconds],
        "received_bytes_total": meters.received_bytes,
        "sent_bytes_total": meters.sent_bytes,
        "connection_wait_seconds_total": meters.connection_wait_seconds,
        "refusals_total": meters.refusals.items(),
        "failed_logins_total": meters.failed_logins.items(),
        "queue_records_total": [(e, meters.queue_records[e]) for e in get_args(QueueEvent)],
        "denials_total": meters.denials,
        "elections_total": meters.elections.items(),
        "isr_changes_total": [("shrink", meters.isr_shrinks), ("expand", meters.isr_expansions)],
        "sync_duration_seconds": [
            ("journal", meters.journal_sync_seconds),
            ("segment", meters.segment_sync_seconds),
        ],
        "commit_round_bytes": meters.round_bytes,
        "commit_round_entries": meters.round_entries,
    }


async def _clients(meters: ClientMeters, clock: Clock) -> Readings:
    counted = [meters.others, *meters.counted.values()]
    rows = [(tuple(map(_label, each.key)), each) async for each in paced(counted, clock)]
    return {
        "client_requests_total": ((labels, each.requests) for labels, each in rows),
        "client_received_bytes_total": ((labels, each.received_bytes) for labels, each in rows),
        "client_sent_bytes_total": ((labels, each.sent_bytes) for labels, each in rows),
        "client_throttle_seconds_total": (
            ((*labels, kind), seconds)
            for labels, each in rows
            for kind, seconds in zip(get_args(QuotaKind), each.throttle_seconds, strict=True)
            if seconds
        ),
    }


def _storage(parts: Measured) -> Readings:
    size, free = parts.environment.disk.space(parts.data_dir)
    return {
        "disk_size_bytes": size,
        "disk_free_bytes": free,
        "disk_full": parts.storage.is_full,
        "metadata_store_full": parts.store_space.remedy is not None,
        "unread_kept_bytes": sum(hold.size_bytes for hold in parts.retention.holds),
        "unread_deleted_bytes_total": parts.retention.sacrificed_bytes,
    }


def _security(listeners: Listeners) -> Readings:
    ends = [(name, tls.expires_at_s) for name, tls in listeners.certificates.items()]
    return {
        "certificate_expiry_timestamp_seconds": [(n, end) for n, end in ends if end is not None],
        "jwks_failures": [(name, keys.failures) for name, keys in listeners.key_sets.items()],
    }


def _label(name: str) -> str:
    """The name, or if it is too long or could steer a terminal, its start and a digest."""
    # A name that looks like such a label gets a digest too, or two groups could share a series.
    if len(name) <= _LABEL_CHARACTERS_MAX and name.isprintable() and not _DIGEST.search(name):
        return name
    start = "".join(c if c.isprintable() else "?" for c in name[:_LABEL_CHARACTERS_MAX])
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{start}~{digest[:16]}"
