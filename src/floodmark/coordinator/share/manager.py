"""The share-partitions that this broker leads. Kafka's class has the same name.

One is loaded when a session fetches from it, or its coordinator says that an earlier leader has
left it unsettled. It is forgotten once no session uses it and no record is unfinished.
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
        self.letters = letters
        warnings = LogLimiter(_WARNING_INTERVAL_S, _WARNED_OF_MAX)
        parts = replicas.environment, self.view, replicas.storage.reader, read_index, letters
        self._services = Services(*parts, storing, warnings, self._forget)
        self._loaded: dict[tuple[str, PartitionId], SharePartition] = {}
        self.persister.reminder_listeners.append(self._take_up)

    def find(self, group_id: str, partition_id: PartitionId) -> SharePartition | None:
        return self._loaded.get((group_id, partition_id))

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
            async for each in paced(list(self._loaded.values()), self.replicas.clock):
                if each.is_needed:
                    each.look_again()  # A member can leave its group and keep its session.
                else:
                    each.close(ErrorCode.NOT_LEADER_OR_FOLLOWER)

    def close(self) -> None:
        for each in list(self._loaded.values()):
            each.close(ErrorCode.NOT_LEADER_OR_FOLLOWER)

    def _forget(self, closed: SharePartition) -> None:
        del self._loaded[closed.group_id, closed.partition.partition_id]

    def _take_up(self, group_id: str, partition_id: PartitionId) -> None:
        with contextlib.suppress(KafkaError):  # The coordinator will try again.
            self.open(group_id, partition_id)
