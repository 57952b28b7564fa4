"""A blocking client that sends exactly the requests it is given, to test a broker on the wire."""

import socket
from collections import deque
from typing import Any, Self

from floodmark.protocol import framing
from floodmark.protocol.schema import Buffer, Request, Response

_FRAME_BYTES_MAX = 2**31 - 1
_READ_BYTES = 1 << 18


class HungUp(ConnectionError):
    """The broker closed the connection."""


class Connection:
    """One connection to the first address of `bootstrap`. Every wait ends in `timeout_s`."""

    def __init__(self, bootstrap: str, *, client_id: str = "wire", timeout_s: float = 30) -> None:
        host, _, port = bootstrap.split(",", maxsplit=1)[0].rpartition(":")
        self.socket = socket.create_connection((host.strip("[]"), int(port)), timeout_s)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._client_id = client_id
        self._timeout_s = timeout_s
        self._splitter = framing.FrameSplitter(_FRAME_BYTES_MAX)
        self._frames: deque[bytearray] = deque()
        self._awaited: deque[tuple[int, type[Response], int]] = deque()
        self._correlation_id = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def call(self, request: Request, version: int) -> Any:
        self.send(request, version)
        return self.receive()

    def send(self, request: Request, version: int, *, expect_reply: bool = True) -> None:
        """Send without waiting. A produce with `acks=0` needs `expect_reply=False`."""
        self._correlation_id += 1
        if expect_reply:
            self._awaited.append((self._correlation_id, request.RESPONSE, version))
        frame = framing.write_request(request, version, self._correlation_id, self._client_id)
        self.send_bytes(frame)

    def receive(self) -> Any:
        """The response to the oldest request that has none yet, which must be the next to come."""
        frame = self.receive_frame()
        expected, kind, version = self._awaited.popleft()
        correlation_id, response = framing.read_response(kind, version, frame)
        if correlation_id != expected:
            raise AssertionError(f"expected reply {expected}, and got reply {correlation_id}")
        return response

    def send_bytes(self, data: Buffer) -> None:
        try:
            self.socket.sendall(data)
        except ConnectionError as error:
            raise HungUp(str(error)) from None

    def receive_frame(self) -> bytearray:
        """The next frame, undecoded and without its length."""
        while not self._frames:
            self._read()
        return self._frames.popleft()

    def has_reply(self, within_s: float = 0.001) -> bool:
        """Whether a reply is here or comes in time. It is left for `receive`."""
        self.socket.settimeout(within_s)
        try:
            while not self._frames:
                self._read()
        except TimeoutError:
            return False
        finally:
            self.socket.settimeout(self._timeout_s)
        return True

    def hung_up(self, within_s: float = 10) -> bool:
        """Whether the broker closes the connection in time, with no reply left to read."""
        try:
            self.has_reply(within_s)
        except HungUp:
            return True
        return False

    def _read(self) -> None:
        try:
            data = self.socket.recv(_READ_BYTES)
        except ConnectionError as error:
            raise HungUp(str(error)) from None
        if not data:
            raise HungUp("the broker closed the connection")
        self._frames.extend(self._splitter.feed(data))
