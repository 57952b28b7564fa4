"""How both inboxes tell messages apart: by a digest of their id, and then by a fingerprint.

An id alone does not make a duplicate: headers get copied, and a restored log reuses its offsets.
Where it cannot be told whether two messages are one, they are two. Digests and fingerprints are
stored, so the way in which they are made must never change.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from floodmark.client.errors import ConfigError, DoNotRetry
from floodmark.client.inbox.interface import Claim, Fenced, InboxMismatch, ReadRecord
from floodmark.client.records.message import Message, record_of
from floodmark.provenance.ids import ConsumerRecord, MessageId, hash_of, id_of, place_of
from floodmark.provenance.origins import own_headers

KeyFunction = Callable[[Message], str | bytes | int]

WEEK_S = 7 * 24 * 3600
#: Headers that differ between two sends of one message: ours, Spring's retries, and tracers'.
_PER_TRY = (
    *("floodmark-", "retry_topic-", "kafka_"),
    *("traceparent", "tracestate", "b3", "X-B3-", "uber-trace-id", "x-datadog-", "dd-pathway-"),
)


def check_key(key: object) -> None:
    if key is not None and not callable(key):
        raise ConfigError("key is a function that takes a message and returns its unique key.")


def scope_of(group: str, topic: str) -> str:
    """32 hex digits that stand for one group's reading of one topic."""
    name = group.encode()
    return hashlib.sha256(len(name).to_bytes(4) + name + topic.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Identity:
    """A message's key, and what tells it from other messages that came with the same key."""

    digest: str
    """64 hex digits, so that no collation, letter case or limit on an index can merge two keys."""
    fingerprint: str | None
    """The first letter of its id's source, a hash of key and value, and a hash of other details.

    None with the application's own key, which alone decides.
    """
    matches: tuple[str, ...]
    """A message with the same digest is this one if its fingerprint begins with one of these."""
    message: Message
    id: MessageId
    key: KeyFunction | None
    read: ReadRecord | None

    def is_same_as(self, claim: Claim, partition: int, offset: int, timestamp: int) -> bool:
        """Given where its digest was first seen, when no fingerprint was stored there."""
        message, first = self.message, self.id.first
        is_here = (partition, offset) == (claim.partition, message.offset)
        if is_here and timestamp == timestamp_of(message):
            return True
        if self.key is not None:
            if is_here and self.key(message) != self.key(_moved(message)):
                raise mismatch_error(claim, f"offset {offset} held another record with this key")
            return True
        # Release 0.1.0 handled it, and the log may still show what it was.
        record = None if is_here or self.read is None else self.read(claim.topic, partition, offset)
        if record is not None and max(record.timestamp, 0) == timestamp:
            return _fingerprint(record, id_of(record))[0].startswith(self.matches)
        if self.id.source in ("bound", "unbound"):
            return True
        if (partition, offset) == (first.partition, first.offset):
            return first.timestamp is None or timestamp == max(first.timestamp, 0)
        return self.id.source == "place"  # It was an earlier replay.

    def assign_own_id(self) -> None:
        """Another message has its id. Handlers use ids as keys too, so it gets one of its own."""
        if self.fingerprint is not None and self.id.source != "copied":
            self.message._id = f"{self.id.text}#{hash_of(self.fingerprint[1:].encode())[:16]}"


def identify(
    claim: Claim, message: Message, key: KeyFunction | None, read: ReadRecord | None
) -> Identity:
    record = record_of(message)
    id = id_of(record)
    # Even an id that is known to be a copy, since release 0.1.0 looks for the message under it.
    name = _as_bytes(id.stated if key is None else key(message))
    digest = hashlib.sha256(scope_of(claim.group, claim.topic).encode() + name).hexdigest()
    fingerprint, matches = _fingerprint(record, id) if key is None else (None, ())
    return Identity(digest, fingerprint, matches, message, id, key, read)


def _fingerprint(record: ConsumerRecord, id: MessageId) -> tuple[str, tuple[str, ...]]:
    """The record's own fingerprint, and the beginnings of those that it matches."""
    content = hash_of(record.key, record.value)[:18]
    if id.source in ("bound", "unbound"):
        headers = [each for each in own_headers(record.headers) if not each[0].startswith(_PER_TRY)]
        details = hash_of(*(part for name, value in headers for part in (name.encode(), value)))
    else:
        details = hash_of(f"{place_of(id.first)}:{id.first.timestamp}".encode())
    whole = content + details[:16]
    matches = {
        # A sender that vouches for its id may have built the message anew.
        "bound": ("b", f"u{whole}"),
        "unbound": (f"b{whole}", f"u{whole}", f"p{content}"),
        "place": (f"p{content if id.first.timestamp is None else whole}",),
        "copied": (f"c{whole}",),
    }
    return id.source[0] + whole, matches[id.source]


def _as_bytes(name: object) -> bytes:
    if isinstance(name, int) and not isinstance(name, bool):
        name = str(name)
    if isinstance(name, str):
        name = name.encode(errors="surrogatepass")
    if not isinstance(name, bytes) or not name:
        found = "an empty one" if name == b"" else type(name).__name__
        raise DoNotRetry(f"The inbox's key is text, bytes or an integer, and not {found}.")
    return name


def _moved(message: Message) -> Message:
    """The same at another offset, to see whether the application's key is made from that."""
    offset = message.offset + 1
    return replace(message, offset=offset, _record=record_of(message)._replace(offset=offset))


def timestamp_of(message: Message) -> int:
    """0 if it has none."""
    return max(message.timestamp or 0, 0)


def fenced_error(claim: Claim) -> Fenced:
    return Fenced(f"Partition {claim.partition} of {claim.topic!r} has a newer owner.")


def mismatch_error(claim: Claim, evidence: str) -> InboxMismatch:
    return InboxMismatch(
        f"The inbox does not match partition {claim.partition} of {claim.topic!r}: {evidence}. "
        "If the topic was made again, stop the workers and call "
        f"inbox.reset({claim.group!r}, {claim.topic!r})."
    )
