"""Reads librdkafka's security settings, for the requests that Floodmark sends by itself."""

import os
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any

from floodmark.config import SettingError
from floodmark.config.access import MECHANISMS
from floodmark.config.declaration import split_list
from floodmark.config.oauth import OAUTHBEARER
from floodmark.config.syntax import Login
from floodmark.runtime.environment import Workers
from floodmark.security.client import ClientIdentity
from floodmark.security.pem import Pem, load_authorities, load_identity
from floodmark.security.provider import ProviderError, ProviderUrl, TokenSource

_NOT_SUPPORTED = ("ssl.keystore.location", "ssl.crl.location", "ssl.engine.location")
_SECURITY_PREFIXES = ("ssl", "sasl.", "https.", "enable.ssl.", "enable.sasl.")
_OAUTH_NAMES = (
    *("config", "method", "grant.type", "token.endpoint.url", "scope", "extensions"),
    *("client.id", "client.secret"),
    *("client.credentials.client.id", "client.credentials.client.secret"),
)
_FOLLOWED = {
    *(
        f"{name}.{form}"
        for name in ("ssl.ca", "ssl.key", "ssl.certificate", "https.ca")
        for form in ("location", "pem")
    ),
    *("ssl.key.password", "ssl.cipher.suites", "ssl.endpoint.identification.algorithm"),
    "enable.ssl.certificate.verification",
    *("sasl.mechanism", "sasl.mechanisms", "sasl.username", "sasl.password"),
    *(f"sasl.oauthbearer.{name}" for name in _OAUTH_NAMES),
}


def token_source_of(settings: Mapping[str, str]) -> TokenSource:
    def given(name: str) -> str:
        return settings.get(f"sasl.oauthbearer.{name}", "").strip()

    client_id = given("client.id") or given("client.credentials.client.id")
    secret = given("client.secret") or given("client.credentials.client.secret")
    url, grant = given("token.endpoint.url"), given("grant.type").lower() or "client_credentials"
    is_oidc = given("method").lower() == "oidc"
    if not (is_oidc and grant == "client_credentials" and url and client_id and secret):
        raise SettingError(
            "Floodmark's own requests get a token only with a client's secret. Set sasl.oauthbearer"
            ".method=oidc, and sasl.oauthbearer.token.endpoint.url, .client.id and .client.secret."
        )
    extensions = tuple(split_list(given("extensions")))
    endpoint = ProviderUrl(url, _trusting(settings, "https"))
    return TokenSource(endpoint, client_id, secret, given("scope"), extensions)


def identity_of(
    settings: Mapping[str, str],
    token_source: Callable[[Mapping[str, str]], TokenSource] = token_source_of,
) -> ClientIdentity:
    """Raises `SettingError` for what only librdkafka can do."""
    protocol = settings.get("security.protocol", "").strip().upper()
    context = _tls_context(settings) if protocol.endswith("SSL") else None
    if not protocol.startswith("SASL"):
        return ClientIdentity(lambda: context)
    mechanism = settings.get("sasl.mechanism", settings.get("sasl.mechanisms", "")).strip()
    if mechanism not in MECHANISMS:
        names = ", ".join(MECHANISMS)
        raise SettingError(f"Floodmark's own requests need a sasl.mechanism of {names}.")
    if mechanism == OAUTHBEARER:
        return ClientIdentity(lambda: context, token_source(settings), mechanism)
    login = Login(*(settings.get(f"sasl.{name}", "").lstrip() for name in ("username", "password")))
    return ClientIdentity(lambda: context, login, mechanism)


def exact_identity_of(config: Mapping[str, Any]) -> ClientIdentity:
    """For confluent-kafka's settings, of which each on security is followed or refused."""
    for name in config:
        if name.startswith(_SECURITY_PREFIXES) and name not in _FOLLOWED:
            raise SettingError(f"Floodmark's own requests cannot use {name}. Drop the setting.")
    settings = {name: str(value) for name, value in config.items()}
    if callback := config.get("oauth_cb"):
        return identity_of(settings, lambda _: _CallbackTokens(callback, settings))
    return identity_of(settings)


class _CallbackTokens(TokenSource):
    """Gets them from confluent-kafka's `oauth_cb`."""

    def __init__(self, callback: Callable[[str | None], Any], settings: Mapping[str, str]) -> None:
        super().__init__(ProviderUrl("file:oauth_cb"))
        self._call = lambda: callback(settings.get("sasl.oauthbearer.config"))

    async def _fetch(self, workers: Workers) -> tuple[str, float]:
        try:
            token, expires_at, *rest = await workers.run(self._call)
            extensions = rest[1] if len(rest) > 1 else {}
            self.extensions = tuple(f"{name}={value}" for name, value in extensions.items())
            return token, expires_at - time.time()
        except Exception as error:  # Its text may hold a secret.
            raise ProviderError(f"it raised {type(error).__name__}") from None


def _pem(settings: Mapping[str, str], name: str) -> Pem | None:
    if text := settings.get(f"{name}.pem"):
        return Pem(f"{name}.pem", text)
    path = settings.get(f"{name}.location")
    return Pem.read(f"{name}.location", path) if path else None


def _trusting(settings: Mapping[str, str], prefix: str) -> ssl.SSLContext:
    """librdkafka has one set of authorities for brokers, and one for the OAuth provider."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    location = settings.get(f"{prefix}.ca.location", "")
    if os.path.isdir(location):
        context.load_verify_locations(capath=location)
    elif location != "probe" and (authorities := _pem(settings, f"{prefix}.ca")):
        load_authorities(context, authorities)
    else:
        context.load_default_certs()
    return context


def _tls_context(settings: Mapping[str, str]) -> ssl.SSLContext:
    def is_off(name: str, *spellings: str) -> bool:
        return settings.get(name, "").strip().lower() in spellings

    for name in _NOT_SUPPORTED:
        if settings.get(name):
            raise SettingError(f"Floodmark's own requests cannot use {name}, but only PEM files.")
    context = _trusting(settings, "ssl")
    if (key := _pem(settings, "ssl.key")) and (chain := _pem(settings, "ssl.certificate")):
        load_identity(context, key, chain, settings.get("ssl.key.password"))
    if suites := settings.get("ssl.cipher.suites"):
        try:
            context.set_ciphers(suites)
        except ssl.SSLError:
            raise SettingError("ssl.cipher.suites names no cipher that OpenSSL has.") from None
    context.check_hostname = not is_off("ssl.endpoint.identification.algorithm", "none")
    if is_off("enable.ssl.certificate.verification", "false", "f", "0"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
