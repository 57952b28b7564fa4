"""All of this broker's partitions, kept in line with the metadata. Kafka's `ReplicaManager`.

The invariant: a log is removed only where the metadata says so, because its topic was deleted or a
reassignment has retired this broker. A log that the metadata does not mention is left alone.
"""

import asyncio
import collections
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace

from floodmark.cluster.committer import TransitionCommitter
from floodmark.cluster.records import (
    NO_LEADER,
    Deletion,
    MetadataRecord,
    Overrides,
    PartitionState,
    Registration,
    Topic,
)
from floodmark.cluster.stores.interface import OPERATIONS_MAX
from floodmark.cluster.view import ClusterView
from floodmark.partition.alter_partition import AlterPartitionManager
from floodmark.partition.append import Traffic
from floodmark.partition.bookmarker import Bookmarker
from floodmark.partition.leadership import TICKS_PER_LAG_MAX
from floodmark.partition.partition import Partition
from floodmark.partition.throttling import Throttle, WritePriority
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.environment import Environment
from floodmark.runtime.sweeps import Sweeps
from floodmark.runtime.tasks import Pacer, TaskScope, paced, wait_for_event
from floodmark.storage.log_manager import LogManager

#: A topic's name or, in later versions of a request, its id.
TopicKey = str | bytes

#: How many logs are created, or deleted, in one turn of the loop.
_LOGS_AT_ONCE = 500


