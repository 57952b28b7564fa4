"""A message on its way out, checked and frozen while its sender can still be told what is wrong."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from floodmark.client.arguments import check_topic
from floodmark.client.dead_letters import Headers
from floodmark.client.errors import ConfigError
from floodmark.client.message import ID_HEADER

Data = bytes | bytearray | memoryview | str | None
HeadersLike = Mapping[str, Data] | Iterable[tuple[str, Data]] | None

_OVERHEAD_BYTES = 64


@dataclass(slots=True)
class Outgoing:
    topic: str
    value: bytes | None
    key: bytes | None
    headers: Headers
    """The id header is among them."""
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
    id: str,
) -> Outgoing:
    """An id header among the headers wins over `id`."""
    check_topic(topic)
    if partition is not None and not (type(partition) is int and 0 <= partition < 2**31):
        raise ConfigError(f"A partition is a whole number from 0, and {partition!r} is not.")
    # librdkafka would replace 0 with the present time.
    if timestamp is not None and not (type(timestamp) is int and 0 < timestamp < 2**63):
        raise ConfigError(
            f"A timestamp is a whole, positive number of milliseconds, and {timestamp!r} is not."
        )
    if not isinstance(id, str) or not id:
        raise ConfigError(f"An id is text that is not empty, and {id!r} is not.")
    value, key = _as_bytes(value, "value"), _as_bytes(key, "key")
    size = _OVERHEAD_BYTES + len(value or b"") + len(key or b"")
    pairs: Headers = []
    kept_id = None
    if headers:
        for name, data in _pairs(headers):
            content = _as_bytes(data, f"header {name!r}")
            if name == ID_HEADER:
                if not content:
                    continue
                kept_id = content.decode(errors="backslashreplace")
            pairs.append((name, content))
            size += len(name.encode()) + len(content or b"")
    if kept_id is None:
        pairs.append((ID_HEADER, id.encode()))
    return Outgoing(topic, value, key, pairs, partition, timestamp, kept_id or id, size)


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
