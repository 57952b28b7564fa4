"""The settings of a topic, which Kafka calls `LogConfig`.

Each takes its default from a broker setting, which Kafka calls its synonym. Tools create topics
with whatever Kafka accepts, and alter them until they are described as they were declared. So a
setting that would change nothing for a client is taken too, and only one that asks for behaviour
which is lacking is refused.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from floodmark.config.declaration import (
    DAY_MS,
    HOUR_MS,
    LONG_MAX,
    MIB,
    MINUTE_MS,
    declare,
    declare_int,
    declare_list,
    declare_long,
    declared_in,
)

NAME_LENGTH_MAX = 249
TAKES_DEAD_LETTERS = "errors.deadletterqueue.group.enable"
#: The largest array that Java can have, which is Kafka's way to say that there is no limit.
_JAVA_ARRAY_MAX = 2**31 - 9
_NO_TIERS = "there is no tiered storage"


def topic_name_problem(name: str) -> str | None:
    """Kafka's rule. Names become directory names, so it also keeps files in the data directory."""
    if name in ("", ".", ".."):
        return "it may not be empty, '.' or '..'"
    if len(name) > NAME_LENGTH_MAX:
        return f"it is longer than {NAME_LENGTH_MAX} characters"
    if not re.fullmatch(r"[a-zA-Z0-9._-]+", name):
        return "only ASCII letters, digits, '.', '_' and '-' are allowed"
    return None


def takes_dead_letters(overrides: Mapping[str, str]) -> bool:
    return overrides.get(TAKES_DEAD_LETTERS, "").strip().lower() == "true"


def _check_replicas(text: str) -> None:
    if not re.fullmatch(r"\*?|[0-9]{1,10}:[0-9]{1,10}(,[0-9]{1,10}:[0-9]{1,10})*", text):
        raise ValueError("use PARTITION:BROKER pairs with commas between them, or * for all")


def _throttled_replicas(role: str) -> Any:
    doc = (
        f"The replicas to which `{role}.replication.throttled.rate` applies as {role}s:"
        " `PARTITION:BROKER` pairs, or `*`."
    )
    return declare_list("", doc, check=_check_replicas, dynamic=True)


def _check_gzip_level(text: str) -> None:
    if text == "0":
        raise ValueError("use a level from 1 to 9, or -1 for the default")


def _level(codec: str, default: int, note: str, **details: Any) -> Any:
    doc = f"The level at which the broker compresses under `compression.type={codec}`. {note}"
    return declare_int(default, doc, synonym=f"compression.{codec}.level", **details)


def _always_off(reason: str) -> Any:
    def check(text: str) -> None:
        if text != "False":
            raise ValueError(f"{reason}; leave it out, or use false")

    doc = f"It cannot be turned on: {reason}."
    return declare(False, doc, choices=("false",), check=check, dynamic=True, is_inert=True)


def _inert(reason: str) -> dict[str, Any]:
    return {"doc": f"It has no effect: {reason}.", "dynamic": True, "is_inert": True}


