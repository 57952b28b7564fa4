"""A message on its way out, checked and frozen while its sender can still be told what is wrong."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from floodmark.client.config import check_topic
from floodmark.client.errors import ConfigError
from floodmark.provenance.ids import ID_BINDING, ID_HEADER, binding
from floodmark.provenance.origins import Headers

Data = bytes | bytearray | memoryview | str | None
HeadersLike = Mapping[str, Data] | Iterable[tuple[str, Data]] | None

#: The record's own, and its id's headers.
_OVERHEAD_BYTES = 192


@dataclass(slots=True)
class Outgoing:
    topic: str
    value: bytes | None
    key: bytes | None
    headers: Headers
    """The id and its binding are among them."""
    partition: int | None
    timestamp: int | None
    id: str
    size: int


def outgoing(
    topic: str,
    value: Data,
    key: Data,
    headers: HeadersLike,
    partition: int | None,
    timestamp: int | None,
    id: str | None,
    new_id: Callable[[], str] = lambda: str(uuid.uuid4()),
    *,
    is_deferred: bool = False,
) -> Outgoing:
    """Its id is `id`, else an id header that is not known to be a copy, else a new one.

    One that `is_deferred` gets its timestamp when it is delivered, by `from_row`.
    """
    check_topic(topic)
    if partition is not None and not (type(partition) is int and 0 <= partition < 2**31):
        raise ConfigError(f"A partition is a whole number from 0, and {partition!r} is not.")
    # librdkafka would replace 0 with the present time.
    if timestamp is not None and not (type(timestamp) is int and 0 < timestamp < 2**63):
        raise ConfigError(
            f"A timestamp is a whole, positive number of milliseconds, and {timestamp!r} is not."
        )
    if id is not None and not (isinstance(id, str) and id):
        raise ConfigError(f"An id is text that is not empty, and {id!r} is not.")
    value, key = _as_bytes(value, "value"), _as_bytes(key, "key")
    size = _OVERHEAD_BYTES + len(value or b"") + len(key or b"")
    pairs: Headers = []
    ids: dict[str, bytes | None] = {}
    if headers:
        for name, data in _pairs(headers):
            content = _as_bytes(data, f"header {name!r}")
            if name in (ID_HEADER, ID_BINDING):
                ids[name] = content
            else:
                pairs.append((name, content))
                size += len(name.encode()) + len(content or b"")
    if timestamp is None and not is_deferred:
        timestamp = time.time_ns() // 1_000_000
    if id is None and ID_BINDING not in ids and (given := ids.get(ID_HEADER)):
        # It may be a copy all the same, so nothing vouches for it, and inboxes compare contents.
        id = given.decode(errors="backslashreplace")
        pairs.append((ID_HEADER, given))
    else:
        id = id or new_id()
        given = id.encode()
        bound = binding(topic, given, key, value, None if is_deferred else timestamp)
        pairs += (ID_HEADER, given), (ID_BINDING, bound)
    return Outgoing(topic, value, key, pairs, partition, timestamp, id, size)


def from_row(
    topic: str,
    value: Data,
    key: Data,
    headers: Headers,
    partition: int | None,
    timestamp: int | None,
    id: str,
) -> Outgoing:
    """An outbox's row, whose id is bound only if it was when the row was written.

    Other programs and release 0.1.0 write rows too, and theirs may have a parent's id.
    """
    message = outgoing(topic, value, key, headers, partition, timestamp, id)
    stored = [header for header in headers if header[0] == ID_BINDING]
    if not stored or stored[-1][1] != binding(topic, id.encode(), message.key, message.value, None):
        message.headers[-1:] = stored
    return message


def _pairs(headers: Iterable[object]) -> Iterator[tuple[str, Data]]:
    given = headers.items() if isinstance(headers, Mapping) else headers
    for header in given if isinstance(given, Iterable) else [given]:
        if not isinstance(header, tuple | list) or len(header) != 2:
            raise TypeError("headers is a mapping, or a list of (name, value) pairs.")
        if not isinstance(header[0], str):
            raise TypeError(f"A header's name is str, not {type(header[0]).__name__}.")
        yield header[0], header[1]


def _as_bytes(data: Data, what: str) -> bytes | None:
    if data is None or type(data) is bytes:
        return data
    if isinstance(data, str):
        return data.encode()
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"The {what} is bytes, str or None, not {type(data).__name__}. Encode it.")
