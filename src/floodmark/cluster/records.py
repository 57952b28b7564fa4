"""The records in the metadata store, each a small JSON object under its own key.

They correspond to the records of Kafka's metadata log. Field names are the stored JSON keys, so
they cannot be renamed. A record that was read from the store knows its `revision`, on which a
change to it is guarded. One that is not stored has revision 0, which guards on the key's absence.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from floodmark.cluster.stores.interface import Change, Guard
from floodmark.protocol.identifiers import PartitionId, id_from_text, id_to_text
from floodmark.security.scram import Credential

#: The format of a new or restored cluster. One of format 1 keeps that number until its last broker
#: has been upgraded, since release 0.1.0 does not start on a higher one.
FORMAT_VERSION = 2
NO_LEADER = -1
OFFSETS_TOPIC = "__consumer_offsets"
TRANSACTIONS_TOPIC = "__transaction_state"
INTERNAL_TOPICS = (OFFSETS_TOPIC, TRANSACTIONS_TOPIC)

#: A topic's partitions come one after the other, so these save time, and they share the results.
_id_text = functools.lru_cache(maxsize=1024)(id_to_text)
_id_of = functools.lru_cache(maxsize=1024)(id_from_text)
_shared = functools.lru_cache(maxsize=4096)(lambda nodes: nodes)

_to_json = json.JSONEncoder(default=_id_text, separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().decode


@functools.cache
def _stored_fields(kind: type) -> tuple[str, ...]:
    return tuple(each.name for each in dataclasses.fields(kind) if each.compare)


@dataclass(frozen=True, slots=True, kw_only=True)
class MetadataRecord:
    revision: int = field(default=0, compare=False)
    #: Fields that a later release added, which are written back as they were.
    unknown: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def key(self) -> str:
        prefix, name = _KEYS[type(self)]
        return f"{prefix}/{name(self)}" if name else prefix

    def guard(self) -> Guard:
        return Guard(self.key, self.revision)

    def put(self, session_id: int = 0) -> Change:
        kind: type = type(self)
        content = {name: getattr(self, name) for name in _stored_fields(kind)}
        value = _to_json({**content, **self.unknown} if self.unknown else content)
        return Change(self.key, value.encode(), session_id)

    def delete(self) -> Change:
        return Change(self.key, None)


@dataclass(frozen=True, slots=True)
class Cluster(MetadataRecord):
    cluster_id: str
    format_version: int = FORMAT_VERSION
    #: Rises with each copy to another store. A directory never goes back to an earlier one.
    generation: int = 0
    #: This generation began as a backup, so directories are expected to be ahead of it.
    is_restored: bool = False
    is_incomplete: bool = False


@dataclass(frozen=True, slots=True)
class Node(MetadataRecord):
    """A broker that has belonged to the cluster, whether or not it is up."""

    node_id: int
    directory_id: str
    #: How often it has started. A data directory with a lower count is an old copy.
    starts: int
    removed: bool = False
    #: Each feature's name, with the lowest and highest level that it supported when it last ran.
    #: Release 0.1.0 leaves this out.
    features: tuple[tuple[str, int, int], ...] = ()


@dataclass(frozen=True, slots=True)
class Features(MetadataRecord):
    """The finalized feature levels. While this exists, release 0.1.0 is kept out."""

    #: Rises with each change, so that a client can tell which broker's answer is the latest.
    epoch: int = 0
    levels: Mapping[str, int] = field(default_factory=dict)
    #: The features that an operator has set below their highest level. They do not rise unasked.
    held: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Bookmark(MetadataRecord):
    """A counter by which a broker detects that the store has been rolled back.

    The broker raises it after the metadata changes: first in the store, and then in its data
    directory. Nobody else does, so a store that holds less than the directory has lost changes.
    """

    node_id: int
    count: int = 0


@dataclass(frozen=True, slots=True)
class Registration(MetadataRecord):
    """A broker that is up. The record lives as long as the broker's session."""

    node_id: int
    directory_id: str
    #: The node's count of starts when this process began.
    incarnation: int
    #: Where other brokers reach it.
    host: str
    port: int
    rack: str | None = None
    stopping: bool = False
    #: The name, host and port that it advertises for each listener.
    listeners: tuple[tuple[str, str, int], ...] = ()

    def address_on(self, listener: str) -> tuple[str, int] | None:
        """Where to send a client that came in through `listener`, if this broker has it."""
        for name, host, port in self.listeners:
            if name == listener:
                return host, port
        return None if self.listeners else (self.host, self.port)


@dataclass(frozen=True, slots=True)
class ControllerLease(MetadataRecord):
    """Who the controller is. The record's revision is the controller's epoch."""

    node_id: int
    incarnation: int


