"""Length-prefixed frames, and the request and response headers inside them."""

import struct
from collections.abc import Generator
from typing import NamedTuple

from floodmark.protocol import codec, varints
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.schema import Buffer, Request, Response

API_VERSIONS_KEY = 18

_LENGTH = struct.Struct(">i")
_LENGTH_BYTES = _LENGTH.size
_REQUEST_HEADER = struct.Struct(">hhih")
_CLIENT_ID_START = _REQUEST_HEADER.size
_RESPONSE_START = struct.Struct(">ii")
_TAGGED_FIELDS_MAX = 1000
#: A client id comes back in member ids and descriptions, whose strings hold 32,767 bytes. A byte
#: that is not UTF-8 is read as three.
CLIENT_ID_BYTES_MAX = 10_000


class FrameTooLarge(MalformedMessage):
    pass


class FrameSplitter:
    """Cuts a stream into frames. Memory follows the bytes received, never a length field."""

    def __init__(self, frame_bytes_max: int) -> None:
        self._frame_bytes_max = frame_bytes_max
        self._buffer = bytearray()
        self._needed = _LENGTH_BYTES

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    @property
    def missing(self) -> int:
        """How much the frame that is arriving lacks, as far as that is known."""
        return self._needed - len(self._buffer)

    def feed(self, data: Buffer) -> list[memoryview]:
        """Return the frames that `data` completes. They are writable, and the caller's to keep."""
        buffer = self._buffer
        buffer += data
        available = len(buffer)
        if available < self._needed:
            return []
        frames = []
        view = memoryview(buffer)
        start, end = 0, _LENGTH_BYTES
        while end <= available:
            (size,) = _LENGTH.unpack_from(buffer, start)
            if not 0 < size <= self._frame_bytes_max:
                view.release()
                kind = FrameTooLarge if size > 0 else MalformedMessage
                raise kind(f"a frame claims {size} bytes, and the limit is {self._frame_bytes_max}")
            if (end := end + size) <= available:
                frames.append(view[end - size : end])
                start, end = end, end + _LENGTH_BYTES
        self._needed = end - start
        if frames:
            self._buffer = buffer[start:]
        return frames


class RequestHeader(NamedTuple):
    api_key: int
    version: int
    correlation_id: int
    client_id: str
    end: int


def read_request_header(frame: memoryview) -> RequestHeader:
    """Read the part of the header that all versions share."""
    if len(frame) < _CLIENT_ID_START:
        raise MalformedMessage("the frame is shorter than a request header")
    api_key, version, correlation_id, length = _REQUEST_HEADER.unpack_from(frame)
    end = _CLIENT_ID_START + (length if length > 0 else 0)
    if length > CLIENT_ID_BYTES_MAX:
        raise MalformedMessage(f"the client id has more than {CLIENT_ID_BYTES_MAX} bytes")
    if end > len(frame):
        raise MalformedMessage("the client id runs past the end of the frame")
    client_id = frame[_CLIENT_ID_START:end].tobytes().decode("utf-8", "replace")
    return tuple.__new__(RequestHeader, (api_key, version, correlation_id, client_id, end))


def read_request(kind: type[codec.M], header: RequestHeader, frame: memoryview) -> codec.M:
    return codec.decode(kind, header.version, frame, _body_start(kind, header, frame))


def read_request_in_steps(
    kind: type[codec.M], header: RequestHeader, frame: memoryview
) -> Generator[None, None, codec.M]:
    return codec.decode_in_steps(kind, header.version, frame, _body_start(kind, header, frame))


def _body_start(kind: type[codec.M], header: RequestHeader, frame: memoryview) -> int:
    is_flexible = header.version >= kind.FLEXIBLE_SINCE
    return _skip_tagged_fields(frame, header.end) if is_flexible else header.end


def write_request(request: Request, version: int, correlation_id: int, client_id: str) -> bytes:
    name = client_id.encode()
    parts: list[Buffer] = [
        _REQUEST_HEADER.pack(request.API_KEY, version, correlation_id, len(name)),
        name,
        b"\0" if version >= request.FLEXIBLE_SINCE else b"",
    ]
    codec.encode_into(parts, request, version)
    return b"".join([_LENGTH.pack(sum(map(len, parts))), *parts])


def write_response(response: Response, version: int, correlation_id: int) -> list[Buffer]:
    """The whole frame, in pieces, so that records need not be copied."""
    parts: list[Buffer] = [b"", b"\0"] if _has_tagged_header(type(response), version) else [b""]
    codec.encode_into(parts, response, version)
    parts[0] = _RESPONSE_START.pack(sum(map(len, parts)) + 4, correlation_id)
    return parts


def write_response_in_steps(
    response: Response, version: int, correlation_id: int
) -> Generator[None, None, list[Buffer]]:
    tags = b"\0" if _has_tagged_header(type(response), version) else b""
    body = yield from codec.encode_in_steps(response, version)
    return [_RESPONSE_START.pack(sum(map(len, body)) + len(tags) + 4, correlation_id), tags, *body]


def read_response(kind: type[Response], version: int, frame: memoryview) -> tuple[int, Response]:
    """Return the correlation id and the response."""
    start = _skip_tagged_fields(frame, 4) if _has_tagged_header(kind, version) else 4
    response = codec.decode(kind, version, frame, start)
    return _LENGTH.unpack_from(frame)[0], response


def _has_tagged_header(kind: type[Response], version: int) -> bool:
    # A client reads ApiVersions before it knows what the broker speaks, so that header stays v0.
    return version >= kind.FLEXIBLE_SINCE and kind.API_KEY != API_VERSIONS_KEY


def _skip_tagged_fields(frame: memoryview, position: int) -> int:
    try:
        if not frame[position]:
            return position + 1
        count, position = varints.read_unsigned(frame, position)
        if count > _TAGGED_FIELDS_MAX:
            raise ValueError
        for _ in range(count):
            _, position = varints.read_unsigned(frame, position)
            size, position = varints.read_unsigned(frame, position)
            position += size
    except (IndexError, ValueError):
        raise MalformedMessage("the header's tagged fields are invalid") from None
    return position
