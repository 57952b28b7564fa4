"""Every broker runs this loop. The one that holds the controller's key commits the plans.

Each commit is guarded on that key, so a controller that was paused past its lease changes nothing.
"""

import asyncio
import itertools
import logging
from collections.abc import Sequence

from floodmark.controller.membership import Membership
from floodmark.controller.plan import Step, plan_deletions, plan_partitions
from floodmark.metadata.chronicle import Chronicle
from floodmark.metadata.model import (
    Controllership,
    Deletion,
    Overrides,
    PartitionState,
    Record,
    Registration,
    Topic,
)
from floodmark.metadata.stores.interface import OPERATIONS_MAX, Applied
from floodmark.metadata.view import ClusterView
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.tasks import wait_for_event

logger = logging.getLogger(__name__)

_PARTITIONS_PER_PASS = 2 * OPERATIONS_MAX


class Controller:
    def __init__(self, view: ClusterView, membership: Membership, chronicle: Chronicle) -> None:
        self._chronicle = chronicle
        self._view = view
        self._membership = membership
        self._woken = asyncio.Event()
        self._review_all = True
        self._to_review: dict[PartitionId, None] = {}
        view.listeners.append(self._note)

    async def run(self) -> None:
        while True:
            holder = self._view.image.controller
            if holder is None and self._membership.is_available:
                await self._stand()
            elif holder != self._claim() or not await self._govern(holder):
                await wait_for_event(self._woken, None)

    def _claim(self) -> Controllership:
        return Controllership(self._view.node_id, self._membership.incarnation)

    async def _stand(self) -> None:
        claim = self._claim()
        change = claim.put(self._membership.session_id)
        outcome = await self._view.commit([claim.guard()], [change])
        if isinstance(outcome, Applied):
            logger.info("This broker is the controller, in epoch %d", outcome.revision)

    def _note(self, changed: Sequence[Record]) -> None:
        self._woken.set()
        if self._view.image.controller != self._claim():
            return
        for record in changed:
            if isinstance(record, PartitionState):
                self._to_review[record.partition_id] = None
            elif isinstance(record, Topic):
                self._review_topic(record)
            elif isinstance(record, Registration | Controllership | Overrides | Deletion):
                self._review_all = True

    def _review_topic(self, topic: Topic) -> None:
        for partition in range(len(topic.assignment)):
            self._to_review[PartitionId(topic.topic_id, partition)] = None

    async def _govern(self, holder: Controllership) -> bool:
        """Make at most one commit. Return whether there may be more to do."""
        image = self._view.image
        if self._review_all:
            self._review_all = False
            self._to_review.update(dict.fromkeys(image.partitions))
            for topic in image.topics.values():
                self._review_topic(topic)
        chosen = list(itertools.islice(self._to_review, _PARTITIONS_PER_PASS))
        for partition_id in chosen:
            del self._to_review[partition_id]
        steps = list(plan_partitions(image, chosen, self._view.topic_settings))
        if steps:
            # Whatever comes of the commit, these are looked at again.
            self._to_review = {**dict.fromkeys(chosen), **self._to_review}
        elif self._to_review:
            await asyncio.sleep(0)
            return True
        else:
            steps = list(itertools.islice(plan_deletions(image), OPERATIONS_MAX))
        if steps:
            await self._commit(holder, steps)
        return bool(steps)

    async def _commit(self, holder: Controllership, steps: list[Step]) -> None:
        guards = {holder.guard(): None}
        taken = []
        for step in steps:
            if len(guards) + len(step.guards) > OPERATIONS_MAX:
                break
            guards.update(dict.fromkeys(step.guards))
            taken.append(step)
        transitions = [step.transition for step in taken if step.transition]
        await self._chronicle.commit(list(guards), [step.change for step in taken], transitions)
