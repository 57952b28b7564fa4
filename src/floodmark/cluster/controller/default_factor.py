"""Gives more replicas to the topics that took the default, when it rises or brokers join.

Each is an ordinary move, so the minimum ISR rises only once the new replicas are in sync, and
writes go on meanwhile. No replica that a partition had is ever taken away here.
"""

import asyncio
import logging
from collections import Counter

from floodmark.cluster.controller.partition_requests import PartitionRequests, TopicPartition
from floodmark.cluster.controller.placement import extend, took_the_default
from floodmark.cluster.records import OFFSETS_TOPIC, TRANSACTIONS_TOPIC, PartitionState, Topic
from floodmark.cluster.view import ClusterView
from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import Pacer, paced

logger = logging.getLogger(__name__)

#: Long enough for brokers that start together to be seen together.
_INTERVAL_S = 1.0


class DefaultReplicationFactor:
    def __init__(
        self, clock: Clock, view: ClusterView, requests: PartitionRequests, factor: int
    ) -> None:
        self._clock = clock
        self._view = view
        self._requests = requests
        self._factor = factor
        #: Each broker's replicas, those that this round has planned included.
        self._replica_counts: Counter[int] = Counter()

    async def keep_following(self) -> None:
        view, reviewed = self._view, 0
        while True:
            await asyncio.sleep(_INTERVAL_S)
            image, controller = view.image, view.image.controller
            is_due = image.revision > reviewed and len(image.brokers) > 1
            if is_due and controller and controller.node_id == view.node_id:
                revision = image.revision
                if await self._review():
                    reviewed = revision

    async def _review(self) -> bool:
        """Begin the moves that are due. Return whether there were none."""
        image, pacer = self._view.image, Pacer(self._clock)
        short = []
        self._count_replicas()
        async for topic in paced(list(image.topics.values()), self._clock):
            for state in image.states(topic) if took_the_default(topic) else ():
                if pacer.is_due():
                    await pacer.rest()
                if self._target_of(state):
                    short.append(TopicPartition(topic.name, state.partition))
        if not short:
            return True
        self._count_replicas()
        outcomes = await self._requests.add_replicas(short, self._target_of)
        if begun := [name for name, error in outcomes.items() if error is None]:
            logger.info(
                "Adding replicas to %d partitions of topics that took the default replication"
                " factor, such as %s-%d",
                *(len(begun), *begun[0]),
            )
        return False

    def _count_replicas(self) -> None:
        self._replica_counts.clear()
        for replicas, times in self._view.image.layouts.items():
            self._replica_counts.update(dict.fromkeys(replicas, times))

    def _target_of(self, state: PartitionState) -> tuple[int, ...] | None:
        """The replicas that it should move to, if they are not where it is going already."""
        image = self._view.image
        topic = image.topics_by_id.get(state.topic_id)
        if topic is None or not took_the_default(topic) or state.leader not in image.brokers:
            return None
        present, factor = state.origin or state.replicas, self._factor_of(topic)
        is_moved_by_operator = any(node in present for node in state.removing)
        if len(present) >= factor or is_moved_by_operator:
            return None
        up = {node: broker for node, broker in image.brokers.items() if not broker.stopping}
        # One that went down while it was copying would hold up the others.
        target = [*present, *(node for node in state.adding if node in up)]
        limit = self._view.settings.max_broker_partitions
        while len(target) < factor and (
            spare := [up[n] for n in up if n not in target and self._replica_counts[n] < limit]
        ):
            added = extend([up[n] for n in target if n in up], spare, self._replica_counts).node_id
            self._replica_counts[added] += 1
            target.append(added)
        is_new = len(target) > len(present) and tuple(target) != state.target
        return tuple(target) if is_new else None

    def _factor_of(self, topic: Topic) -> int:
        settings = self._view.settings
        if topic.name == OFFSETS_TOPIC:
            return settings.offsets_topic_replication_factor or self._factor
        if topic.name == TRANSACTIONS_TOPIC:
            return settings.transaction_state_log_replication_factor or self._factor
        return self._factor
