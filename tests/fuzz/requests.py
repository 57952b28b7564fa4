"""The way from a socket's bytes to a request, for every version of every API.

The first two bytes of an input say how the rest is framed and cut. The outcome must be
`MalformedMessage`, or a request that can be written again and then reads the same.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from random import Random
from typing import Any

from floodmark.protocol import codec, framing, messages
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.schema import Kind, Request, fields_of

_FRAME_BYTES_MAX = 1 << 20

REQUESTS: dict[int, type[Request]] = {
    kind.API_KEY: kind
    for module in pkgutil.iter_modules(messages.__path__)
    for kind in vars(importlib.import_module(f"{messages.__name__}.{module.name}")).values()
    if isinstance(kind, type) and issubclass(kind, Request) and kind is not Request
}


def seeds() -> Iterator[bytes]:
    random = Random(0)
    for kind in REQUESTS.values():
        for version in kind.VERSIONS:
            frame = framing.write_request(sample(kind, random), version, 7, "fuzz")
            yield b"\1\0" + frame[4:]
        yield b"\0\5" + frame + frame


def check(data: bytes) -> object:
    if len(data) < 2:
        return None
    stream = data[2:]
    if data[0]:  # Or nearly every change of length would end at the length field.
        stream = len(stream).to_bytes(4) + stream
    cut = data[1]
    splitter = framing.FrameSplitter(_FRAME_BYTES_MAX)
    read: list[object] = []
    try:
        for frame in [*splitter.feed(stream[:cut]), *splitter.feed(stream[cut:])]:
            read.append(_check_frame(frame))
    except MalformedMessage as error:
        read.append(str(error))
    return read


def _check_frame(frame: bytearray) -> bytes | None:
    header = framing.read_request_header(frame)
    kind = REQUESTS.get(header.api_key)
    if kind is None or header.version not in kind.VERSIONS:
        return None
    request = framing.read_request(kind, header, frame)
    written = framing.write_request(request, header.version, 0, header.client_id)
    body = codec.encode(request, header.version)
    assert written.endswith(body)
    try:
        again = codec.decode(kind, header.version, body)
    except MalformedMessage as error:
        raise AssertionError("what was read cannot be read again") from error
    assert codec.encode(again, header.version) == body
    return written


def sample(kind: Kind, random: Random) -> Any:
    if isinstance(kind, list):
        return [sample(kind[0], random) for _ in range(random.randint(1, 2))]
    if isinstance(kind, type):
        return kind(**{name: sample(layout.kind, random) for name, layout, _ in fields_of(kind)})
    special = {"string": "né", "bytes": b"\1\2", "records": b"\3\4", "uuid": random.randbytes(16)}
    return special.get(kind, True if kind == "bool" else random.randrange(100))
