"""A new connection, until it is known who is at its other end."""

import asyncio
from typing import TYPE_CHECKING, cast

from floodmark.server.connection import Connection
from floodmark.server.session import Session

if TYPE_CHECKING:
    from floodmark.server.broker import Broker


class Gate(asyncio.Protocol):
    def __init__(self, broker: "Broker", listener: str) -> None:
        self._broker = broker
        self._listener = listener

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        host = (transport.get_extra_info("peername") or ("",))[0]
        if not self._broker.admission.enter(host, self._listener):
            cast(asyncio.Transport, transport).abort()
            return
        connection = Connection(self._broker, Session(self._listener, host))
        transport.set_protocol(connection)
        connection.connection_made(transport)
