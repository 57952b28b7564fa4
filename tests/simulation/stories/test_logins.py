"""Logins that expire, on brokers that log in to each other with tokens of 20 seconds."""

import asyncio
import dataclasses
import gc
import json
import weakref
from random import Random

import pytest

from floodmark.config.syntax import Login
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import fetch, produce
from floodmark.protocol.messages.metadata import MetadataRequest
from floodmark.protocol.messages.sasl_authenticate import SaslAuthenticateRequest
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest
from floodmark.runtime.peer import Peer
from floodmark.security.client import ClientIdentity, SecuredNetwork
from floodmark.security.provider import ProviderError, ProviderUrl
from floodmark.server.auth import users
from tests.simulation.environment import FakeClock
from tests.simulation.machine import PORT
from tests.simulation.stories.driver import TOPIC, A, B, batch, story
from tests.support.issuer import AUDIENCE, ISSUER, bearer, claims_for, public_jwk, signed

LIFE_S = 20
FAILED = ErrorCode.SASL_AUTHENTICATION_FAILED
TOKENS = {
    "listener.security.protocol.map": "PLAINTEXT:SASL_PLAINTEXT",
    "sasl.enabled.mechanisms": "OAUTHBEARER,PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    "sasl.mechanism.inter.broker.protocol": "OAUTHBEARER",
    "sasl.oauthbearer.jwks.endpoint.url": "http://localhost/keys",
    "sasl.oauthbearer.expected.issuer": ISSUER,
    "sasl.oauthbearer.expected.audience": AUDIENCE,
    "sasl.oauthbearer.token.endpoint.url": "http://localhost/token",
    "sasl.jaas.config": 'OAuthBearerLoginModule required clientId="broker" clientSecret="hush";',
}
SESSIONS = TOKENS | {"connections.max.reauth.ms": "3000"}


class Provider:
    """Stands in for HTTP, which the virtual loop does not have."""

    is_up = True
    tokens_given = 0

    @classmethod
    async def answer(cls, method, form=None, login=None):
        await asyncio.sleep(0.02)
        if not cls.is_up:
            raise ProviderError("it is down")
        if method == "GET":
            return json.dumps({"keys": [public_jwk("first")]}).encode()
        cls.tokens_given += 1
        return json.dumps({"access_token": token("broker", LIFE_S), "expires_in": LIFE_S}).encode()


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    monkeypatch.setattr(ProviderUrl, "request", Provider.answer)
    monkeypatch.setattr(Provider, "is_up", True)
    monkeypatch.setattr(Provider, "tokens_given", 0)


def token(user, life_s=600):
    return signed(claims_for(user, life_s, FakeClock().wall_ms() / 1000))


async def dial(play, node=A, network=None):
    network = network or play.cluster.client("client")
    return await Peer.connect(network, play.machines[node].name, PORT, "client", 1 << 20)


async def log_in(peer, message, mechanism="OAUTHBEARER"):
    assert not (await peer.send(SaslHandshakeRequest(mechanism), 1)).error_code
    response = await peer.send(SaslAuthenticateRequest(message), 2)
    if response.auth_bytes:
        response = await peer.send(SaslAuthenticateRequest(b"\x01"), 2)
    return response


async def logged_in(play, life_s=600, node=A):
    peer = await dial(play, node)
    assert not (await log_in(peer, bearer(token("alice", life_s)))).error_code
    return peer


async def is_served(peer):
    try:
        return bool(await peer.send(MetadataRequest([]), 12))
    except ConnectionError:
        return False


def ask_as_alice(play):
    async def ask(node, request, version):
        peer = await logged_in(play, node=node)
        try:
            return await peer.send(request, version)
        finally:
            peer.close()

    play.ask = ask


async def add_user(play, name):
    machine, credentials = play.machines[A], users.hash_password("hush", Random(0).randbytes)
    await machine.execute(users.change_user(machine.broker.view, name, credentials))


def write_request(value):
    data = [produce.PartitionProduceData(0, batch(value))]
    return produce.ProduceRequest(None, -1, 1500, [produce.TopicProduceData(TOPIC, b"", data)])


def offset_in(response):
    return response.responses[0].partition_responses[0].base_offset


@story("token outlived", settings=TOKENS)
async def test_a_long_poll_delivers_nothing_that_is_written_after_its_token_expires(play):
    ask_as_alice(play)
    peer = await logged_in(play, life_s=2)
    wanted = [fetch.FetchTopic(TOPIC, partitions=[fetch.FetchPartition(0, -1, 0, -1, -1, 1000)])]
    polling = peer.send(fetch.FetchRequest(max_wait_ms=60_000, min_bytes=1, topics=wanted), 12)
    await play.elapse(1.5)
    assert peer.is_open
    await play.elapse(0.6)
    await play.write("secret")
    await play.elapse(1)
    assert isinstance(polling.exception(), ConnectionError)


@story(settings=TOKENS)
async def test_a_token_that_only_the_skew_lets_in_gets_no_request_served(play):
    peer = await dial(play)
    await peer.send(SaslHandshakeRequest("OAUTHBEARER"), 1)
    login = peer.send(SaslAuthenticateRequest(bearer(token("alice", -5))), 2)
    assert not await is_served(peer)
    assert (login.result().error_code, login.result().auth_bytes) == (0, b"")


