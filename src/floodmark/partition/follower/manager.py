"""Gives each partition that follows to the fetcher for its leader, and truncates logs for them.

The invariant: a partition has a fetcher only in its present leader epoch, and never while it leads
or its log is being truncated. Kafka's `ReplicaFetcherManager`.
"""

import asyncio
import logging

from floodmark.cluster.records import Registration
from floodmark.cluster.view import ClusterView
from floodmark.partition.follower.fetch_state import PartitionFetchState, Truncation
from floodmark.partition.follower.fetcher import ReplicaFetcher
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.partition.throttling import Throttle
from floodmark.runtime.environment import Environment
from floodmark.runtime.peer import Peer
from floodmark.runtime.tasks import TaskScope

logger = logging.getLogger(__name__)

_RESPONSE_OVERHEAD_BYTES = 64 << 20
_TIMEOUT_MIN_S = 2.0
_ROOM_RETRY_INTERVAL_S = 10.0


class LeaderConnection(Peer):
    """Its type tells it from a coordinator's, which has the same address and client id."""


class ReplicaFetcherManager:
    def __init__(
        self,
        environment: Environment,
        view: ClusterView,
        replicas: ReplicaManager,
        tasks: TaskScope,
    ) -> None:
        self.replicas = replicas
        self.timeout_s = max(view.settings.replica_lag_time_max_ms / 1000, _TIMEOUT_MIN_S)
        self.throttle = Throttle(
            environment.clock, lambda: view.settings.follower_replication_throttled_rate
        )
        self._network = environment.network
        self._view = view
        self._storage = replicas.storage
        self._tasks = tasks
        #: By the leader's node id and incarnation.
        self._fetchers: dict[tuple[int, int], tuple[ReplicaFetcher, asyncio.Task[None]]] = {}
        self._assigned: dict[Partition, tuple[PartitionFetchState, ReplicaFetcher]] = {}
        self._deleting: set[Partition] = set()
        replicas.listeners.append(self._assign)
        replicas.review_all()

    async def connect(self, leader: Registration) -> Peer:
        client_id = f"floodmark-{self.replicas.node_id}"
        bytes_max = self._view.settings.socket_request_max_bytes + _RESPONSE_OVERHEAD_BYTES
        return await LeaderConnection.connect(
            self._network, leader.host, leader.port, client_id, bytes_max
        )

    def truncate(self, state: PartitionFetchState, truncation: Truncation) -> None:
        partition, log, offset = state.partition, state.partition.log, truncation.offset
        if (first_bad_offset := log.first_bad_offset) is not None:
            logger.warning("%s: copying again from the corrupt place on", partition)
            truncation = Truncation(min(offset, first_bad_offset))
        elif truncation.starts_over:
            logger.info("%s: starting afresh at offset %d, as the leader does", partition, offset)
        elif truncation.reason:
            logger.warning("%s: copying afresh, as %s", partition, truncation.reason)
        else:
            level = logging.WARNING if offset < log.high_watermark else logging.INFO
            message = "%s: cutting offsets %d to %d, which the leader does not have"
            logger.log(level, message, partition, offset, log.log_end_offset - 1)
        if not truncation.starts_over and 0 < truncation.offset < log.thinned_offset:
            logger.warning("%s: copying afresh, as it was compacted in favour of those", partition)
            truncation = Truncation(0)
        partition.is_truncating = True  # Here and now, so that it cannot be elected in between.
        self._assign(partition)
        self._tasks.spawn(self._truncate(partition, truncation))

    def follow_log_start(self, state: PartitionFetchState) -> None:
        if state.partition not in self._deleting:
            self._deleting.add(state.partition)
            self._tasks.spawn(self._delete_as_leader_has(state.partition))

    def report_gone(self, leader: Registration) -> None:
        """A leader that was serving now refuses connections, so do not wait for its lease to end.

        If it lives after all, it registers again. That costs an election, and never any data.
        """
        image = self._view.image
        registration = image.brokers.get(leader.node_id)
        if registration and registration.incarnation == leader.incarnation:
            logger.warning("Broker %d refuses connections, and is taken for dead", leader.node_id)
            held = image.leased_by(registration)
            guards, deletions = [r.guard() for r in held], [r.delete() for r in held]
            self._tasks.spawn(self._view.commit(guards, deletions))

    async def _truncate(self, partition: Partition, truncation: Truncation) -> None:
        if partition.log.manifest.is_forked:
            await self._copy_aside(partition, 0 if truncation.starts_over else truncation.offset)
        if partition.is_closed:
            return
        assert not partition.is_leader, "a leader's log would be truncated"
        if truncation.starts_over:
            await self._storage.truncate_fully_and_start_at(partition.log, truncation.offset)
        else:
            await self._storage.truncate_to(partition.log, truncation.offset)
        # The partition may have been taken from this broker and given back meanwhile.
        current = self.replicas.local.get(partition.partition_id)
        if current and current.log is partition.log:
            current.is_truncating = False
            current.update(current.state)

    async def _copy_aside(self, partition: Partition, offset: int) -> None:
        log = partition.log
        while not (partition.is_closed or await self._storage.copy_end_aside(log, offset)):
            logger.error(
                "%s cannot follow its leader until its disk has room for a copy of its log from"
                " offset %d on, which was used under a rolled-back metadata store",
                *(partition, offset),
            )
            await asyncio.sleep(_ROOM_RETRY_INTERVAL_S)

    async def _delete_as_leader_has(self, partition: Partition) -> None:
        log = partition.log
        while partition.is_online and (assigned := self._assigned.get(partition)):
            state, fetcher = assigned
            offset = min(state.leader_start_offset, log.high_watermark)
            if offset <= log.log_start_offset:
                break
            await self._storage.advance_log_start_offset(log, offset, "its leader has deleted them")
            fetcher.report(state)
        self._deleting.discard(partition)

    def _assign(self, partition: Partition) -> None:
        leader = self._leader_of(partition)
        key = leader and (leader.node_id, leader.incarnation)
        if assigned := self._assigned.get(partition):
            state, fetcher = assigned
            held = fetcher.leader.node_id, fetcher.leader.incarnation
            if held == key and state.epoch == partition.leader_epoch:
                return
            del self._assigned[partition]
            fetcher.remove(partition.partition_id)
            if not fetcher.assigned and held != key:
                self._fetchers.pop(held)[1].cancel()
        if leader and key and self.replicas.bookmarker.covers(partition.state):
            if key not in self._fetchers:
                fetcher = ReplicaFetcher(self, leader)
                self._fetchers[key] = fetcher, self._tasks.spawn(fetcher.run())
            fetcher, _ = self._fetchers[key]
            state = PartitionFetchState(partition, self._view.node_id)
            self._assigned[partition] = state, fetcher
            fetcher.add(state)

    def _leader_of(self, partition: Partition) -> Registration | None:
        if partition.is_closed or partition.is_truncating or partition.unreported_losses:
            return None
        state = partition.state
        leader = self._view.image.brokers.get(state.leader)
        if leader is None or leader.node_id == self._view.node_id:
            return None
        return leader if leader.incarnation == state.leader_incarnation else None
