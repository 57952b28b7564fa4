"""The broker's side of a SASL conversation, and the report of each handshake or login that fails.

Until a client has logged in, it is answered only ApiVersions, SaslHandshake and SaslAuthenticate.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, Protocol

from floodmark.cluster.records import User
from floodmark.cluster.view import ClusterView
from floodmark.config import ListenerSettings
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
from floodmark.server.auth import scram
from floodmark.server.auth.authorizer import Authorizer
from floodmark.server.auth.passwords import Passwords
from floodmark.server.auth.scram import Refused
from floodmark.server.requests.api import Routes, refuse_version
from floodmark.server.requests.call import Call, Session

logger = logging.getLogger(__name__)

#: For the TLS handshake and the login together.
LOGIN_TIMEOUT_S = 30.0
#: A client asks again if the broker does not know the version that it asked in.
_VERSION_REQUESTS_MAX = 3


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

    def __post_init__(self) -> None:
        self._log_limiter = LogLimiter(60.0, keys_max=50, lines_per_key=10)

    @property
    def timeout_s(self) -> float:
        idle_s = self.view.settings.connections_max_idle_ms / 1000
        return min(LOGIN_TIMEOUT_S, idle_s) if idle_s > 0 else LOGIN_TIMEOUT_S

    def report_failure(self, method: LoginMethod, session: Session, cause: str) -> None:
        self.environment.meters.failed_logins[method] += 1
        if self._log_limiter.allows(self.environment.clock.monotonic(), cause):
            is_last = self._log_limiter.is_spent(cause)
            logger.warning(
                "Refused %s on the %s listener: %s%s",
                *(session.host, session.listener, cause),
                ". More like it are only counted, for up to a minute" if is_last else "",
            )


class FrameStream(Protocol):
    async def read_frame(self) -> bytearray: ...

    def write(self, data: bytes) -> None: ...


class SaslLogin:
    def __init__(
        self, logins: Logins, listener: ListenerSettings, session: Session, stream: FrameStream
    ) -> None:
        self._logins = logins
        self._listener = listener
        self._session = session
        self._stream = stream
        self._header = framing.RequestHeader(0, 0, 0, "", 0)
        #: After version 0 of the handshake, tokens travel bare, and a refusal has no words.
        self._is_bare = False
        #: Who the client claims to be.
        self._user = ""
        #: What to tell the client after `Refused`.
        self.refusal = b""

    async def run(self) -> User:
        """Raises `Refused` or `MalformedMessage`; a connection has one attempt."""
        name = await self._shake_hands()
        try:
            if name == "PLAIN":
                await self._check_plain()
            else:
                await self._check_scram(scram.MECHANISMS[name])
        except Refused:
            if not self._is_bare and self._header.api_key == SaslAuthenticateRequest.API_KEY:
                message = f"Authentication failed: invalid credentials for SASL mechanism {name}"
                refusal = SaslAuthenticateResponse(ErrorCode.SASL_AUTHENTICATION_FAILED, message)
                self.refusal = self._framed(refusal)
            raise
        # Both checks end on the image as it is now, so no removal can slip in between.
        return self._logins.view.image.users[self._user]

    def describe_failure(self, error: Exception) -> str:
        cause = str(error) if isinstance(error, Refused) else "a request was malformed"
        # A name that is no user's may be a password that was typed in the wrong place.
        is_user = self._user in self._logins.view.image.users
        return f"{cause} (user {self._user!r})" if is_user else cause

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

    async def _check_plain(self) -> None:
        try:
            acting_as, self._user, password = (await self._receive()).decode().split("\0")
        except ValueError:
            raise Refused("its PLAIN message was malformed") from None
        if acting_as not in ("", self._user):
            raise Refused("it asked to act as another user")
        if not await self._logins.passwords.check(self._user, password):
            raise Refused("wrong user or password")
        self._send(b"")

    async def _check_scram(self, mechanism: scram.Mechanism) -> None:
        passwords, random = self._logins.passwords, self._logins.environment.random
        server = scram.ScramServer(
            mechanism, lambda user: passwords.credential(user, mechanism.name), random.randbytes
        )
        self._send(server.challenge(await self._receive()))
        self._user = server.user
        self._send(server.verify(await self._receive()))

    async def _receive(self) -> bytes:
        if self._is_bare:
            return bytes(await self._stream.read_frame())
        return bytes(self._read(SaslAuthenticateRequest, await self._next_request()).auth_bytes)

    def _send(self, token: bytes) -> None:
        if self._is_bare:
            self._stream.write(len(token).to_bytes(4) + token)
        else:
            self._stream.write(self._framed(SaslAuthenticateResponse(auth_bytes=token)))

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
