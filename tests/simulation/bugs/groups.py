"""Bugs to plant in how a group's partitions pass from one member to another."""

from floodmark.coordinator.group import positions
from floodmark.coordinator.group.classic import join
from floodmark.coordinator.group.consumer import (
    classic_members,
    heartbeat,
    migration,
    reconciliation,
)
from floodmark.coordinator.group.consumer.group import ConsumerGroup
from floodmark.coordinator.group.consumer.manager import ConsumerGroupManager
from floodmark.coordinator.group.groups import MemberConnections
from floodmark.coordinator.group.shard import GroupCoordinatorShard
from floodmark.coordinator.share.persister import Persister
from tests.simulation.bugs.edits import Edit

BUGS = {
    "revocation not awaited": Edit(
        reconciliation.reconcile, "if is_revoking or _owns_any(owned, lost):", "if False:"
    ),
    "silence taken for a revocation": Edit(
        reconciliation._owns_any, "return bool(held)", "return False"
    ),
    "held partition assigned": [
        Edit(reconciliation.reconcile, "if holders((topic_id, index)) >", "if 0 >"),
        Edit(ConsumerGroup.update, "assert is_free,", "assert True,"),
    ],
    "late heartbeat heard": Edit(
        MemberConnections.check_not_late, "connection not in (newest, alive)", "False"
    ),
    "late classic join heard": Edit(
        classic_members.join, "check_not_late(predecessor_id or member_id,", 'check_not_late("",'
    ),
    "lost assignment not sent again": Edit(
        heartbeat.handle, "heartbeat.is_full or has_changed or has_missed_some", "has_changed"
    ),
    "old epoch commits anywhere": Edit(
        ConsumerGroup.validate_offset_commit, "since is None or since > epoch", "False"
    ),
    "old epoch commits nowhere": Edit(
        ConsumerGroup.validate_offset_commit, "epoch > current.epoch or", "True or"
    ),
    "removal starts no epoch": Edit(
        ConsumerGroup.remove, "[stored.next_epoch_record(self.context.wall_ms())]", "[]"
    ),
    "removed classic member let in unawares": Edit(
        classic_members.join, "if joiner.member_id and member_id not in", "if False and 0 not in"
    ),
    "upgrade forgets revocations": Edit(migration._records, "in owned.items()", "in ()"),
    "downgrade never rebalances": Edit(
        ConsumerGroupManager._downgrade, "if is_settled:", "if True:"
    ),
    "empty group changes kind without its offsets": Edit(
        GroupCoordinatorShard.join, "group.delete()", "self.delete_group(group_id)"
    ),
    "retention passes over queues": Edit(
        positions._lowest_in, "if topic_id in names:", "if False:"
    ),
    "retention takes unfinished jobs": Edit(
        positions._lowest_in, "state.start_offset", "state.end_offset"
    ),
    "state kept for an unknown topic": Edit(
        Persister._run, "operation.topic_id not in image.topics_by_id", "False"
    ),
    "static restart never rebalances": Edit(
        join._leaves_partitions_unread, "group.protocol_type != CONSUMER", "True"
    ),
}
