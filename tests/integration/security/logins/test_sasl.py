import asyncio
import base64
import os

import pytest

from floodmark.config.syntax import Login
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.framing import write_request
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.create_topics import CreatableTopic, CreateTopicsRequest
from floodmark.protocol.messages.describe_configs import (
    DescribeConfigsRequest,
    DescribeConfigsResource,
)
from floodmark.protocol.messages.metadata import MetadataRequest
from floodmark.protocol.messages.sasl_authenticate import SaslAuthenticateRequest
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest
from floodmark.runtime.peer import Peer
from floodmark.runtime.system import system_environment
from floodmark.security import scram
from floodmark.security.client import ClientIdentity, LoginFailed, SecuredNetwork
from floodmark.server.registry import APIS
from floodmark.testing.broker_set import metadata_from
from floodmark.testing.wire import Connection, HungUp
from tests.support import wait_until
from tests.support.security import log_in, password_of

SHA_256 = scram.MECHANISMS["SCRAM-SHA-256"]
CREATE = CreateTopicsRequest([CreatableTopic("intruded", 1, 1)])


@pytest.fixture
def wire(secured):
    with secured.dial("SASL_PLAINTEXT") as connection:
        yield connection


def authenticate(connection, token):
    return connection.call(SaslAuthenticateRequest(token), 2)


def prove(client, server_first, password):
    return client.prove(SHA_256.salted(password, *client.read_challenge(server_first)))


def try_scram(secured, user, password):
    """The salt and the iterations, and the last response."""
    with secured.dial("SASL_PLAINTEXT") as connection:
        connection.call(SaslHandshakeRequest(SHA_256.name), 1)
        client = scram.ScramClient(SHA_256, user, os.urandom)
        challenge = client.read_challenge(authenticate(connection, client.first).auth_bytes)
        response = authenticate(connection, client.prove(SHA_256.salted(password, *challenge)))
        assert not response.error_code or connection.hung_up()
        return challenge, response


def test_no_other_api_is_served_before_a_login(secured):
    for key, api in APIS.items():
        if api.request not in (ApiVersionsRequest, SaslHandshakeRequest):
            with secured.dial("SASL_PLAINTEXT") as connection:
                connection.send(
                    CREATE if key == CREATE.API_KEY else api.request(), api.versions[-1]
                )
                assert connection.hung_up(), api.request
    assert "intruded" not in [topic.name for topic in metadata_from(secured).topics]


@pytest.mark.parametrize("password", ["hush-wrong", password_of("alice")])
def test_a_request_sent_behind_a_login_is_served_only_if_that_succeeds(secured, wire, password):
    wire.call(SaslHandshakeRequest("PLAIN"), 1)
    login = SaslAuthenticateRequest(f"\0alice\0{password}".encode())
    wire.send_bytes(write_request(login, 1, 1, "") + write_request(MetadataRequest(), 1, 2, ""))
    wire.receive_frame()
    assert wire.hung_up() == (password == "hush-wrong")


@pytest.mark.parametrize(
    "token",
    [
        b"\0alice\0hush-wrong",
        b"\0hush-typed-as-the-name\0x",
        b"\0alice\0",
        b"\0alice\0hush-alice-7\0",
        b"admin\0alice\0hush-alice-7",
        b"\0alice\0hush\xff",
        b"",
    ],
)
def test_every_failure_of_plain_gets_one_answer(wire, token):
    wire.call(SaslHandshakeRequest("PLAIN"), 1)
    response = authenticate(wire, token)
    assert response.error_code == ErrorCode.SASL_AUTHENTICATION_FAILED
    assert response.error_message.endswith("invalid credentials for SASL mechanism PLAIN")
    assert wire.hung_up()


def test_scram_does_not_tell_an_unknown_user_from_a_wrong_password(secured):
    assert not try_scram(secured, "alice", password_of("alice"))[1].error_code
    (salt, iterations), wrong = try_scram(secured, "alice", "hush-wrong")
    decoy, unknown = try_scram(secured, "nobody", "hush-wrong")
    assert wrong == unknown
    assert wrong.error_code == ErrorCode.SASL_AUTHENTICATION_FAILED
    assert (len(decoy[0]), decoy[1]) == (len(salt), iterations)
    assert try_scram(secured, "nobody", "")[0] == decoy != try_scram(secured, "other", "")[0]
    assert "wrong user or password (user 'alice')" in secured.output()


def test_a_recorded_scram_login_cannot_be_replayed(secured):
    client, final, codes = scram.ScramClient(SHA_256, "alice", os.urandom), None, []
    for _ in range(2):
        with secured.dial("SASL_PLAINTEXT") as connection:
            connection.call(SaslHandshakeRequest(SHA_256.name), 1)
            challenge = authenticate(connection, client.first).auth_bytes
            final = final or prove(client, challenge, password_of("alice"))
            codes.append(authenticate(connection, final).error_code)
    assert codes == [0, ErrorCode.SASL_AUTHENTICATION_FAILED]


