"""The settings of a broker: its own, and the defaults that it gives to topics and groups.

`BrokerSettings` is Kafka's `KafkaConfig`. A field is the setting of the same name, with dots.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from floodmark.config.access import AccessSettings
from floodmark.config.declaration import (
    DAY_MS,
    HOUR_MS,
    LONG_MAX,
    MIB,
    MINUTE_MS,
    ConfigType,
    declare,
    declare_int,
    declare_list,
    declare_long,
    declare_password,
    declared_in,
    split_list,
)
from floodmark.config.group import GROUP_SETTINGS, bound_names
from floodmark.config.syntax import Endpoint, parse_endpoint, parse_listeners
from floodmark.config.topic import TOPIC_SETTINGS

RACK_AWARE_SELECTOR = "org.apache.kafka.common.replica.RackAwareReplicaSelector"

_SESSION = "consumer.session.timeout.ms"
_HEARTBEAT = "consumer.heartbeat.interval.ms"
_ASSIGNMENT = "consumer.assignment.interval.ms"
_SHARE_SESSION = "share.session.timeout.ms"
_SHARE_HEARTBEAT = "share.heartbeat.interval.ms"
_SHARE_ASSIGNMENT = "share.assignment.interval.ms"
_LOCK = "share.record.lock.duration.ms"
_DELIVERIES = "share.delivery.count.limit"
_LOCKS = "share.partition.max.record.locks"


NO_CONNECTION_RATE = 2**31 - 1


def _rate(verb: str) -> Any:
    doc = f"The most that this broker {verb} throttled replicas while they are out of sync."
    return declare_long(LONG_MAX, doc, unit="bytes a second", dynamic=True)


def _bound(default: int, end: str, name: str, **limits: Any) -> Any:
    doc = f"The {end} `{name}` that a group may have."
    limits.setdefault("minimum", GROUP_SETTINGS[name].minimum)
    return declare_int(default, doc, **limits)


def _check_one_directory(text: str) -> None:
    if len(split_list(text)) != 1:
        raise ValueError("name exactly one directory; to use several disks, run a broker on each")


def _parse_http_listener(text: str) -> Endpoint | None:
    return None if text.lower() == "off" else parse_endpoint(text)


@dataclass(frozen=True, slots=True, repr=False)  # A repr would show passwords.
class BrokerSettings(AccessSettings):
    node_id: int = declare_int(
        1, "This broker's number, unique in its cluster.", minimum=0, aliases={"broker.id": 1}
    )
    broker_rack: str | None = declare(None, "The rack or zone that this broker reports to clients.")
    log_dirs: str = declare_list(
        "./floodmark-data",
        "The data directory; there is exactly one.",
        check=_check_one_directory,
        aliases={"log.dir": 1},
    )
    listeners: str = declare_list(
        "PLAINTEXT://localhost:9092",
        "Where the broker listens for Kafka clients, as `NAME://HOST:PORT,...`; an empty host "
        "means every interface, and port 0 any free port.",
        check=parse_listeners,
    )
    advertised_listeners: str | None = declare_list(
        None,
        "The addresses that clients are told to connect to, where they differ from `listeners`.",
        check=parse_listeners,
    )
    metadata_store: str = declare(
        "",
        "The URL of the cluster's metadata store: `sqlite:///PATH`, "
        "`etcd://[USER[:PASSWORD]@]HOST:PORT[,HOST:PORT...][/PREFIX]` with `etcds://` for TLS, "
        "or `zookeeper://[USER[:PASSWORD]@]HOST:PORT[,HOST:PORT...][/PATH]`; "
        "empty means SQLite in the data directory.",
    )
    metadata_store_ca_file: str | None = declare(
        None, "A PEM file of the authorities that vouch for etcd; unset, those of the system."
    )
    metadata_store_certificate_file: str | None = declare(
        None, "A PEM file of the certificate that this broker shows to etcd."
    )
    metadata_store_key_file: str | None = declare(
        None,
        "A PEM file of that certificate's unencrypted key; unset, the certificate's file has it.",
    )
    metadata_store_user: str | None = declare(
        None, "The user to log in to the store as, unless the URL names one."
    )
    metadata_store_password: str | None = declare_password(
        "That user's password, unless the URL has one; it is never shown."
    )
    http_listener: str = declare(
        "localhost:9080", "HOST:PORT for the HTTP routes, or off.", check=_parse_http_listener
    )
    http_tls: bool = declare(
        False,
        "Whether the HTTP routes use TLS, with the certificate of the `ssl.keystore` settings.",
    )
    http_allowed_hosts: str = declare_list(
        "", "Further host names by which browsers may reach the console."
    )
    log_format: Literal["plain", "json"] = declare("plain", "How the broker writes its log.")
    journal_bytes: int = declare_long(
        128 * MIB,
        "The disk space for the journal; writes wait for a checkpoint when it is full.",
        minimum=4 * MIB,
    )
    log_flush_offset_checkpoint_interval_ms: int = declare_int(
        MINUTE_MS, "How often segments are synced and the journal is freed, unless it fills sooner."
    )
    log_retention_check_interval_ms: int = declare_long(
        5 * MINUTE_MS, "How often segments are checked against retention."
    )
    log_cleaner_backoff_ms: int = declare_long(
        15_000, "How long compaction rests when no partition is due."
    )
    log_cleaner_dedupe_buffer_size: int = declare_int(
        32 * MIB,
        "The most memory that compaction takes to track keys, at 32 bytes a key. With more new"
        " keys than that, a partition takes several passes.",
        minimum=1024,
        unit="bytes",
    )
    log_scrub_bytes_per_second: int = declare_long(
        4 * MIB,
        "How fast logs are read through to find rot, after a start and then an hour"
        " after each pass. 0 turns it off.",
        unit="bytes a second",
        minimum=0,
    )
    auto_create_topics_enable: bool = declare(
        True, "Whether a client may create a topic just by asking about it."
    )
    delete_topic_enable: bool = declare(True, "Whether topics can be deleted.")
    num_partitions: int = declare_int(
        1, "The partitions of a topic that is created without a count."
    )
    default_replication_factor: int | None = declare_int(
        None,
        "The replicas of a topic that is created without a count; unset, the kind of metadata "
        "store decides, with 3 on etcd and 1 on the embedded one.",
    )
    offsets_topic_replication_factor: int | None = declare_int(
        None,
        "The replicas of the topic of committed offsets; unset, default.replication.factor.",
        type=ConfigType.SHORT,
    )
    offsets_topic_num_partitions: int = declare_int(
        50, "The partitions that the topic of committed offsets is created with."
    )
    offsets_topic_segment_bytes: int = declare_int(
        100 * MIB, "The segment size of the topic of committed offsets.", minimum=1024
    )
    offsets_retention_minutes: int | None = declare_int(
        None, "How long a group's committed offsets outlive its last member; unset, they stay."
    )
    offsets_retention_check_interval_ms: int = declare_long(
        10 * MINUTE_MS, "How often committed offsets are checked for expiry."
    )
    offsets_commit_timeout_ms: int = declare_int(
        5000, "How long a request to a group or transaction coordinator waits for its write."
    )
    offset_metadata_max_bytes: int = declare_int(
        4096, "The longest note that a consumer may store with an offset.", minimum=0
    )
    group_initial_rebalance_delay_ms: int = declare_int(
        0, "How long an empty group waits for more members after the first joins.", minimum=0
    )
    group_min_session_timeout_ms: int = declare_int(
        6000, "The shortest session timeout that a group member may ask for.", minimum=0
    )
    group_max_session_timeout_ms: int = declare_int(
        30 * MINUTE_MS, "The longest session timeout that a group member may ask for."
    )
    group_consumer_min_session_timeout_ms: int = _bound(45_000, "least", _SESSION)
    group_consumer_max_session_timeout_ms: int = _bound(60_000, "greatest", _SESSION)
    group_consumer_min_heartbeat_interval_ms: int = _bound(5000, "least", _HEARTBEAT)
    group_consumer_max_heartbeat_interval_ms: int = _bound(15_000, "greatest", _HEARTBEAT)
    group_consumer_min_assignment_interval_ms: int = _bound(0, "least", _ASSIGNMENT)
    group_consumer_max_assignment_interval_ms: int = _bound(15_000, "greatest", _ASSIGNMENT)
    group_consumer_assignors: str = declare_list(
        "uniform,range",
        "The assignors that members may ask for under `group.protocol=consumer`; the first is"
        " the default.",
        choices=("uniform", "range"),
    )
    group_consumer_migration_policy: Literal[
        "bidirectional", "upgrade", "downgrade", "disabled"
    ] = declare(
        "bidirectional",
        "Whether a group with members may move from the classic protocol to the consumer"
        " protocol (upgrade), back (downgrade), both ways, or neither.",
    )
    group_share_min_session_timeout_ms: int = _bound(45_000, "least", _SHARE_SESSION)
    group_share_max_session_timeout_ms: int = _bound(60_000, "greatest", _SHARE_SESSION)
    group_share_min_heartbeat_interval_ms: int = _bound(5000, "least", _SHARE_HEARTBEAT)
    group_share_max_heartbeat_interval_ms: int = _bound(15_000, "greatest", _SHARE_HEARTBEAT)
    group_share_min_assignment_interval_ms: int = _bound(0, "least", _SHARE_ASSIGNMENT)
    group_share_max_assignment_interval_ms: int = _bound(15_000, "greatest", _SHARE_ASSIGNMENT)
    group_share_min_record_lock_duration_ms: int = _bound(15_000, "least", _LOCK, maximum=30_000)
    group_share_max_record_lock_duration_ms: int = _bound(
        60_000, "greatest", _LOCK, minimum=30_000, maximum=HOUR_MS
    )
    group_share_min_delivery_count_limit: int = _bound(2, "least", _DELIVERIES, maximum=5)
    group_share_max_delivery_count_limit: int = _bound(
        10, "greatest", _DELIVERIES, minimum=5, maximum=25
    )
    group_share_min_partition_max_record_locks: int = _bound(100, "least", _LOCKS, maximum=2000)
    group_share_max_partition_max_record_locks: int = _bound(
        4000, "greatest", _LOCKS, minimum=2000, maximum=10_000
    )
    group_share_max_size: int = declare_int(
        200, "The most members of one share group.", maximum=1000
    )
    group_share_max_share_sessions: int = declare_int(
        2000, "The most members of share groups that may fetch from this broker at a time."
    )
    errors_deadletterqueue_auto_create_topics_enable: bool = declare(
        False,
        "Whether the broker creates a dead-letter topic that a group names. It always creates a"
        " default one.",
        dynamic=True,
    )
    errors_deadletterqueue_topic_name_prefix: str = declare(
        "",
        "How the name must begin of a dead-letter topic that a group names. Kafka's default is"
        " `dlq.`.",
        dynamic=True,
    )
    transaction_max_timeout_ms: int = declare_int(
        15 * MINUTE_MS, "The longest transaction timeout that a producer may ask for."
    )
    transactional_id_expiration_ms: int = declare_int(
        7 * DAY_MS, "How long a transactional id is remembered after its last transaction."
    )
    transaction_remove_expired_transaction_cleanup_interval_ms: int = declare_int(
        60 * MINUTE_MS, "How often transactional ids are checked for expiry."
    )
    transaction_state_log_replication_factor: int | None = declare_int(
        None,
        "The replicas of the topic of transaction states; unset, default.replication.factor.",
        type=ConfigType.SHORT,
    )
    transaction_state_log_min_isr: int | None = declare_int(
        None,
        "The min.insync.replicas that the topic of transaction states is created with; unset, "
        "it follows the broker's.",
    )
    transaction_state_log_num_partitions: int = declare_int(
        50, "The partitions that the topic of transaction states is created with."
    )
    transaction_state_log_segment_bytes: int = declare_int(
        100 * MIB, "The segment size of the topic of transaction states.", minimum=1024
    )
    producer_id_expiration_ms: int = declare_int(
        DAY_MS, "How long a partition remembers the sequence numbers of an idle producer."
    )
    max_request_partition_size_limit: int = declare_int(
        2000, "The most partitions in one page of DescribeTopicPartitions."
    )
    broker_session_timeout_ms: int = declare_int(
        3000, "How long a silent broker stays registered in the metadata store."
    )
    auto_leader_rebalance_enable: bool = declare(
        True, "Whether partitions go back to their preferred leaders by themselves."
    )
    leader_imbalance_check_interval_seconds: int = declare_long(300, "How often that happens.")
    leader_replication_throttled_rate: int = _rate("sends to")
    follower_replication_throttled_rate: int = _rate("fetches for")
    replica_selector_class: str = declare(
        RACK_AWARE_SELECTOR,
        "Whether a consumer whose `client.rack` is a follower's `broker.rack` reads from that "
        "follower; `none` keeps all on the leader.",
        choices=(RACK_AWARE_SELECTOR, "none"),
    )
    max_connection_creation_rate: int = declare_int(
        NO_CONNECTION_RATE,
        "How fast new connections are let in, on all listeners but one that is kept for brokers;"
        " after `listener.name.NAME.`, on that one.",
        minimum=0,
        unit="a second",
        dynamic=True,
    )
    quota_window_num: int = declare_int(
        11, "A client that has been quiet may use one less than so many windows' quota at once."
    )
    quota_window_size_seconds: int = declare_int(1, "The length of those windows.")
    controller_quota_window_num: int = declare_int(
        11, "A client may use so many windows' `controller_mutation_rate` at once."
    )
    controller_quota_window_size_seconds: int = declare_int(1, "The length of those windows.")
    replica_lag_time_max_ms: int = declare_long(
        10_000, "A follower that lags longer than this leaves the ISR.", minimum=100
    )

    @property
    def http_endpoint(self) -> Endpoint | None:
        return _parse_http_listener(self.http_listener)

    def group_bounds(self, name: str) -> tuple[int, int]:
        """The least and the most that a group may have for one of its settings."""
        least, most = (getattr(self, BROKER_SETTINGS[n].attribute) for n in bound_names(name))
        return least, most


#: These are no fields of `BrokerSettings`, since they are read through a `TopicSettings`.
_TOPIC_DEFAULTS = {
    setting.synonym: replace(setting, name=setting.synonym, synonym="")
    for setting in TOPIC_SETTINGS.values()
    if setting.synonym
}
#: These are read through a `GroupSettings`. As in Kafka, only two can change at run time.
_GROUP_DEFAULTS = {
    setting.synonym: replace(
        setting, name=setting.synonym, synonym="", dynamic=name in (_ASSIGNMENT, _SHARE_ASSIGNMENT)
    )
    for name, setting in GROUP_SETTINGS.items()
    if setting.synonym
}
BROKER_SETTINGS = (
    declared_in(AccessSettings) | _TOPIC_DEFAULTS | _GROUP_DEFAULTS | declared_in(BrokerSettings)
)

#: Every name that a broker setting goes by.
BROKER_NAMES = {
    name: setting
    for setting in BROKER_SETTINGS.values()
    for name in (setting.name, *setting.aliases)
}
