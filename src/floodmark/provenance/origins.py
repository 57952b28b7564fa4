"""The headers in which a dead letter says where and why its record failed, by who wrote them."""

import hashlib
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Headers = list[tuple[str, bytes | None]]

ORIGINAL_TOPIC = "kafka_dlt-original-topic"
ORIGINAL_PARTITION = "kafka_dlt-original-partition"
ORIGINAL_OFFSET = "kafka_dlt-original-offset"
ORIGINAL_TIMESTAMP = "kafka_dlt-original-timestamp"
ORIGINAL_GROUP = "kafka_dlt-original-consumer-group"
EXCEPTION_CLASS = "kafka_dlt-exception-fqcn"
EXCEPTION_MESSAGE = "kafka_dlt-exception-message"
EXCEPTION_STACK = "kafka_dlt-exception-stacktrace"
PARKED = "floodmark-parked"
REPLAYS = "floodmark-replays"
FORMAT_HEADER = "floodmark-format"
#: Of the headers that a broker gives to a share group's letters (KIP-1191).
SHARE_PREFIX = "__dlq.errors."
SHARE_GROUP = f"{SHARE_PREFIX}group"
SHARE_DELIVERIES = f"{SHARE_PREFIX}delivery.count"
#: The headers that say why a record failed, and the most bytes that each is given.
EXCEPTION_BYTES_MAX = {EXCEPTION_CLASS: 256, EXCEPTION_MESSAGE: 1024, EXCEPTION_STACK: 8192}

REPLAY_GROUP_PREFIX = "floodmark-replay."

_INT32 = struct.Struct(">i")
_INT64 = struct.Struct(">q")


class Origin(NamedTuple):
    """Where a record was before it became a dead letter."""

    topic: str
    partition: int
    offset: int
    timestamp: int | None = None
    group: str | None = None

    def headers(self) -> Headers:
        headers: Headers = [
            (ORIGINAL_TOPIC, self.topic.encode()),
            (ORIGINAL_PARTITION, _INT32.pack(self.partition)),
            (ORIGINAL_OFFSET, _INT64.pack(self.offset)),
        ]
        if self.timestamp is not None:
            headers.append((ORIGINAL_TIMESTAMP, _INT64.pack(self.timestamp)))
        if self.group is not None:
            headers.append((ORIGINAL_GROUP, self.group.encode()))
        return headers


class Cause(NamedTuple):
    """Why a record became a dead letter. The text is others', so show it as text."""

    exception: str
    message: str
    stack: str


class Dialect(NamedTuple):
    """The names that one writer of dead letters gives its headers."""

    topic: str
    partition: str
    offset: str
    timestamp: str | None
    cause: Cause
    #: How the names of all its headers begin.
    prefixes: tuple[str, ...]

    def origin(self, headers: Iterable[tuple[str, bytes | None]]) -> Origin | None:
        # A set may be added at each failure, and the first one is the origin. Cloud Stream has no
        # retry topics, and copies headers from input to output, so there it is the last.
        pairs = headers if self is CLOUD_STREAM else reversed(list(headers))
        found = {name: value for name, value in pairs if value is not None}
        try:
            topic, partition, offset = found[self.topic], found[self.partition], found[self.offset]
            if self in (CONNECT, SHARE):
                group = found.get(SHARE_GROUP) if self is SHARE else None
                name = None if group is None else group.decode(errors="replace")
                origin = Origin(topic.decode(), int(partition), int(offset), None, name)
            else:
                stamp, group = found.get(self.timestamp or "", b""), found.get(ORIGINAL_GROUP)
                origin = Origin(
                    topic.decode(),
                    _INT32.unpack(partition)[0],
                    _INT64.unpack(offset)[0],
                    _INT64.unpack(stamp)[0] if len(stamp) == _INT64.size else None,
                    None if group is None else group.decode(errors="replace"),
                )
        except (KeyError, ValueError, struct.error):
            return None
        sound = origin.topic and 0 <= origin.partition < 2**31 and 0 <= origin.offset < 2**63
        return origin if sound else None


