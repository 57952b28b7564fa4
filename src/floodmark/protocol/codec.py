"""Encodes and decodes messages, compiling each (message, version) when it is first used."""

import functools
import struct
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from floodmark.protocol.compiler import OverBudget, compile_reader, compile_writer
from floodmark.protocol.schema import Buffer, Message

M = TypeVar("M", bound=Message)
_Compile = Callable[..., Callable[..., Any]]
DECODING_ERRORS = (IndexError, OverflowError, struct.error, ValueError)

_reader: _Compile = functools.cache(compile_reader)
_writer: _Compile = functools.cache(compile_writer)


class MalformedMessage(Exception):
    """Bytes that are not the frame or message that they claim to be."""


class FrameTooLarge(MalformedMessage):
    pass


class TooManyElements(MalformedMessage):
    pass


def decode(kind: type[M], version: int, data: Buffer, position: int = 0) -> M:
    """Records are slices of `data`. Trailing bytes are ignored, as librdkafka sends some."""
    message: M
    try:
        message, end = _reader(kind, version)(data, position)
        if end > len(data):
            raise IndexError
    except DECODING_ERRORS as error:
        raise malformed(kind, version, error) from None
    return message


def decode_in_steps(
    kind: type[M], version: int, data: Buffer, position: int = 0
) -> Generator[None, None, M]:
    """As `decode`, but it yields every few hundred elements."""
    message: M
    try:
        message, end = yield from _reader(kind, version, True)(data, position)
        if end > len(data):
            raise IndexError
    except DECODING_ERRORS as error:
        raise malformed(kind, version, error) from None
    return message


def malformed(kind: type[Message], version: int, error: Exception) -> MalformedMessage:
    """What one of the `DECODING_ERRORS` means."""
    if not isinstance(error, ValueError):
        return MalformedMessage(f"{kind.__name__} v{version} ends too early")
    refusal = TooManyElements if isinstance(error, OverBudget) else MalformedMessage
    return refusal(f"{kind.__name__} v{version} is invalid: {error}")


def encode_in_steps(message: Message, version: int) -> Generator[None, None, list[Buffer]]:
    """Yields every few hundred elements, and returns the encoding with one piece for each step."""
    pieces: list[Buffer] = []
    parts: list[Buffer] = []
    for _ in _writer(type(message), version, True)(message, parts):
        pieces.append(b"".join(parts))
        parts.clear()
        yield
    return [*pieces, b"".join(parts)]


def encode_into(parts: list[Buffer], message: Message, version: int) -> None:
    _writer(type(message), version)(message, parts)


def encode(message: Message, version: int) -> bytes:
    parts: list[Buffer] = []
    encode_into(parts, message, version)
    return b"".join(parts)
