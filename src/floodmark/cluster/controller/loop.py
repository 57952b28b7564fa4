"""The controller's election and its main loop, which do the work of Kafka's `QuorumController`.

Every broker runs the loop, and the one that holds the controller's key commits the plans. Each
commit is guarded on that key, so a controller that was paused past its lease changes nothing.
"""

import asyncio
import itertools
import logging
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence

from floodmark.cluster.committer import TransitionCommitter
from floodmark.cluster.controller.plan import STEP_GUARDS_MAX, Step, plan_deletions, plan_partitions
from floodmark.cluster.lifecycle import BrokerLifecycle
from floodmark.cluster.records import (
    ControllerLease,
    Deletion,
    MetadataRecord,
    Overrides,
    PartitionState,
    Registration,
    Topic,
)
from floodmark.cluster.stores.interface import OPERATIONS_MAX, Applied, Outcome
from floodmark.cluster.view import ClusterView
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.tasks import wait_for_event

logger = logging.getLogger(__name__)

_PARTITIONS_PER_PASS = 2 * OPERATIONS_MAX
_SWEPT_PER_PASS = 8 * _PARTITIONS_PER_PASS


class Controller:
    def __init__(
        self, view: ClusterView, lifecycle: BrokerLifecycle, committer: TransitionCommitter
    ) -> None:
        self._committer = committer
        self._view = view
        self._lifecycle = lifecycle
        self._woken = asyncio.Event()
        self._review_all = True
        self._deleted_topics: set[bytes] = set()
        #: Partitions are looked at in this order: the next, the sweeps', and those that changed.
        self._next: deque[PartitionId] = deque()
        #: By topic id, or None for all. They give their partitions only as those are wanted.
        self._sweeps: dict[bytes | None, Iterator[PartitionId]] = {}
        self._to_review: OrderedDict[PartitionId, None] = OrderedDict()
        view.listeners.append(self._on_change)

    async def run(self) -> None:
        while True:
            holder = self._view.image.controller
            if holder is None and self._lifecycle.is_available:
                await self._campaign()
            elif holder != self._claim() or not await self._commit_next(holder):
                await wait_for_event(self._woken, None)

    def _claim(self) -> ControllerLease:
        return ControllerLease(self._view.node_id, self._lifecycle.incarnation)

    async def _campaign(self) -> None:
        claim = self._claim()
        change = claim.put(self._lifecycle.session_id)
        outcome = await self._view.commit([claim.guard()], [change])
        if isinstance(outcome, Applied):
            logger.info("This broker is the controller, in epoch %d", outcome.revision)

    def _on_change(self, changed: Sequence[MetadataRecord]) -> None:
        self._woken.set()
        if self._view.image.controller != self._claim():
            return
        for record in changed:
            if isinstance(record, PartitionState):
                self._to_review[record.partition_id] = None
            elif isinstance(record, Topic):
                self._sweeps[record.topic_id] = record.partition_ids()
            elif isinstance(record, Deletion):
                self._deleted_topics.add(record.topic_id)
            elif isinstance(record, Registration | ControllerLease | Overrides):
                self._review_all = True

    def _sweep_all(self) -> None:
        image = self._view.image
        new = (topic.partition_ids() for topic in list(image.unfinished_topics.values()))
        everything = itertools.chain(list(image.partitions), itertools.chain.from_iterable(new))
        self._sweeps = {None: everything}
        # A partition that has lost its leader cannot even be read, so elections go first.
        brokers = image.brokers
        leaderless = [key for key, state in image.partitions.items() if state.leader not in brokers]
        self._next = deque(leaderless)

    def _fill_queue(self) -> None:
        image = self._view.image
        if self._review_all:
            self._review_all = False
            self._sweep_all()
        # Not before those ahead have been committed, so that a sweep can pass over them.
        for _ in range(0 if self._next else _SWEPT_PER_PASS):
            if not self._sweeps:
                break
            cause, sweep = next(iter(self._sweeps.items()))
            if (partition_id := next(sweep, None)) is None:
                del self._sweeps[cause]
            elif partition_id not in self._to_review:
                self._next.append(partition_id)
        if self._deleted_topics and not self._has_queued():
            # Their sweeps have removed their states, unless a reload hid the topics' records.
            if left := self._deleted_topics & image.state_counts.keys():
                self._next.extend(key for key in image.partitions if key.topic_id in left)
            self._deleted_topics.clear()

    def _has_queued(self) -> bool:
        return bool(self._next or self._sweeps or self._to_review)

    async def _commit_next(self, holder: ControllerLease) -> bool:
        """Make at most one commit. Return whether there may be more to do."""
        image = self._view.image
        chosen: dict[PartitionId, None] = {}

        def choose() -> Iterator[PartitionId]:
            for _ in range(_PARTITIONS_PER_PASS):
                if self._next:
                    partition_id = self._next.popleft()
                elif self._to_review and not self._sweeps:
                    partition_id, _ = self._to_review.popitem(last=False)
                else:
                    return
                if partition_id not in chosen:
                    chosen[partition_id] = None
                    yield partition_id

        self._fill_queue()
        steps = plan_partitions(image, choose(), self._view.topic_settings)
        if outcome := await self._commit(holder, steps):
            if not isinstance(outcome, Applied):  # If it was, `_on_change` has queued them again.
                self._next.extendleft(reversed(chosen))
            return True
        if self._has_queued() or self._deleted_topics:
            await asyncio.sleep(0)
            return True
        return await self._commit(holder, plan_deletions(image)) is not None

    async def _commit(self, holder: ControllerLease, steps: Iterable[Step]) -> Outcome | None:
        """Commit as many of `steps` as one commit holds. Return None if there are none."""
        guards = {holder.guard(): None}
        taken = []
        for step in steps:
            guards.update(dict.fromkeys(step.guards))
            taken.append(step)
            if len(guards) + STEP_GUARDS_MAX > OPERATIONS_MAX:
                break
        if not taken:
            return None
        changes = [step.change for step in taken]
        transitions = [step.transition for step in taken if step.transition]
        return await self._committer.commit(list(guards), changes, transitions)
