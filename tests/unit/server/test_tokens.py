"""Which tokens are taken, and how the provider's keys are kept."""

import asyncio
import base64
import contextlib
import gzip
import json
import time
from random import Random

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from floodmark.config import BrokerSettings, SettingError, StaticSettings
from floodmark.runtime.tasks import TaskScope
from floodmark.security import provider
from floodmark.security.provider import ProviderError, ProviderUrl, TokenSource
from floodmark.security.scram import InvalidToken, Refused, Undecided
from floodmark.server.auth import jwks
from floodmark.server.auth.tokens import TokenValidator
from floodmark.server.network.listeners import Listeners
from tests.simulation.disk import FakeDisk
from tests.simulation.environment import EPOCH_MS, fake_environment
from tests.support.issuer import (
    AUDIENCE,
    ISSUER,
    Issuer,
    bearer,
    claims_for,
    private_key,
    public_jwk,
    signed,
)
from tests.support.security import Authority
from tests.unit.storage.rig import simulated

NOW_S = EPOCH_MS // 1000
CLAIMS = claims_for("alice", 600, NOW_S)
LASTING = claims_for("alice", 10**6, NOW_S)
ALGORITHMS = {"first": "ES256", "rsa": "RS256", "edwards": "EdDSA"}


def settings_for(url, **more):
    given = {"jwks_endpoint_url": url, "expected_issuer": ISSUER, "expected_audience": AUDIENCE}
    return BrokerSettings(**{f"sasl_oauthbearer_{k}": v for k, v in (given | more).items()})


def listing(*keys):
    return json.dumps({"keys": keys}).encode()


def encoded(part):
    content = part if isinstance(part, bytes) else json.dumps(part).encode()
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


class Rig:
    """A validator on virtual time, whose provider answers with `content`, or is down."""

    def __init__(self, monkeypatch):
        self.content = listing(*(public_jwk(*each) for each in ALGORITHMS.items()))
        self.fetches = 0
        monkeypatch.setattr(ProviderUrl, "request", self._answer)

    async def _answer(self, method):
        self.fetches += 1
        await asyncio.sleep(0.1)
        if self.content is None:
            raise ProviderError("it is down")
        return self.content

    def start(self, url="http://localhost/keys", **settings):
        self._environment = fake_environment(FakeDisk(Random(0)), Random(0))
        self._validator = TokenValidator("OUT", settings_for(url, **settings))
        self._task = asyncio.create_task(self._validator.keys.keep_fresh(self._environment))

    async def check(self, token):
        message = token if isinstance(token, bytes) else bearer(token)
        return await self._validator.check(message, self._environment.clock)

    async def takes(self, key):
        with contextlib.suppress(InvalidToken):
            return bool(await self.check(signed(LASTING, key)))
        return False


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


@simulated
async def test_a_good_token_is_taken_under_each_kind_of_key(rig):
    rig.start()
    for key, algorithm in ALGORITHMS.items():
        for header in {}, {"kid": None}, {"typ": "at+jwt"}:
            name, left_ms = await rig.check(signed(CLAIMS, key, algorithm, **header))
            assert name == "alice" and 599_000 < left_ms <= 600_000
    for change in {"aud": ["other", AUDIENCE]}, {"iat": None}, {"nbf": NOW_S + 29}, {"jti": 7}:
        assert await rig.check(signed(CLAIMS | change))
    assert await rig.check(signed(CLAIMS | {"exp": NOW_S - 29})) == ("alice", 0)
    assert await rig.check(f"n,a=alice,\1x=y\1auth=bearer  {signed(CLAIMS)}\1z=1 2\1\1".encode())
    assert rig.fetches == 1


@pytest.mark.parametrize(
    ("claim", "values"),
    [
        ("iss", [None, ISSUER[:-1], ISSUER + "x", "", [ISSUER], {}, 1]),
        ("aud", [None, "other", AUDIENCE[:-1], [], ["other"], [[AUDIENCE]], {AUDIENCE: 1}, ""]),
        ("exp", [None, NOW_S - 30, str(NOW_S + 9), True, [], float("nan"), float("inf"), 1e308]),
        ("nbf", [NOW_S + 40, "0", float("nan")]),
        ("sub", [None, "", " ", 7, ["a"], "*", "ANONYMOUS", "a" * 256, "a\nb", "\0", "\ud800"]),
    ],
)
@simulated
async def test_a_signed_token_with_a_wrong_claim_is_refused(rig, claim, values):
    rig.start()
    for value in values:
        with pytest.raises(InvalidToken):
            await rig.check(signed(CLAIMS | {claim: value}))


