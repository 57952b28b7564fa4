"""The server's TLS transport against OpenSSL's client, over a stand-in for TCP."""

import asyncio
import contextlib
import random
import ssl
from unittest import mock

import pytest

from floodmark.runtime.tls import TlsTransport
from floodmark.testing.ports import HOST
from tests.support.security import Authority
from tests.unit.storage.rig import simulated

DATA = random.Random(0).randbytes(200_000)


@pytest.fixture(scope="module", params=[ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def contexts(request, tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("certificates"))
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(authority.keystore("broker"))
    server.maximum_version = request.param
    return server, authority.context()


class Link:
    def __init__(self, contexts):
        self.to_client, self.to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.client = contexts[1].wrap_bio(self.to_client, self.to_server, server_hostname=HOST)
        self.tcp = tcp = mock.Mock(write=self.to_client.write)
        tcp.writelines = lambda parts: self.to_client.write(b"".join(parts))
        tcp.is_closing = lambda: tcp.close.called or tcp.abort.called
        self.protocol = mock.Mock(spec=asyncio.Protocol)
        self.protocol.eof_received.return_value = False
        self.workers = mock.Mock(run=mock.AsyncMock(side_effect=lambda job: job()))
        self.server = TlsTransport(tcp, self.protocol, contexts[0])
        self.accepting = asyncio.create_task(self.server.accept(self.workers))

    async def shake_hands(self):
        """Until the client is done. What it then has to send is left unsent."""
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return self.client.do_handshake()
            await self.deliver()

    async def deliver(self, size=1 << 20):
        while data := self.to_server.read(size):
            self.server.data_received(data)
        await asyncio.sleep(0.01)

    @property
    def received(self):
        return b"".join(call.args[0] for call in self.protocol.data_received.call_args_list)


@pytest.mark.parametrize("size", [7, 16_385, 1 << 20])
@simulated
async def test_data_passes_both_ways_however_it_is_cut(contexts, size):
    link = Link(contexts)
    await link.shake_hands()
    link.client.write(DATA)  # With TLS 1.3, it arrives along with the end of the handshake.
    await link.deliver(size if size > 7 else 1 << 20)
    link.client.write(DATA[:20_000])
    await link.deliver(size)
    assert link.received == DATA + DATA[:20_000]
    link.server.writelines([b"", DATA, memoryview(b"end")])
    assert (
        b"".join(iter(lambda: link.client.read(1 << 20) if link.to_client.pending else b"", b""))
        == DATA + b"end"
    )


@simulated
async def test_it_can_be_handed_to_a_protocol_without_asyncios_base(contexts):
    link = Link(contexts)
    await link.shake_hands()
    await link.deliver()
    link.server.set_protocol(successor := mock.Mock())
    link.client.write(b"next")
    await link.deliver()
    successor.data_received.assert_called_once_with(b"next")


@simulated
async def test_handshake_runs_on_the_workers_and_reading_waits_for_it(contexts):
    link = Link(contexts)
    link.workers.run = lambda job: asyncio.Future()
    with pytest.raises(ssl.SSLWantReadError):
        link.client.do_handshake()
    await link.deliver()
    assert not link.to_client.pending and link.tcp.method_calls[-1][0] == "pause_reading"
    link.accepting.cancel()
    await asyncio.sleep(0.01)
    assert link.tcp.abort.called and not link.protocol.connection_made.called


@simulated
async def test_data_before_a_goodbye_is_delivered_and_the_goodbye_is_returned(contexts):
    link = Link(contexts)
    await link.shake_hands()
    link.client.write(b"last")
    with pytest.raises(ssl.SSLWantReadError):
        link.client.unwrap()
    await link.deliver()
    events = [call[0] for call in link.protocol.method_calls]
    assert events == ["connection_made", "data_received", "eof_received"]
    assert link.received == b"last" and link.tcp.close.called
    link.client.unwrap()


@simulated
async def test_protocol_may_still_answer_after_a_goodbye_and_is_given_nothing_more(contexts):
    link = Link(contexts)
    link.protocol.eof_received.return_value = True
    await link.shake_hands()
    await link.deliver()
    with pytest.raises(ssl.SSLWantReadError):
        link.client.unwrap()
    await link.deliver()
    link.server.data_received(b"stray bytes")
    assert link.server.eof_received() and not link.server.is_closing()
    assert [call[0] for call in link.protocol.method_calls] == ["connection_made", "eof_received"]
    link.server.write(b"answer")
    assert link.client.read() == b"answer"


@simulated
async def test_damaged_record_ends_the_connection_and_is_not_delivered(contexts):
    link = Link(contexts)
    await link.shake_hands()
    await link.deliver()
    link.client.write(b"paid")
    record = bytearray(link.to_server.read())
    record[-1] ^= 1
    link.server.data_received(bytes(record))
    assert link.tcp.abort.called and not link.received


@simulated
async def test_client_that_speaks_no_tls_or_leaves_never_reaches_the_protocol(contexts):
    plain, gone = Link(contexts), Link(contexts)
    plain.server.data_received(b"\0\0\0\x10" + bytes(16))
    gone.server.connection_lost(None)
    with pytest.raises(ssl.SSLError):
        await plain.accepting
    with pytest.raises(ConnectionError):
        await gone.accepting
    assert plain.tcp.close.called
    assert not plain.protocol.method_calls and not gone.protocol.method_calls
