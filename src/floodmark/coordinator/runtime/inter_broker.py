"""Sends requests to other brokers, over one connection to each.

Nothing is retried here: the caller looks at the metadata again, and may find another broker.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from floodmark.cluster.records import MetadataRecord, Registration
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.runtime.runtime import resolve
from floodmark.protocol.schema import Request
from floodmark.runtime.network import Network
from floodmark.runtime.peer import Peer
from floodmark.runtime.tasks import TaskScope, wait_for_event

Item = TypeVar("Item")
Result = TypeVar("Result")

ITEMS_PER_REQUEST_MAX = 500
_TIMEOUT_S = 6.0


@dataclass(slots=True)
class _Destination:
    broker: Registration
    queue: list[tuple[Any, asyncio.Future[Any]]] = field(default_factory=list)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)

    def fail_queue(self) -> None:
        for _, future in self.queue:
            resolve(future, None)
        self.queue.clear()


@dataclass
class InterBrokerSender(Generic[Item, Result]):
    """Sends items to other brokers. Those of one turn of the loop share a request."""

    network: Network
    view: ClusterView
    tasks: TaskScope
    #: Gives a request and its version.
    to_request: Callable[[Sequence[Item]], tuple[Request, int]]
    #: Takes the results out of a response, in the order of the items.
    from_response: Callable[[Any], Sequence[Result]]

    def __post_init__(self) -> None:
        self._destinations: dict[int, _Destination] = {}
        self.view.listeners.append(self._drop_departed)

    def send(self, node_id: int, item: Item) -> asyncio.Future[Result | None]:
        """The result, or None if none came. The item may have had its effect even so."""
        future: asyncio.Future[Result | None] = asyncio.get_running_loop().create_future()
        if (broker := self.view.image.brokers.get(node_id)) is None:
            future.set_result(None)
            return future
        if (destination := self._destinations.get(node_id)) is None:
            destination = self._destinations[node_id] = _Destination(broker)
            destination.task = self.tasks.spawn(self._keep_sending(destination))
        destination.queue.append((item, future))
        destination.woken.set()
        return future

    def _drop_departed(self, changed: Sequence[MetadataRecord]) -> None:
        for record in changed:
            if isinstance(record, Registration) and (old := self._destinations.get(record.node_id)):
                present = self.view.image.brokers.get(record.node_id)
                if present is None or present.incarnation != old.broker.incarnation:
                    self._destinations.pop(record.node_id).task.cancel()
                    old.fail_queue()

    async def _keep_sending(self, destination: _Destination) -> None:
        peer = None
        try:
            while True:
                await wait_for_event(destination.woken, None)
                if peer is None or not peer.is_open:
                    peer = await self._connect(destination.broker)
                if peer is None:
                    destination.fail_queue()
                    continue
                queue = [queued for queued in destination.queue if not queued[1].cancelled()]
                destination.queue.clear()
                for start in range(0, len(queue), ITEMS_PER_REQUEST_MAX):
                    items, futures = zip(*queue[start : start + ITEMS_PER_REQUEST_MAX], strict=True)
                    response = peer.send(*self.to_request(items))
                    timer = asyncio.get_running_loop().call_later(_TIMEOUT_S, peer.close)
                    response.add_done_callback(partial(self._on_response, futures, timer))
        finally:
            if peer:
                peer.close()

    async def _connect(self, broker: Registration) -> Peer | None:
        address, client_id = (broker.host, broker.port), f"floodmark-{self.view.node_id}"
        bytes_max = self.view.settings.socket_request_max_bytes
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await Peer.connect(self.network, *address, client_id, bytes_max)
        except OSError:
            return None

    def _on_response(
        self,
        futures: Sequence[asyncio.Future[Result | None]],
        timer: asyncio.TimerHandle,
        response: asyncio.Future[Any],
    ) -> None:
        timer.cancel()
        results = () if response.exception() else self.from_response(response.result())
        for index, future in enumerate(futures):
            resolve(future, results[index] if len(results) == len(futures) else None)
