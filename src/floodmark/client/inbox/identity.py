"""How both inboxes tell messages apart. The digests are stored, so they must never change."""

import hashlib
from collections.abc import Callable
from typing import Any

from floodmark.client.errors import ConfigError, DoNotRetry
from floodmark.client.inbox.interface import Claim, Fenced, InboxMismatch
from floodmark.client.message import Message

KeyFunction = Callable[[Message], str | bytes | int]

WEEK_S = 7 * 24 * 3600


def check_key(key: object) -> None:
    if key is not None and not callable(key):
        raise ConfigError("key is a function that takes a message and returns its unique key.")


def scope_of(group: str, topic: str) -> str:
    """32 hex digits that stand for one group's reading of one topic."""
    name = group.encode()
    return hashlib.sha256(len(name).to_bytes(4) + name + topic.encode()).hexdigest()[:32]


def digest_of(scope: str, message: Message, key: KeyFunction | None) -> str:
    """64 hex digits, so that no collation, letter case or limit on an index can merge two keys."""
    name: Any = message.id if key is None else key(message)
    if isinstance(name, int) and not isinstance(name, bool):
        name = str(name)
    if isinstance(name, str):
        name = name.encode(errors="surrogatepass")
    if not isinstance(name, bytes) or not name:
        found = "an empty one" if name == b"" else type(name).__name__
        raise DoNotRetry(f"The inbox's key is text, bytes or an integer, and not {found}.")
    return hashlib.sha256(scope.encode() + name).hexdigest()


def timestamp_of(message: Message) -> int:
    """0 if it has none."""
    return max(message.timestamp or 0, 0)


def check_same_record(
    claim: Claim, message: Message, partition: int, offset: int, timestamp: int
) -> None:
    """Given where a key was first seen. A log never has two records at one offset."""
    same_place = (partition, offset) == (claim.partition, message.offset)
    if same_place and timestamp != timestamp_of(message):
        raise made_again(claim, f"offset {offset} held another record when it was handled")


def fenced(claim: Claim) -> Fenced:
    return Fenced(f"Partition {claim.partition} of {claim.topic!r} has a newer owner.")


def made_again(claim: Claim, evidence: str) -> InboxMismatch:
    return InboxMismatch(
        f"The inbox does not match partition {claim.partition} of {claim.topic!r}: {evidence}. "
        "If the topic was made again, stop the workers and call "
        f"inbox.reset({claim.group!r}, {claim.topic!r})."
    )
