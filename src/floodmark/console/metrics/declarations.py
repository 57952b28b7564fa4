"""Every metric of a broker, and what it means. The names, types and labels are public.

No series is per partition. docs/reference/metrics.md is generated from this.
"""

from typing import Literal, NamedTuple, get_args

from floodmark.runtime.meters import ElectionKind, Limit, LoginMethod, QueueEvent

PREFIX = "floodmark_"


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    #: Without the `PREFIX`.
    name: str
    help: str
    labels: tuple[str, ...] = ()
    #: Of its one label, if they are fixed.
    values: tuple[str, ...] = ()


def _gauge(name: str, text: str, *labels: str, values: tuple[str, ...] = ()) -> Metric:
    return Metric("gauge", name, text, labels, values)


def _counter(name: str, text: str, *labels: str, values: tuple[str, ...] = ()) -> Metric:
    return Metric("counter", name, text, labels, values)


def _histogram(name: str, text: str, *labels: str, values: tuple[str, ...] = ()) -> Metric:
    return Metric("histogram", name, text, labels, values)


SAFETY = (
    _gauge(
        "cluster_brokers", "Brokers that have not been removed.", "state", values=("up", "down")
    ),
    _gauge("cluster_partitions", "Partitions, those of internal topics included."),
    _gauge("cluster_offline_partitions", "Partitions with no leader that is up."),
    _gauge(
        "cluster_under_min_isr_partitions",
        "Partitions with too few replicas in sync to take writes.",
    ),
    _gauge(
        "cluster_under_replicated_partitions",
        "Partitions with a replica out of sync, other than one that a move is adding.",
    ),
    _gauge("controller", "1 if this broker is the controller."),
    _gauge("replicas", "This broker's replicas.", "role", values=("leader", "follower")),
    _gauge("corrupt_replicas", "This broker's replicas with a damaged log, offline or not."),
    _counter(
        "elections_total",
        "Elections that this broker committed, other than a partition's first. The longest log wins"
        " when every replica may have lost data.",
        "kind",
        values=get_args(ElectionKind),
    ),
    _counter(
        "isr_changes_total",
        "ISR changes that this broker made.",
        "kind",
        values=("shrink", "expand"),
    ),
    _counter("metadata_store_errors_total", "Failed attempts to follow the metadata store."),
    _gauge("metadata_store_full", "1 while the metadata store is out of space."),
)
TRAFFIC = (
    _counter(
        "topic_produced_records_total",
        "Records appended as leader. Transaction markers count, and recognised retries do not.",
        "topic",
    ),
    _counter("topic_produced_bytes_total", "Bytes appended as leader, as compressed.", "topic"),
    _counter("topic_consumed_bytes_total", "Bytes of records sent to consumers.", "topic"),
    _counter("received_bytes_total", "Bytes of requests, from clients and brokers."),
    _counter("sent_bytes_total", "Bytes of replies, to clients and brokers."),
    _histogram(
        "request_duration_seconds",
        "From taking a request up to sending its reply. Produce includes the sync and replication;"
        " Fetch and JoinGroup include the wait that the client asked for.",
        "api",
    ),
    _gauge("connections", "Open Kafka connections that are past authentication."),
    _counter("refusals_total", "Refusals because of a limit.", "limit", values=get_args(Limit)),
    _counter(
        "failed_logins_total",
        "Failed logins and TLS handshakes.",
        "method",
        values=get_args(LoginMethod),
    ),
    _counter("denials_total", "Refusals because of the ACLs."),
    _gauge(
        "certificate_expiry_timestamp_seconds",
        "When a listener's certificate expires, or sooner one in its chain or its authority in the"
        " trust store. The console's listener is `http`.",
        "listener",
    ),
    _gauge(
        "jwks_failures",
        "Fetches of the OAuth provider's keys that have failed since the last good one.",
        "listener",
    ),
)
_CLIENT = "user", "client_id"
CLIENTS = (
    _counter("client_requests_total", "Requests that a client has sent.", *_CLIENT),
    _counter("client_received_bytes_total", "Bytes of those requests.", *_CLIENT),
    _counter("client_sent_bytes_total", "Bytes of the replies to them.", *_CLIENT),
    _counter(
        "client_throttle_seconds_total",
        "How long a client's connections were told to wait, all added up, for the quota `produce`,"
        " `fetch`, `request` or `controller_mutation`. A series begins with its first wait.",
        *_CLIENT,
        "quota",
    ),
    _counter(
        "connection_wait_seconds_total",
        "How long new connections have waited for a limit on their rate, all added up.",
    ),
)
GROUPS = (
    _gauge(
        "group_lag_records",
        "Records that a group or queue which this broker coordinates has yet to finish.",
        "group",
        "topic",
    ),
    _gauge(
        "group_deleted_records",
        "Records that were deleted before the group had read them. They are no part of its lag.",
        "group",
        "topic",
    ),
    _gauge("group_lags_omitted", "Pairs of group and topic whose lag is left out."),
)
_PAIR = "group", "topic"
QUEUES = (
    _gauge("queue_members", "The members of a queue that this broker coordinates.", "group"),
    _gauge("queue_waiting_records", "Jobs that wait for a member, or out their back-off.", *_PAIR),
    _gauge("queue_in_flight_records", "Jobs that a member holds.", *_PAIR),
    _gauge(
        "queue_redelivered_records",
        "Jobs that were delivered before, and wait or are in flight again.",
        *_PAIR,
    ),
    _gauge("queue_archiving_records", "Jobs that await their dead letter.", *_PAIR),
    _gauge(
        "queue_oldest_age_seconds",
        "The age of the oldest unfinished job by its timestamp, and 0 if there is none.",
        *_PAIR,
    ),
    _counter(
        "queue_records_total",
        "What became of jobs in the partitions that this broker leads. A lock has `expired`, and a"
        " job was `deleted` before it was finished.",
        "event",
        values=get_args(QueueEvent),
    ),
)
MACHINE = (
    _histogram(
        "sync_duration_seconds",
        "A write and sync of the journal, or a sync of one partition's segments.",
        "file",
        values=("journal", "segment"),
    ),
    _histogram("commit_round_entries", "Journal entries that shared a sync. A small batch is one."),
    _histogram("commit_round_bytes", "Bytes in one write to the journal."),
    _gauge("topic_size_bytes", "The size of the logs on this broker.", "topic"),
    _gauge("disk_size_bytes", "The size of the data directory's filesystem."),
    _gauge("disk_free_bytes", "What is free on the data directory's filesystem."),
    _gauge("disk_full", "1 while writes are refused for lack of space."),
    _gauge("unread_kept_bytes", "Data that this leader keeps past seven days for a group."),
    _counter(
        "unread_deleted_bytes_total",
        "Data that a group may have needed, deleted as a replica's disk was over 80% full.",
    ),
    _histogram(
        "event_loop_lag_seconds",
        "How late a 100 ms timer fires. It runs for ten minutes after each scrape.",
    ),
    _gauge("build_info", "Always 1.", "version"),
)
METRICS = (*SAFETY, *TRAFFIC, *CLIENTS, *GROUPS, *QUEUES, *MACHINE)