@dataclass(frozen=True, slots=True)
class Topic(MetadataRecord):
    name: str
    topic_id: bytes
    #: Each partition's first replicas. Once it has a `PartitionState`, that is the authority.
    assignment: tuple[tuple[int, ...], ...]
    settings: Mapping[str, str] = field(default_factory=dict)
    #: Whether somebody gave its replication factor. None in format 1, which did not record that.
    has_chosen_factor: bool | None = None

    @property
    def is_internal(self) -> bool:
        return self.name in INTERNAL_TOPICS

    def partition_ids(self) -> Iterator[PartitionId]:
        return (PartitionId(self.topic_id, index) for index in range(len(self.assignment)))


@dataclass(frozen=True, slots=True)
class Deletion(MetadataRecord):
    """A broker removes a topic's data only on seeing this. It stays until all `nodes` have."""

    topic_id: bytes
    name: str
    nodes: tuple[int, ...]


class LogReport(NamedTuple):
    """How far a replica's log reaches. The best candidate for leader sorts highest."""

    last_epoch: int
    end_offset: int
    intact: bool
    node_id: int


@dataclass(frozen=True, slots=True)
class PartitionState(MetadataRecord):
    """Kafka's `PartitionRegistration`. Its revision serves as Kafka's partition epoch."""

    topic_id: bytes
    partition: int
    replicas: tuple[int, ...]
    #: Kept here, not read from the settings, so that it changes in one commit with `eligible`.
    min_isr: int
    leader: int = NO_LEADER
    #: A restarted leader is another incarnation, and must be elected again, in a new epoch.
    leader_incarnation: int = 0
    leader_epoch: int = -1
    isr: tuple[int, ...] = ()
    #: Kafka's eligible leader replicas (KIP-966). They left an ISR that was then below its minimum,
    #: so the high watermark has not moved since, and they still have all that is committed.
    eligible: tuple[int, ...] = ()
    #: Replicas that would be eligible, but may have lost data.
    last_known: tuple[int, ...] = ()
    #: While there is no leader, the logs of the replicas that cannot be elected outright.
    reports: tuple[LogReport, ...] = ()
    #: During a reassignment, the replicas that it should end with, and those that it began with.
    target: tuple[int, ...] = ()
    origin: tuple[int, ...] = ()
    #: Brokers that a reassignment has removed. Only a broker that is listed here deletes its log.
    retired: tuple[int, ...] = ()
    #: Those of `last_known` that only crashed. They lack nothing, unless their disk was put back.
    unproven: tuple[int, ...] = ()

    @property
    def adding(self) -> tuple[int, ...]:
        return tuple(node for node in self.target if node not in self.origin)

    @property
    def removing(self) -> tuple[int, ...]:
        return self.replicas[len(self.target) :] if self.target else ()

    @property
    def partition_id(self) -> PartitionId:
        return PartitionId(self.topic_id, self.partition)


@dataclass(frozen=True, slots=True)
class Overrides(MetadataRecord):
    """Broker settings changed at run time: for one node, or for all if `node_id` is None."""

    node_id: int | None
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class GroupOverrides(MetadataRecord):
    """A group's own settings. They may be stored before the group exists, and they outlive it."""

    group_id: str
    settings: Mapping[str, str] = field(default_factory=dict)
    #: The principal and host that last chose where its dead letters go, or what they hold. Empty
    #: if ACLs were off then.
    letters_routed_by: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ProducerIds(MetadataRecord):
    #: Ids below this one may have been handed out.
    next_id: int = 0


@dataclass(frozen=True, slots=True)
class Restore(MetadataRecord):
    """The store was copied from a backup. No broker serves until it is brought up to date."""

    #: The id and the count of each bookmark in the backup.
    bookmarks: tuple[tuple[int, int], ...]
    #: The leader epoch that the clock gave when the copy was made.
    clock_epoch: int
    #: The brokers that have reported on their directories.
    reported: tuple[int, ...] = ()
    #: Whether every broker has reported. From then on the reports do not change.
    is_closed: bool = False
    #: The brokers that have set aside what the restored history lacks.
    ready: tuple[int, ...] = ()
    #: Whether only the reports are left to remove.
    is_applied: bool = False


@dataclass(frozen=True, slots=True)
class DirectoryReport(MetadataRecord):
    """During a restore, what a data directory's bookmark says."""

    node_id: int
    count: int
    wall_ms: int
    seen: tuple[tuple[int, int], ...]
    overrides: Mapping[str, Mapping[str, str]]
    features: str = ""


class HeldLog(NamedTuple):
    partition: int
    last_epoch: int
    #: The broker's bookmark count when it last learned that this log is in the ISR, or 0.
    in_sync_at: int
    start_offset: int
    #: The leader epoch and the revision of the partition's state that had that ISR.
    in_sync_epoch: int
    in_sync_revision: int

    def was_in_sync_after(self, other: "HeldLog") -> bool:
        own = self.in_sync_epoch, self.in_sync_revision
        return own > (other.in_sync_epoch, other.in_sync_revision)


