"""Commits the changes that this broker's replicas ask for, each guarded on the state that it saw.

A leader changes its ISR or resigns. Any replica reports a possible loss of data, and says how far
its log reaches when the partition has no leader. Kafka's `AlterPartitionManager` sends such changes
to the controller. Here they go straight to the metadata store.
"""

import asyncio
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from floodmark.cluster import transitions
from floodmark.cluster.committer import TransitionCommitter
from floodmark.cluster.records import NO_LEADER, LogReport, PartitionState
from floodmark.cluster.stores.interface import OPERATIONS_MAX, Applied, Conflict, Guard
from floodmark.cluster.transitions import Transition
from floodmark.cluster.view import ClusterView
from floodmark.partition.bookmarker import Bookmarker
from floodmark.partition.leadership import CANNOT_WRITE, Proposal, hand_over
from floodmark.partition.partition import Partition
from floodmark.runtime.tasks import wait_for_event
from floodmark.storage.log_manager import LogManager

#: How many partitions are looked at before the loop gets on with other work.
_REVIEWS_MAX = 4 * OPERATIONS_MAX


@dataclass(eq=False, repr=False)
class AlterPartitionManager:
    _view: ClusterView
    _storage: LogManager
    _committer: TransitionCommitter
    _bookmarker: Bookmarker

    def __post_init__(self) -> None:
        self._to_review: dict[Partition, None] = {}
        #: Those that are back from a crash, which the cluster has yet to be told.
        self._crashed: dict[Partition, None] = {}
        self._woken = asyncio.Event()

    def has_unreported_crash(self, partition: Partition) -> bool:
        return partition in self._crashed

    def report_crash(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            self._crashed[partition] = None
            self.review(partition)

    def review(self, partition: Partition) -> None:
        self._to_review[partition] = None
        self._woken.set()

    async def run(self) -> None:
        while True:
            await wait_for_event(self._woken, None)
            while self._to_review:
                if batch := self._take_batch():
                    await self._commit(batch)
                elif self._to_review:
                    await asyncio.sleep(0)

    def _take_batch(self) -> dict[Partition, Proposal]:
        batch: dict[Partition, Proposal] = {}
        guarded: set[int] = set()
        for partition in list(itertools.islice(self._to_review, _REVIEWS_MAX)):
            if proposal := self._proposal(partition):
                guarded.update(broker.node_id for broker in proposal.brokers)
                if batch and len(batch) + len(guarded) >= OPERATIONS_MAX:
                    break
                batch[partition] = proposal
            del self._to_review[partition]
        self._view.recheck()
        return batch

    def _proposal(self, partition: Partition) -> Proposal | None:
        state, log, node_id = partition.state, partition.log, self._view.node_id
        if partition.is_closed:
            self._crashed.pop(partition, None)
            return None
        latest = self._view.image.partitions.get(partition.partition_id, state)
        brokers = self._view.image.brokers
        if latest.revision != state.revision:  # It waits for a bookmark, to lead under that.
            if not self._bookmarker.is_stuck:
                return None
            candidates = *latest.isr, *latest.eligible
            return hand_over(latest, node_id, candidates, brokers, CANNOT_WRITE)
        if partition.unreported_losses:
            reason = f"the replica on broker {node_id} may have lost data"
            return Proposal(transitions.disqualified(state, node_id), reason=reason)
        if partition in self._crashed:
            if proposal := self._crash_report(state):
                return proposal
            del self._crashed[partition]
        if partition.leadership:
            return partition.leadership.proposal(brokers, log.high_watermark)
        if partition.is_elected and state.leader_epoch < log.epochs.latest_epoch:
            # The metadata was restored from a backup. An epoch must never be used twice.
            return Proposal(replace(state, leader_epoch=log.epochs.latest_epoch + 1))
        is_electable = node_id in state.isr or node_id in state.eligible
        if state.leader == NO_LEADER and not is_electable and not partition.is_truncating:
            report = LogReport(log.epochs.latest_epoch, log.log_end_offset, True, node_id)
            if log.damage:
                # It cannot win, but a log that lacks what it knows to be committed must not either.
                committed = max(log.high_watermark, log.manifest.high_watermark, 1)
                epoch, _ = log.manifest.epochs.span_at(committed - 1)
                report = LogReport(epoch, committed, False, node_id)
            if report not in state.reports:
                return Proposal(transitions.with_report(state, report))
        return None

    def _crash_report(self, state: PartitionState) -> Proposal | None:
        node_id, brokers = self._view.node_id, self._view.image.brokers
        is_alone = state.replicas == (node_id,) and not (state.reports or state.last_known)
        if is_alone or transitions.after_crash(state, node_id) == state:
            return None
        # There may be no controller yet, to see that the others have gone too.
        present = transitions.with_isr(state, [node for node in state.isr if node in brokers])
        if present.leader not in present.isr:
            present = transitions.without_leader(present)
        reason = f"broker {node_id} did not stop cleanly"
        return Proposal(transitions.after_crash(present, node_id), reason=reason)

    async def _commit(self, batch: dict[Partition, Proposal]) -> None:
        guards: dict[Guard, None] = {}
        leaderships = {partition: partition.leadership for partition in batch}
        losses = {partition: partition.unreported_losses for partition in batch}
        for partition, proposal in batch.items():
            guards[proposal.state.guard()] = None
            guards.update(dict.fromkeys(broker.guard() for broker in proposal.brokers))
            if partition.leadership:
                partition.leadership.note_proposed(proposal.state, partition.high_watermark)
        outcome = await self._committer.commit(
            list(guards),
            [proposal.state.put() for proposal in batch.values()],
            [Transition(partition.state, p.state, p.reason) for partition, p in batch.items()],
        )
        reported = []
        for partition, proposal in batch.items():
            if isinstance(outcome, Applied):
                if losses[partition]:
                    partition.unreported_losses -= losses[partition]
                    reported.append(partition)
            elif leadership := leaderships[partition]:
                is_certain = isinstance(outcome, Conflict)
                leadership.note_not_applied(proposal.state, is_certain=is_certain)
                partition.advance_high_watermark()
            self.review(partition)
        cleared = [r for r in reported if not r.unreported_losses and not r.is_closed]
        self._storage.note_reported([partition.log for partition in cleared])
        for partition in cleared:
            partition.update(partition.state)
        self._view.recheck()