@pytest.mark.parametrize(
    "first",
    [
        b"n,a=admin,n=alice,r=x",
        b"p=tls-unique,,n=alice,r=x",
        b"n,,n=alice,r=x,tokenauth=true",
        b"\xff",
    ],
)
def test_what_scram_does_not_offer_is_refused(wire, first):
    wire.call(SaslHandshakeRequest(SHA_256.name), 1)
    assert authenticate(wire, first).error_code == ErrorCode.SASL_AUTHENTICATION_FAILED


def test_after_the_first_version_of_the_handshake_tokens_travel_bare(wire):
    def exchange(token):
        wire.send_bytes(len(token).to_bytes(4) + token)
        return bytes(wire.receive_frame())

    wire.call(SaslHandshakeRequest(SHA_256.name), 0)
    client = scram.ScramClient(SHA_256, "bob", os.urandom)
    client.check_server(exchange(prove(client, exchange(client.first), password_of("bob"))))
    assert wire.call(MetadataRequest([]), 12).brokers


def test_an_unknown_mechanism_is_told_what_there_is(wire):
    response = wire.call(SaslHandshakeRequest("GSSAPI"), 1)
    assert response.error_code == ErrorCode.UNSUPPORTED_SASL_MECHANISM
    assert sorted(response.mechanisms) == ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
    assert wire.hung_up()


def test_a_connection_logs_in_once(wire):
    assert not log_in(wire, "alice").error_code
    assert wire.call(SaslHandshakeRequest("PLAIN"), 1).error_code == ErrorCode.ILLEGAL_SASL_STATE
    assert authenticate(wire, b"\0admin\0hush-admin-7").error_code == ErrorCode.ILLEGAL_SASL_STATE


def test_what_may_be_sent_before_a_login_is_bounded(secured, wire):
    wire.send_bytes((1 << 20).to_bytes(4))
    assert wire.hung_up()
    assert "sasl.server.max.receive.size" in secured.output()
    with secured.dial("SASL_SSL") as asking, pytest.raises(HungUp):
        [asking.call(ApiVersionsRequest(), 0) for _ in range(5)]


def test_a_silent_connection_is_counted_and_then_closed(new_secured):
    limits = {"connections.max.idle.ms": 1500, "max.connections.per.ip": 2}
    protocols = ("SASL_PLAINTEXT", "SASL_SSL")
    broker = new_secured(limits, protocols=protocols).start()

    silent = [Connection(broker.addresses[protocol]) for protocol in protocols]
    for connection in silent:
        with connection:
            assert connection.hung_up(60)
    assert "has not finished its handshake and login within 1.5 s" in broker.output()

    def is_let_in():
        try:
            with broker.dial("SASL_SSL", "alice"), broker.dial("SASL_SSL", "alice"):
                with pytest.raises(OSError):  # A reset or an early end, by timing.
                    broker.dial("SASL_SSL").close()
                return True
        except (OSError, pytest.fail.Exception):
            return False

    wait_until(is_let_in, 60, "exactly two places to be free", 0.2)


def test_describe_configs_withholds_passwords(secured):
    asked = DescribeConfigsRequest([DescribeConfigsResource(4, "1", None)], True, True)
    with secured.connect() as connection:
        [result] = connection.call(asked, 4).results
    [login] = [config for config in result.configs if config.name == "sasl.jaas.config"]
    assert (login.value, login.is_sensitive) == (None, True)
    assert "hush" in secured.settings["sasl.jaas.config"]
    assert "hush" not in repr(result)


def test_a_client_refuses_a_server_that_does_not_know_its_hash(secured, monkeypatch):
    real_send = Peer.send

    def forge(peer, request, version):
        async def answer():
            response = await real_send(peer, request, version)
            if getattr(response, "auth_bytes", b"").startswith(b"v="):
                response.auth_bytes = b"v=" + base64.b64encode(bytes(32))
            return response

        return answer()

    async def connect():
        identity = ClientIdentity(login=Login("bob", password_of("bob")), mechanism=SHA_256.name)
        network = SecuredNetwork(system_environment(), identity)
        host, port = secured.addresses["SASL_PLAINTEXT"].split(":")
        try:
            (await Peer.connect(network, host, int(port), "test", 1 << 20)).close()
        finally:
            await network.close()

    asyncio.run(connect())
    monkeypatch.setattr(Peer, "send", forge)
    with pytest.raises(LoginFailed, match="could not prove"):
        asyncio.run(connect())


@pytest.mark.parametrize(
    "challenge", ["r={}x,s=AAAA,i=1", "r={}x,s=AAAA,i=99999999", "r=x,s=,i=4096"]
)
def test_a_client_refuses_a_challenge_that_would_weaken_or_stall_it(challenge):
    client = scram.ScramClient(SHA_256, "bob", os.urandom)
    with pytest.raises(scram.Refused):
        client.read_challenge(challenge.format(client.first.decode().partition("r=")[2]).encode())
