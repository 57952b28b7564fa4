"""The client's side of TLS and SASL. A connection is handed over only once it has logged in.

It then logs in again before each session ends (KIP-368), unseen by whoever sends on it.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable
from typing import NamedTuple, Protocol

from floodmark.config import Endpoint
from floodmark.config.syntax import Login
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.sasl_authenticate import SaslAuthenticateRequest
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest
from floodmark.runtime.environment import Environment
from floodmark.runtime.log_limiter import LogLimiter
from floodmark.runtime.network import Listener
from floodmark.runtime.peer import Peer
from floodmark.runtime.tasks import TaskScope
from floodmark.security import scram
from floodmark.security.pem import describe_failure
from floodmark.security.provider import ProviderError, TokenSource

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_S = 60.0
_WARNED_ADDRESSES_MAX = 1000
#: The share of a session after which it is renewed.
_RENEWED_AT = 0.75
_RENEWAL_INTERVAL_MIN_S = 0.05
_BAD_PASSWORD = "the user or the password is wrong"
_BAD_TOKEN = "the token was refused, for a reason that is in that broker's log"


class LoginFailed(ConnectionError):
    """The other side is there, and one of the two does not accept the other."""


class ClientIdentity(NamedTuple):
    """What a client brings. With neither part, it speaks plain text and is anonymous."""

    #: Asked for each connection, since certificates are renewed.
    tls: Callable[[], ssl.SSLContext | None] = lambda: None
    login: Login | TokenSource | None = None
    mechanism: str = "PLAIN"


class SecuredNetwork:
    """A `Network` whose connections are `Peer`s that have proved who they are."""

    def __init__(
        self,
        environment: Environment,
        identity: ClientIdentity,
        on_failure: Callable[[Endpoint, LoginFailed], None] = lambda address, error: None,
    ) -> None:
        self._environment = environment
        self._identity = identity
        self._on_failure = on_failure
        self._workers = environment.workers("logins", 1) if identity.login else None
        self._tasks = TaskScope(
            lambda error: logger.error("A login met an internal error", exc_info=error)
        )
        #: The last salt and iterations, and the password hashed with them.
        self._hashed: tuple[tuple[bytes, int], bytes] | None = None

    def host_name(self) -> str:
        return self._environment.network.host_name()

    def listen(self, host: str, port: int) -> Listener:
        return self._environment.network.listen(host, port)

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        assert isinstance(protocol, Peer)
        await self._environment.network.connect(host, port, protocol)
        try:
            if context := self._identity.tls():
                await self._encrypt(protocol, context, host)
            login = self._identity.login
            if login and (lifetime_s := await self._log_in(protocol, login)) and protocol.is_open:
                renewing = self._keep_logged_in(protocol, login, lifetime_s, Endpoint(host, port))
                protocol.on_close = self._tasks.spawn(renewing).cancel
        except LoginFailed as error:
            self._on_failure(Endpoint(host, port), error)
            raise

    async def close(self) -> None:
        await self._tasks.close()
        if self._workers:
            await self._workers.close()

    async def _encrypt(self, peer: Peer, context: ssl.SSLContext, host: str) -> None:
        try:
            await peer.start_tls(context, host)
        except OSError as error:
            raise LoginFailed(f"the TLS handshake failed: {describe_failure(error)}") from None
        try:
            # TLS 1.3 refuses a client's certificate only after the client thinks it is done.
            await peer.send(ApiVersionsRequest(), 0)
        except ConnectionError:
            raise LoginFailed(
                "it hung up after the TLS handshake, as it does if it refuses our certificate"
            ) from None

    async def _log_in(self, peer: Peer, login: Login | TokenSource) -> float:
        """Gives the seconds for which the login holds, or 0 if it does for good."""
        name, lifetime_ms = self._identity.mechanism, 0

        async def exchange(message: bytes) -> bytes:
            nonlocal lifetime_ms
            response = await peer.send(SaslAuthenticateRequest(message), 1)
            if response.error_code:
                raise scram.Refused(_BAD_PASSWORD if isinstance(login, Login) else _BAD_TOKEN)
            lifetime_ms = response.session_lifetime_ms
            return bytes(response.auth_bytes)

        try:
            # Before any request is held back, since the provider may be slow.
            bearer = await self._bearer_message(login) if isinstance(login, TokenSource) else b""
            with peer.holding():
                offer = await peer.send(SaslHandshakeRequest(name), 1)
                if offer.error_code:
                    raise scram.Refused(f"it offers {', '.join(offer.mechanisms) or 'no SASL'}")
                if isinstance(login, TokenSource):
                    if await exchange(bearer):
                        login.note_refusal()
                        raise scram.Refused(_BAD_TOKEN)
                elif name == "PLAIN":
                    await exchange(f"\0{login.user}\0{login.password}".encode())
                else:
                    random = self._environment.random
                    client = scram.ScramClient(scram.MECHANISMS[name], login.user, random.randbytes)
                    challenge = client.read_challenge(await exchange(client.first))
                    proof = client.prove(await self._hash(login, challenge))
                    client.check_server(await exchange(proof))
        except (scram.Refused, ProviderError, ConnectionError) as error:
            who = f" as {login.user!r}" if isinstance(login, Login) else ""
            raise LoginFailed(f"the {name} login{who} failed: {error}") from None
        return lifetime_ms / 1000

    async def _keep_logged_in(
        self, peer: Peer, login: Login | TokenSource, lifetime_s: float, address: Endpoint
    ) -> None:
        try:
            while lifetime_s > 0:
                await asyncio.sleep(max(lifetime_s * _RENEWED_AT, _RENEWAL_INTERVAL_MIN_S))
                lifetime_s = await self._log_in(peer, login)
        except LoginFailed as error:
            self._on_failure(address, error)
            peer.close(str(error))

    async def _bearer_message(self, source: TokenSource) -> bytes:
        assert self._workers
        token = await source.token(self._environment.clock, self._workers, self._tasks)
        return "\x01".join(["n,,", f"auth=Bearer {token}", *source.extensions, "", ""]).encode()

    async def _hash(self, login: Login, challenge: tuple[bytes, int]) -> bytes:
        if self._hashed is None or self._hashed[0] != challenge:
            assert self._workers
            mechanism = scram.MECHANISMS[self._identity.mechanism]
            salted = await self._workers.run(lambda: mechanism.salted(login.password, *challenge))
            self._hashed = challenge, salted
        return self._hashed[1]


class Addressed(Protocol):
    @property
    def host(self) -> str: ...

    @property
    def port(self) -> int: ...


class Dialer:
    """Opens this broker's connections to the others, and logs a login that one refuses."""

    def __init__(self, environment: Environment, identity: ClientIdentity) -> None:
        self.network = SecuredNetwork(environment, identity, self._report)
        self._clock = environment.clock
        self._log_limiter = LogLimiter(_WARNING_INTERVAL_S, keys_max=_WARNED_ADDRESSES_MAX)

    async def connect(self, broker: Addressed, client_id: str, response_bytes_max: int) -> Peer:
        address = broker.host, broker.port
        return await Peer.connect(self.network, *address, client_id, response_bytes_max)

    def _report(self, address: Endpoint, error: LoginFailed) -> None:
        if self._log_limiter.allows(self._clock.monotonic(), address):
            logger.error(
                "Cannot authenticate with the broker at %s: %s. Check the inter-broker listener's"
                " certificates and SASL settings on both",
                *(address, error),
            )
