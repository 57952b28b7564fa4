"""Requests to an OAuth provider, and the token that a client of it holds.

Every answer is bounded in bytes and in time. No message here repeats a token or a secret.
"""

import asyncio
import base64
import contextlib
import json
import logging
import math
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast
from urllib.parse import unquote, urlsplit

from floodmark.config import BrokerSettings
from floodmark.config.declaration import shown
from floodmark.config.oauth import is_on_loopback
from floodmark.config.syntax import oauth_options
from floodmark.runtime.backoff import backoff_s
from floodmark.runtime.environment import Clock, Workers
from floodmark.runtime.private_files import read_key_file
from floodmark.runtime.tasks import TaskScope
from floodmark.security.pem import Pem, describe_failure, load_authorities

logger = logging.getLogger(__name__)

ANSWER_BYTES_MAX = 256 << 10
TIMEOUT_S = 10.0
#: RFC 6750's b64token.
TOKEN_FORM = r"[A-Za-z0-9._~+/-]+=*"

#: A token is replaced at this share of its life, which is before a session on it is renewed.
_REPLACED_AT = 0.7
#: How long a login that has an older token waits for a new one.
_PATIENCE_S = 1.0
_UNSTATED_LIFE_S = 60.0
_RETRY_MIN_S, _RETRY_MAX_S = 0.5, 10.0


class ProviderError(Exception):
    """The provider gave no answer that can be used."""


class ProviderUrl:
    """`authorities` vouch for an https server. Without them, the system's do."""

    def __init__(self, url: str, authorities: ssl.SSLContext | None = None) -> None:
        parts = urlsplit(url)
        self._url = url
        self._authorities = authorities
        self.path = unquote(parts.path) if parts.scheme == "file" else None
        if not self.path:
            import aiohttp  # noqa: F401  It is slow to import, which no request should wait for.

    @classmethod
    def of(cls, url: str, settings: BrokerSettings) -> "ProviderUrl":
        """As in Kafka, a private authority is named in the options of `sasl.jaas.config`."""
        location = oauth_options(settings.sasl_jaas_config).get("ssl.truststore.location")
        if not location:
            return cls(url)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        load_authorities(context, Pem.read("ssl.truststore.location", location))
        return cls(url, context)

    def __str__(self) -> str:
        return shown(self._url.partition("?")[0])

    def read_file(self) -> bytes:
        """Blocks."""
        assert self.path
        try:
            content = read_key_file(self.path)
        except (OSError, ValueError) as error:
            raise ProviderError(getattr(error, "strerror", None) or str(error)) from None
        _check_length(len(content))
        return content

    async def read(self, workers: Workers) -> bytes:
        return await (workers.run(self.read_file) if self.path else self.request("GET"))

    async def request(
        self, method: str, form: Mapping[str, str] | None = None, login: str | None = None
    ) -> bytes:
        import aiohttp

        # A small body can inflate to a huge one, and a redirect could lead from https to http.
        headers = {"Accept": "application/json", "Accept-Encoding": "identity"}
        if login:
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        # A proxy would see what http carries, and has a loopback of its own.
        may_use_proxy = self._url.lower().startswith("https:") and not is_on_loopback(self._url)
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                aiohttp.ClientSession(auto_decompress=False, trust_env=may_use_proxy) as session,
                session.request(
                    *(method, self._url),
                    data=form,
                    headers=headers,
                    allow_redirects=False,
                    ssl=self._authorities or True,
                ) as response,
            ):
                if response.status != 200:
                    raise ProviderError(f"it answered with HTTP status {response.status}")
                body = bytearray()
                async for piece in response.content.iter_any():
                    body += piece
                    _check_length(len(body))
                return bytes(body)
        except TimeoutError:
            raise ProviderError(f"it did not answer within {TIMEOUT_S:g} s") from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise ProviderError(describe_failure(cast(OSError, error.certificate_error))) from None
        except aiohttp.ClientConnectorError as error:
            raise ProviderError(describe_failure(error.os_error)) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Its text may quote the request or the answer.
            raise ProviderError(f"the request failed ({type(error).__name__})") from None


def parse_object(content: bytes) -> dict[str, Any]:
    place = ""
    try:
        if isinstance(parsed := json.loads(content), dict):
            return parsed
    except json.JSONDecodeError as error:
        place = f" at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError):
        pass
    raise ProviderError(f"its content is not a JSON object{place}")


def _check_length(length: int) -> None:
    if length > ANSWER_BYTES_MAX:
        raise ProviderError(f"its content is longer than {ANSWER_BYTES_MAX} bytes")


@dataclass
class TokenSource:
    """Gets tokens by the client credentials grant, or from a file that something else renews.

    All connections share one token. While the provider is down they go on with the last one.
    """

    url: ProviderUrl
    client_id: str = ""
    secret: str = field(default="", repr=False)
    scope: str = ""
    #: SASL extensions, as `NAME=VALUE`, which some hosted services route by.
    extensions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._token = self._complaint = ""
        self._fetched_at = self._due_at = -math.inf
        self._failures = 0
        self._fetching: asyncio.Task[None] | None = None

    async def token(self, clock: Clock, workers: Workers, tasks: TaskScope) -> str:
        if clock.monotonic() >= self._due_at and (self._fetching is None or self._fetching.done()):
            self._fetching = tasks.spawn(self._renew(clock, workers))
        if self._fetching and not self._fetching.done():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_S if self._token else None):
                    await asyncio.shield(self._fetching)
        if not self._token:
            raise ProviderError(self._complaint)
        return self._token

    def note_refusal(self) -> None:
        """The token's key may have been withdrawn, so do not wait for it to expire."""
        if not self._failures:
            self._due_at = min(self._due_at, self._fetched_at + _RETRY_MAX_S)

    async def _renew(self, clock: Clock, workers: Workers) -> None:
        began = clock.monotonic()
        try:
            self._token, life_s = await self._fetch(workers)
        except ProviderError as error:
            self._complaint = f"no token came from {self.url}: {error}"
            if self._token and not self._failures:
                logger.warning("Logging in with an old token, since %s", self._complaint)
            self._due_at = clock.monotonic() + backoff_s(self._failures, _RETRY_MIN_S, _RETRY_MAX_S)
            self._failures += 1
        else:
            self._failures, self._fetched_at = 0, began
            self._due_at = began + max(life_s * _REPLACED_AT, _RETRY_MIN_S)

    async def _fetch(self, workers: Workers) -> tuple[str, float]:
        """A token, and for how many seconds it is good."""
        token: object
        if self.url.path:
            token, life_s = (await self.url.read(workers)).decode(errors="replace").strip(), 0.0
        else:
            form = {"grant_type": "client_credentials"}
            form |= {"scope": self.scope} if self.scope else {}
            login = f"{self.client_id}:{self.secret}"
            answer = parse_object(await self.url.request("POST", form, login))
            # Some providers send the number as text.
            stated = re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", str(answer.get("expires_in")))
            life_s = float(stated[0]) if stated else _UNSTATED_LIFE_S
            token = answer.get("access_token")
        if not (isinstance(token, str) and re.fullmatch(TOKEN_FORM, token)):
            raise ProviderError("its content holds no token")
        return token, life_s
