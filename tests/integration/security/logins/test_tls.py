import asyncio
import ssl
import sys

import pytest

from floodmark.config import StaticSettings
from floodmark.protocol.messages.metadata import MetadataRequest
from floodmark.protocol.records.compression import Compression
from floodmark.runtime.peer import Peer
from floodmark.runtime.system import system_environment
from floodmark.security.client import ClientIdentity, LoginFailed, SecuredNetwork
from floodmark.server.auth.tls import Tls
from floodmark.testing.wire import Connection
from tests.integration.server.commands import run
from tests.integration.wire.driver import Driver, batch_of
from tests.support import free_port, wait_until
from tests.support.security import ACLS, Authority

QUICK_TO_RENEW = (
    *(sys.executable, "-c"),
    "from floodmark.server.auth import tls; tls.RENEWAL_INTERVAL_S = 0.05\n"
    "from floodmark.cli.main import main; main()",
)


def ask_over(broker, protocol, context):
    with Connection(broker.addresses[protocol]) as connection:
        connection.socket = context.wrap_socket(connection.socket, server_hostname=broker.host)
        return connection.call(MetadataRequest([], include_cluster_authorized_operations=True), 9)


def test_a_client_is_told_the_address_of_its_own_listener(secured):
    for protocol, address in secured.addresses.items():
        with secured.dial(protocol, "alice") as connection:
            [named] = connection.call(MetadataRequest([]), 12).brokers
        assert f"{named.host}:{named.port}" == address


def test_a_required_certificate_must_be_from_the_authority(secured, tmp_path):
    assert ask_over(secured, "SSL", secured.authority.context("alice")).brokers
    forged = secured.authority.context()
    forged.load_cert_chain(Authority(tmp_path).keystore("admin"))
    for context in forged, secured.authority.context():
        with pytest.raises((ConnectionError, ssl.SSLError)):
            ask_over(secured, "SSL", context)
    wait_until(lambda: "did not return a certificate" in secured.output(), 60, "the log")
    assert "its certificate was not accepted" in secured.output()


@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_producer_with_acks_0_may_leave_as_soon_as_it_has_sent(secured, says_goodbye):
    def dial():
        wire, context = Driver(secured.addresses["SSL"]), secured.authority.context("alice")
        wire.socket = context.wrap_socket(wire.socket, server_hostname=secured.host)
        return wire

    scanned_on_a_thread = batch_of(bytes(8 << 20), codec=Compression.GZIP)
    with dial() as wire:
        name = wire.create(f"left-{says_goodbye}")
        for _ in range(3):
            request = wire.produce_request(name, scanned_on_a_thread, acks=0)
            wire.send(request, 12, expect_reply=False)
        if says_goodbye:
            wire.socket = wire.socket.unwrap()
    with dial() as wire:
        wait_until(lambda: wire.end_offset(name) == 3, 10, "the three batches")


def test_a_client_of_the_wrong_protocol_is_explained_in_the_log(secured):
    with Connection(secured.addresses["SSL"]) as connection:
        connection.send(MetadataRequest([]), 12)
        connection.socket.recv(100)
    with pytest.raises((ConnectionError, ssl.SSLError)):
        ask_over(secured, "SASL_PLAINTEXT", secured.authority.context())
    for text in "it does not speak TLS", "it speaks TLS":
        wait_until(lambda text=text: text in secured.output(), 60, text)


def test_certificates_name_principals_and_are_renewed_in_place(new_secured, tmp_path):
    keystore, old, new = tmp_path / "key.pem", Authority(tmp_path / "a"), Authority(tmp_path / "b")
    keystore.write_text(old.issue("broker", password="hush key"))
    settings = {
        **ACLS,
        "super.users": "User:CN=admin,OU=Tests,O=Example",
        "ssl.principal.mapping.rules": "RULE:(CN=(admin|bob),.*)/$1/",
        "ssl.client.auth": "requested",
        "ssl.keystore.location": keystore,
        "ssl.key.password": "hush key",
    }
    broker = new_secured(settings, authority=old, protocols=["SSL"], program=QUICK_TO_RENEW).start()

    def rights(context):
        return ask_over(broker, "SSL", context).cluster_authorized_operations

    assert rights(old.context("admin")) > 0 >= rights(old.context("bob")) == rights(old.context())
    with pytest.raises((ConnectionError, ssl.SSLError)):
        rights(old.context("matches-no-rule"))

    renewed = new.issue("broker")
    with broker.connect() as lasting:
        keystore.write_text(renewed[:400])
        wait_until(lambda: "keeps the certificates" in broker.output(), 60, "a complaint")
        assert rights(old.context("admin")) > 0
        keystore.write_text(renewed)
        wait_until(lambda: "Loaded the changed" in broker.output(), 60, "the renewal")
        assert ask_over(broker, "SSL", new.context()).brokers
        assert lasting.call(MetadataRequest([]), 12).brokers
    with Connection(broker.bootstrap):  # It has not begun its handshake, and must not delay a stop.
        assert broker.stop() == 0
    assert "hush" not in broker.output()
    assert "Traceback" not in broker.output()


def test_the_listen_flag_does_not_replace_a_secured_listener(tmp_path):
    command = ["serve", "--data-dir", tmp_path, "--http", "off"]
    command += ["--set", "listeners=SASL_PLAINTEXT://localhost:0", "--listen", "localhost:0"]
    done = run(*command)
    assert (done.returncode, "secured listener" in done.stderr) == (2, True)


def test_only_an_open_listener_beyond_loopback_is_warned_of(secured, new_secured):
    listeners = [f"{name}://0.0.0.0:{free_port()}" for name in ("SSL", "SASL_SSL")]
    settings = {
        "listeners": [*listeners, "PLAINTEXT://localhost:0"],
        "ssl.client.auth": "requested",
    }
    settings["metadata.store"] = "sqlite:///dev/null/none"
    broker = new_secured(settings, arguments=["--http", f"0.0.0.0:{free_port()}"])
    broker.launch()  # It warns once it has bound its ports, and then stops for want of a store.
    assert broker.wait_for_exit() == 1
    [warning] = [line for line in broker.output().splitlines() if "beyond loopback" in line]
    assert "The SSL listener" in warning
    assert "no authentication" in warning
    assert "beyond loopback" not in secured.output()


def test_an_open_console_beyond_loopback_is_warned_of(tmp_path):
    def is_warned(host):
        places = "--listen", "localhost:0", "--http", f"{host}:{free_port()}"
        no_store = "--metadata", "sqlite:///dev/null/none"  # So it never serves.
        done = run("serve", *places, *no_store, "--set", "journal.bytes=4194304", cwd=tmp_path)
        assert done.returncode == 1
        return "The HTTP listener on" in done.stderr

    assert is_warned("0.0.0.0")
    assert not is_warned("localhost")


def test_a_broker_checks_the_host_in_anothers_certificate(secured, authority):
    async def dial(host, algorithm):
        flags = {name: str(value) for name, value in secured.settings.items() if "ssl." in name}
        flags |= {"listeners": "SSL://:1", "ssl.endpoint.identification.algorithm": algorithm}
        tls = Tls("it", StaticSettings.load(flags=flags).broker(), "none", dials=True)
        network = SecuredNetwork(system_environment(), ClientIdentity(lambda: tls.client))
        port = int(secured.addresses["SSL"].partition(":")[2])
        (await Peer.connect(network, host, port, "test", 1 << 20)).close()

    asyncio.run(dial(secured.host, "https"))
    asyncio.run(dial("localhost", ""))
    with pytest.raises(LoginFailed, match="Hostname mismatch"):
        asyncio.run(dial("localhost", "https"))