@simulated
async def test_a_token_that_the_provider_did_not_sign_is_refused(rig):
    secret = b"published by mistake, and long enough"
    symmetric = {"kty": "oct", "kid": "shared", "k": encoded(secret)}
    rig.content = listing(public_jwk("first"), symmetric)
    rig.start()
    header, _, signature = signed(CLAIMS).split(".")
    for forged in (
        jwt.encode(CLAIMS, None, "none"),
        f"{encoded({'alg': 'none', 'kid': 'first'})}.{encoded(CLAIMS)}.{signature}",
        jwt.encode(CLAIMS, secret, "HS256", {"kid": "shared"}),
        jwt.encode(CLAIMS, public_jwk("first")["x"], "HS256", {"kid": "first"}),
        f"{header}.{encoded(CLAIMS | {'sub': 'admin'})}.{signature}",
        f"{header}.{encoded(CLAIMS)}.",
        signed(CLAIMS, "stranger", kid="first"),
        signed(CLAIMS, "stranger", kid=None, jwk=public_jwk("stranger")),
        signed(CLAIMS, crit=["exp"]),
        f"{encoded({'alg': ['ES256']})}.{encoded(CLAIMS)}.{signature}",
        f"{encoded(b'[' * 9000)}.{encoded(CLAIMS)}.{signature}",
        "opaque",
    ):
        with pytest.raises(InvalidToken):
            await rig.check(forged)


@simulated
async def test_a_damaged_message_is_refused_or_means_the_same(rig):
    rig.start()
    random, message = Random(0), bearer(signed(CLAIMS))
    for _ in range(1000):
        damaged, at = bytearray(message), random.randrange(len(message))
        damaged[at : at + random.randrange(3)] = random.choices(b"\0\1\xff.,=Ae", k=1)
        try:
            assert (await rig.check(bytes(damaged)))[0] == "alice"
        except Refused as refusal:
            assert "eyJ" not in str(refusal)
    for bad in message.replace(b"n,,", b"n,a=admin,"), bearer("A" * 70_000), b"", b"\1":
        with pytest.raises(Refused):
            await rig.check(bad)


@simulated
async def test_the_name_may_be_in_another_claim_and_a_check_may_be_waived(rig, caplog):
    rig.start(sub_claim_name="client_id", expected_audience=None)
    assert (await rig.check(signed(CLAIMS | {"client_id": "shop", "aud": "x"})))[0] == "shop"
    assert "takes tokens of any audience" in caplog.text


@simulated
async def test_a_new_key_works_at_once_and_a_withdrawn_one_until_the_next_refresh(rig):
    rig.start(jwks_endpoint_refresh_ms=60_000)
    assert await rig.takes("first")
    rig.content = listing(public_jwk("first"), public_jwk("second"))
    assert all(await asyncio.gather(*(rig.takes("second") for _ in range(20))))
    assert rig.fetches == 2
    rig.content = listing(public_jwk("second"))
    await asyncio.sleep(61)
    assert not await rig.takes("first") and await rig.takes("second")


@simulated
async def test_unknown_key_ids_cannot_make_the_broker_hammer_the_provider(rig):
    rig.start()
    for number in range(600):
        with pytest.raises(InvalidToken):
            await rig.check(signed(LASTING, kid=f"made-up-{number}"))
        await asyncio.sleep(0.1)
    assert rig.fetches <= 2 + 60 / jwks.ON_DEMAND_INTERVAL_S
    # Nor can they keep a real new key out.
    rig.content = listing(public_jwk("second"))
    await rig.takes("second")
    await asyncio.sleep(jwks.ON_DEMAND_INTERVAL_S + 1)
    assert await rig.takes("second")


@pytest.mark.parametrize("content", [None, b"<html>", b'{"error": 1}', b"[" * 100_000])
@simulated
async def test_the_last_keys_outlast_an_outage_in_which_the_provider_is_spared(rig, content):
    good, rig.content = rig.content, content
    rig.start(jwks_endpoint_refresh_ms=5000)
    with pytest.raises(Undecided):
        await rig.takes("first")
    rig.content = good
    await asyncio.sleep(1)
    rig.content, rig.fetches = content, 0
    for _ in range(100):
        assert await rig.takes("first") and not await rig.takes("stranger")
        await asyncio.sleep(1)
    assert rig.fetches < 20


@simulated
async def test_a_file_of_keys_must_be_good_at_the_start_and_is_read_again(rig, tmp_path):
    path = tmp_path / "the keys.json"
    for content in None, b"", listing():
        if content is not None:
            path.write_bytes(content)
        with pytest.raises(SettingError, match=r"jwks\.endpoint\.url"):
            rig.start(path.as_uri())
    path.write_bytes(b"\xef\xbb\xbf" + listing(public_jwk("first")))
    rig.start(path.as_uri())
    for content, keys in (b"{", ["first"]), (listing(public_jwk("second")), ["second"]):
        path.write_bytes(content)
        await asyncio.sleep(3)
        assert [key for key in ("first", "second") if await rig.takes(key)] == keys


