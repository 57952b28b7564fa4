"""The codecs that are written out for Produce and Fetch, against the general codec.

An input's first two bytes pick the message and its version, and the rest is its body. Both codecs
must refuse it, or read the same message and write that in the same bytes.
"""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from floodmark.protocol import codec, framing
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.messages.fetch import FetchRequest, FetchResponse
from floodmark.protocol.messages.produce import ProduceRequest, ProduceResponse
from floodmark.protocol.schema import Message, Request
from tests.fuzz.requests import sample

_CHOICES = [
    (ProduceRequest, ProduceRequest.VERSIONS),
    (ProduceResponse, ProduceRequest.VERSIONS),
    (FetchRequest, FetchRequest.VERSIONS),
    (FetchResponse, FetchRequest.VERSIONS),
]


def seeds() -> Iterator[bytes]:
    random = Random(0)
    for choice, (kind, versions) in enumerate(_CHOICES):
        for index, version in enumerate(versions):
            yield bytes([choice, index]) + codec.encode(sample(kind, random), version)


def check(data: bytes) -> object:
    if len(data) < 2:
        return None
    kind, versions = _CHOICES[data[0] % len(_CHOICES)]
    version, body = versions[data[1] % len(versions)], data[2:]
    message = _or_refusal(_read, kind, version, body)
    expected = _or_refusal(codec.decode, kind, version, body)
    if isinstance(message, MalformedMessage):
        assert isinstance(expected, MalformedMessage), f"only the general codec reads it: {message}"
        return type(message).__name__, str(message)
    assert message == expected, f"the codecs read different things: {message} and {expected}"
    written = _write(message, version)
    header = _write(kind(), version).removesuffix(codec.encode(kind(), version))
    assert written == header + codec.encode(expected, version), "the codecs write different things"
    return written


def _or_refusal(read: Callable[..., Message], *arguments: Any) -> Message | MalformedMessage:
    try:
        return read(*arguments)
    except MalformedMessage as refusal:
        return refusal


def _read(kind: Any, version: int, body: bytes) -> Message:
    no_tags = b"\0" * (version >= kind.FLEXIBLE_SINCE)
    if not issubclass(kind, Request):
        return framing.read_response(kind, version, bytearray(bytes(4) + no_tags + body))[1]
    header = framing.RequestHeader(kind.API_KEY, version, 0, "", 0)
    return framing.read_request(kind, header, bytearray(no_tags + body))


def _write(message: Any, version: int) -> bytes:
    """The frame without its length."""
    if isinstance(message, Request):
        return framing.write_request(message, version, 0, "")[4:]
    return b"".join(framing.write_response(message, version, 0))[4:]
