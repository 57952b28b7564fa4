"""Makes this broker's report for retention and the console, and gathers those of the others."""

import asyncio
from dataclasses import dataclass

from floodmark.cluster.records import Registration
from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.positions import lowest_positions
from floodmark.partition.maintenance.reports import VERSION, Inquiry, Report, Rot
from floodmark.partition.maintenance.retention import Retention
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol import codec
from floodmark.protocol.messages.list_groups import ListGroupsRequest, ListGroupsResponse
from floodmark.runtime.network import Network
from floodmark.runtime.peer import Peer

LIST_GROUPS_VERSION = 4

_TIMEOUT_S = 6.0
#: Of holds, and of rotten logs. The broker's log names them all.
_LISTED_MAX = 1000


def request_for(inquiry: Inquiry) -> ListGroupsRequest:
    # No group has that state, so a broker that does not know the inquiry lists none.
    return ListGroupsRequest(["none"], inquiry=codec.encode(inquiry, VERSION))


def report_in(response: ListGroupsResponse | None) -> Report | None:
    return codec.decode(Report, VERSION, response.report) if response and response.report else None


@dataclass
class Reporting:
    _network: Network
    _view: ClusterView
    _replicas: ReplicaManager
    _groups: GroupCoordinator
    _retention: Retention

    async def own(self, inquiry: Inquiry) -> Report:
        shards, positions = await lowest_positions(self._groups, inquiry.topics)
        rot = [
            Rot(replica.topic_name, replica.index, damage.offset)
            async for replica in self._replicas.each_used()
            if (damage := replica.log.latent_damage)
        ]
        relief_ms = await self._retention.relief_ms() if inquiry.topics else 0
        return Report(
            self._replicas.clock.wall_ms(),
            relief_ms,
            shards,
            positions,
            self._retention.holds[:_LISTED_MAX],
            rot[:_LISTED_MAX],
        )

    async def gather(self, inquiry: Inquiry) -> dict[int, Report]:
        brokers = dict(self._view.image.brokers)
        brokers.pop(own := self._view.node_id, None)
        asking = (self._ask(broker, inquiry) for broker in brokers.values())
        reports = await asyncio.gather(self.own(inquiry), *asking)
        return {node: each for node, each in zip((own, *brokers), reports, strict=True) if each}

    async def _ask(self, broker: Registration, inquiry: Inquiry) -> Report | None:
        client_id = f"floodmark-{self._view.node_id}"
        bytes_max = self._view.settings.socket_request_max_bytes
        peer = None
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                address = broker.host, broker.port
                peer = await Peer.connect(self._network, *address, client_id, bytes_max)
                return report_in(await peer.send(request_for(inquiry), LIST_GROUPS_VERSION))
        except (OSError, codec.MalformedMessage):
            return None
        finally:
            if peer:
                peer.close()
