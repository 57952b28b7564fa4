"""The keys with which an OAuth provider signs its tokens, kept fresh in the background.

Only public keys are taken, each for the algorithms of its kind, so a token's header cannot choose a
weaker check. One task does all the fetching, and tokens can hurry it only once in a while.
"""

import asyncio
import logging
from typing import Any, NamedTuple

import jwt

from floodmark.config import BrokerSettings, SettingError
from floodmark.runtime.backoff import backoff_s
from floodmark.runtime.environment import Environment, Workers
from floodmark.runtime.log_limiter import LogLimiter
from floodmark.runtime.tasks import wait_for_event
from floodmark.security.provider import ProviderError, ProviderUrl, parse_object
from floodmark.server.auth.tls import RENEWAL_INTERVAL_S

logger = logging.getLogger(__name__)

KEYS_MAX = 256
#: The least time between two fetches that tokens have caused.
ON_DEMAND_INTERVAL_S = 10.0
#: Shorter keys can be broken. Longer ones, and long exponents, are slow to check with.
_RSA_BITS = range(2048, 8192 + 1)
_RSA_EXPONENT_MAX = 1 << 64
_WARNING_INTERVAL_S = 60.0

#: By a key's curve, or else its type.
_ALGORITHMS = {
    "RSA": ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    "P-256": ("ES256",),
    "P-384": ("ES384",),
    "P-521": ("ES512",),
    "Ed25519": ("EdDSA",),
    "Ed448": ("EdDSA",),
}
ALGORITHMS = tuple(name for names in _ALGORITHMS.values() for name in names)
_PUBLIC_MEMBERS = ("kty", "crv", "n", "e", "x", "y")


class Key(NamedTuple):
    id: object
    algorithms: tuple[str, ...]
    public: Any


def parse_keys(content: bytes) -> list[Key]:
    """A key that cannot be used is passed over, since providers list those for other uses too."""
    listed = parse_object(content).get("keys")
    if not isinstance(listed, list):
        raise ProviderError('its content has no list of "keys"')
    if len(listed) > KEYS_MAX:
        raise ProviderError(f"it lists more than {KEYS_MAX} keys")
    return [key for entry in listed if isinstance(entry, dict) and (key := _signing_key(entry))]


def _signing_key(entry: dict[str, Any]) -> Key | None:
    members = {name: entry[name] for name in _PUBLIC_MEMBERS if name in entry}
    try:
        if entry.get("use", "sig") != "sig" or "verify" not in entry.get("key_ops", ["verify"]):
            return None
        is_rsa = entry["kty"] == "RSA"
        possible = _ALGORITHMS["RSA" if is_rsa else entry["crv"]]
        if not (algorithms := tuple(a for a in possible if entry.get("alg", a) == a)):
            return None
        public = jwt.PyJWK(members, algorithms[0]).key
    except Exception:  # The libraries raise many kinds, and no provider may stop the broker.
        return None
    if is_rsa and (
        public.key_size not in _RSA_BITS or public.public_numbers().e > _RSA_EXPONENT_MAX
    ):
        return None
    return Key(entry.get("kid"), algorithms, public)


class KeySet:
    """Raises `SettingError` for a file without keys. A provider that is down stops no start."""

    def __init__(self, settings: BrokerSettings) -> None:
        self._settings = settings
        self._url = ProviderUrl.of(settings.sasl_oauthbearer_jwks_endpoint_url or "", settings)
        #: None until the provider has answered. From then on its last good answer stands.
        self.keys: list[Key] | None = None
        self._content: bytes | None = None
        #: How many fetches in a row have failed.
        self.failures = 0
        self._is_fetching = True
        self._is_resting = False
        self._wanted = asyncio.Event()
        self._fetched = asyncio.Event()
        self._warnings = LogLimiter(_WARNING_INTERVAL_S)
        if self._url.path:
            self._read_first_keys()

    async def wait_for_fetch(self) -> None:
        """For the one that is under way, if any."""
        if self._is_fetching:
            await self._fetched.wait()

    async def look_again(self) -> None:
        """Ask for a fetch, and wait for it unless it has to be put off."""
        self._wanted.set()
        if not self._is_resting:
            await self._fetched.wait()

    async def keep_fresh(self, environment: Environment) -> None:
        settings, workers = self._settings, environment.workers("jwks", 1)
        interval_s = settings.sasl_oauthbearer_jwks_endpoint_refresh_ms / 1000
        if self._url.path:
            interval_s = min(interval_s, RENEWAL_INTERVAL_S)
        first_s = settings.sasl_oauthbearer_jwks_endpoint_retry_backoff_ms / 1000
        longest_s = settings.sasl_oauthbearer_jwks_endpoint_retry_backoff_max_ms / 1000
        was_wanted = False
        try:
            while True:
                await self._fetch(environment, workers)
                if self.failures:
                    await self._rest(backoff_s(self.failures - 1, first_s, longest_s))
                    continue
                rest_s = min(ON_DEMAND_INTERVAL_S, interval_s) if was_wanted else 0
                if rest_s:
                    await self._rest(rest_s)
                was_wanted = await wait_for_event(self._wanted, interval_s - rest_s)
        finally:
            await workers.close()

    async def _rest(self, duration_s: float) -> None:
        self._is_resting = True
        await asyncio.sleep(duration_s)
        self._is_resting = False

    async def _fetch(self, environment: Environment, workers: Workers) -> None:
        self._is_fetching = True
        self._wanted.clear()
        try:
            content = await self._url.read(workers)
            if content != self._content:
                self.keys = await workers.run(lambda: parse_keys(content))
            if content != self._content or self.failures:
                level = logging.INFO if self.keys else logging.WARNING
                logger.log(level, "Signing keys at %s: %d", self._url, len(self.keys or ()))
            self._content, self.failures = content, 0
        except ProviderError as error:
            self.failures += 1
            if self._warnings.allows(environment.clock.monotonic()):
                effect = "The last ones stay in use" if self.keys else "No token can be checked"
                logger.warning("Cannot get the keys at %s: %s. %s", self._url, error, effect)
        self._is_fetching = False
        self._fetched.set()
        self._fetched.clear()

    def _read_first_keys(self) -> None:
        try:
            self.keys = parse_keys(self._url.read_file())
            if not self.keys:
                raise ProviderError("it has no public signing key (RSA needs 2048 bits)")
        except ProviderError as error:
            raise SettingError(
                f"Cannot use sasl.oauthbearer.jwks.endpoint.url={self._url}: {error}."
            ) from None
