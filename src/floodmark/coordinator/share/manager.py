"""The share-partitions that this broker leads. Kafka's class has the same name.

One is loaded when a session fetches from it, or its coordinator says that an earlier leader has
left it unsettled. It is forgotten once no session uses it and it is at rest.
"""

import asyncio
import contextlib

from floodmark.cluster.view import ClusterView
from floodmark.coordinator.share.dead_letters import DeadLetterWriter
from floodmark.coordinator.share.persister import Persister
from floodmark.coordinator.share.share_partition import Services, SharePartition
from floodmark.coordinator.share.state_writer import Storing
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.log_limiter import LogLimiter
from floodmark.runtime.tasks import paced

_SWEEP_INTERVAL_S = 15.0
_WARNING_INTERVAL_S = 60.0
_WARNED_OF_MAX = 100


class SharePartitionManager:
    def __init__(
        self,
        replicas: ReplicaManager,
        read_index: ReadIndex,
        letters: DeadLetterWriter,
        storing: Storing,
    ) -> None:
        self.view: ClusterView = storing.view
        self.persister: Persister = storing.persister
        self.replicas = replicas
        self.read_index = read_index
        warnings = LogLimiter(_WARNING_INTERVAL_S, _WARNED_OF_MAX)
        reader = replicas.storage.reader
        self._services = Services(
            replicas.environment, self.view, reader, read_index, letters, storing, warnings
        )
        self._loaded: dict[tuple[str, PartitionId], SharePartition] = {}
        self.persister.reminder_listeners.append(self._take_up)

    def find(self, group_id: str, partition_id: PartitionId) -> SharePartition | None:
        found = self._loaded.get((group_id, partition_id))
        return None if found is None or found.refusal else found

    def open(self, group_id: str, partition_id: PartitionId) -> SharePartition:
        """For a session that begins to fetch from it. Raises unless this broker leads."""
        partition = self.replicas.leader(*partition_id)
        if (found := self.find(group_id, partition_id)) is None:
            found = SharePartition(self._services, group_id, partition)
            self._loaded[group_id, partition_id] = found
        elif found.window():
            found.writer.check()  # While the group was empty, its offsets may have been changed.
        return found

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            async for key in paced(list(self._loaded), self.replicas.clock):
                each = self._loaded[key]
                if each.is_at_rest and not each.watchers:
                    each.close(ErrorCode.NOT_LEADER_OR_FOLLOWER)
                if each.refusal:
                    del self._loaded[key]
                elif each.window():
                    each.writer.check()  # A member can leave its group and keep its session.

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close(ErrorCode.NOT_LEADER_OR_FOLLOWER)

    def _take_up(self, group_id: str, partition_id: PartitionId) -> None:
        with contextlib.suppress(KafkaError):  # The coordinator will try again.
            self.open(group_id, partition_id)
