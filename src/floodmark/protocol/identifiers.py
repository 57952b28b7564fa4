"""Kafka's 16-byte ids, and the URL-safe base64 in which it shows them."""

import base64
from collections.abc import Callable
from typing import NamedTuple

#: Floodmark's own replica id for ListOffsets. It finds the first segment that is newer than the
#: timestamp as retention counts, from the append. Release 0.1.0 answers as it does to a consumer.
BY_RETENTION_AGE = -1000
#: Another. The timestamp is an offset, and it finds the first record from there that a consumer
#: may be given. Unlike a fetch, it costs no record's bytes and counts as nobody's traffic.
BY_OFFSET = -1001


class PartitionId(NamedTuple):
    """A partition of one topic. A topic that is created again under its name is another topic."""

    topic_id: bytes
    partition: int


def id_to_text(identifier: bytes) -> str:
    return base64.urlsafe_b64encode(identifier).rstrip(b"=").decode()


def id_from_text(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


def new_id(random_bytes: Callable[[int], bytes]) -> bytes:
    """An id whose text does not begin with a dash, which a command line would take for a flag."""
    while id_to_text(identifier := random_bytes(16)).startswith("-"):
        pass
    return identifier
