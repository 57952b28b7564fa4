"""A new socket, until TLS and SASL have shown who is at its other end.

It is counted before its first byte is read, and bounded in bytes and time until it has logged in.
No `Connection` exists before then, so no handler can see a client that has not logged in.
"""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import cast

from floodmark.protocol.codec import MalformedMessage
from floodmark.runtime.tasks import wait_for_event
from floodmark.runtime.tls import TlsTransport
from floodmark.security.pem import describe_failure
from floodmark.security.scram import Refused
from floodmark.server.auth.subjects import principal_of
from floodmark.server.auth.tls import Tls
from floodmark.server.network.connection import Connection
from floodmark.server.network.limits import ConnectionLimits
from floodmark.server.network.listeners import BoundListener
from floodmark.server.network.logins import Grant, Logins, SaslLogin
from floodmark.server.network.reauthentication import ExpiringLogin
from floodmark.server.requests.call import Session

_TLS_HANDSHAKE = b"\x16\x03"


class PendingConnection(asyncio.Protocol):
    def __init__(
        self,
        listener: BoundListener,
        limits: ConnectionLimits,
        logins: Logins,
        connect: Callable[[Session], Connection],
    ) -> None:
        self._listener = listener
        self._config = listener.config
        self._limits = limits
        self._logins = logins
        self._connect = connect
        self._session = Session(self._config.name, "")
        self._transport: asyncio.Transport | None = None
        self._task: asyncio.Task[None] | None = None
        #: Until its handshake begins.
        self._tls: TlsTransport | None = None
        self._received = bytearray()
        self._bytes_max = self._bytes_left = self._config.settings.sasl_server_max_receive_size
        self._arrived = asyncio.Event()
        self._is_handed_over = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Called for the TCP connection, and again once TLS runs over it."""
        self._transport = transport = cast(asyncio.Transport, transport)
        if self._task is None:
            self._admit(transport)
        elif self._task.done():
            transport.abort()
        elif self._listener.tls and not self._config.has_sasl:
            self._check_certificate(transport, self._listener.tls)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._bytes_left < 0:
            return
        self._bytes_left -= len(data)
        self._received += data[: self._bytes_max]
        self._arrived.set()

    async def read_frame(self) -> bytearray:
        received, limit = self._received, self._bytes_max
        while True:
            end = 4 + int.from_bytes(received[:4]) if len(received) >= 4 else 4
            if received.startswith(_TLS_HANDSHAKE):
                raise Refused(
                    f"it speaks TLS; its security.protocol must be {self._config.protocol}"
                )
            if end > limit or self._bytes_left < 0:
                self._logins.environment.meters.refusals["unauthenticated_bytes"] += 1
                raise Refused(f"its login is longer than sasl.server.max.receive.size={limit}")
            if len(received) >= end:
                frame = received[4:end]
                del received[:end]
                return frame
            await wait_for_event(self._arrived, None)

    def write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def _admit(self, transport: asyncio.Transport) -> None:
        host = (transport.get_extra_info("peername") or ("",))[0]
        self._session = Session(self._config.name, host)
        if not (self._listener.is_open and self._limits.reserve(host, self._config.name)):
            transport.abort()
        elif self._config.protocol == "PLAINTEXT":
            self._hand_over(None)
        else:
            self._task = self._logins.tasks.spawn(self._authenticate())
            self._task.add_done_callback(self._finish)
            if self._listener.tls:
                self._transport = None
                self._tls = TlsTransport(transport, self, self._listener.tls.server)

    async def _authenticate(self) -> None:
        timeout_s = self._logins.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                if await self._encrypt() and self._config.has_sasl:
                    await self._log_in()
        except TimeoutError:
            cause = f"it has not finished its handshake and login within {timeout_s:g} s"
            self._limits.report(self._session.host, "unauthenticated_time", cause)

    async def _encrypt(self) -> bool:
        tls, self._tls = self._tls, None
        try:
            if tls:
                await tls.accept(self._logins.handshakes)
        except ConnectionError:
            return False  # A load balancer's probe, most likely.
        except OSError as error:
            self._logins.report_failure("tls", self._session, describe_failure(error))
            return False
        return True

    def _check_certificate(self, transport: asyncio.Transport, tls: Tls) -> None:
        try:
            principal = principal_of(transport.get_extra_info("ssl_object"), tls.rules)
        except ValueError as error:
            self._logins.report_failure("tls", self._session, str(error))
            self._bytes_left = -1
        else:
            self._hand_over(principal)

    async def _log_in(self) -> None:
        login = SaslLogin(self._logins, self._listener, self._session, self)
        try:
            grant = await login.run()
            self._hand_over(grant.principal, grant)
        except (Refused, MalformedMessage) as error:
            login.attempt.report(error)
            await asyncio.sleep(
                self._config.settings.connection_failed_authentication_delay_ms / 1000
            )
            if login.refusal and self._transport:
                self.write(login.refusal)
                self._transport.close()
                await asyncio.Event().wait()  # Until it has closed, or the time is up.

    def _hand_over(self, principal: str | None, grant: Grant | None = None) -> None:
        assert grant or not self._config.has_sasl, "a client passed a SASL listener with no login"
        transport = self._transport
        if self._task and (not self._listener.is_open or self._bytes_left < 0):
            return
        if transport is None or (self._task and transport.is_closing()):
            return
        session = self._session
        if principal:
            user = grant.user if grant else None
            session = dataclasses.replace(session, principal=principal, user=user)
        connection = self._connect(session)
        self._is_handed_over = True
        transport.set_protocol(cast(asyncio.Protocol, connection))
        connection.connection_made(transport)
        if grant and grant.session_ms is not None:
            ExpiringLogin(self._logins, self._listener, connection, grant)
        if self._received:
            connection.data_received(bytes(self._received))

    def _finish(self, task: asyncio.Task[None]) -> None:
        if self._is_handed_over:
            return
        self._limits.release(self._session.host)
        if self._tls:
            self._tls.abort()
        if self._transport:
            self._transport.abort()
