"""The broker's side of a SASL conversation, and the report of each handshake or login that fails.

Until a client has logged in, it is answered only ApiVersions, SaslHandshake and SaslAuthenticate.
A first login and a later one on the same connection pass through the same `Attempt`.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from floodmark.cluster.records import User
from floodmark.cluster.view import ClusterView
from floodmark.config.declaration import DAY_MS
from floodmark.config.oauth import OAUTHBEARER
from floodmark.protocol import framing
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.sasl_authenticate import (
    SaslAuthenticateRequest,
    SaslAuthenticateResponse,
)
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest, SaslHandshakeResponse
from floodmark.protocol.schema import Request, Response
from floodmark.runtime.environment import Environment, Workers
from floodmark.runtime.log_limiter import LogLimiter
from floodmark.runtime.meters import LoginMethod
from floodmark.runtime.tasks import TaskScope
from floodmark.security import scram
from floodmark.security.scram import InvalidToken, Refused, Undecided
from floodmark.server.auth.authorizer import Authorizer
from floodmark.server.auth.passwords import Passwords
from floodmark.server.network.listeners import BoundListener, Listeners
from floodmark.server.requests.api import Routes, refuse_version
from floodmark.server.requests.call import Call, Session

logger = logging.getLogger(__name__)

#: For the TLS handshake and the login together.
LOGIN_TIMEOUT_S = 30.0
#: A client asks again if the broker does not know the version that it asked in.
_VERSION_REQUESTS_MAX = 3
#: Clients overflow when they turn a much longer one into nanoseconds.
SESSION_MS_MAX = 365 * DAY_MS
_INVALID_TOKEN = '{"status":"invalid_token"}'


@dataclass
class Logins:
    """What all of a broker's logins share."""

    environment: Environment
    view: ClusterView
    passwords: Passwords
    authorizer: Authorizer
    routes: Routes
    tasks: TaskScope
    handshakes: Workers
    listeners: Listeners

    def __post_init__(self) -> None:
        self.log_limiter = LogLimiter(60.0, keys_max=50, lines_per_key=10)

    @property
    def timeout_s(self) -> float:
        idle_s = self.view.settings.connections_max_idle_ms / 1000
        return min(LOGIN_TIMEOUT_S, idle_s) if idle_s > 0 else LOGIN_TIMEOUT_S

    def report_failure(self, method: LoginMethod, session: Session, cause: str) -> None:
        self.environment.meters.failed_logins[method] += 1
        if self.log_limiter.allows(self.environment.clock.monotonic(), cause):
            is_last = self.log_limiter.is_spent(cause)
            logger.warning(
                "Refused %s on the %s listener: %s%s",
                *(session.host, session.listener, cause),
                ". More like it are only counted, for up to a minute" if is_last else "",
            )


class Grant(NamedTuple):
    """What a login has proved, and for how long."""

    principal: str
    mechanism: str
    #: Who logged in with a password.
    user: User | None
    #: How soon the client must log in again, if ever.
    session_ms: int | None
    #: How soon its token expires.
    token_ms: int | None


class Attempt:
    """One try at logging in. On a connection that has a `previous` login, it must be the same."""

    def __init__(
        self,
        logins: Logins,
        listener: BoundListener,
        session: Session,
        previous: Grant | None = None,
    ) -> None:
        self._logins = logins
        self._listener = listener
        self._session = session
        self._previous = previous
        self._scram: scram.ScramServer | None = None
        #: Who the client claims to be.
        self._user = ""
        self._has_failed = False
        #: The one that the handshake chose.
        self.mechanism = ""
        self.grant: Grant | None = None

    async def answer(self, message: bytes) -> SaslAuthenticateResponse:
        """Raises `Refused`. There is a `grant` once the client has no more to send."""
        if self._has_failed:
            raise InvalidToken
        if self._previous and self._previous.mechanism != self.mechanism:
            raise Refused("it tried to log in again with another mechanism")
        reply = b""
        if self.mechanism == OAUTHBEARER:
            try:
                await self._check_token(message)
            except InvalidToken as error:
                self.report(error)  # At once, since a client need not answer the challenge.
                reply = _INVALID_TOKEN.encode()
        elif self.mechanism == "PLAIN":
            await self._check_plain(message)
        else:
            reply = self._check_scram(message)
        lifetime_ms = (self.grant.session_ms or 0) if self.grant else 0
        return SaslAuthenticateResponse(auth_bytes=reply, session_lifetime_ms=lifetime_ms)

    def refusal(self, error: Refused) -> SaslAuthenticateResponse | None:
        """It does not say what was wrong, which is for the log."""
        if isinstance(error, Undecided):
            return None
        message = f"Authentication failed: invalid credentials for SASL mechanism {self.mechanism}"
        if isinstance(error, InvalidToken):
            message = _INVALID_TOKEN
        return SaslAuthenticateResponse(ErrorCode.SASL_AUTHENTICATION_FAILED, message)

    def report(self, error: Exception) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        cause = str(error) if isinstance(error, Refused) else "a request was malformed"
        # A name that is no user's may be a password that was typed in the wrong place.
        if self._user in self._logins.view.image.users:
            cause += f" (user {self._user!r})"
        self._logins.report_failure("sasl", self._session, cause)

    async def _check_plain(self, message: bytes) -> None:
        try:
            acting_as, self._user, password = message.decode().split("\0")
        except ValueError:
            raise Refused("its PLAIN message was malformed") from None
        if acting_as not in ("", self._user):
            raise Refused("it asked to act as another user")
        if not await self._logins.passwords.check(self._user, password):
            raise Refused("wrong user or password")
        self._accept(self._user)

    def _check_scram(self, message: bytes) -> bytes:
        if self._scram:
            signature = self._scram.verify(message)
            self._accept(self._user)
            return signature
        passwords, random = self._logins.passwords, self._logins.environment.random
        mechanism = scram.MECHANISMS[self.mechanism]
        self._scram = scram.ScramServer(
            mechanism, lambda user: passwords.credential(user, mechanism.name), random.randbytes
        )
        challenge = self._scram.challenge(message)
        self._user = self._scram.user
        return challenge

    async def _check_token(self, message: bytes) -> None:
        assert self._listener.tokens
        name, left_ms = await self._listener.tokens.check(message, self._logins.environment.clock)
        # Brokers are super users so that they can replicate, not so that a provider can be one.
        if name == self._logins.listeners.broker_name:
            raise InvalidToken(f"its token is for {name!r}, the name that brokers use")
        self._accept(name, left_ms)

    def _accept(self, name: str, token_ms: int | None = None) -> None:
        principal = f"User:{name}"
        if self._previous and self._previous.principal != principal:
            raise Refused(f"it is {self._previous.principal!r}, and logged in again as another")
        # A password's check ends on the image as it is now, so no removal can slip in between.
        user = self._logins.view.image.users[name] if token_ms is None else None
        session_ms = token_ms = token_ms and min(token_ms, SESSION_MS_MAX)
        if most_ms := self._listener.config.by_mechanism[self.mechanism].connections_max_reauth_ms:
            session_ms = min(most_ms, SESSION_MS_MAX if token_ms is None else token_ms)
        self.grant = Grant(principal, self.mechanism, user, session_ms, token_ms)


