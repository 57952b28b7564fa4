"""Commits, fetches, deletes and expires offsets, as Kafka's `OffsetMetadataManager` does.

An offset belongs to a topic id, so it is never served for another topic of the same name.
"""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from floodmark.cluster.records import Topic
from floodmark.coordinator.group.groups import CONSUMER, Committer, Group, GroupMetadataManager
from floodmark.coordinator.group.offset_store import (
    OFFSET_COMMIT,
    OffsetCommitKey,
    OffsetCommitValue,
    OffsetStore,
    TopicPartition,
)
from floodmark.coordinator.runtime.records import fits
from floodmark.coordinator.runtime.shard import ShardContext, TransactionalWriter
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records.batches import NO_TIMESTAMP
from floodmark.protocol.schema import NO_UUID

logger = logging.getLogger(__name__)

NO_OFFSET = OffsetCommitValue(offset=-1)
_TIMESTAMP_MAX = 2**63 - 1


class Commit(NamedTuple):
    topic: Topic
    partition: int
    offset: int
    leader_epoch: int = -1
    metadata: str = ""


@dataclass(eq=False, repr=False)
class OffsetMetadataManager:
    _context: ShardContext
    _groups: GroupMetadataManager
    #: Makes the group for a client that commits offsets without joining one.
    _new_group: Callable[[str], Group]
    store: OffsetStore = field(default_factory=OffsetStore)

    def load(self) -> None:
        for group_id in (*self.store.committed, *self.store.pending):
            if group_id not in self._groups.by_id:
                self._groups.by_id[group_id] = self._new_group(group_id)

    def commit(
        self,
        group_id: str,
        committer: Committer,
        commits: Sequence[Commit],
        retention_ms: int = -1,
        *,
        writer: TransactionalWriter | None = None,
    ) -> list[ErrorCode]:
        """Store offsets in one atomic write, except for those that get an error of their own."""
        if not fits(group_id):
            raise KafkaError(ErrorCode.INVALID_GROUP_ID)
        if committer.generation < 0 and group_id not in self._groups.by_id:
            self._groups.check_room()
            group = self._new_group(group_id)
        else:
            group = self._groups.get(group_id)
        if not group.HAS_OFFSETS:
            return [ErrorCode.GROUP_ID_NOT_FOUND] * len(commits)
        partitions = ((each.topic.topic_id, each.partition) for each in commits)
        group.validate_offset_commit(committer, partitions, in_transaction=writer is not None)
        now_ms = self._context.wall_ms()
        deadline = max(0, min(now_ms + retention_ms, _TIMESTAMP_MAX))
        length_max = self._context.view.settings.offset_metadata_max_bytes
        records, errors = [], []
        for topic, index, offset, epoch, metadata in commits:
            # Despite the setting's name, Kafka counts UTF-16 units.
            if len(metadata.encode("utf-16-le")) > 2 * length_max or not fits(metadata):
                errors.append(ErrorCode.OFFSET_METADATA_TOO_LARGE)
                continue
            key = OffsetCommitKey(group_id, topic.name, index)
            value = OffsetCommitValue(offset, epoch, metadata, now_ms, topic_id=topic.topic_id)
            value.expire_timestamp = NO_TIMESTAMP if retention_ms == -1 else deadline
            records.append(OFFSET_COMMIT.encode(key, value))
            errors.append(ErrorCode.NONE)
        self._context.write(records, writer=writer)
        self._groups.by_id[group_id] = group
        return errors

    def fetch(
        self, group_id: str, partition: TopicPartition, *, require_stable: bool = False
    ) -> tuple[OffsetCommitValue, ErrorCode]:
        if require_stable and self.store.is_pending(group_id, partition):
            # A new owner must not start from an offset that a transaction may move (KIP-447).
            return NO_OFFSET, ErrorCode.UNSTABLE_OFFSET_COMMIT
        value = self.store.committed.get(group_id, {}).get(partition)
        return value if value and self._is_current(partition, value) else NO_OFFSET, ErrorCode.NONE

    def snapshot(self, group_id: str) -> "OffsetMetadataManager":
        """One from which a group's offsets can be fetched as they are now, however late."""
        committed, pending = self.store.committed, self.store.pending
        store = OffsetStore(
            {group_id: committed.get(group_id, {}).copy()},
            {group_id: pending.get(group_id, {}).copy()},
        )
        return OffsetMetadataManager(self._context, self._groups, self._new_group, store)

    def committed(self, group_id: str) -> dict[TopicPartition, OffsetCommitValue]:
        offsets = self.store.committed.get(group_id, {})
        return {key: value for key, value in offsets.items() if self._is_current(key, value)}

    def delete(self, group_id: str, partitions: Sequence[TopicPartition]) -> list[ErrorCode]:
        """Delete offsets, except in the topics that the group's members read (KIP-496)."""
        group = self._groups.get(group_id)
        if not group.HAS_OFFSETS:
            raise KafkaError(ErrorCode.GROUP_ID_NOT_FOUND)
        if not group.is_empty and group.protocol_type != CONSUMER:
            raise KafkaError(ErrorCode.NON_EMPTY_GROUP)
        group.flush()
        in_use = group.subscribed_topics()
        unused = {(t, p): None for t, p in partitions if in_use is not None and t not in in_use}
        stored = set(self.store.partitions(group_id))
        self._write_tombstones(group_id, [key for key in unused if key in stored])
        refusal = ErrorCode.GROUP_SUBSCRIBED_TO_TOPIC
        return [ErrorCode.NONE if key in unused else refusal for key in partitions]

    def delete_all(self, group_id: str) -> None:
        self._write_tombstones(group_id, self.store.partitions(group_id))

    def delete_in_topics(self, group_id: str, topic_ids: Container[bytes]) -> None:
        offsets = self.store.committed.get(group_id, {})
        if keys := [key for key, value in offsets.items() if value.topic_id in topic_ids]:
            self._delete_unless_pending(group_id, keys)

    def expire(self, group: Group) -> None:
        """Delete the group's offsets that are too old, or whose topic is gone."""
        offsets = self.store.committed.get(group.group_id, {})
        orphaned = [key for key, value in offsets.items() if not self._is_current(key, value)]
        expired = list(self.expired(group, self._context.view.settings.offsets_retention_minutes))
        self._delete_unless_pending(group.group_id, orphaned + expired)
        if count := sum(key not in offsets for key in expired):
            logger.info(
                "Group %r: deleted %d offsets, whose retention has passed", group.group_id, count
            )

    def expired(self, group: Group, retention_minutes: int | None) -> Iterator[TopicPartition]:
        """By KIP-211. With no retention, only an offset that was committed with its own expires."""
        in_use, now_ms = group.subscribed_topics(), self._context.wall_ms()
        if in_use is None or group.is_rebalancing:
            return
        had_members = group.is_empty and group.state_timestamp != NO_TIMESTAMP
        for (topic, index), value in self.store.committed.get(group.group_id, {}).items():
            deadline = max(value.expire_timestamp, value.v1_expire_timestamp)
            if deadline == NO_TIMESTAMP:
                if retention_minutes is None:
                    continue
                since = group.state_timestamp if had_members else value.commit_timestamp
                deadline = since + retention_minutes * 60_000
            if now_ms >= deadline and topic not in in_use:
                yield topic, index

    def _is_current(self, partition: TopicPartition, value: OffsetCommitValue) -> bool:
        """Whether the offset belongs to the topic that has this name now."""
        topic = self._context.view.image.topics.get(partition[0])
        return topic is not None and value.topic_id in (topic.topic_id, NO_UUID)

    def _delete_unless_pending(self, group_id: str, keys: Iterable[TopicPartition]) -> None:
        """A tombstone would also undo the offset of an open transaction."""
        is_pending = self.store.is_pending
        self._write_tombstones(group_id, [key for key in keys if not is_pending(group_id, key)])

    def _write_tombstones(self, group_id: str, partitions: Iterable[TopicPartition]) -> None:
        keys = [OffsetCommitKey(group_id, *partition) for partition in dict.fromkeys(partitions)]
        self._context.write([OFFSET_COMMIT.encode(key, None) for key in keys], atomic=False)
