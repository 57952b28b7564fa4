"""Sends Kafka requests to any broker of the cluster, this one included.

An answer comes in bounded time or not at all, so a broker that hangs costs a page one short wait.
Requests carry the broker's rights, not a viewer's: what comes back must be filtered.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from floodmark.cluster.view import ClusterView
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.messages.consumer_group_describe import ConsumerGroupDescribeRequest
from floodmark.protocol.messages.describe_groups import DescribeGroupsRequest
from floodmark.protocol.messages.describe_share_group_offsets import (
    DescribeShareGroupOffsetsRequest,
)
from floodmark.protocol.messages.list_groups import ListGroupsRequest
from floodmark.protocol.messages.offset_fetch import OffsetFetchRequest
from floodmark.protocol.messages.share_group_describe import ShareGroupDescribeRequest
from floodmark.protocol.schema import Request
from floodmark.runtime.environment import Clock
from floodmark.runtime.peer import Peer
from floodmark.security.client import Dialer

TIMEOUT_S = 2.0
#: A broker that did not answer is left alone for this long, so that time-outs do not add up.
_SILENCE_S = 3.0
_CLIENT_ID = "floodmark-console"
_RESPONSE_BYTES_MAX = 32 << 20
#: These wait for the coordinator's log to commit, so they have a connection of their own.
_ABOUT_GROUPS = (
    ConsumerGroupDescribeRequest.API_KEY,
    DescribeGroupsRequest.API_KEY,
    ListGroupsRequest.API_KEY,
    OffsetFetchRequest.API_KEY,
    ShareGroupDescribeRequest.API_KEY,
)
#: And this waits for the partitions' leaders too.
_ABOUT_JOBS = DescribeShareGroupOffsetsRequest.API_KEY

#: A broker's id, and whether the connection is the one for groups, or the one for jobs.
_Channel = tuple[int, bool, bool]


@dataclass
class BrokerClient:
    node_id: int
    _view: ClusterView
    _clock: Clock
    _dialer: Dialer
    #: Takes a request, its version and a client id, and gives None while it cannot answer.
    _ask_itself: Callable[[Request, int, str], Awaitable[Any]]

    def __post_init__(self) -> None:
        self._open: dict[_Channel, Peer] = {}
        self._dialling: defaultdict[_Channel, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._silent_until: dict[_Channel, float] = {}

    async def ask(self, node_id: int, request: Request, version: int) -> Any:
        """The response, or None if the broker is down or does not answer in time."""
        channel = node_id, request.API_KEY in _ABOUT_GROUPS, request.API_KEY == _ABOUT_JOBS
        if self._clock.monotonic() < self._silent_until.get(channel, 0):
            return None
        try:
            async with asyncio.timeout(TIMEOUT_S):
                if node_id == self.node_id:
                    return await self._ask_itself(request, version, _CLIENT_ID)
                peer = await self._peer(channel)
                return await peer.send(request, version) if peer else None
        except (OSError, KafkaError):
            if node_id != self.node_id:
                self._silent_until[channel] = self._clock.monotonic() + _SILENCE_S
            if peer := self._open.pop(channel, None):
                peer.close()
            return None

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    async def _peer(self, channel: _Channel) -> Peer | None:
        async with self._dialling[channel]:
            registration = self._view.image.brokers.get(channel[0])
            if registration is None:
                return None
            peer = self._open.get(channel)
            if peer is None or not peer.is_open:
                peer = await self._dialer.connect(registration, _CLIENT_ID, _RESPONSE_BYTES_MAX)
                self._open[channel] = peer
            return peer
