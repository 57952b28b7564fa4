"""Encodes and decodes messages, compiling each (message, version) when it is first used."""

import functools
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from floodmark.protocol.compiler import OverBudget, compile_reader, compile_writer
from floodmark.protocol.schema import Buffer, Message

M = TypeVar("M", bound=Message)
_Compile = Callable[[Any, int], Callable[..., Any]]

_reader: _Compile = functools.cache(compile_reader)
_writer: _Compile = functools.cache(compile_writer)


class MalformedMessage(Exception):
    """Bytes that are not the frame or message that they claim to be."""


class TooManyElements(MalformedMessage):
    pass


def decode(kind: type[M], version: int, data: Buffer, position: int = 0) -> M:
    """Records are slices of `data`. Trailing bytes are ignored, as librdkafka sends some."""
    message: M
    try:
        message, end = _reader(kind, version)(data, position)
        if end > len(data):
            raise IndexError
    except (IndexError, OverflowError, struct.error):
        raise MalformedMessage(f"{kind.__name__} v{version} ends too early") from None
    except ValueError as error:
        refusal = TooManyElements if isinstance(error, OverBudget) else MalformedMessage
        raise refusal(f"{kind.__name__} v{version} is invalid: {error}") from None
    return message


def encode_into(parts: list[Buffer], message: Message, version: int) -> None:
    _writer(type(message), version)(message, parts)


def encode(message: Message, version: int) -> bytes:
    parts: list[Buffer] = []
    encode_into(parts, message, version)
    return b"".join(parts)
