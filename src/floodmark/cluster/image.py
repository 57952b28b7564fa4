"""The cluster's metadata as of one revision, indexed for look-ups. Kafka has the same name for it.

Unlike Kafka's, it is updated in place, so anything read from it may be stale after an `await`.
"""

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from floodmark.cluster import records
from floodmark.cluster.features import Feature, is_too_old
from floodmark.cluster.records import (
    Acl,
    Bookmark,
    ClientQuota,
    Cluster,
    ControllerLease,
    Deletion,
    DirectoryReport,
    Features,
    GroupOverrides,
    MetadataRecord,
    Node,
    Overrides,
    PartitionState,
    ProducerIds,
    QuotaEntity,
    Registration,
    Restore,
    Topic,
    TopicReport,
    User,
)
from floodmark.cluster.stores.interface import KeyValue, Update
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId

K = TypeVar("K")
R = TypeVar("R", bound=MetadataRecord)

_MEMBERSHIP = (Registration, Node, Features)


class MetadataImage:
    def __init__(self) -> None:
        self.revision = 0
        self.cluster: Cluster | None = None
        self.controller: ControllerLease | None = None
        self.producer_ids = ProducerIds()
        self.nodes: dict[int, Node] = {}
        self.features: Features | None = None
        self.registrations: dict[int, Registration] = {}
        #: The brokers that are up. One that is too old for the features does not count.
        self.brokers: dict[int, Registration] = {}
        self.topics: dict[str, Topic] = {}
        self.topics_by_id: dict[bytes, Topic] = {}
        self.deletions: dict[bytes, Deletion] = {}
        self.partitions: dict[PartitionId, PartitionState] = {}
        #: Includes the partitions to which the controller has yet to give a state.
        self.partition_count = 0
        #: By topic id, how many partitions have a state. A deleted topic's go one by one.
        self.state_counts: dict[bytes, int] = {}
        #: The topics in which the number of states is not yet that of the partitions.
        self.unfinished_topics: dict[bytes, Topic] = {}
        #: How many partitions have each list of replicas.
        self.layouts: dict[tuple[int, ...], int] = {}
        #: How many topics have each name, if "." is read as "_".
        self.flattened_names: dict[str, int] = {}
        self.group_overrides: dict[str, GroupOverrides] = {}
        self.users: dict[str, User] = {}
        self.acls: dict[str, Acl] = {}
        self.client_quotas: dict[QuotaEntity, ClientQuota] = {}
        self.bookmarks: dict[int, Bookmark] = {}
        self.restore: Restore | None = None
        self.directory_reports: dict[int, DirectoryReport] = {}
        self.topic_reports: dict[str, TopicReport] = {}
        self._overrides: dict[int | None, Overrides] = {}
        self._records: dict[str, MetadataRecord] = {}
        self._checksums: dict[str, int] = {}

    @property
    def members(self) -> list[int]:
        """The brokers that belong to the cluster, up or down."""
        return sorted(node.node_id for node in self.nodes.values() if not node.removed)

    @property
    def is_upgraded(self) -> bool:
        """Whether release 0.1.0 has left the cluster for good."""
        return self.feature_level(Feature.FLOODMARK_VERSION) >= 1

    def feature_level(self, feature: Feature) -> int:
        return self.features.levels.get(feature, 0) if self.features else 0

    def check_upgraded(self, what: str) -> None:
        """Call before storing what release 0.1.0 would drop, ignore or misread.

        `what` is the subject of the error's sentence, such as "Quotas".
        """
        if not self.is_upgraded:
            old = ", ".join(str(n) for n in self.members if not self.nodes[n].features)
            remedy = f"Upgrade or remove broker {old}." if old else "Try again in a moment."
            reason = f"{what} cannot be used until every broker has been upgraded. {remedy}"
            raise KafkaError(ErrorCode.UNSUPPORTED_VERSION, reason)

    def overrides(self, node_id: int | None) -> Overrides:
        return self._overrides.get(node_id) or Overrides(node_id)

    def bookmark(self, node_id: int) -> Bookmark:
        return self.bookmarks.get(node_id) or Bookmark(node_id)

    def leased_by(self, broker: Registration) -> list[MetadataRecord]:
        """The records that go when a broker's session ends."""
        controller = self.controller
        if controller and controller.node_id == broker.node_id:
            return [broker, controller]
        return [broker]

    def states(self, topic: Topic, start: int = 0) -> Iterator[PartitionState]:
        """Each partition's state. One that is not stored yet gets a state with no leader."""
        topic_id, assignment = topic.topic_id, topic.assignment
        for index in range(start, len(assignment)):
            # A plain tuple finds the same entry as a `PartitionId`, and is far quicker to make.
            state = self.partitions.get((topic_id, index))  # type: ignore[call-overload]
            yield state or PartitionState(topic_id, index, assignment[index], min_isr=1)

    def replica_counts(self) -> Counter[int]:
        """How many partitions each broker holds, or will once they have their states."""
        counts: Counter[int] = Counter()
        for replicas, times in self.layouts.items():
            counts.update(dict.fromkeys(replicas, times))
        for topic in self.unfinished_topics.values():
            for index, replicas in enumerate(topic.assignment):
                if (topic.topic_id, index) not in self.partitions:
                    counts.update(replicas)
        if any(topic_id in self.state_counts for topic_id in self.deletions):
            for state in self.partitions.values():
                if state.topic_id in self.deletions:
                    counts.subtract(state.replicas)
        return counts

    def apply(self, update: Update) -> list[MetadataRecord]:
        """Apply `update`, and return the records that were put or deleted."""
        changed: list[MetadataRecord] = []
        for key, value, revision in update.entries:
            if old := self._records.pop(key, None):
                del self._checksums[key]
                self._index(old, present=False)
            new = None if value is None else records.parse(key, value, revision)
            if new:
                self._records[key], self._checksums[key] = new, zlib.crc32(value or b"")
                self._index(new, present=True)
            if record := new or old:
                changed.append(record)
        if any(isinstance(record, _MEMBERSHIP) for record in changed):
            self._admit_brokers()
        self.revision = update.revision
        return changed

    def load(self, snapshot: Update) -> list[MetadataRecord]:
        """Become `snapshot`, and return the records that differ."""
        present = {entry.key for entry in snapshot.entries}
        entries = [KeyValue(key, None, 0) for key in self._records if key not in present]
        for entry in snapshot.entries:
            held = self._records.get(entry.key)
            if held is None or held.revision != entry.revision:
                entries.append(entry)
        return self.apply(Update(snapshot.revision, entries))

    def contradicts(self, snapshot: Update) -> bool:
        """Whether `snapshot`, which is not older, differs in a revision that this image has."""
        for key, value, revision in snapshot.entries:
            if revision > self.revision:
                continue
            if held := self._records.get(key):
                if (held.revision, self._checksums[key]) != (revision, zlib.crc32(value or b"")):
                    return True
            elif records.parse(key, value or b"", revision):
                return True
        return False

    def _admit_brokers(self) -> None:
        self.brokers.clear()
        for node_id, registration in self.registrations.items():
            node = self.nodes.get(node_id)
            if not (self.features and node and is_too_old(node, self.features.levels)):
                self.brokers[node_id] = registration

    def _note_if_unfinished(self, topic_id: bytes) -> None:
        topic = self.topics_by_id.get(topic_id)
        if topic and self.state_counts.get(topic_id) != len(topic.assignment):
            self.unfinished_topics[topic_id] = topic
        else:
            self.unfinished_topics.pop(topic_id, None)

    def _index(self, record: MetadataRecord, *, present: bool) -> None:
        place, sign = (_put, 1) if present else (_remove, -1)
        match record:
            case PartitionState():
                place(self.partitions, record.partition_id, record)
                _count(self.layouts, record.replicas, sign)
                _count(self.state_counts, record.topic_id, sign)
                self._note_if_unfinished(record.topic_id)
            case Topic():
                place(self.topics, record.name, record)
                place(self.topics_by_id, record.topic_id, record)
                _count(self.flattened_names, record.name.replace(".", "_"), sign)
                self.partition_count += sign * len(record.assignment)
                self._note_if_unfinished(record.topic_id)
            case Deletion():
                place(self.deletions, record.topic_id, record)
            case Registration():
                place(self.registrations, record.node_id, record)
            case Node():
                place(self.nodes, record.node_id, record)
            case Overrides():
                place(self._overrides, record.node_id, record)
            case GroupOverrides():
                place(self.group_overrides, record.group_id, record)
            case User():
                place(self.users, record.name, record)
            case Acl():
                place(self.acls, record.key, record)
            case ClientQuota():
                place(self.client_quotas, record.entity, record)
            case Bookmark():
                place(self.bookmarks, record.node_id, record)
            case DirectoryReport():
                place(self.directory_reports, record.node_id, record)
            case TopicReport():
                place(self.topic_reports, record.key, record)
            case Restore():
                self.restore = record if present else None
            case Cluster():
                self.cluster = record if present else None
            case Features():
                self.features = record if present else None
            case ControllerLease():
                self.controller = record if present else None
            case ProducerIds():
                self.producer_ids = record if present else ProducerIds()


def _put(index: dict[K, R], key: K, value: R) -> None:
    index[key] = value


def _remove(index: dict[K, R], key: K, value: R) -> None:
    index.pop(key, None)


def _count(counts: dict[K, int], key: K, change: int) -> None:
    if count := counts.get(key, 0) + change:
        counts[key] = count
    else:
        del counts[key]