class FrameStream(Protocol):
    async def read_frame(self) -> bytearray: ...

    def write(self, data: bytes) -> None: ...


class SaslLogin:
    """A connection's first login, which reads its own frames."""

    def __init__(
        self, logins: Logins, listener: BoundListener, session: Session, stream: FrameStream
    ) -> None:
        self._logins = logins
        self._listener = listener.config
        self._session = session
        self._stream = stream
        self._header = framing.RequestHeader(0, 0, 0, "", 0)
        #: After version 0 of the handshake, tokens travel bare, and a refusal has no words.
        self._is_bare = False
        self.attempt = Attempt(logins, listener, session)
        #: What to tell the client after `Refused`.
        self.refusal = b""

    async def run(self) -> Grant:
        """Raises `Refused` or `MalformedMessage`; a connection has one attempt."""
        attempt = self.attempt
        attempt.mechanism = await self._shake_hands()
        try:
            while attempt.grant is None:
                self._send(await attempt.answer(await self._receive()))
        except Refused as error:
            is_asked = self._header.api_key == SaslAuthenticateRequest.API_KEY
            if is_asked and (refusal := attempt.refusal(error)):
                self.refusal = self._framed(refusal)
            raise
        return attempt.grant

    async def _shake_hands(self) -> str:
        for _ in range(_VERSION_REQUESTS_MAX + 1):
            frame = await self._next_request()
            if self._header.api_key != framing.API_VERSIONS_KEY:
                break
            self._list_versions(frame)
        name: str = self._read(SaslHandshakeRequest, frame).mechanism
        offered = self._listener.mechanisms
        if name not in offered:
            refusal = SaslHandshakeResponse(ErrorCode.UNSUPPORTED_SASL_MECHANISM, offered)
            self.refusal = self._framed(refusal)
            raise Refused(f"it asked for a mechanism other than {', '.join(offered)}")
        self._is_bare = self._header.version == 0
        self._stream.write(self._framed(SaslHandshakeResponse(ErrorCode.NONE, offered)))
        return name

    def _list_versions(self, frame: bytearray) -> None:
        key, version, client_id = self._header.api_key, self._header.version, self._header.client_id
        route = self._logins.routes[key]
        if version in route.versions:
            call = Call(self._logins.authorizer, version, client_id, self._session)
            response = route.serve(call, framing.read_request(route.request, self._header, frame))
            assert isinstance(response, Response)
        else:
            response = refuse_version(self._logins.routes, key, version)
            self._header = replace(self._header, version=0)
        self._stream.write(self._framed(response))

    async def _receive(self) -> bytes:
        if self._is_bare:
            return bytes(await self._stream.read_frame())
        return bytes(self._read(SaslAuthenticateRequest, await self._next_request()).auth_bytes)

    def _send(self, response: SaslAuthenticateResponse) -> None:
        if self._is_bare:
            self._stream.write(len(response.auth_bytes).to_bytes(4) + response.auth_bytes)
        else:
            self._stream.write(self._framed(response))

    async def _next_request(self) -> bytearray:
        frame = await self._stream.read_frame()
        self._header = framing.read_request_header(frame)
        return frame

    def _read(self, kind: type[Request], frame: bytearray) -> Any:
        if self._header.api_key != kind.API_KEY or self._header.version not in kind.VERSIONS:
            self._header = replace(self._header, api_key=-1)
            raise Refused(
                f"it did not log in; its security.protocol must be {self._listener.protocol}"
            )
        return framing.read_request(kind, self._header, frame)

    def _framed(self, response: Response) -> bytes:
        version, correlation_id = self._header.version, self._header.correlation_id
        return b"".join(framing.write_response(response, version, correlation_id))
