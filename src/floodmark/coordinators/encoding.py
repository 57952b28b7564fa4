"""How the internal topics' records are laid out, as in Kafka.

A key begins with two bytes for its kind, and a value with two bytes for its version.
"""

from typing import TypeVar

from floodmark.protocol import codec
from floodmark.protocol.schema import Message

M = TypeVar("M", bound=Message)

STRING_BYTES_MAX = 32767
#: Far from Kafka's own tags. Kafka skips those that it does not know.
PRIVATE_TAG = 10_000


def fits(text: str) -> bool:
    """Whether a record can hold `text`. One that arrived as bad UTF-8 has grown in decoding."""
    return len(text.encode()) <= STRING_BYTES_MAX


def encode(message: Message, version: int) -> bytes:
    return version.to_bytes(2) + codec.encode(message, version)


def read_value(kind: type[M], data: bytes) -> M:
    # Later versions only add tagged fields.
    return codec.decode(kind, min(int.from_bytes(data[:2]), kind.VERSIONS[-1]), data, 2)
