"""The settings of a group, which Kafka calls `GroupConfig`.

Most take their default from a broker setting, and lie between two more. Brokers may be started with
other bounds than those under which a value was stored, so the bounds are applied when it is read.
"""

import hashlib
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from floodmark.config.declaration import (
    DAY_MS,
    HOUR_MS,
    MINUTE_MS,
    declare,
    declare_int,
    declared_in,
)
from floodmark.config.topic import NAME_LENGTH_MAX, topic_name_problem

DEAD_LETTER_TOPIC = "errors.deadletterqueue.topic.name"
COPY_RECORD = "errors.deadletterqueue.copy.record.enable"
DEAD_LETTER_SUFFIX = ".queue.dlq"

_COUNT = "([-+]?[0-9]{1,18})"
#: The durations of ISO 8601 that Java reads: days and less, each with a sign of its own.
_DURATION = re.compile(
    rf"by_duration:(?i:([-+]?)P(?=.)(?:{_COUNT}D)?(?:T(?=.)(?:{_COUNT}H)?(?:{_COUNT}M)?"
    r"(?:([-+]?[0-9]{1,18}(?:[.,][0-9]{0,9})?)S)?)?)",
    re.ASCII,
)


def reset_duration_ms(text: str) -> int:
    """How far back a `share.auto.offset.reset` of `by_duration:...` goes."""
    match = _DURATION.fullmatch(text)
    if match is None:
        raise ValueError("use earliest, latest, or a duration such as by_duration:PT1H30M")
    sign, *counts = match.groups("0")
    units_ms = DAY_MS, HOUR_MS, MINUTE_MS, 1000
    total_ms = sum(Decimal(n.replace(",", ".")) * u for n, u in zip(counts, units_ms, strict=True))
    if (-total_ms if sign == "-" else total_ms) < 0:
        raise ValueError("use a duration that is not negative")
    return abs(int(total_ms))


def default_dead_letter_topic(source: str) -> str:
    """A name that would be too long is cut, and kept apart from the others by a hash."""
    if len(name := source + DEAD_LETTER_SUFFIX) <= NAME_LENGTH_MAX:
        return name
    end = f"-{hashlib.sha256(source.encode()).hexdigest()[:16]}{DEAD_LETTER_SUFFIX}"
    return source[: NAME_LENGTH_MAX - len(end)] + end


def dead_letter_topic(named: str, source: str) -> str:
    """Where a group with this setting sends a topic's letters. Never back into that topic."""
    return named if named and named != source else default_dead_letter_topic(source)


def _check_reset(text: str) -> None:
    if text not in ("earliest", "latest"):
        reset_duration_ms(text)


def _check_dead_letter_topic(text: str) -> None:
    if text.startswith("__"):
        raise ValueError("names that begin with two underscores are kept for internal topics")
    if text and (problem := topic_name_problem(text)):
        raise ValueError(problem)


@dataclass(frozen=True, slots=True)
class GroupSettings:
    consumer_session_timeout_ms: int = declare_int(
        45_000,
        "How long a member under `group.protocol=consumer` may be silent before it is removed.",
        synonym="group.consumer.session.timeout.ms",
    )
    consumer_heartbeat_interval_ms: int = declare_int(
        5000,
        "How often such a member is told to send a heartbeat; less than the session timeout.",
        synonym="group.consumer.heartbeat.interval.ms",
    )
    consumer_assignment_interval_ms: int = declare_int(
        1000,
        "The least time between two computations of such a group's assignment.",
        minimum=0,
        synonym="group.consumer.assignment.interval.ms",
    )
    share_session_timeout_ms: int = declare_int(
        45_000,
        "How long a member of a share group may be silent before it is removed.",
        synonym="group.share.session.timeout.ms",
    )
    share_heartbeat_interval_ms: int = declare_int(
        5000,
        "How often such a member is told to send a heartbeat; less than the session timeout.",
        synonym="group.share.heartbeat.interval.ms",
    )
    share_assignment_interval_ms: int = declare_int(
        1000,
        "The least time between two computations of a share group's assignment.",
        minimum=0,
        synonym="group.share.assignment.interval.ms",
    )
    share_record_lock_duration_ms: int = declare_int(
        30_000,
        "How long a member has to acknowledge or renew a record, before it is delivered again.",
        minimum=1000,
        synonym="group.share.record.lock.duration.ms",
    )
    share_renew_acknowledge_enable: bool = declare(
        True, "Whether a member may renew its lock on a record.", dynamic=True
    )
    share_delivery_count_limit: int = declare_int(
        5,
        "How often a record is delivered before it becomes a dead letter.",
        minimum=2,
        synonym="group.share.delivery.count.limit",
    )
    share_redelivery_backoff_ms: int = declare_int(
        1000,
        "How long a record waits for its second delivery. The wait doubles with each delivery, and"
        " 0 means none, as in Kafka.",
        minimum=0,
        maximum=HOUR_MS,
        synonym="group.share.redelivery.backoff.ms",
    )
    share_partition_max_record_locks: int = declare_int(
        2000,
        "The most records of one partition that have been delivered and are not finished.",
        minimum=100,
        synonym="group.share.partition.max.record.locks",
    )
    share_auto_offset_reset: str = declare(
        "earliest",
        "Where a share group starts in a partition that is new to it: `earliest`, `latest` (Kafka's"
        " default), or some time ago, as in `by_duration:PT1H30M`.",
        check=_check_reset,
        dynamic=True,
    )
    share_isolation_level: Literal["read_committed", "read_uncommitted"] = declare(
        "read_committed",
        "Whether the records of open and aborted transactions are withheld. By default, Kafka"
        " delivers them.",
        dynamic=True,
    )
    errors_deadletterqueue_topic_name: str = declare(
        "",
        "The topic for a share group's dead letters, which must have"
        " `errors.deadletterqueue.group.enable=true`. Unset or empty, it is the record's topic plus"
        " `.queue.dlq`, where Kafka drops the record.",
        check=_check_dead_letter_topic,
        dynamic=True,
    )
    errors_deadletterqueue_copy_record_enable: bool = declare(
        True,
        "Whether a dead letter has the record's key, value and headers. If not, which is Kafka's"
        " default, it only says where the record was, and cannot be replayed.",
        dynamic=True,
    )


GROUP_SETTINGS = declared_in(GroupSettings)
#: Those that lie between two settings of the broker.
BOUNDED = (
    "consumer.session.timeout.ms",
    "consumer.heartbeat.interval.ms",
    "consumer.assignment.interval.ms",
    "share.session.timeout.ms",
    "share.heartbeat.interval.ms",
    "share.assignment.interval.ms",
    "share.record.lock.duration.ms",
    "share.delivery.count.limit",
    "share.partition.max.record.locks",
)
#: In each pair the first must be the smaller, or every member would time out.
HEARTBEATS_AND_SESSIONS = tuple(
    (f"{kind}.heartbeat.interval.ms", f"{kind}.session.timeout.ms")
    for kind in ("consumer", "share")
)


def bound_names(name: str) -> tuple[str, str]:
    """The broker settings that give the least and the most for a group's setting."""
    kind, _, rest = name.partition(".")
    return f"group.{kind}.min.{rest}", f"group.{kind}.max.{rest}"