@story(settings=TOKENS)
async def test_a_new_token_prolongs_a_connection_and_writes_in_flight_are_answered_in_order(play):
    peer = await logged_in(play, life_s=2)
    play.hang_disk(B, 0.5)
    replies = [
        peer.send(write_request("before"), 11),
        peer.send(SaslHandshakeRequest("OAUTHBEARER"), 1),
        peer.send(SaslAuthenticateRequest(bearer(token("alice", 10))), 2),
        peer.send(write_request("after"), 11),
    ]
    before, _, renewal, after = await asyncio.gather(*replies)
    assert (offset_in(before), offset_in(after)) == (0, 1)
    assert 9000 < renewal.session_lifetime_ms <= 10_000
    await play.elapse(8)
    assert await is_served(peer)
    await play.elapse(2)
    assert not peer.is_open


@story(settings=TOKENS)
async def test_a_write_that_began_before_its_token_expired_is_acknowledged(play):
    peer = await logged_in(play, life_s=0.3)
    play.hang_disk(B, 0.8)
    assert offset_in(await peer.send(write_request("paid"), 11)) == 0
    await play.elapse(0.1)
    assert not peer.is_open


@story("session never ends", settings=SESSIONS)
async def test_past_its_session_a_connection_may_only_log_in_again(play):
    await add_user(play, "bob")
    for mechanism, message in ("PLAIN", b"\0bob\0hush"), ("OAUTHBEARER", bearer(token("bob"))):
        late, careless = await dial(play), await dial(play)
        for peer in late, careless:
            assert (await log_in(peer, message, mechanism)).session_lifetime_ms == 3000
        await play.elapse(5)
        assert not await is_served(careless)
        assert not (await log_in(late, message, mechanism)).error_code
        assert await is_served(late)


@story("principal may change", settings=SESSIONS)
async def test_a_renewal_as_another_or_by_other_means_or_with_a_bad_token_ends_it(play):
    await add_user(play, "alice")
    for renewal in (
        [bearer(token("admin"))],
        [b"\0alice\0hush", "PLAIN"],
        [bearer(token("alice", -60))],
        [bearer(token("alice") + "A" * 20_000)],
    ):
        peer = await logged_in(play)
        assert (await log_in(peer, *renewal)).error_code == FAILED
        await play.elapse(0.1)
        assert not peer.is_open
    assert play.machines[A].broker.environment.meters.failed_logins["sasl"] == 4


@story(settings=SESSIONS)
async def test_nothing_is_served_within_a_renewal_or_behind_one_that_fails(play):
    for messages in [], [bearer(token("admin"))], [bearer("forged")]:
        peer = await logged_in(play)
        peer.send(SaslHandshakeRequest("OAUTHBEARER"), 1)
        for message in messages:
            peer.send(SaslAuthenticateRequest(message), 2)
        with pytest.raises(ConnectionError):
            await peer.send(write_request("intruded"), 11)
    assert play.stored(A) == []


@story(settings=SESSIONS)
async def test_a_client_cannot_log_in_again_without_pause(play):
    peer = await logged_in(play)
    assert not (await log_in(peer, bearer(token("alice")))).error_code
    again = await peer.send(SaslHandshakeRequest("OAUTHBEARER"), 1)
    assert again.error_code == ErrorCode.ILLEGAL_SASL_STATE
    assert await is_served(peer)


@story(settings=SESSIONS)
async def test_our_own_client_renews_each_kind_of_password_until_that_changes(play):
    await add_user(play, "bob")
    environment = dataclasses.replace(
        play.machines[A].broker.environment, network=play.cluster.client("client")
    )
    networks = [
        SecuredNetwork(environment, ClientIdentity(login=Login("bob", "hush"), mechanism=name))
        for name in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
    ]
    peers = [await dial(play, network=network) for network in networks]
    for _ in range(100):
        assert all(await asyncio.gather(*map(is_served, peers), asyncio.sleep(0.05, True)))
    machine, changed = play.machines[A], users.hash_password("new", Random(1).randbytes)
    await machine.execute(users.change_user(machine.broker.view, "bob", changed))
    await play.elapse(3)
    assert not any(peer.is_open for peer in peers)


@story("requests sent during a renewal", settings=TOKENS | {"connections.max.reauth.ms": "400"})
async def test_brokers_keep_their_connections_through_many_sessions_and_tokens(play):
    ask_as_alice(play)
    followers, values = set(play.machines[A].broker.connections), []
    for number in range(30):
        values.append(f"m{number}")
        await play.write(values[-1])
        await play.elapse(0.7)
    assert followers and followers <= set(play.machines[A].broker.connections)
    assert not play.times_logged("Cannot fetch") and not play.times_logged("due to log in")
    assert Provider.tokens_given <= 2 * len(play.machines)
    await play.ends_with(*values)


@story(settings=TOKENS)
async def test_an_outage_of_the_provider_stops_replication_only_once_the_tokens_expire(play):
    ask_as_alice(play)
    Provider.is_up = False
    await play.elapse(LIFE_S - 4)
    await play.write("early")
    await play.elapse(8)
    assert isinstance(await play.send(play.state.leader, "late"), str)
    Provider.is_up = True
    await play.settle()
    await play.write("healed")
    assert [value for value in await play.read() if value != "late"] == ["early", "healed"]


@story(settings=TOKENS)
async def test_a_connection_that_has_closed_is_not_kept_until_its_token_expires(play):
    peer = await logged_in(play)
    connections = play.machines[A].broker.connections
    watched = weakref.ref(connections[max(connections)].on_lost.__self__)
    peer.close()
    await play.elapse(0.1)
    assert not gc.isenabled() and watched() is None