SPRING = Dialect(
    *(ORIGINAL_TOPIC, ORIGINAL_PARTITION, ORIGINAL_OFFSET, ORIGINAL_TIMESTAMP),
    Cause(EXCEPTION_CLASS, EXCEPTION_MESSAGE, EXCEPTION_STACK),
    ("kafka_dlt-",),
)
#: Spring's @RetryableTopic. It names the group as SPRING does. With `retry_topic-attempts` still on
#: it, a replay would get no retry.
RETRYABLE_TOPIC = Dialect(
    *("kafka_original-topic", "kafka_original-partition", "kafka_original-offset"),
    "kafka_original-timestamp",
    Cause("kafka_exception-fqcn", "kafka_exception-message", "kafka_exception-stacktrace"),
    ("kafka_original-", "kafka_exception-", "kafka_key-exception-", "retry_topic-"),
)
CLOUD_STREAM = Dialect(
    *("x-original-topic", "x-original-partition", "x-original-offset", "x-original-timestamp"),
    Cause("x-exception-fqcn", "x-exception-message", "x-exception-stacktrace"),
    # Applications have headers such as x-original-url.
    (
        *(f"x-original-{end}" for end in ("topic", "partition", "offset", "timestamp")),
        "x-exception-",
    ),
)
CONNECT = Dialect(
    *("__connect.errors.topic", "__connect.errors.partition", "__connect.errors.offset", None),
    Cause(
        *(f"__connect.errors.exception.{end}" for end in ("class.name", "message", "stacktrace"))
    ),
    ("__connect.errors.",),
)
#: Apache Kafka's own letters, which have no other headers. Floodmark's have SPRING's as well.
SHARE = Dialect(
    *(f"{SHARE_PREFIX}topic", f"{SHARE_PREFIX}partition", f"{SHARE_PREFIX}offset", None),
    Cause("", f"{SHARE_PREFIX}message", ""),
    (SHARE_PREFIX,),
)
_DIALECTS = (SPRING, RETRYABLE_TOPIC, CLOUD_STREAM, CONNECT)


def exception_headers(texts: Iterable[bytes]) -> Headers:
    """From its class, message and trace. A long one keeps both ends, as either has the cause."""
    headers: Headers = []
    for (name, limit), text in zip(EXCEPTION_BYTES_MAX.items(), texts, strict=False):
        if len(text) > limit:
            half = (limit - 5) // 2
            text = b"%s ... %s" % (text[:half], text[-half:])
        headers.append((name, str(text, errors="ignore").encode()))
    return headers


def dialect_of(headers: Iterable[tuple[str, bytes | None]] | None) -> Dialect:
    """That of the latest failure, since each writer adds its headers at the end."""
    names = [name for name, _ in headers or ()]
    for name in reversed(names):
        for dialect in _DIALECTS:
            if name in (dialect.topic, dialect.partition, dialect.offset, *dialect.cause):
                return dialect
    return SHARE if any(name.startswith(SHARE_PREFIX) for name in names) else SPRING


def replayed_origin(headers: Iterable[tuple[str, bytes | None]] | None) -> Origin | None:
    """The origin that a message carries, if it is a replay."""
    pairs = list(headers or ())
    is_springs = any(name == ORIGINAL_TOPIC and value is not None for name, value in pairs)
    return (SPRING if is_springs else CONNECT).origin(pairs)


def replay_group(topic: str, topic_id: str, choices: Mapping[str, object]) -> str:
    """Where a replay keeps its place. Without `choices`, it is one that sends every letter back.

    The name is stored in the cluster, so a choice added later must leave it as it is when unused.
    """
    chosen = {"id": topic_id, "from": "start", **choices}
    given = [(name, value) for name, value in sorted(chosen.items()) if value or value in ("", b"")]
    digest = hashlib.sha256(ascii(given).encode()).hexdigest()
    return f"{REPLAY_GROUP_PREFIX}{topic[:200]}.{digest[:16]}"


def own_headers(headers: Iterable[tuple[str, bytes | None]] | None) -> Headers:
    """Without those that say where and why it failed."""
    prefixes = (*SPRING.prefixes, *CONNECT.prefixes, SHARE_PREFIX)
    return [
        (name, value)
        for name, value in headers or ()
        if name not in (PARKED, FORMAT_HEADER) and not name.startswith(prefixes)
    ]
