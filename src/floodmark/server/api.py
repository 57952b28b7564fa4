"""What an API declares, and what its handler is given.

A handler returns one of three things, and replies always leave in request order:

- the response (or None for no reply), if it is ready;
- a future, if the request has had its effects and only the reply must wait. The connection goes on
  to its next request meanwhile;
- a coroutine (it is an `async def`). The connection's next request waits for it, and it is
  cancelled if the client goes away. Its result may be either of the above.

An exception closes the connection, so handlers turn each `KafkaError` into their response.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from floodmark.protocol.schema import Request, Response
from floodmark.server.session import Session

if TYPE_CHECKING:
    from floodmark.server.broker import Broker

Reply = Response | None | asyncio.Future[Any] | Coroutine[Any, Any, Any]


class CloseConnection(Exception):
    """Raised by a handler that can report a problem only by hanging up."""


@dataclass(slots=True)
class Call:
    broker: "Broker"
    version: int
    client_id: str
    session: Session
    #: A connection that this broker accepted later has a higher number.
    connection: int = 0
    #: Whether another request waits behind this one, and whom to tell when one arrives.
    is_followed: bool = False
    on_followed: Callable[[], None] | None = None


@dataclass(frozen=True, slots=True)
class Api:
    request: type[Request]
    versions: range
    handle: Callable[[Call, Any], Reply]