@dataclass(frozen=True, slots=True)
class TopicReport(MetadataRecord):
    """During a restore, some of the logs that a data directory holds of one topic."""

    node_id: int
    topic_id: bytes
    name: str
    #: None if the directory does not know them.
    settings: Mapping[str, str] | None
    logs: tuple[HeldLog, ...]


@dataclass(frozen=True, slots=True, repr=False)
class User(MetadataRecord):
    name: str
    credentials: tuple[Credential, ...]
    #: A revision of the store, which tells this user from an earlier one of the same name.
    created_after: int = 0


@dataclass(frozen=True, slots=True)
class Acl(MetadataRecord):
    """The numbers are those of Kafka's protocol. Its key is a digest of these fields, in order."""

    resource_type: int
    resource_name: str
    pattern_type: int
    principal: str
    host: str
    operation: int
    permission: int


class QuotaEntity(NamedTuple):
    """Whom a quota is for. A part is None if it does not matter, and empty for the default."""

    user: str | None = None
    client_id: str | None = None
    ip: str | None = None


@dataclass(frozen=True, slots=True)
class ClientQuota(MetadataRecord):
    """The quotas of one `QuotaEntity`. Its key is a digest of the entity's three parts."""

    user: str | None
    client_id: str | None
    ip: str | None
    values: Mapping[str, float] = field(default_factory=dict)

    @property
    def entity(self) -> QuotaEntity:
        return QuotaEntity(self.user, self.client_id, self.ip)


def _digest(*parts: str | int | None) -> str:
    """Names may hold any character, and a store's keys may not."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


#: The layout of the store: each kind's prefix and, unless there is only one, the rest of its key.
_KEYS: dict[type[MetadataRecord], tuple[str, Callable[[Any], object] | None]] = {
    Cluster: ("cluster", None),
    Node: ("nodes", lambda r: r.node_id),
    Features: ("features", None),
    Bookmark: ("bookmarks", lambda r: r.node_id),
    Registration: ("brokers", lambda r: r.node_id),
    ControllerLease: ("controller", None),
    Topic: ("topics", lambda r: r.name),
    Deletion: ("deletions", lambda r: id_to_text(r.topic_id)),
    PartitionState: ("partitions", lambda r: f"{_id_text(r.topic_id)}/{r.partition}"),
    Overrides: ("settings", lambda r: "cluster" if r.node_id is None else r.node_id),
    GroupOverrides: ("group-settings", lambda r: _digest(r.group_id)),
    ProducerIds: ("producer-ids", None),
    Restore: ("restore", None),
    DirectoryReport: ("directory-reports", lambda r: r.node_id),
    TopicReport: (
        "topic-reports",
        lambda r: f"{r.node_id}/{id_to_text(r.topic_id)}/{r.logs[0].partition}",
    ),
    ClientQuota: ("client-quotas", lambda r: _digest(*r.entity)),
    User: ("users", lambda r: _digest(r.name)),
    Acl: ("acls", lambda r: _digest(*(getattr(r, name) for name in _stored_fields(Acl)))),
}
_KINDS = {prefix: kind for kind, (prefix, _) in _KEYS.items()}


def parse(key: str, value: bytes, revision: int) -> MetadataRecord | None:
    """The record under `key`. None if it is of a kind that a later release added."""
    kind = _KINDS.get(key.partition("/")[0])
    if kind is None:
        return None
    known = kind.__dataclass_fields__
    stored = _from_json(value.decode())
    if kind is PartitionState:
        return _partition_state(stored, revision)
    content: dict[str, Any] = {
        name: _frozen(item) if type(item) is list else item
        for name, item in stored.items()
        if name in known and name != "assignment"
    }
    if kind is Topic:
        content["assignment"] = tuple(map(_shared, map(tuple, stored["assignment"])))
    if len(content) < len(stored):
        content["unknown"] = {name: item for name, item in stored.items() if name not in known}
    if "topic_id" in content:
        content["topic_id"] = _id_of(content["topic_id"])
    if kind is TopicReport:
        content["logs"] = tuple(HeldLog(*log) for log in content["logs"])
    if "credentials" in content:
        content["credentials"] = tuple(Credential(*each) for each in content["credentials"])
    return kind(**content, revision=revision)


def _partition_state(stored: dict[str, Any], revision: int) -> PartitionState:
    """Its unknown fields are dropped, since a change made here may make them untrue.

    So a release that adds one must take its absence as the cautious answer.
    """
    known = PartitionState.__dataclass_fields__
    reports = tuple(LogReport(*report) for report in stored.pop("reports", ()))
    content: dict[str, Any] = {
        name: _shared(tuple(item)) if type(item) is list else item
        for name, item in stored.items()
        if name in known and item != []
    }
    content["topic_id"] = _id_of(stored["topic_id"])
    content.setdefault("replicas", ())
    return PartitionState(**content, reports=reports, revision=revision)


def _frozen(items: list[Any]) -> tuple[Any, ...]:
    if list in map(type, items):
        return tuple(_frozen(item) if type(item) is list else item for item in items)
    return tuple(items)
