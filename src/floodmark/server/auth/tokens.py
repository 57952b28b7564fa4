"""Checks what a client sends under OAUTHBEARER (RFC 7628): a JWT that a provider has signed.

Nothing in a token is believed before its signature is, and no refusal quotes any of it.
"""

import logging
import math
import re
from typing import Any

import jwt

from floodmark.config import BrokerSettings
from floodmark.config.declaration import split_list
from floodmark.protocol.errors import KafkaError
from floodmark.runtime.environment import Clock
from floodmark.security.provider import TOKEN_FORM
from floodmark.security.scram import InvalidToken, Refused, Undecided
from floodmark.server.auth.jwks import ALGORITHMS, KeySet
from floodmark.server.auth.users import check_name

logger = logging.getLogger(__name__)

MESSAGE_BYTES_MAX = 64 << 10
#: For a token that does not name its key, or names several.
KEYS_TRIED_MAX = 8

_MESSAGE = re.compile(r"n,(?:a=([^\0\x01,]+))?,\x01((?:[A-Za-z]+=[\x20-\x7e\t\r\n]+\x01)*)\x01")
_AUTH = re.compile(rf"(?:^|\x01)auth=(?i:bearer) +({TOKEN_FORM})\x01")
#: PyJWT would read the machine's clock, and mind the form of claims that mean nothing here.
_LEFT_TO_US = ("exp", "nbf", "iat", "sub", "jti")


class TokenValidator:
    def __init__(self, listener: str, settings: BrokerSettings) -> None:
        self.keys = KeySet(settings)
        self._issuer = settings.sasl_oauthbearer_expected_issuer
        self._audiences = split_list(settings.sasl_oauthbearer_expected_audience or "")
        self._skew_s = settings.sasl_oauthbearer_clock_skew_seconds
        self._name_claim = settings.sasl_oauthbearer_sub_claim_name
        for claim, expected in ("issuer", self._issuer), ("audience", self._audiences):
            if not expected:
                logger.warning(
                    "The %s listener takes tokens of any %s, so it may let in those that were"
                    " meant for something else. Set sasl.oauthbearer.expected.%s",
                    *(listener, claim, claim),
                )

    async def check(self, message: bytes, clock: Clock) -> tuple[str, int]:
        """The user's name, and the milliseconds that the token has left. Raises `Refused`."""
        acting_as, token = _parse(message)
        claims = self._verified_claims(token)
        # The provider may have a new key.
        for wait in self.keys.wait_for_fetch, self.keys.look_again:
            if claims is None:
                tried = self.keys.keys
                await wait()
                claims = None if self.keys.keys is tried else self._verified_claims(token)
        if self.keys.keys is None:
            raise Undecided("its token cannot be checked until the provider's keys have come")
        if claims is None:
            raise InvalidToken("its token is signed with none of the provider's keys")
        left_ms, name = self._time_left_ms(claims, clock.wall_ms()), self._name_in(claims)
        if acting_as not in (None, name):
            raise Refused("it asked to act as another user")
        return name, left_ms

    def _verified_claims(self, token: str) -> dict[str, Any] | None:
        """None if no key fits the signature."""
        options: Any = {f"verify_{claim}": False for claim in _LEFT_TO_US}
        options["verify_aud"] = bool(self._audiences)
        try:
            header = jwt.get_unverified_header(token)
            algorithm, key_id = header.get("alg"), header.get("kid")
            if algorithm not in ALGORITHMS:
                raise InvalidToken("its token is unsigned, or not signed with a public-key method")
            if "crit" in header:
                raise InvalidToken("its token depends on an extension of JWT")
            known = self.keys.keys or ()
            fitting = [k for k in known if algorithm in k.algorithms and key_id in (None, k.id)]
            for key in fitting[:KEYS_TRIED_MAX]:
                try:
                    return jwt.decode(
                        *(token, key.public, [algorithm], options),
                        audience=self._audiences or None,
                        issuer=[self._issuer] if self._issuer else None,
                    )
                except jwt.InvalidSignatureError:
                    continue
        except jwt.InvalidIssuerError:
            raise InvalidToken("its token's iss is not sasl.oauthbearer.expected.issuer") from None
        except jwt.InvalidAudienceError:
            raise InvalidToken("its token's aud lacks sasl.oauthbearer.expected.audience") from None
        except jwt.MissingRequiredClaimError as error:
            raise InvalidToken(f"its token has no {error.claim}") from None
        except (jwt.PyJWTError, ValueError, TypeError, RecursionError):
            raise InvalidToken("its token is not a signed JWT") from None
        return None

    def _time_left_ms(self, claims: dict[str, Any], now_ms: int) -> int:
        """The skew lets a token in, but adds nothing to its session."""
        skew_ms = self._skew_s * 1000
        expires_ms = _time_ms(claims, "exp")
        if expires_ms + skew_ms <= now_ms:
            raise InvalidToken("its token has expired")
        if "nbf" in claims and _time_ms(claims, "nbf") - skew_ms > now_ms:
            raise InvalidToken("its token is not valid yet")
        return max(expires_ms - now_ms, 0)

    def _name_in(self, claims: dict[str, Any]) -> str:
        name = claims.get(self._name_claim)
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InvalidToken(f"its token has no name in {self._name_claim}")
        try:
            check_name(name)
        except KafkaError:
            raise InvalidToken(f"its token's {self._name_claim} is reserved or too long") from None
        return name


def _parse(message: bytes) -> tuple[str | None, str]:
    """Whom the client asks to be, and its token. Extensions are passed over, as Kafka does."""
    if len(message) > MESSAGE_BYTES_MAX:
        raise Refused(f"its token is longer than {MESSAGE_BYTES_MAX} bytes")
    found = _MESSAGE.fullmatch(message.decode(errors="replace"))
    if not found or not (auth := _AUTH.search(found[2])):
        raise Refused("its OAUTHBEARER message was malformed")
    return found[1] and found[1].replace("=2C", ",").replace("=3D", "="), auth[1]


def _time_ms(claims: dict[str, Any], name: str) -> int:
    seconds = claims.get(name)
    if type(seconds) is int or (type(seconds) is float and math.isfinite(seconds * 1000)):
        return int(seconds * 1000)
    raise InvalidToken(f"its token has no time in {name}")
