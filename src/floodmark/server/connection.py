"""One client's connection. Requests take effect in order, and replies leave in that order.

It goes on reading and appending while earlier replies wait for a sync, or a commit round would have
nothing to group. Budgets bound what waits, and past them the socket is left unread.
"""

import asyncio
import collections
import itertools
import logging
from typing import TYPE_CHECKING, Any, cast

from floodmark.protocol import framing
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.messages.produce import ProduceResponse
from floodmark.protocol.schema import Buffer, Response
from floodmark.server import registry
from floodmark.server.api import Call, CloseConnection
from floodmark.server.session import Session

if TYPE_CHECKING:
    from floodmark.server.broker import Broker

logger = logging.getLogger(__name__)

#: Requests that have had their effect and wait for their reply.
UNANSWERED_BYTES_MAX = 16 << 20
UNANSWERED_MAX = 1024
#: Requests that have been read and wait for their turn.
BACKLOG_BYTES_MAX = 1 << 20
#: Requests begun in a row, before other connections get a turn.
TURN_REQUESTS_MAX = 128
#: How long a handler may go on waiting for a client that has closed its side.
LINGER_S = 3.0

#: What a reply counts for while it waits behind a commit. A short request can have a long one.
_HELD_REPLY_BYTES = 1 << 20
_JOIN_BYTES_MAX = 64 << 10
#: Only their order counts, so the brokers of one process can share them.
_numbers = itertools.count()

#: The response or its future, the version, the correlation id, and its share of the budget.
_Unanswered = tuple[Response | asyncio.Future[Any], int, int, int]


