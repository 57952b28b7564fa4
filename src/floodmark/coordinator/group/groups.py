"""What every kind of group has in common, and the groups of one shard.

Offsets, expiry, listing and deletion know a group only as a `Group`. A kind of group
brings its own records and requests, and registers a `GroupKind` with the `GroupMetadataManager`.
"""

from collections.abc import Callable, Collection, Iterable
from typing import ClassVar, NamedTuple, Protocol

from floodmark.coordinator.group.memory import MemberMemory
from floodmark.coordinator.runtime.records import CoordinatorRecord, unknown_type
from floodmark.protocol.errors import ErrorCode, KafkaError

#: The protocol type of groups that read topics. Kafka Connect's workers, for one, have another.
CONSUMER = "consumer"


class Committer(NamedTuple):
    """Who commits offsets. The defaults stand for a client that is not a member."""

    member_id: str = ""
    instance_id: str | None = None
    #: Or its epoch, in a consumer group.
    generation: int = -1
    #: False in a version of OffsetCommit that has no STALE_MEMBER_EPOCH.
    knows_member_epochs: bool = True


class MemberConnections:
    """Tells a request that its member may have given up on. Later connections have higher numbers.

    Such a request could pass for word that the member has revoked a partition, or take an
    assignment that nobody hears. A client that is still there sends the request again.
    """

    def __init__(self) -> None:
        #: By member, the newest connection that it has used, and an older one that has shown life.
        self._known: dict[str, tuple[int, int]] = {}

    def check_not_late(self, member_id: str, connection: int) -> None:
        """Refuse, once, a request on a connection older than the member's newest."""
        if known := self._known.get(member_id):
            newest, alive = known
            if connection > newest:
                self._known[member_id] = connection, -1
            elif connection not in (newest, alive):
                self._known[member_id] = newest, connection
                reason = "The member has used a newer connection since. Send the request again."
                raise KafkaError(ErrorCode.COORDINATOR_LOAD_IN_PROGRESS, reason)

    def note(self, member_id: str, connection: int) -> None:
        """Call once it is a member, so that nothing is kept for an id that was refused."""
        self._known.setdefault(member_id, (connection, -1))

    def forget(self, member_id: str) -> None:
        self._known.pop(member_id, None)

    def take_over(self, former: "MemberConnections") -> None:
        """A group has been converted, and its members' requests may still be on their way."""
        self._known, former._known = former._known, {}


class Group(Protocol):
    #: The kind's name in ListGroups.
    TYPE: ClassVar[str]
    #: A share group has delivery state instead.
    HAS_OFFSETS: ClassVar[bool] = True
    group_id: str
    protocol_type: str
    state: str
    #: When it entered that state, or NO_TIMESTAMP.
    state_timestamp: int

    @property
    def is_empty(self) -> bool: ...

    @property
    def is_idle(self) -> bool:
        """Whether it is empty, and nobody is about to join."""

    @property
    def is_rebalancing(self) -> bool: ...

    def subscribed_topics(self) -> Collection[str] | None:
        """The topics that its members read, or None if that cannot be told."""

    def validate_offset_commit(
        self, committer: Committer, partitions: Iterable[tuple[bytes, int]], *, in_transaction: bool
    ) -> None:
        """Raise `KafkaError` unless it may commit to all of these, given by topic id and index."""
        return

    def validate_offset_fetch(self, member_id: str | None, epoch: int) -> None:
        """Raise `KafkaError` if a member asks that has to learn of a change first."""
        return

    def flush(self) -> None:
        """Write any change that an earlier write failed to store, or raise `KafkaError`."""

    def delete(self) -> None:
        """Write the tombstones of an empty group's own records, and stop its timers."""

    def close(self) -> None:
        """Answer the requests that wait, because this broker no longer coordinates it."""


class GroupKind(Protocol):
    def replay(self, record: CoordinatorRecord) -> bool:
        """Apply the record if its type is one of this kind's, and say whether it was."""

    def load(self) -> Iterable[Group]:
        """The groups that the replayed records describe."""


class GroupMetadataManager:
    """The groups of all kinds share one space of ids, and one limit on their number."""

    def __init__(self, check_room: Callable[[], None], memory: MemberMemory) -> None:
        self.by_id: dict[str, Group] = {}
        self.kinds: list[GroupKind] = []
        #: Raises `KafkaError` unless the broker can take one more group.
        self.check_room = check_room
        self.memory = memory

    def get(self, group_id: str) -> Group:
        if (group := self.by_id.get(group_id)) is None:
            raise KafkaError(ErrorCode.GROUP_ID_NOT_FOUND, f"Group {group_id[:1000]} not found.")
        return group

    def replay(self, record: CoordinatorRecord) -> None:
        if not any(kind.replay(record) for kind in self.kinds):
            raise unknown_type(record)

    def load(self) -> None:
        self.by_id |= {group.group_id: group for kind in self.kinds for group in kind.load()}
