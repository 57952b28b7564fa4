"""The server's side of TLS over a connection, with next to no memory while it is idle.

The event loop's own keeps 256 KiB for each connection, and makes its handshakes on the loop. This
one keeps neither plain text nor cipher text between two events, apart from a record that has yet to
arrive in full. So pauses in both directions are simply those of the TCP transport.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Iterable
from typing import Any, cast

from floodmark.runtime.environment import Workers

_RECORD_BYTES = 16 << 10
#: OpenSSL's memory buffers never shrink, so they are given little at a time.
_FEED_BYTES = 32 << 10


class TlsTransport(asyncio.Transport, asyncio.Protocol):
    """It is the protocol of the TCP transport, and the transport of `protocol`."""

    def __init__(
        self, tcp: asyncio.Transport, protocol: asyncio.Protocol, context: ssl.SSLContext
    ) -> None:
        super().__init__()
        self._tcp = tcp
        self._protocol = protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._is_connected = self._is_at_eof = self._is_lost = False
        #: During the handshake, what OpenSSL has yet to be given. Reading pauses behind it.
        self._early = b""
        self._arrived: asyncio.Future[None] | None = None
        tcp.set_protocol(self)

    async def accept(self, workers: Workers) -> None:
        """Make the handshake on `workers`, and then connect the protocol. Raises `OSError`."""
        try:
            while not await self._shake_hands(workers):
                pass
        except ssl.SSLError:
            self._send([self._outgoing.read()])  # The alert tells the client why.
            self._tcp.close()
            raise
        except BaseException:
            self._tcp.abort()
            raise
        self._is_connected = True
        early, self._early = self._early, b""
        self._tcp.resume_reading()
        self._protocol.connection_made(self)
        self.data_received(early)

    async def _shake_hands(self, workers: Workers) -> bool:
        if not (self._early or self._is_lost):
            self._tcp.resume_reading()
            self._arrived = asyncio.get_running_loop().create_future()
            await self._arrived
        self._incoming.write(self._early[:_FEED_BYTES])
        self._early = self._early[_FEED_BYTES:]
        is_done = await workers.run(self._try_handshake)
        if self._tcp.is_closing():
            raise ConnectionResetError
        self._send([self._outgoing.read()])
        return is_done

    def _try_handshake(self) -> bool:
        """The loop leaves OpenSSL's objects alone meanwhile."""
        if self._is_lost:
            raise ConnectionResetError
        try:
            self._ssl.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    # Events from the TCP transport

    def data_received(self, data: bytes) -> None:
        if not self._is_connected:
            self._early += data
            self._tcp.pause_reading()
            self._wake()
            return
        if self._is_at_eof:
            return
        pieces: list[bytes] = []
        try:
            is_open = self._decrypt(data, pieces)
        except ssl.SSLError:
            self.abort()
            return
        if self._outgoing.pending:  # The answer to a change of keys.
            self._send([self._outgoing.read()])
        if pieces and not self._tcp.is_closing():
            self._protocol.data_received(b"".join(pieces))
        if not is_open:
            self.eof_received()

    def eof_received(self) -> bool:
        """As over plain TCP, the protocol may keep it open, to finish what it has received."""
        if self._is_connected and not (self._is_at_eof or self._tcp.is_closing()):
            self._is_at_eof = True
            if not self._protocol.eof_received():
                self.close()
        return self._is_at_eof

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        self._wake()
        if self._is_connected:
            self._protocol.connection_lost(exc)
        self._protocol = asyncio.Protocol()  # So that neither waits for the cycle collector.

    def pause_writing(self) -> None:
        if self._is_connected:
            self._protocol.pause_writing()

    def resume_writing(self) -> None:
        if self._is_connected:
            self._protocol.resume_writing()

    def _wake(self) -> None:
        if self._arrived and not self._arrived.done():
            self._arrived.set_result(None)

    def _decrypt(self, data: bytes, pieces: list[bytes]) -> bool:
        """False once the client has said that it sends no more."""
        incoming, read, view = self._incoming, self._ssl.read, memoryview(data)
        for start in range(0, len(data) or 1, _FEED_BYTES):
            incoming.write(view[start : start + _FEED_BYTES])
            try:
                while incoming.pending:
                    if not (piece := read(_RECORD_BYTES)):
                        return False
                    pieces.append(piece)
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLZeroReturnError:
                return False
        return True

    # The transport

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.writelines((data,))

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        if self._tcp.is_closing():
            return
        records = []
        try:
            for data in list_of_data:
                view = memoryview(data)
                for start in range(0, len(view), _RECORD_BYTES):
                    self._ssl.write(view[start : start + _RECORD_BYTES])
                    records.append(self._outgoing.read())
        except ssl.SSLError:
            self.abort()
        self._send(records)

    def _send(self, records: list[bytes]) -> None:
        if not self._tcp.is_closing():
            self._tcp.writelines(records)

    def close(self) -> None:
        if self._is_connected and not self._tcp.is_closing():
            with contextlib.suppress(ssl.SSLError):  # It would wait for the client's answer.
                self._ssl.unwrap()
            self._send([self._outgoing.read()])
        self._tcp.close()

    def abort(self) -> None:
        self._tcp.abort()

    def is_closing(self) -> bool:
        return self._tcp.is_closing()

    def pause_reading(self) -> None:
        self._tcp.pause_reading()

    def resume_reading(self) -> None:
        self._tcp.resume_reading()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._tcp.set_write_buffer_limits(high, low)

    def get_write_buffer_size(self) -> int:
        return self._tcp.get_write_buffer_size()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)  # A compiled class lacks that base.

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._ssl if name == "ssl_object" else self._tcp.get_extra_info(name, default)
