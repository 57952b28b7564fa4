"""A login that expires, and the client's renewals of it on the open connection (KIP-368).

No request begins after the session's end, or in the middle of a renewal. That is kept by giving the
connection other routes at those moments, so a request in between pays nothing. Those that began
earlier are answered in their order.

A connection is closed when its token expires. Past `connections.max.reauth.ms` alone it stays, and
may only log in again, since Java's client puts that off until it has something to send.
"""

import asyncio
import logging
import math
from typing import NoReturn

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.sasl_authenticate import (
    SaslAuthenticateRequest,
    SaslAuthenticateResponse,
)
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest, SaslHandshakeResponse
from floodmark.protocol.schema import Request
from floodmark.security.scram import Refused
from floodmark.server.network.connection import Connection
from floodmark.server.network.listeners import BoundListener
from floodmark.server.network.logins import Attempt, Grant, Logins
from floodmark.server.requests.api import CloseConnection, Handler, Routes
from floodmark.server.requests.call import Call

logger = logging.getLogger(__name__)

#: A login costs more than a request and counts against no quota. A shorter session lowers this.
RENEWAL_INTERVAL_MIN_S = 1.0


class ExpiringLogin:
    """It takes charge of the connection's routes, and lives as long as that does."""

    def __init__(
        self, logins: Logins, listener: BoundListener, connection: Connection, grant: Grant
    ) -> None:
        self._logins = logins
        self._listener = listener
        self._connection = connection
        self._now = logins.environment.clock.monotonic
        self._renewal_began_at = -math.inf
        self._attempt: Attempt | None = None
        self._timers: list[asyncio.TimerHandle] = []
        connection.on_lost = self._let_go
        self._begin_session(grant)

    def _begin_session(self, grant: Grant) -> None:
        assert grant.session_ms is not None
        self._grant, self._attempt = grant, None
        self._serve(self._logins.routes, SaslHandshakeRequest, self._shake_hands)
        self._cancel_timers()
        call_later = asyncio.get_running_loop().call_later
        self._timers.append(call_later(grant.session_ms / 1000, self._end_session))
        if grant.token_ms is not None:
            self._timers.append(call_later(grant.token_ms / 1000, self._close))
        if not grant.session_ms:
            self._end_session()  # A request may be waiting already, and would beat the timer.

    def _end_session(self) -> None:
        if self._attempt is None:
            self._serve(self._refusing(), SaslHandshakeRequest, self._shake_hands)

    def _close(self) -> None:
        """This also ends a long poll, which would go on to deliver what is written later."""
        session = self._connection.session
        if self._logins.log_limiter.allows(self._now(), "expiry"):
            logger.info(
                "Closing the connection from %s: the token of %r has expired",
                *(session.host, session.principal),
            )
        self._connection.end()

    def _shake_hands(self, call: Call, request: SaslHandshakeRequest) -> SaslHandshakeResponse:
        interval_s = min(RENEWAL_INTERVAL_MIN_S, (self._grant.session_ms or 0) / 2000)
        # After version 0 the messages would travel bare, and only a first login can read those.
        if call.version == 0 or self._now() < self._renewal_began_at + interval_s:
            return SaslHandshakeResponse(ErrorCode.ILLEGAL_SASL_STATE)
        self._renewal_began_at = self._now()
        self._attempt = Attempt(self._logins, self._listener, call.session, self._grant)
        self._attempt.mechanism = request.mechanism
        offered = self._listener.config.mechanisms
        if request.mechanism not in offered:
            self._fail(Refused(f"it asked for a mechanism other than {', '.join(offered)}"))
            asyncio.get_running_loop().call_soon(self._connection.end)
            return SaslHandshakeResponse(ErrorCode.UNSUPPORTED_SASL_MECHANISM, offered)
        self._serve(self._refusing(), SaslAuthenticateRequest, self._authenticate)
        return SaslHandshakeResponse(ErrorCode.NONE, offered)

    async def _authenticate(
        self, call: Call, request: SaslAuthenticateRequest
    ) -> SaslAuthenticateResponse:
        attempt, settings = self._attempt, self._listener.config.settings
        assert attempt
        try:
            if len(request.auth_bytes) > (limit := settings.sasl_server_max_receive_size):
                raise Refused(f"its login is longer than sasl.server.max.receive.size={limit}")
            response = await attempt.answer(bytes(request.auth_bytes))
        except Refused as error:
            self._fail(error)
            await asyncio.sleep(settings.connection_failed_authentication_delay_ms / 1000)
            if not (refusal := attempt.refusal(error)):
                raise CloseConnection from None
            # Sooner than that, ending the connection would cancel this handler and its reply.
            handler = asyncio.current_task()
            assert handler
            handler.add_done_callback(lambda _: self._connection.end())
            return refusal
        if attempt.grant:
            self._begin_session(attempt.grant)
        return response

    def _fail(self, error: Refused) -> None:
        assert self._attempt
        self._attempt.report(error)
        self._connection.routes = self._refusing()

    def _serve(self, others: Routes, request: type[Request], handler: Handler) -> None:
        route = self._logins.routes[request.API_KEY]._replace(serve=handler)
        self._connection.routes = {**others, request.API_KEY: route}

    def _refusing(self) -> Routes:
        return {key: route._replace(serve=_refuse) for key, route in self._logins.routes.items()}

    def _cancel_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _let_go(self) -> None:
        """Leave no timer, and no cycle that only the collector could free."""
        self._cancel_timers()
        self._connection.routes, self._connection.on_lost = {}, None


def _refuse(call: Call, request: Request) -> NoReturn:
    raise CloseConnection(
        f"{call.session.principal!r} sent a request when it was due to log in again (KIP-368)"
    )
