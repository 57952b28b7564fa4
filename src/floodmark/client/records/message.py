"""A message as a handler sees it, and how it is read from one of confluent-kafka's."""

import functools
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import confluent_kafka

from floodmark.provenance.ids import ORIGIN_BINDING, ConsumerRecord, binding, for_handler, id_of
from floodmark.provenance.origins import Headers

# For a header name that is not UTF-8, confluent-kafka returns a broken list and sets an error. A
# call from C turns that into a SystemError. A plain call, once it has been specialised, does not.
_headers: Callable[[confluent_kafka.Message], Any] = functools.partial(
    confluent_kafka.Message.headers
)


@dataclass(slots=True, kw_only=True)
class Message:
    """What a handler gets. Every field has a default, so that a test can make one.

    `timestamp` is in milliseconds. A header name that is not UTF-8 is given as U+FFFD.
    """

    topic: str = ""
    partition: int = 0
    offset: int = 0
    key: bytes | None = None
    value: Any = None
    """Bytes, or what a worker's `decode` made of them. None is a tombstone."""
    headers: Headers = field(default_factory=list)
    timestamp: int = 0
    _record: ConsumerRecord | None = field(default=None, repr=False, compare=False)
    _id: str | None = field(default=None, repr=False, compare=False)
    """Set by an inbox that knows another message by this one's id."""

    @property
    def id(self) -> str:
        """The id that its sender gave it, else the place where it was first written."""
        id = id_of(record_of(self))
        # One that was made of headers alone has no record to compare their bindings with.
        return self._id or (id.text if self.topic else id.stated)


def message_of(consumed: Any) -> Message:
    """From a message of confluent-kafka. Raises ValueError if its headers cannot be read."""
    record = ConsumerRecord.of(consumed, consumed.headers())
    message = object.__new__(Message)  # Twice as fast as a call with keywords.
    message.topic, message.partition, message.offset, message.key, message.value = record[:5]
    message.headers = for_handler(record.headers) if record.headers else []
    message.timestamp = record.timestamp
    message._record = record
    message._id = None
    return message


def record_of(message: Message) -> ConsumerRecord:
    """What it was made from, whatever `decode` or a handler has changed since."""
    if message._record is not None:
        return message._record
    # An application's test has made it, with a key and a value of any type.
    key, value = (
        data if data is None or isinstance(data, bytes) else str(data).encode()
        for data in (message.key, message.value)
    )
    place = message.topic, message.partition, message.offset
    return ConsumerRecord(*place, key, value, message.headers, message.timestamp)


def for_replay(
    topic: str, key: bytes | None, value: bytes | None, headers: Headers
) -> tuple[Headers, int]:
    """A replay's headers with their binding, and the timestamp that it must be sent with."""
    timestamp = time.time_ns() // 1_000_000
    return [*headers, (ORIGIN_BINDING, binding(topic, b"", key, value, timestamp))], timestamp


def read_headers(record: confluent_kafka.Message) -> Any:
    """Kafka accepts a name that is not UTF-8. It becomes U+FFFD, in the record too."""
    try:
        return _headers(record)
    except (SystemError, ValueError):
        # The record has kept the list, with a null pointer for each such name. To index that pair
        # would crash, but the collector's view of it, last item first, leaves the pointer out.
        pairs = [[*gc.get_referents(pair), "\ufffd"] for pair in _headers(record)]
        record.set_headers([(name, value) for value, name, *_ in pairs])
        return _headers(record)