class ReplicaManager:
    def __init__(
        self, environment: Environment, view: ClusterView, storage: LogManager, incarnation: int
    ) -> None:
        self._view = view
        self.clock = environment.clock
        self.environment = environment
        self.storage = storage
        self.node_id = view.node_id
        self.incarnation = incarnation
        self.local: dict[PartitionId, Partition] = {}
        #: The same partitions, each under the name and under the id of its topic.
        self.by_topic: dict[tuple[TopicKey, int], Partition] = {}
        #: Called when a replica starts or stops leading, or leads in a new epoch.
        self.leadership_listeners: list[Callable[[Partition], None]] = []
        #: Called whenever a partition's state or `is_online` may have changed.
        self.listeners: list[Callable[[Partition], None]] = []
        self.throttle = Throttle(
            self.clock, lambda: view.settings.leader_replication_throttled_rate
        )
        self.write_priority = WritePriority(self.clock)
        self.committer = TransitionCommitter(view, environment.meters)
        #: By topic id. It outlasts a partition that moves away, so that no total ever falls.
        self.traffic: dict[bytes, Traffic] = collections.defaultdict(Traffic)
        self.bookmarker = Bookmarker(self.clock, view, storage, incarnation, self._reconcile)
        self._alter_partition = AlterPartitionManager(
            view, storage, self.committer, self.bookmarker
        )
        self._sweeps: Sweeps[PartitionId] = Sweeps(self.clock)
        self._ticking: dict[Partition, None] = {}
        self._missing: dict[PartitionId, None] = {}
        #: Logs that are no replica's. They are deleted only if the metadata says so.
        self._unserved: dict[PartitionId, None] = {}
        self._has_missing = asyncio.Event()
        self._has_deletions = asyncio.Event()

    async def start(self, tasks: TaskScope, *, is_trusted: bool) -> None:
        """Load the partitions, and tell the cluster of any that may have lost data.

        `is_trusted` is false for a new directory, or one that is older than the cluster knows.
        """
        has_crashed = self.storage.bookmark.is_running and self.storage.identity.starts > 0
        await self.bookmarker.start()
        if has_crashed and is_trusted:
            timeout_s = self._view.settings.broker_session_timeout_ms / 1000 + 1
            states = self._view.image.partitions
            await self._view.until_all(states, self._shows_who_survived, timeout_s)
        self._view.listeners.append(self._on_change)
        self._reconcile(list(self._view.image.partitions))
        await self._create_missing()
        if not is_trusted:
            for partition in self.local.values():
                partition.unreported_losses += 1
                self.review(partition)
        elif has_crashed:
            self._alter_partition.report_crash(self.local.values())
        self._has_deletions.set()
        tasks.spawn(self.bookmarker.run())
        tasks.spawn(self.committer.keep_writing())
        tasks.spawn(self._alter_partition.run())
        tasks.spawn(self._sweeps.run())
        tasks.spawn(self._keep_creating())
        tasks.spawn(self._keep_deleting())
        await self._view.until_all(self.local, self._has_reported)

    def close(self) -> None:
        if self._on_change in self._view.listeners:
            self._view.listeners.remove(self._on_change)
        for partition in self.local.values():
            partition.close()

    def named(self, topic: TopicKey, index: int) -> Partition:
        if partition := self.by_topic.get((topic, index)):
            return partition
        image = self._view.image
        found = image.topics.get(topic) if isinstance(topic, str) else image.topics_by_id.get(topic)
        if found is None and isinstance(topic, bytes):
            raise KafkaError(ErrorCode.UNKNOWN_TOPIC_ID)
        if found is None or not 0 <= index < len(found.assignment):
            raise KafkaError(ErrorCode.UNKNOWN_TOPIC_OR_PARTITION)
        raise KafkaError(ErrorCode.NOT_LEADER_OR_FOLLOWER)

    def leader(self, topic: TopicKey, index: int, current_leader_epoch: int = -1) -> Partition:
        partition = self.by_topic.get((topic, index)) or self.named(topic, index)
        partition.check_leader(current_leader_epoch)
        return partition

    def is_settled(self, topic: Topic) -> bool:
        """Whether every partition has a leader, and this broker has loaded its own replicas."""
        # From the end, which is loaded last, so that most answers cost one look-up.
        for index in reversed(range(len(topic.assignment))):
            state = self._view.image.partitions.get(key := PartitionId(topic.topic_id, index))
            if state is None or state.leader == NO_LEADER:
                return False
            if self.node_id in state.replicas and key not in self.local:
                return False
        return True

    async def each_used(self) -> AsyncIterator[Partition]:
        """The replicas that have ever held a record, in slices, for a job in the background."""
        replicas = list(self.local.values())
        pacer = Pacer(self.clock)
        for start in range(0, len(replicas), _LOGS_AT_ONCE):
            for partition in replicas[start : start + _LOGS_AT_ONCE]:
                if partition.log.log_end_offset:
                    yield partition
                    if pacer.is_due():
                        await pacer.rest()
            if pacer.is_due():
                await pacer.rest()

    def has_current_settings(self, partition: Partition) -> bool:
        """A change of settings takes a moment to reach all of many partitions."""
        topic = self._view.image.topics_by_id.get(partition.partition_id.topic_id)
        return topic is not None and partition.settings is self._view.topic_settings(topic)

    async def keep_watching_lag(self) -> None:
        """Only an append, a change of state or a full disk can end a partition's rest."""
        while True:
            lag_max_s = self._view.settings.replica_lag_time_max_ms / 1000
            await asyncio.sleep(lag_max_s / TICKS_PER_LAG_MAX)
            is_full = self.storage.is_full
            async for partition in paced(
                list(self.local.values() if is_full else self._ticking), self.clock
            ):
                if not partition.tick():
                    partition.is_ticking = False
                    self._ticking.pop(partition, None)

    def start_ticking(self, partition: Partition) -> None:
        partition.is_ticking = True
        self._ticking[partition] = None

    def role_changed(self, partition: Partition) -> None:
        for listener in self.leadership_listeners:
            listener(partition)

    def review(self, partition: Partition) -> None:
        """See whether the partition has a change to commit, or needs another fetcher."""
        self._alter_partition.review(partition)
        if partition.is_leader and len(partition.state.replicas) > 1:
            self.start_ticking(partition)
        for listener in self.listeners:
            listener(partition)

    def review_all(self) -> None:
        self._sweeps.add(Registration, list(self.local), self._review_each)

    def _shows_who_survived(self, state: PartitionState) -> bool:
        """True once a controller has taken this broker out of the ISRs, or the others' leases end.

        If it left an ISR whose other members are dead too, it would no longer count as eligible.
        """
        brokers = self._view.image.brokers
        return self.node_id not in state.isr or sum(n in brokers for n in state.isr) < state.min_isr

    def _has_reported(self, partition: Partition) -> bool:
        has_crash = self._alter_partition.has_unreported_crash(partition)
        return not (partition.unreported_losses or has_crash)

    def _on_change(self, changed: Sequence[MetadataRecord]) -> None:
        """New states take effect at once. What concerns whole topics, or all of them, is swept."""
        affected: dict[PartitionId, None] = {}
        topics: dict[bytes, Topic] = {}
        deleted: dict[bytes, None] = {}
        for record in changed:
            if isinstance(record, PartitionState):
                affected[record.partition_id] = None
            elif isinstance(record, Topic):
                topics[record.topic_id] = record
            elif isinstance(record, Deletion):
                deleted[record.topic_id] = None
                self._has_deletions.set()
            elif isinstance(record, Registration):
                self.review_all()
            elif isinstance(record, Overrides):
                self._sweeps.add(Overrides, list(self.local), self._reconcile)
        for topic_id, topic in topics.items():
            if topic_id not in self._view.image.topics_by_id:
                self._take_name_from(topic)
                self.traffic.pop(topic_id, None)
            self._sweeps.add(topic_id, topic.partition_ids(), self._reconcile)
        # A reload does not show a topic that another of the same name has replaced.
        if replaced := {topic_id for topic_id in deleted if topic_id in self.traffic}:
            self._reconcile([key for key in self.local if key.topic_id in replaced])
            for topic_id in deleted:
                self.traffic.pop(topic_id, None)
        self._sweeps.advance()
        self._reconcile(affected)

    def _take_name_from(self, deleted: Topic) -> None:
        """At once, or a write that is meant for a new topic of this name could reach the old."""
        for index in range(len(deleted.assignment)):
            partition = self.by_topic.get(name := (deleted.name, index))
            if partition and partition.partition_id.topic_id == deleted.topic_id:
                del self.by_topic[name]

    def _review_each(self, partition_ids: Iterable[PartitionId]) -> None:
        for partition_id in partition_ids:
            if partition := self.local.get(partition_id):
                self.review(partition)

    def _reconcile(self, partition_ids: Iterable[PartitionId]) -> None:
        image = self._view.image
        for partition_id in partition_ids:
            topic = image.topics_by_id.get(partition_id.topic_id)
            state = image.partitions.get(partition_id)
            partition = self.local.get(partition_id)
            if topic is None or state is None or self.node_id not in state.replicas:
                if partition:
                    self._drop(partition)
                if partition_id in self.storage.logs:
                    self._unserved[partition_id] = None
                    self._has_deletions.set()
                continue
            settings = self._view.topic_settings(topic)
            if partition is None:
                log = self.storage.logs.get(partition_id)
                if log is None:
                    self._missing[partition_id] = None
                    self._has_missing.set()
                    continue
                if self.bookmarker.holds_back(state):
                    continue
                partition = Partition(self, log, state, settings)
                key = partition.partition_id  # An equal one, which takes no further memory.
                self.local[key] = self.by_topic[key] = partition
                self.by_topic[topic.name, partition.index] = partition
                if log.manifest.topic_settings != (lasting := _lasting_settings(topic)):
                    self.storage.note_topic_settings(log, lasting)
            elif partition.settings is not settings:
                partition.configure(settings)
                self.storage.note_topic_settings(partition.log, _lasting_settings(topic))
            is_new = state.revision != partition.state.revision or not self.bookmarker.covers(state)
            if is_new and self.bookmarker.holds_back(state):
                self.review(partition)
            else:
                partition.update(state)

    def _drop(self, partition: Partition) -> None:
        del self.local[partition.partition_id], self.by_topic[partition.partition_id]
        name = partition.topic_name, partition.index
        if self.by_topic.get(name) is partition:
            del self.by_topic[name]
        partition.close()
        self._ticking.pop(partition, None)

    async def _keep_creating(self) -> None:
        while True:
            await wait_for_event(self._has_missing, None)
            await self._create_missing()

    async def _create_missing(self) -> None:
        while self._missing:
            missing = list(itertools.islice(self._missing, _LOGS_AT_ONCE))
            for partition_id in missing:
                del self._missing[partition_id]
            topics = self._view.image.topics_by_id
            wanted = [
                (partition_id, topics[partition_id.topic_id].name)
                for partition_id in missing
                if partition_id.topic_id in topics and partition_id not in self.storage.logs
            ]
            topic_ids = {partition_id.topic_id for partition_id, _ in wanted}
            await self.storage.create(wanted, {t: _lasting_settings(topics[t]) for t in topic_ids})
            self._reconcile(missing)
            self._view.recheck()

    def _is_given_up(self, partition_id: PartitionId) -> bool:
        image = self._view.image
        state = image.partitions.get(partition_id)
        is_retired = state is not None and self.node_id in state.retired
        return is_retired or partition_id.topic_id in image.deletions

    async def _keep_deleting(self) -> None:
        while await wait_for_event(self._has_deletions, None):
            # One that comes later may concern a log that is not among those found below.
            topic_ids = list(self._view.image.deletions)
            await self.storage.wait_for_creations()  # A log that is being created must go too.
            unserved, self._unserved = list(self._unserved), {}
            await self._delete_given_up(unserved)
            if left := {each for each in topic_ids if each in self.storage.log_counts}:
                await self._delete_given_up([k for k in self.storage.logs if k.topic_id in left])
            for start in range(0, len(topic_ids), OPERATIONS_MAX):
                await self._confirm_deletions(topic_ids[start : start + OPERATIONS_MAX])

    async def _delete_given_up(self, partition_ids: Sequence[PartitionId]) -> None:
        logs = self.storage.logs
        async for start in paced(range(0, len(partition_ids), _LOGS_AT_ONCE), self.clock):
            some = partition_ids[start : start + _LOGS_AT_ONCE]
            if unwanted := [key for key in some if key in logs and self._is_given_up(key)]:
                await self.bookmarker.catch_up()
                unwanted = list(filter(self._is_given_up, unwanted))
                self._reconcile([key for key in unwanted if key in self.local])  # Before a sweep.
                await self.storage.delete([logs[key] for key in unwanted])

    async def _confirm_deletions(self, topic_ids: Sequence[bytes]) -> None:
        deletions = self._view.image.deletions
        while done := [
            replace(deletion, nodes=tuple(n for n in deletion.nodes if n != self.node_id))
            for topic_id in topic_ids
            if (deletion := deletions.get(topic_id)) and self.node_id in deletion.nodes
        ]:
            await self._view.commit([d.guard() for d in done], [d.put() for d in done])


def _lasting_settings(topic: Topic) -> dict[str, str]:
    """A move's throttles list every partition, and no restore needs them."""
    return {name: value for name, value in topic.settings.items() if ".throttled." not in name}
