"""A message's id, which stays the same across resends and replays.

Programs copy headers from one record to another, so an id header alone does not say whose id it
is. A *binding* is a second header that ties it to the record on which it was written. It has a hash
of the topic, id, key and value and, after a space, the timestamp if that was known. On any other
record it does not hold, which shows the copy. An id without a binding may be either.
"""

import hashlib
from typing import Any, Literal, NamedTuple

from floodmark.provenance.origins import Headers, Origin, replayed_origin

ID_HEADER = "floodmark-id"
ID_BINDING = "floodmark-id-binding"
#: For a replay's origin. Every release drops a header of this prefix from the next letter.
ORIGIN_BINDING = "kafka_dlt-floodmark-binding"
#: A binding that holds for no record.
VOID = b"void"

#: A header with a binding that holds, a header with none, the place for want of a header, and the
#: place because the headers are another record's.
Source = Literal["bound", "unbound", "place", "copied"]

#: librdkafka's number for that kind of timestamp.
_LOG_APPEND_TIME = 2


class ConsumerRecord(NamedTuple):
    """A record as it is in the log."""

    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: Headers
    timestamp: int
    has_append_time: bool = False
    """Whether the broker has replaced the producer's timestamp with its own."""

    @classmethod
    def of(cls, consumed: Any, headers: Headers | None) -> "ConsumerRecord":
        """From a message of confluent-kafka, whose headers the caller has read."""
        kind, timestamp = consumed.timestamp()
        return cls(
            consumed.topic(),
            consumed.partition(),
            consumed.offset(),
            consumed.key(),
            consumed.value(),
            headers or [],
            timestamp,
            kind == _LOG_APPEND_TIME,
        )


class MessageId(NamedTuple):
    text: str
    source: Source
    stated: str
    """What the headers say, whether or not they were copied."""
    first: Origin | ConsumerRecord
    """Where the message was first written."""


def id_of(record: ConsumerRecord) -> MessageId:
    found = dict(record.headers)
    stated_origin = replayed_origin(record.headers)
    origin = stated_origin if _origin_is_own(record) else None
    first = origin or record
    is_copied = origin != stated_origin
    if not (given := found.get(ID_HEADER)):
        source: Source = "copied" if is_copied else "place"
        return MessageId(place_of(first), source, place_of(stated_origin or record), first)
    stated = given.decode(errors="backslashreplace")
    if ID_BINDING not in found:
        if not is_copied:
            return MessageId(stated, "unbound", stated, first)
    elif _holds(found[ID_BINDING], given, record) or (
        origin and _holds(found[ID_BINDING], given, _back_at(origin, record))
    ):
        return MessageId(stated, "bound", stated, first)
    return MessageId(place_of(first), "copied", stated, first)


def own_origin(record: ConsumerRecord) -> Origin | None:
    """Where it was before it became a dead letter, unless that was copied from another record."""
    return replayed_origin(record.headers) if _origin_is_own(record) else None


def replay_origin(record: ConsumerRecord) -> Origin | None:
    """Where the record was first, if it is a replay into that partition."""
    origin = own_origin(record)
    return origin if origin is not None and origin[:2] == record[:2] else None


def letter_origin(record: ConsumerRecord, group: str) -> Origin:
    """A replay keeps its origin. Any other record is its own, so that its replay comes here."""
    if (origin := replay_origin(record)) is not None:
        return origin._replace(group=group)
    return Origin(record.topic, record.partition, record.offset, record.timestamp, group)


def place_of(where: Origin | ConsumerRecord) -> str:
    return f"{where.topic}:{where.partition}:{where.offset}"


def binding(
    topic: str, id: bytes, key: bytes | None, value: bytes | None, timestamp: int | None
) -> bytes:
    digest = hash_of(topic.encode(), id, key, value)[:16].encode()
    return digest if timestamp is None else b"%s %d" % (digest, timestamp)


def for_handler(headers: Headers) -> Headers:
    """With void bindings, so that any copy that the handler makes is known for one."""
    names = {name for name, _ in headers}
    shown = [header for header in headers if header[0] not in (ID_BINDING, ORIGIN_BINDING)]
    if ID_HEADER in names:
        shown.append((ID_BINDING, VOID))
    if replayed_origin(headers):
        shown.append((ORIGIN_BINDING, VOID))
    return shown


def for_letter(record: ConsumerRecord, origin: Origin) -> Headers:
    """Its headers, such that a letter with this origin, and its replay, are the same message."""
    id = id_of(record)
    headers = [header for header in record.headers if header[0] != ID_BINDING]
    if not (given := dict(headers).get(ID_HEADER)):
        if id.source == "place" and id.text == place_of(origin):
            return headers
        headers.append((ID_HEADER, given := id.stated.encode()))
    if id.source == "copied":
        headers.append((ID_BINDING, VOID))
    elif id.source == "bound":
        rebound = binding(origin.topic, given, record.key, record.value, origin.timestamp)
        headers.append((ID_BINDING, rebound))
    return headers


def _origin_is_own(record: ConsumerRecord) -> bool:
    found = dict(record.headers)
    return ORIGIN_BINDING not in found or _holds(found[ORIGIN_BINDING], b"", record)


def _back_at(origin: Origin, record: ConsumerRecord) -> ConsumerRecord:
    if origin.timestamp is None:  # Kafka Connect does not note it, so it cannot be compared.
        return record._replace(topic=origin.topic, has_append_time=True)
    return record._replace(topic=origin.topic, timestamp=origin.timestamp, has_append_time=False)


def _holds(header: bytes | None, id: bytes, record: ConsumerRecord) -> bool:
    digest, _, timestamp = (header or b"").partition(b" ")
    if timestamp and not record.has_append_time and timestamp != b"%d" % record.timestamp:
        return False
    topic = record.topic
    while topic and digest != VOID:
        if digest == binding(topic, id, record.key, record.value, None):
            return True
        topic = topic.partition(".")[2]  # MirrorMaker puts "CLUSTER." in front, at each hop.
    return False


def hash_of(*parts: bytes | None) -> str:
    """The hex SHA-256 of each part's length (-1 for None), a colon and its bytes."""
    digest = hashlib.sha256()
    for part in parts:
        if part is None:
            digest.update(b"-1:")
        else:
            digest.update(b"%d:" % len(part))
            digest.update(part)
    return digest.hexdigest()