@dataclass(frozen=True, slots=True)
class TopicSettings:
    durability: Literal["strict", "relaxed"] = declare(
        "strict",
        "Whether a record is synced to disk on every in-sync replica before it is acknowledged "
        "or read (strict), or only appended, as in Kafka (relaxed).",
        synonym="durability",
    )
    cleanup_policy: str = declare_list(
        "delete",
        "What becomes of old records: whole segments go once they are past retention (delete), "
        "only each key's latest record stays (compact), or both.",
        choices=("delete", "compact"),
        synonym="log.cleanup.policy",
    )
    compression_type: str = declare(
        "producer",
        "The codec in which new batches are stored. The leader recompresses those that come in "
        "another; `producer` keeps each as it came.",
        choices=("producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"),
        synonym="compression.type",
    )
    compression_gzip_level: int = _level(
        "gzip", -1, "-1 means 6, and 0 is refused.", minimum=-1, maximum=9, check=_check_gzip_level
    )
    compression_lz4_level: int = _level(
        "lz4", 9, "As in Kafka, 9 stands for the fast compressor.", maximum=17
    )
    compression_zstd_level: int = _level(
        "zstd", 3, "Above 4 MiB of records, it is at most 19.", minimum=-131_072, maximum=22
    )
    retention_ms: int = declare_long(
        7 * DAY_MS,
        "A segment is deleted this long after its last append and its newest timestamp; -1 means "
        "never. Unless it is set, what a group has not read stays while the disk has room.",
        minimum=-1,
        synonym="log.retention.ms",
        aliases={"log.retention.minutes": MINUTE_MS, "log.retention.hours": HOUR_MS},
    )
    retention_bytes: int = declare_long(
        -1,
        "A partition's oldest segments are deleted as long as this much would remain; "
        "a negative number means no limit.",
        synonym="log.retention.bytes",
        minimum=None,
    )
    delete_retention_ms: int = declare_long(
        DAY_MS,
        "How long a tombstone stays after compaction has first met it.",
        minimum=0,
        synonym="log.cleaner.delete.retention.ms",
    )
    min_compaction_lag_ms: int = declare_long(
        0,
        "A segment is not compacted until this long after its last append and its newest "
        "timestamp.",
        minimum=0,
        synonym="log.cleaner.min.compaction.lag.ms",
    )
    max_compaction_lag_ms: int = declare_long(
        LONG_MAX,
        "A record appended this long ago makes its partition due for compaction, however little "
        "is new.",
        synonym="log.cleaner.max.compaction.lag.ms",
    )
    min_cleanable_dirty_ratio: float = declare(
        0.5,
        "A partition is due for compaction when more than this share of it is new.",
        synonym="log.cleaner.min.cleanable.ratio",
    )
    segment_bytes: int = declare_int(
        1024 * MIB,
        "The size at which a partition starts a new segment file.",
        minimum=1024,
        synonym="log.segment.bytes",
    )
    segment_ms: int = declare_long(
        7 * DAY_MS,
        "The age at which a partition starts a new segment file, even if the last is not full.",
        synonym="log.roll.ms",
        aliases={"log.roll.hours": HOUR_MS},
    )
    segment_jitter_ms: int = declare_long(
        0,
        "The most by which a partition shortens `segment.ms`, so that they do not all start a "
        "segment at once.",
        minimum=0,
        synonym="log.roll.jitter.ms",
        aliases={"log.roll.jitter.hours": HOUR_MS},
    )
    index_interval_bytes: int = declare_int(
        4096,
        "How much of the log lies between two entries of its index.",
        minimum=0,
        synonym="log.index.interval.bytes",
    )
    max_message_bytes: int = declare_int(
        MIB + 12,
        "The largest record batch that is accepted, measured both as it is sent and as it is "
        "stored.",
        minimum=0,
        synonym="message.max.bytes",
    )
    max_decompressed_message_bytes: int = declare_int(
        _JAVA_ARRAY_MAX,
        "The largest single record that is accepted in a compressed batch.",
        maximum=_JAVA_ARRAY_MAX,
        synonym="max.decompressed.message.bytes",
    )
    message_timestamp_type: Literal["CreateTime", "LogAppendTime"] = declare(
        "CreateTime",
        "Whether a record carries the producer's time or the broker's.",
        synonym="log.message.timestamp.type",
    )
    message_timestamp_before_max_ms: int = declare_long(
        LONG_MAX,
        "How far a producer's timestamp may lie behind the broker's clock.",
        minimum=0,
        synonym="log.message.timestamp.before.max.ms",
    )
    message_timestamp_after_max_ms: int = declare_long(
        HOUR_MS,
        "How far a producer's timestamp may lie ahead of the broker's clock.",
        minimum=0,
        synonym="log.message.timestamp.after.max.ms",
    )
    min_insync_replicas: int = declare_int(
        2,
        "The fewest in-sync replicas with which acks=all writes are taken, "
        "capped at the partition's replica count.",
        synonym="min.insync.replicas",
    )
    unclean_leader_election_enable: bool = declare(
        False,
        "Whether a replica that is out of sync may become leader, which loses records.",
        synonym="unclean.leader.election.enable",
    )
    flush_messages: int = declare_long(
        LONG_MAX,
        "Under relaxed durability, how many records a partition takes between syncs.",
        unit="records",
        synonym="log.flush.interval.messages",
    )
    flush_ms: int = declare_long(
        LONG_MAX,
        "Under relaxed durability, how long a record may stay unsynced.",
        minimum=0,
        synonym="log.flush.interval.ms",
    )
    leader_replication_throttled_replicas: str = _throttled_replicas("leader")
    follower_replication_throttled_replicas: str = _throttled_replicas("follower")
    errors_deadletterqueue_group_enable: bool = declare(
        False,
        "Whether the broker may write the dead letters of share groups here. Such a topic has no"
        " limit on a message's size unless it has one of its own, and no retention time unless one"
        " is set.",
        dynamic=True,
    )

    preallocate: bool = declare(
        False, synonym="log.preallocate", **_inert("a segment file grows as it is written")
    )
    segment_index_bytes: int = declare_int(
        10 * MIB,
        minimum=4,
        synonym="log.index.size.max.bytes",
        **_inert("an index has no fixed size"),
    )
    file_delete_delay_ms: int = declare_long(
        MINUTE_MS,
        minimum=0,
        synonym="log.segment.delete.delay.ms",
        **_inert("a deleted segment's file does not wait for a timer"),
    )
    remote_storage_enable: bool = _always_off(_NO_TIERS)
    # Kafka too passes over these six while `remote.storage.enable` is false.
    local_retention_ms: int = declare_long(
        -2, minimum=-2, synonym="log.local.retention.ms", **_inert(_NO_TIERS)
    )
    local_retention_bytes: int = declare_long(
        -2, minimum=-2, synonym="log.local.retention.bytes", **_inert(_NO_TIERS)
    )
    remote_copy_lag_ms: int = declare_long(
        0, minimum=-1, synonym="log.remote.copy.lag.ms", **_inert(_NO_TIERS)
    )
    remote_copy_lag_bytes: int = declare_long(
        -1, minimum=-1, synonym="log.remote.copy.lag.bytes", **_inert(_NO_TIERS)
    )
    remote_log_copy_disable: bool = declare(False, **_inert(_NO_TIERS))
    remote_log_delete_on_disable: bool = declare(False, **_inert(_NO_TIERS))

    @property
    def compression_level(self) -> int:
        """The level that goes with `compression.type`, or 0 if that has none."""
        return {
            "gzip": self.compression_gzip_level,
            "lz4": self.compression_lz4_level,
            "zstd": self.compression_zstd_level,
        }.get(self.compression_type, 0)

    @property
    def compacts(self) -> bool:
        return "compact" in self.cleanup_policy

    @property
    def deletes(self) -> bool:
        return "delete" in self.cleanup_policy


TOPIC_SETTINGS = declared_in(TopicSettings)
#: For a topic that takes dead letters, in place of the broker's limits. A letter is larger than its
#: record, which may have come from a topic with higher ones.
LETTER_LIMITS = {
    name: str(TOPIC_SETTINGS[name].maximum)
    for name in ("max.message.bytes", "max.decompressed.message.bytes")
}
#: For the same, where nobody has set them.
LETTER_DEFAULTS = {"retention.ms": "-1"}