@simulated
async def test_a_brokers_own_token_may_be_a_file_that_something_else_renews(tmp_path):
    path, environment = tmp_path / "token", fake_environment(FakeDisk(Random(0)), Random(0))
    source = TokenSource(ProviderUrl(path.as_uri()))
    parts = environment.clock, environment.workers("logins", 1), TaskScope(pytest.fail)
    with pytest.raises(ProviderError, match="No such file"):
        await source.token(*parts)
    for content, expected in ("a.b.c\n", "a.b.c"), ("", "a.b.c"), ("d.e.f", "d.e.f"):
        path.write_text(content)
        await asyncio.sleep(1)
        assert await source.token(*parts) == expected


def test_the_place_of_a_slip_in_the_keys_is_named():
    with pytest.raises(ProviderError, match="at line 2, column 11"):
        jwks.parse_keys(b'{\n  "keys": // for staging\n  []}')


def test_only_sound_public_keys_for_signing_are_kept():
    good = public_jwk("rsa", "RS256")
    algorithm = jwt.get_algorithm_by_name("RS256")
    short = algorithm.to_jwk(rsa.generate_private_key(65537, 1024).public_key(), as_dict=True)
    changes = [{"use": "enc"}, {"key_ops": ["encrypt"]}, {"alg": "HS256"}, {"alg": "RSA-OAEP"}]
    changes += [{"n": encoded(b"\xff" * 2000)}, {"e": encoded(b"\1" * 200)}]
    odd = (None, 1, [], {}, "", "!")
    changes += [{name: value} for name in ("kty", "n", "e") for value in odd]
    curves = [public_jwk("first") | {name: value} for name in ("crv", "x") for value in odd]
    assert not jwks.parse_keys(listing(short, 1, {}, *curves, *(good | each for each in changes)))

    private = algorithm.to_jwk(private_key("rsa", "RS256"), as_dict=True)
    del private["key_ops"]
    [key] = jwks.parse_keys(listing(private | {"alg": "PS256"}))
    assert key.algorithms == ("PS256",) and isinstance(key.public, rsa.RSAPublicKey)
    with pytest.raises(ProviderError, match="more than"):
        jwks.parse_keys(listing(*[good] * (jwks.KEYS_MAX + 1)))


def test_brokers_that_show_certificates_keep_that_name_from_tokens_too(tmp_path):
    authority = Authority(tmp_path)
    flags = {"listeners": "SSL://localhost:1", "ssl.client.auth": "required"}
    flags["ssl.keystore.location"] = str(authority.keystore("broker"))
    flags["ssl.truststore.location"] = str(authority.file)
    flags["ssl.principal.mapping.rules"] = "RULE:^CN=([^,]*),.*$/$1/"
    assert Listeners(None, StaticSettings.load(flags=flags), [None]).broker_name == "broker"


def endless(answering, piece, pause_s):
    answering.send_response(200)
    answering.end_headers()
    for _ in range(1000):
        answering.wfile.write(piece)
        time.sleep(pause_s)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda it: it.reply(302, Location="/elsewhere"), "status 302"),
        (lambda it: endless(it, bytes(1 << 16), 0), "longer than"),
        (lambda it: endless(it, b" ", 0.01), "did not answer"),
        (lambda it: it.wfile.write(b"hush\r\n\r\n"), "request failed"),
        (
            lambda it: it.reply(200, gzip.compress(listing()), **{"Content-Encoding": "gzip"}),
            "not a JSON object",
        ),
    ],
)
def test_a_providers_answer_is_bounded_and_is_not_followed_or_inflated(monkeypatch, fault, cause):
    if cause == "did not answer":
        monkeypatch.setattr(provider, "TIMEOUT_S", 0.1)
    with Issuer() as issuer, pytest.raises(ProviderError, match=cause) as failure:
        issuer.fault = fault
        jwks.parse_keys(asyncio.run(ProviderUrl(f"{issuer.url}/keys").request("GET")))
    assert "/elsewhere" not in issuer.requests and "hush" not in str(failure.value)


def test_a_provider_whose_certificate_nobody_vouches_for_is_not_believed(tmp_path):
    with Issuer(Authority(tmp_path)) as issuer, pytest.raises(ProviderError, match="certificate"):
        asyncio.run(ProviderUrl(f"{issuer.url}/keys").request("GET"))
