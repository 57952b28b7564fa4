"""A Kafka client for the simulated network. It knows only what brokers tell it over the wire."""

import asyncio
from collections.abc import Callable
from typing import Any

from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.metadata import MetadataRequest, MetadataRequestTopic
from floodmark.protocol.schema import Request
from floodmark.rpc.peer import Peer
from simulation.cluster import Cluster
from simulation.machine import PORT

TIMEOUT_S = 2.0
GROUP_KEY, TRANSACTION_KEY = 0, 1


class Client:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.name = name
        self._cluster = cluster
        self._interface = cluster.client(name)
        self._peers: dict[int, Peer] = {}

    async def call(self, node_id: int, request: Request, version: int) -> Any:
        """The response, or None if there was none in time."""
        responses = await self.pipeline(node_id, [request], version)
        return responses[0] if responses else None

    async def pipeline(self, node_id: int, requests: list[Request], version: int) -> list[Any]:
        """Send all at once, and return the responses that came in time."""
        responses = []
        try:
            async with asyncio.timeout(TIMEOUT_S):
                peer = await self._peer(node_id)
                for future in [peer.send(request, version) for request in requests]:
                    responses.append(await future)
        except OSError:
            if broken := self._peers.pop(node_id, None):
                broken.close()
        return responses

    def abandon(
        self,
        node_id: int,
        request: Request,
        version: int,
        delay_s: float,
        is_lost: Callable[[], bool] | None = None,
    ) -> bool:
        """Send on the open connection, which stalls, and leave it. False if there is none."""
        peer, cluster = self._peers.pop(node_id, None), self._cluster
        if peer is None or not peer.is_open:
            return False
        cluster.trace.note(self.name, f"its {type(request).__name__} stalls for {delay_s:.3f} s")
        self._interface.newest[cluster.machines[node_id].name].stall(delay_s, is_lost)
        peer.send(request, version).cancel()
        cluster.later(delay_s + TIMEOUT_S, peer.close)
        return True

    def any_node(self) -> int:
        return self._cluster.random.choice(list(self._cluster.machines))

    async def leader(self, topic: str, partition: int) -> int:
        """Ask around until some broker names one. Its news may be stale."""
        request = MetadataRequest([MetadataRequestTopic(name=topic)], False)
        while True:
            response = await self.call(self.any_node(), request, 12)
            for found in response.topics[0].partitions if response else ():
                if found.partition_index == partition and found.leader_id >= 0:
                    return int(found.leader_id)
            await self.back_off()

    async def coordinator(self, key: str, key_type: int = GROUP_KEY) -> int:
        while True:
            response = await self.call(self.any_node(), FindCoordinatorRequest(key, key_type), 3)
            if response and not response.error_code:
                return int(response.node_id)
            await self.back_off()

    async def back_off(self) -> None:
        await asyncio.sleep(0.1 + 0.4 * self._cluster.random.random())

    async def _peer(self, node_id: int) -> Peer:
        peer = self._peers.get(node_id)
        if peer is None or not peer.is_open:
            host = self._cluster.machines[node_id].name
            peer = await Peer.connect(self._interface, host, PORT, self.name, 1 << 26)
            self._peers[node_id] = peer
        return peer
