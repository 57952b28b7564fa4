"""A broker's listeners: each one's socket, settings, certificates and signing keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from floodmark.config import Endpoint, ListenerSettings, StaticSettings
from floodmark.config.oauth import OAUTHBEARER
from floodmark.runtime.network import Listener, Network
from floodmark.security.client import ClientIdentity
from floodmark.security.provider import ProviderUrl, TokenSource
from floodmark.server.auth.tls import Tls

if TYPE_CHECKING:
    from floodmark.server.auth.tokens import TokenValidator


@dataclass(slots=True)
class BoundListener:
    config: ListenerSettings
    socket: Listener
    tls: Tls | None
    tokens: "TokenValidator | None"
    #: Once it is not, a socket that was accepted already never becomes a `Connection`.
    is_open: bool = True


class Listeners:
    """`sockets` are in the order of the settings. Raises `SettingError` for a bad certificate."""

    def __init__(
        self, network: Network, static: StaticSettings, sockets: Sequence[Listener]
    ) -> None:
        self._network = network
        self.bound = [
            BoundListener(config, socket, _tls_of(config), _validator_of(config))
            for config, socket in zip(static.listeners(), sockets, strict=True)
        ]
        self.inter_broker = next(each for each in self.bound if each.config.is_inter_broker)
        self.takes_passwords = any(each.config.takes_passwords for each in self.bound)
        self.requires_authentication = any(
            each.config.has_sasl or each.config.client_auth != "none" for each in self.bound
        )
        self.key_sets = {each.config.name: each.tokens.keys for each in self.bound if each.tokens}
        self._own_tokens = _token_source_of(self.inter_broker.config)
        settings = static.broker()
        http = Tls("the HTTP listener", settings, "none") if settings.http_tls else None
        self.http_context = http.lasting_context() if http else None
        #: By listener. The names of those for Kafka's protocol are in upper case.
        self.certificates = {each.config.name: each.tls for each in self.bound if each.tls}
        self.certificates |= {"http": http} if http else {}

    @property
    def identity(self) -> ClientIdentity:
        """What this broker shows to the others."""
        tls, config = self.inter_broker.tls, self.inter_broker.config
        mechanism = config.settings.sasl_mechanism_inter_broker_protocol
        login = self._own_tokens or config.login
        return ClientIdentity(lambda: tls.client if tls else None, login, mechanism)

    @property
    def broker_name(self) -> str | None:
        """The user that this broker is to the others, if a password or a certificate makes it."""
        tls, config = self.inter_broker.tls, self.inter_broker.config
        if config.has_sasl:
            return config.login.user if config.login else None
        return tls.own_name if tls and config.client_auth != "none" else None

    def advertised(self) -> dict[str, Endpoint]:
        """The address that clients are given for each listener, by its name."""
        addresses = {}
        for each in self.bound:
            host, port = address = each.config.advertised or each.config.endpoint
            host = self._network.host_name() if address.is_wildcard else host
            addresses[each.config.name] = Endpoint(host, port or each.socket.port)
        return addresses

    def close(self) -> None:
        for each in self.bound:
            each.is_open = False
            each.socket.close()


def _validator_of(config: ListenerSettings) -> "TokenValidator | None":
    if OAUTHBEARER not in config.by_mechanism:
        return None
    from floodmark.server.auth.tokens import TokenValidator  # PyJWT is slow to import.

    return TokenValidator(config.name, config.by_mechanism[OAUTHBEARER])


def _token_source_of(config: ListenerSettings) -> TokenSource | None:
    settings = config.by_mechanism.get(OAUTHBEARER) if config.dials_with_token else None
    if not settings or not (url := settings.sasl_oauthbearer_token_endpoint_url):
        return None
    return TokenSource(ProviderUrl.of(url, settings), *config.client_credentials)


def _tls_of(config: ListenerSettings) -> Tls | None:
    if not config.has_tls:
        return None
    name = f"the {config.name} listener"
    return Tls(name, config.settings, config.client_auth, dials=config.is_inter_broker)
