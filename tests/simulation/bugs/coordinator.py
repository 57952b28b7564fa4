"""Bugs to plant in `floodmark.coordinator`."""

from floodmark.coordinator.group.classic.group import ClassicGroup
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.offset_store import OffsetStore
from floodmark.coordinator.runtime.runner import ShardRunner
from floodmark.coordinator.share.dead_letters import DeadLetterWriter
from floodmark.coordinator.transaction.shard import TransactionCoordinatorShard
from floodmark.coordinator.transaction.state_manager import TransactionStateManager
from floodmark.coordinator.transaction.verification import TransactionVerifier
from tests.simulation.bugs.edits import Edit

BUGS = {
    "leader assigns by a lagging coordinator": Edit(
        GroupCoordinator.join, "if response.members:", "if False:"
    ),
    "epoch goes on from a restored log": Edit(
        TransactionCoordinatorShard.init_producer, "self._may_be_restored()", "False"
    ),
    "coordinator replies from memory": Edit(
        ShardRunner.when_committed, "self._committed_offset == self._written_offset", "True"
    ),
    "coordinator serves while loading": Edit(
        ShardRunner.__init__, "ErrorCode.COORDINATOR_LOAD_IN_PROGRESS", "ErrorCode.NONE"
    ),
    "coordinator serves before its log commits": Edit(
        ShardRunner._load, "when_committed(self._written_offset,", "when_committed(0,"
    ),
    "removed member commits": Edit(
        ClassicGroup.validate_offset_commit,
        "if generation < 0 and self.state is EMPTY:",
        "if not in_transaction or generation < 0 and self.state is EMPTY:",
    ),
    "removed member commits in a transaction": Edit(
        ClassicGroup.validate_offset_commit,
        "self._current_member(member_id, instance_id, generation)",
        "pass",
    ),
    "markers leave before the decision commits": Edit(
        TransactionStateManager._transition_to,
        "self._context.when_committed(partial(self._on_committed, name, new))",
        "self._on_committed(name, new, ErrorCode.NONE)",
    ),
    "prepared transactions forgotten on load": Edit(
        TransactionStateManager.on_loaded, "self._send_markers(name)", "pass"
    ),
    "no time-out after a load": Edit(
        TransactionStateManager.on_loaded, "self._schedule_time_out(name)", "pass"
    ),
    "first write not verified": Edit(
        TransactionVerifier.verify, "verdicts.append(verdict)", "verdicts.append(ErrorCode.NONE)"
    ),
    "replaced coordinator believed": Edit(
        TransactionVerifier.verify, "coordinator_epoch < marked_epoch", "False"
    ),
    "new epoch before the abort": Edit(
        TransactionCoordinatorShard.init_producer,
        "if self.is_prepared(name):",
        "if self.is_prepared(name) and old.status is ONGOING:\n"
        "            return self.transactions[name]\n"
        "        if self.is_prepared(name):",
    ),
    "old connection heard": Edit(
        TransactionCoordinatorShard._check_connection, "raise OldConnection", "pass"
    ),
    "new coordinator hears any EndTxn": Edit(
        TransactionCoordinatorShard.end, "self._require_repeat_after_load(producer)", "pass"
    ),
    "last transaction's EndTxn heard": Edit(
        TransactionCoordinatorShard.end_with_new_epoch,
        "self._decide_in_new_epoch(producer,",
        "if last and _is_previous_epoch(producer, last):\n"
        "            producer = producer._replace(epoch=last.producer_epoch)\n"
        "        self._decide_in_new_epoch(producer,",
    ),
    "only a transaction's first partition added": Edit(
        TransactionCoordinatorShard.add_for_write,
        "self._add(name, old, added,",
        "self._add(name, old, () if old.status is ONGOING else added,",
    ),
    "abort of nothing keeps the epoch": Edit(
        TransactionCoordinatorShard._decide_in_new_epoch,
        "old.producer_epoch + 1",
        "old.producer_epoch + (old.status is ONGOING)",
    ),
    "late write of version 1 begins a transaction": Edit(
        TransactionCoordinatorShard.add_for_write, "and not old.is_epoch_from_end", "and False"
    ),
    "new producer id before the markers": Edit(
        TransactionCoordinatorShard.end_with_new_epoch,
        "self._require_complete(name)\n        if spare",
        "if spare",
    ),
    "replaced leader fails the next transaction": Edit(
        TransactionVerifier.verify, "_has_missed_marker(partition, producer)", "False"
    ),
    "pending offsets pass for stable": Edit(OffsetStore.is_pending, "return ", "return False and "),
    "aborted offsets count": Edit(OffsetStore.replay_marker, "marker.is_commit and ", ""),
    "letters are retried as new": Edit(DeadLetterWriter._number, "not is_in_step", "True"),
    "other letters pass for a retry": [
        Edit(DeadLetterWriter._number, " and producer.in_doubt in ([], offsets)", ""),
    ],
    "a letter is done before it commits": Edit(
        DeadLetterWriter._append, "if code := await committed", "if code := 0"
    ),
}