class Connection(asyncio.Protocol):
    def __init__(self, broker: "Broker", session: Session) -> None:
        self._broker = broker
        self.session = session
        self._splitter = framing.FrameSplitter(broker.view.settings.socket_request_max_bytes)
        self._transport: asyncio.Transport | None = None
        self.number = next(_numbers)
        self._backlog: collections.deque[memoryview] = collections.deque()
        self._backlog_bytes = 0
        self._unanswered: collections.deque[_Unanswered] = collections.deque()
        self._unanswered_bytes = 0
        #: The request that the next one must wait for, until its reply has left.
        self._blocking: tuple[Call, asyncio.Task[Any]] | None = None
        self._is_reading = True
        self._is_writable = True
        self._is_ending = False
        self._is_yielding = False

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._broker.connections[self] = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._broker.connections.pop(self, None)
        self._broker.admission.leave(self.session.host)
        self._broker.deadlines.discard(self)
        self._transport = None
        self._backlog.clear()
        self._unanswered.clear()
        if self._blocking:
            self._blocking[1].cancel()

    def data_received(self, data: bytes) -> None:
        if self._is_ending:
            return
        try:
            frames = self._splitter.feed(data)
        except MalformedMessage as error:
            self._hang_up(error)
            return
        if frames:
            self._backlog.extend(frames)
            self._backlog_bytes += sum(map(len, frames))
            self._advance()

    def eof_received(self) -> bool:
        # A producer with acks=0 may leave as soon as it has sent, and its requests still count.
        # Another client may have closed only its own side, and still be reading.
        self._is_ending = True
        if not (self._backlog or self._unanswered):
            return False
        self._broker.deadlines.add(self, LINGER_S)
        return True

    def expire(self) -> None:
        """The client has most likely gone, and a long poll could keep its socket for weeks."""
        if self._blocking and not self._blocking[1].done():
            self.end()
        else:
            self._broker.deadlines.add(self, LINGER_S)

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        asyncio.get_running_loop().call_soon(self._advance)

    def end(self) -> None:
        """Take no more requests, and close once the acknowledgements that are due have left."""
        self._is_ending = True
        self._backlog.clear()
        if self._blocking:
            self._blocking[1].cancel()
        self._advance()

    def abort(self) -> None:
        if transport := self._transport:
            self._transport = None
            transport.abort()

    def _advance(self, _finished: object = None) -> None:
        if _finished and not (self._unanswered or self._backlog):
            return  # Its reply left with an earlier one of the same commit round.
        try:
            self._send_ready()
            begun = 0
            while self._backlog and self._may_begin():
                if begun == TURN_REQUESTS_MAX:
                    self._is_yielding = True
                    asyncio.get_running_loop().call_soon(self._take_turn)
                    break
                begun += 1
                frame = self._backlog.popleft()
                self._backlog_bytes -= len(frame)
                self._begin(frame)
        except (MalformedMessage, CloseConnection) as error:
            self._hang_up(error)
        except Exception:
            logger.exception(
                "Closing the connection from %s after an internal error", self.session.host
            )
            self.abort()
        transport = self._transport
        if transport is None:
            return
        if self._blocking and self._backlog:
            call = self._blocking[0]
            call.is_followed = True
            if call.on_followed:
                call.on_followed()
        if self._is_ending:
            if not self._backlog and not self._unanswered:
                transport.close()
        elif self._is_reading != (self._backlog_bytes < BACKLOG_BYTES_MAX):
            self._is_reading = not self._is_reading
            transport.resume_reading() if self._is_reading else transport.pause_reading()

    def _take_turn(self) -> None:
        self._is_yielding = False
        self._advance()

    def _may_begin(self) -> bool:
        return (
            self._blocking is None
            and not self._is_yielding
            and self._transport is not None
            and self._is_writable
            and self._unanswered_bytes < UNANSWERED_BYTES_MAX
            and len(self._unanswered) < UNANSWERED_MAX
        )

    def _begin(self, frame: memoryview) -> None:
        header = framing.read_request_header(frame)
        api_key, version, correlation_id, client_id, _ = header
        api = registry.APIS.get(api_key)
        size = len(frame)
        reply: Any
        if api is None or version not in api.versions:
            reply, version = registry.refuse(api_key, version), 0
        else:
            call = Call(self._broker, version, client_id, self.session, self.number)
            reply = api.handle(call, framing.read_request(api.request, header, frame))
            if reply is None:
                return
            if not isinstance(reply, Response):
                if not isinstance(reply, asyncio.Future):
                    reply = self._broker.handlers.spawn(reply)
                    self._blocking = call, reply
                reply.add_done_callback(self._advance)
            elif not isinstance(reply, ProduceResponse):
                size += _HELD_REPLY_BYTES
        self._unanswered.append((reply, version, correlation_id, size))
        self._unanswered_bytes += size
        if isinstance(reply, Response):
            self._send_ready()

    def _send_ready(self) -> None:
        unanswered = self._unanswered
        parts: list[Buffer] = []
        if self._blocking and self._blocking[1].done():
            self._unblock(self._blocking[1])
        try:
            while unanswered:
                reply, version, correlation_id, size = unanswered[0]
                if not isinstance(reply, Response) and not reply.done():
                    break
                unanswered.popleft()
                self._unanswered_bytes -= size
                if not isinstance(reply, Response):
                    if reply.cancelled() or reply.exception():
                        self._give_up_replies()
                    if reply.cancelled():
                        raise CloseConnection
                    reply = cast(Response, reply.result())
                parts += framing.write_response(reply, version, correlation_id)
        finally:
            if not unanswered:
                self._blocking = None  # Nothing is begun after it, so its reply was the last.
            if parts and self._transport and not self._transport.is_closing():
                self._transport.writelines(_gathered(parts))

    def _give_up_replies(self) -> None:
        """A client would take the next reply for the one that is missing."""
        if self._blocking:
            self._blocking[1].cancel()
        self._unanswered.clear()
        self._unanswered_bytes = 0

    def _unblock(self, handler: asyncio.Task[Any]) -> None:
        """Let the next request begin, if this one has had its effects but has no reply yet."""
        if not self._unanswered or handler.cancelled() or handler.exception():
            return
        if not isinstance(reply := handler.result(), Response):
            self._blocking = None
            _, version, correlation_id, size = self._unanswered.pop()
            if reply is None:
                self._unanswered_bytes -= size
            else:
                self._unanswered.append((reply, version, correlation_id, size))
                reply.add_done_callback(self._advance)

    def _hang_up(self, error: Exception) -> None:
        """Drop the later requests. The earlier ones were sound, and still get their replies."""
        if str(error):
            logger.warning("Closing the connection from %s: %s", self.session.host, error)
        self.end()


def _gathered(parts: list[Buffer]) -> list[Buffer]:
    """Join the small parts, and leave large ones uncopied."""
    if sum(map(len, parts)) <= _JOIN_BYTES_MAX:
        return [b"".join(parts)]
    gathered: list[Buffer] = []
    start = 0
    for index, part in enumerate(parts):
        if len(part) > _JOIN_BYTES_MAX:
            gathered += b"".join(parts[start:index]), part
            start = index + 1
    return [*gathered, b"".join(parts[start:])]
