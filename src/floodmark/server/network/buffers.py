"""What one connection holds in memory, and when it may read more.

The budgets are told of all that it holds, and it reads only while they, its own backlog and its
client's quotas allow. This is the base of `Connection`, so that a call between the two is free.
"""

import asyncio
import collections
from typing import Any, Final

from floodmark.cluster.view import ClusterView
from floodmark.protocol import framing
from floodmark.protocol.framing import RequestHeader
from floodmark.protocol.schema import Buffer, Response
from floodmark.runtime.environment import Environment
from floodmark.runtime.meters import Histogram
from floodmark.server.network.budgets import FREE_BYTES
from floodmark.server.network.limits import ConnectionLimits
from floodmark.server.network.send_buffer import EncodedResponse, SendBuffer
from floodmark.server.network.slow_queue import TURN_S
from floodmark.server.network.throttle import ClientThrottle
from floodmark.server.requests.api import CloseConnection
from floodmark.server.requests.call import Session

#: Requests that have been read and wait for their turn.
BACKLOG_BYTES_MAX: Final = 1 << 20

#: What a frame takes besides its bytes.
_FRAME_OVERHEAD_BYTES: Final = 200
#: Encoding is not timed, so that work is judged by the size of the reply.
_REPLY_BYTES_PER_S: Final = 10 << 20


class Unanswered:
    """A request that has begun, until its reply is written."""

    __slots__ = ("began", "correlation_id", "reply", "size", "timer", "version")

    def __init__(
        self,
        header: RequestHeader,
        reply: Response | asyncio.Future[Any],
        size: int,
        timer: Histogram,
        began: float,
    ) -> None:
        self.version, self.correlation_id = header.version, header.correlation_id
        self.reply = reply
        #: The bytes that the request holds.
        self.size = size
        self.timer = timer
        self.began = began


class Buffers:
    _send_buffer: SendBuffer

    def __init__(
        self,
        environment: Environment,
        view: ClusterView,
        limits: ConnectionLimits,
        session: Session,
    ) -> None:
        self._now = environment.clock.monotonic
        self._view = view
        self._limits = limits
        self.session = session
        self.progress_at = self._now()
        self._transport: asyncio.Transport | None = None
        self._is_reading = True
        self._is_ending = False
        #: How long its last turn took, if that was too long.
        self._slow_s = 0.0
        clients = environment.meters.clients
        self._throttle = ClientThrottle(self._now, limits.quotas, clients, session.principal)

        self._splitter = framing.FrameSplitter(view.settings.socket_request_max_bytes)
        self._backlog: collections.deque[bytearray] = collections.deque()
        self._backlog_bytes = 0
        self._unanswered: collections.deque[Unanswered] = collections.deque()
        self._unanswered_bytes = 0
        #: The size of the last unanswered request's reply, as far as that has been made.
        self._made_bytes = 0

        self._requests, self.replies = limits.for_clients
        #: What each of those budgets was last told.
        self._request_share = self._reply_share = 0

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    @property
    def is_ending(self) -> bool:
        """Whether no further request will come."""
        return self._is_ending

    @property
    def is_receiving(self) -> bool:
        has_room = self._backlog_bytes < BACKLOG_BYTES_MAX and not self._throttle.is_muted
        return self._splitter.buffered > 0 and has_room

    @property
    def is_muted(self) -> bool:
        return self._throttle.is_muted

    @property
    def is_sending(self) -> bool:
        return self._send_buffer.is_stuck

    def hold_for_reply(self, size: int) -> None:
        """Count the reply that is being made, before the next handler makes its own."""
        self._made_bytes = size
        if (size > FREE_BYTES or self._reply_share) and self._transport:
            self._count_replies()

    def wake(self) -> None:
        asyncio.get_running_loop().call_soon(self._regulate)

    def _regulate(self) -> None:
        """Tell the budgets what it holds, and read only if there is room for more."""
        transport = self._transport
        if transport is None:
            return
        if self._reply_share or self._send_buffer.is_stuck:
            self._count_replies()
        held = self._splitter.buffered + self._unanswered_bytes
        held += self._backlog_bytes + _FRAME_OVERHEAD_BYTES * len(self._backlog)
        may_read = self._backlog_bytes < BACKLOG_BYTES_MAX
        if self._throttle.is_muted:
            may_read = False
            self._requests.note_finished(self)  # Others must not queue behind it.
        if held > FREE_BYTES or self._request_share:
            self._request_share = held if held > FREE_BYTES else 0
            self._requests.hold(self, held)
            may_read = self._requests.may_read(self, self._splitter.missing) and may_read
        if self._is_ending:
            if not (self._backlog or self._unanswered or self._send_buffer.has_pieces):
                transport.close()
        elif self._is_reading != may_read:
            self._is_reading = may_read
            transport.resume_reading() if may_read else transport.pause_reading()

    def _count_replies(self) -> None:
        self._reply_share = self._made_bytes + self._send_buffer.stuck_bytes
        self.replies.hold(self, self._reply_share)

    def _count(self, parts: list[Buffer]) -> EncodedResponse:
        encoded = EncodedResponse(parts)
        settings = self._view.settings
        size_max = max(settings.queued_max_response_bytes, settings.socket_request_max_bytes)
        if encoded.size > size_max:
            cause = f"its reply of {encoded.size} bytes is larger than queued.max.response.bytes"
            self._limits.report(self.session.host, "buffered_bytes", cause)
            raise CloseConnection
        if encoded.size > TURN_S * _REPLY_BYTES_PER_S:
            self._slow_s = encoded.size / _REPLY_BYTES_PER_S
        self._throttle.spend_on_reply(encoded.size / _REPLY_BYTES_PER_S)
        encoded.compact()
        self.hold_for_reply(encoded.size)
        return encoded

    def _stop_receiving(self) -> None:
        self._is_ending = True
        self._splitter = framing.FrameSplitter(0)
        self._backlog.clear()
        self._backlog_bytes = 0

    def _release_requests(self) -> None:
        self._requests.note_finished(self)
        self._requests.hold(self, 0)
