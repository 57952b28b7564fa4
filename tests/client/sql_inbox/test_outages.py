"""A database that dies, or a connection to it that is cut."""

import contextlib
import socket
import threading

import pytest
import sqlalchemy

from floodmark.client import DoNotRetry, SqlInbox
from floodmark.client.inbox.interface import InboxUnavailable
from floodmark.testing.ports import HOST
from harness import free_port
from tests.client.sql_inbox.bank import message, on_servers, pay


@contextlib.contextmanager
def link_that_loses_an_answer(port, armed):
    """Passes bytes on. Once `armed` is set, it hangs up in place of the answer to one COMMIT."""

    def carry(source, sink, cut, upstream):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(65536)) and (upstream or not cut.is_set()):
                if upstream and armed.is_set() and b"COMMIT" in data:
                    armed.clear()
                    cut.set()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                server, cut = socket.create_connection((HOST, port)), threading.Event()
                for way in ((client, server, cut, True), (server, client, cut, False)):
                    threading.Thread(target=carry, args=way, daemon=True).start()

    with socket.create_server((HOST, free_port())) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]


@on_servers
def test_a_commit_whose_answer_is_lost_is_not_applied_again(bank):
    url, armed = sqlalchemy.make_url(bank.url), threading.Event()
    with link_that_loses_an_answer(url.port, armed) as port:
        inbox, claim = bank.owner(url.set(port=port))
        with pytest.raises(InboxUnavailable):
            inbox.run(claim, message(1), lambda *arguments: (pay(*arguments), armed.set()))
        assert inbox.run(claim, message(1), pay) is False
    assert bank.paid() == [1]


@on_servers
def test_a_database_that_dies_is_not_the_messages_fault(bank, request):
    server = request.getfixturevalue(request.node.callspec.params["database_url"])
    inbox, claim = bank.owner()
    inbox.run(claim, message(0), pay)

    def wraps_the_error(message, connection):
        pay(message, connection)
        server.kill()
        try:
            pay(message, connection)
        except Exception:
            raise DoNotRetry("bad payment") from None

    try:
        for call in (
            lambda: inbox.run(claim, message(1), wraps_the_error),
            lambda: inbox.run(claim, message(1), pay),
            lambda: inbox.advance(claim, 1),
            lambda: inbox.claim("billing", "orders", 1),
            lambda: SqlInbox(bank.url).open(1, False),
        ):
            with pytest.raises(InboxUnavailable, match=f"cannot use .*{server.port}"):
                call()
    finally:
        server.kill()
        server.start()
    bank.engine.dispose()
    assert [inbox.run(claim, message(n), pay) for n in (0, 1)] == [False, True]
    assert bank.paid() == [0, 1]
