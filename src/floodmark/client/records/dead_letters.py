"""The format of a dead letter, of its replay, and of the ledger of parked keys. No I/O.

**A dead letter** has the failed record's key, value and own headers, and Spring Kafka's headers:
`kafka_dlt-original-topic` and `-consumer-group` (UTF-8), `-partition` (big-endian int32), `-offset`
and `-timestamp` (int64), and `kafka_dlt-exception-fqcn`, `-message` and `-stacktrace` (UTF-8, and
capped). Each appears once, however often the record has failed. `floodmark-parked` marks a letter
that was never tried, because an earlier record of its key is a dead letter; it has no exception.
The letters of `@RetryableTopic`, Spring Cloud Stream, Kafka Connect and share groups are read too.
All their names are in `provenance/origins.py`.

**A replay** has the letter's key and value, and `replay_headers(letter's headers)`. It goes to the
origin's topic *and partition*, and the letters of a key go in the order in which they were read.
The origin stays on it, so `Message.id` is what it was. `floodmark-replays` counts the replays.

**Parking.** A worker with `park=True` keeps a ledger: the compacted, one-partition topic
`ledger_topic(dead_letter_topic)`, with one entry for each letter that has not been handled since.
An entry is written after its letter and before the commit, so every entry has a letter. An entry's
offset is that of the record's origin if it is a replay into that partition, and else its own.

- If its key has an entry at an earlier offset, it is not tried, and gets a letter and an entry.
- Otherwise it is handled, and success deletes the entry at its offset with a tombstone.

So a key is released when its last letter has been replayed and handled, and a replay needs to know
nothing of the ledger. Replays that come out of turn, and records that arrive in the meantime, are
parked again and wait for the next replay. To give a letter up, write a tombstone for
`LedgerEntry.encode()`; workers see it when they are next assigned the partition.

**Later formats.** This is format 1, which bears no number. A letter of a later one has its number
in the header `floodmark-format`, and an entry's key is a JSON object with the number in `format`.
"""

import base64
import json
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from floodmark.client.records.redaction import redacted, text_of
from floodmark.provenance.origins import (
    FORMAT_HEADER,
    PARKED,
    REPLAYS,
    SHARE,
    SHARE_DELIVERIES,
    SHARE_PREFIX,
    SPRING,
    Cause,
    Headers,
    Origin,
    dialect_of,
    exception_headers,
    own_headers,
)

FORMAT = 1


def read_origin(headers: Iterable[tuple[str, bytes | None]] | None) -> Origin | None:
    """Where a letter's replay goes. None if its headers are absent or malformed."""
    pairs = list(headers or ())
    dialect = dialect_of(pairs)
    # Other writers keep a replay's headers, which may have been copied onto another topic's
    # message since. So those count only if they name the partition in which it failed again.
    split = max((at for at, (name, _) in enumerate(pairs) if name == REPLAYS), default=0)
    replayed, latest = SPRING.origin(pairs[:split]), dialect.origin(pairs[split:])
    if latest is None:
        return dialect.origin(pairs) or SHARE.origin(pairs)
    return replayed if replayed and replayed[:2] == latest[:2] else latest


def read_cause(headers: Iterable[tuple[str, bytes | None]] | None) -> Cause:
    """The latest failure. What is absent is empty."""
    pairs = list(headers or ())
    found = dict(pairs)
    texts = (found.get(name) or b"" for name in dialect_of(pairs).cause)
    return Cause(*(text.decode(errors="replace") for text in texts))


def is_parked(headers: Iterable[tuple[str, bytes | None]] | None) -> bool:
    return any(name == PARKED for name, _ in headers or ())


def replay_count(headers: Iterable[tuple[str, bytes | None]] | None) -> int:
    text = dict(headers or ()).get(REPLAYS) or b""
    return int(text) if text.isdigit() and len(text) < 10 else 0


def delivery_count(headers: Iterable[tuple[str, bytes | None]] | None) -> int | None:
    """How often a queue delivered the record before it gave up."""
    text = dict(headers or ()).get(SHARE_DELIVERIES) or b""
    return int(text) if text.isdigit() and len(text) < 10 else None


def lacks_record(key: object, value: object, headers: Headers) -> bool:
    """Whether it is a queue's letter that only says where its record was, as Kafka's may."""
    ends = [at for at, (name, _) in enumerate(headers) if name.startswith(SHARE_PREFIX)]
    # Floodmark follows Kafka's headers with an origin if it has copied the record, even a null one.
    if not ends or SPRING.origin(headers[ends[-1] :]):
        return False
    is_bare = all(name.startswith("floodmark-") for name, _ in own_headers(headers))
    return is_bare and key is None and value is None


def later_format_of_letter(headers: Iterable[tuple[str, bytes | None]] | None) -> int | None:
    text = dict(headers or ()).get(FORMAT_HEADER) or b""
    return int(text) if text.isdigit() and len(text) < 10 and int(text) > FORMAT else None


def letter_headers(
    headers: Headers, origin: Origin, error: BaseException | None, *, stack: bool = True
) -> Headers:
    """The headers of a record's dead letter. With no error, it is a parked one."""
    letter = own_headers(headers) + origin.headers()
    if error is None:
        return [*letter, (PARKED, b"true")]
    return letter + headers_of_error(error, stack=stack)


def headers_of_error(error: BaseException, *, stack: bool = True) -> Headers:
    error = redacted(error)
    texts = [f"{type(error).__module__}.{type(error).__qualname__}", text_of(error)]
    if stack:
        texts.append("".join(traceback.format_exception(error)))
    return exception_headers(text.encode(errors="backslashreplace") for text in texts)


def replay_headers(headers: Iterable[tuple[str, bytes | None]] | None) -> Headers:
    """What a replay of the letter with these headers carries."""
    letter = list(headers or ())
    origin, dropped = read_origin(letter), (REPLAYS, *dialect_of(letter).prefixes)
    return [
        *(header for header in own_headers(letter) if not header[0].startswith(dropped)),
        *(origin.headers() if origin else ()),
        (REPLAYS, b"%d" % (replay_count(letter) + 1)),
    ]


def ledger_topic(dead_letter_topic: str) -> str:
    return f"{dead_letter_topic}.parked"


def later_format_of_entry(key: bytes | None) -> int | None:
    with suppress(ValueError, RecursionError):
        match json.loads(key or b""):
            case {"format": int(found)} if found > FORMAT:
                return found
    return None


class LedgerEntry(NamedTuple):
    """A letter that holds its key back. Encoded, it is the key of a record in the ledger."""

    group: str
    topic: str
    partition: int
    key: bytes
    offset: int

    def encode(self) -> bytes:
        key = base64.b64encode(self.key).decode()
        fields = [self.group, self.topic, self.partition, key, self.offset]
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes | None) -> "LedgerEntry | None":
        """None for a record that is not an entry."""
        try:
            match json.loads(data or b""):
                case [str(group), str(topic), int(partition), str(key), int(offset)]:
                    return cls(group, topic, partition, base64.b64decode(key), offset)
        except (ValueError, RecursionError):
            pass
        return None
