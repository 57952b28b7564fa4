"""A share group's delivery state as an operator sees and changes it.

It is changed only while the group has no members. A leader that still holds the former state
cannot write it back, and loads the new one.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import Topic
from floodmark.coordinator.group.groups import GroupMetadataManager
from floodmark.coordinator.group.share.group import ShareGroup
from floodmark.coordinator.group.share.manager import ShareGroupManager
from floodmark.coordinator.group.share.state import RecordState, ShareState, ShareStateManager
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId

#: The start offset of a partition without state, in which `share.auto.offset.reset` decides.
NO_START_OFFSET = -1


class Progress(NamedTuple):
    start_offset: int
    leader_epoch: int
    #: The first offset that was never delivered.
    end_offset: int
    #: These count records below it.
    unfinished: int
    in_flight: int
    redelivered: int
    archiving: int

    def lag(self, high_watermark: int) -> int:
        return self.unfinished + max(high_watermark - self.end_offset, 0)


class ShareOffsets(NamedTuple):
    """A group's state at one moment, which is quick to take."""

    states: Mapping[PartitionId, ShareState]
    subscribed_topics: Collection[str] = ()
    has_members: bool = False

    def partitions(self, image: MetadataImage) -> Iterator[tuple[Topic, int]]:
        """Those that have state or that its members read. Some may come twice."""
        for name in sorted(self.subscribed_topics):
            if topic := image.topics.get(name):
                yield from ((topic, index) for index in range(len(topic.assignment)))
        for topic_id, index in self.states:
            if topic := image.topics_by_id.get(topic_id):
                yield topic, index

    def progress(self, partition_id: PartitionId) -> Progress | None:
        if (state := self.states.get(partition_id)) is None:
            return None
        sizes: Counter[int] = Counter()
        redelivered = 0
        for batch in state.batches:
            # A lock outlives its member in the record if the leader changed, until the next fetch.
            is_out = batch.state == RecordState.ACQUIRED and self.has_members
            is_archiving = batch.state == RecordState.ARCHIVING
            sizes[batch.state if is_out or is_archiving else RecordState.AVAILABLE] += batch.size
            if not is_archiving and batch.delivery_count > is_out:
                redelivered += batch.size
        return Progress(
            state.start_offset,
            max(state.end_epoch, 0),
            state.end_offset,
            sizes.total(),
            sizes[RecordState.ACQUIRED],
            redelivered,
            sizes[RecordState.ARCHIVING],
        )


@dataclass(eq=False, repr=False)
class ShareOffsetManager:
    _groups: GroupMetadataManager
    _share: ShareGroupManager
    _states: ShareStateManager

    def snapshot(self, group_id: str) -> ShareOffsets:
        """As in Kafka, a group that is no share group has none, which is no error."""
        if not isinstance(group := self._groups.by_id.get(group_id), ShareGroup):
            return ShareOffsets({})
        states = self._states.by_group.get(group_id, {}).copy()
        return ShareOffsets(states, group.subscribed_topics(), not group.is_empty)

    def alter(self, group_id: str, offsets: Mapping[PartitionId, int]) -> None:
        """It makes the group if there is none, so that its start can be set in advance."""
        _check_empty(self._share.find_or_create(group_id))
        stored = self._states.by_group.get(group_id, {})
        unset = [key for key in offsets if offsets[key] == NO_START_OFFSET and key in stored]
        self._states.delete(group_id, unset)
        self._states.reset(group_id, {key: start for key, start in offsets.items() if start >= 0})

    def delete(self, group_id: str, topic_ids: Collection[bytes]) -> Collection[bytes]:
        """The topics in which the group had state."""
        _check_empty(self._share.group(group_id))
        had = {topic_id for topic_id, _ in self._states.by_group.get(group_id, ())}
        self._states.delete_in_topics(group_id, topic_ids.__contains__)
        return had


def _check_empty(group: ShareGroup) -> None:
    if not group.is_empty:
        raise KafkaError(ErrorCode.NON_EMPTY_GROUP, "The group has members. Stop them first.")
