"""Elections and reassignments that an operator asks for, and the removal of a broker.

Any broker commits these itself, guarded on the states that it read. Each partition succeeds or
fails alone, and a request is safe to repeat.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from floodmark.cluster import transitions
from floodmark.cluster.committer import TransitionCommitter
from floodmark.cluster.controller import election, reassignment
from floodmark.cluster.controller.administration import check_replicas, store_timeout
from floodmark.cluster.records import NO_LEADER, PartitionState
from floodmark.cluster.stores.interface import OPERATIONS_MAX, Applied, Guard, Unknown
from floodmark.cluster.transitions import Transition
from floodmark.cluster.view import ClusterView
from floodmark.config import TopicSettings
from floodmark.config.topic import NAME_LENGTH_MAX
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import paced

logger = logging.getLogger(__name__)

#: A partition and its leader's registration take two guards.
_PARTITIONS_PER_COMMIT = OPERATIONS_MAX // 2 - 1
_SETTLING_S = 1.0
_ALREADY_DONE = (ErrorCode.ELECTION_NOT_NEEDED, ErrorCode.NO_REASSIGNMENT_IN_PROGRESS)


class TopicPartition(NamedTuple):
    topic: str
    partition: int


Outcomes = dict[TopicPartition, KafkaError | None]
_Decide = Callable[[TopicPartition, PartitionState], Transition]


class PartitionRequests:
    def __init__(self, clock: Clock, view: ClusterView, committer: TransitionCommitter) -> None:
        self._clock = clock
        self._committer = committer
        self._view = view

    async def without_preferred_leader(self) -> list[TopicPartition]:
        """All for which an election, preferred or unclean, could be of use."""
        image = self._view.image
        states = ((t, state) for t in list(image.topics.values()) for state in image.states(t))
        return [
            TopicPartition(topic.name, state.partition)
            async for topic, state in paced(states, self._clock)
            if state.leader != state.replicas[0]
        ]

    async def elect_preferred(
        self, partitions: Sequence[TopicPartition], guards: Sequence[Guard] = ()
    ) -> Outcomes:
        """Hand each partition to its first replica, if that one is in sync."""

        def decide(name: TopicPartition, state: PartitionState) -> Transition:
            preferred = self._view.image.brokers.get(state.replicas[0])
            if state.leader == state.replicas[0]:
                raise KafkaError(ErrorCode.ELECTION_NOT_NEEDED, "The preferred replica leads.")
            if preferred is None or preferred.stopping or preferred.node_id not in state.isr:
                reason = f"Broker {state.replicas[0]} is down or out of sync."
                raise KafkaError(ErrorCode.PREFERRED_LEADER_NOT_AVAILABLE, reason)
            reason = f"broker {preferred.node_id} is the preferred leader"
            return Transition(state, transitions.with_leader(state, preferred), reason)

        return await self._change(partitions, decide, guards)

    async def elect_unclean(self, partitions: Sequence[TopicPartition]) -> Outcomes:
        """Give each partition that has no leader the best one that is up, whatever that loses."""

        def decide(name: TopicPartition, state: PartitionState) -> Transition:
            if state.leader != NO_LEADER:
                raise KafkaError(ErrorCode.ELECTION_NOT_NEEDED, "The partition has a leader.")
            # A clean election, if the controller has yet to make one, still comes first.
            settings = replace(self._settings(name), unclean_leader_election_enable=True)
            elected, kind = election.next_state(state, self._view.image.brokers, settings)
            if elected.leader == NO_LEADER:
                reason = "No replica with an intact log is up."
                raise KafkaError(ErrorCode.ELIGIBLE_LEADERS_NOT_AVAILABLE, reason)
            transition = election.explained(state, elected, kind, self._view.image.brokers)
            return transition._replace(reason=f"an operator asked for it and {transition.reason}")

        return await self._change(partitions, decide)

    async def reassign(
        self,
        targets: Mapping[TopicPartition, Sequence[int] | None],
        *,
        may_change_replication_factor: bool = True,
    ) -> Outcomes:
        """Begin each move. A target of None cancels the one that is under way."""

        def decide(name: TopicPartition, state: PartitionState) -> Transition:
            target = targets[name]
            if target is None:
                if not state.target:
                    raise KafkaError(ErrorCode.NO_REASSIGNMENT_IN_PROGRESS)
                return Transition(state, reassignment.begun(state, state.origin), "a move ends")
            check_replicas(self._view.image, target)
            factor = len(state.target or state.replicas)
            if not may_change_replication_factor and len(target) != factor:
                reason = f"The replication factor would change from {factor} to {len(target)}."
                raise KafkaError(ErrorCode.INVALID_REPLICATION_FACTOR, reason)
            return Transition(state, reassignment.begun(state, target), "a move begins")

        try:
            if may_change_replication_factor:
                await self._note_chosen_factors(targets)
        except KafkaError as error:
            return dict.fromkeys(targets, error)
        outcomes = await self._change(list(targets), decide)
        # Tools expect a move that copies nothing, such as a cancellation, to be over by the reply.
        begun = {name: name for name, error in outcomes.items() if error is None}
        await self._view.until_all(begun, lambda n: not self._is_about_to_finish(n), _SETTLING_S)
        return outcomes

    async def add_replicas(
        self,
        partitions: Sequence[TopicPartition],
        target_of: Callable[[PartitionState], Sequence[int] | None],
    ) -> Outcomes:
        """Begin the moves that `target_of` asks for. It is asked again after a conflict."""

        def decide(name: TopicPartition, state: PartitionState) -> Transition:
            if (target := target_of(state)) is None:
                raise KafkaError(ErrorCode.NO_REASSIGNMENT_IN_PROGRESS)
            return Transition(state, reassignment.begun(state, target), "a move begins")

        return await self._change(partitions, decide)

    async def remove_broker(self, node_id: int) -> None:
        """Mark a broker as removed. Its record stays, to show that its old directory is stale."""
        image = self._view.image
        if node_id not in image.members:
            reason = f"Broker {node_id} is not in the cluster."
            raise KafkaError(ErrorCode.BROKER_ID_NOT_REGISTERED, reason)
        async with store_timeout():
            while not (node := image.nodes[node_id]).removed:
                if node_id in image.brokers:
                    reason = f"Broker {node_id} is up. Stop it first."
                    raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
                changes = [replace(node, removed=True).put(), image.overrides(node_id).delete()]
                await self._view.commit([node.guard()], changes)

    def state_of(self, name: TopicPartition) -> PartitionState:
        image = self._view.image
        topic = image.topics.get(name.topic)
        state = topic and image.partitions.get(PartitionId(topic.topic_id, name.partition))
        if not state:
            shown = name.topic[:NAME_LENGTH_MAX]
            reason = f"There is no partition {name.partition} of topic {shown!r}."
            raise KafkaError(ErrorCode.UNKNOWN_TOPIC_OR_PARTITION, reason)
        return state

    async def _note_chosen_factors(
        self, targets: Mapping[TopicPartition, Sequence[int] | None]
    ) -> None:
        """Mark the topics whose factor changes, first, or they would get the default again."""
        image = self._view.image
        chosen: dict[bytes, None] = {}
        async for name, target in paced(targets.items(), self._clock):
            with contextlib.suppress(KafkaError):
                state = self.state_of(name)
                if target is not None and len(target) != len(state.target or state.replicas):
                    check_replicas(image, target)
                    chosen[state.topic_id] = None
        for topic_id in chosen:
            async with store_timeout():
                while (topic := image.topics_by_id.get(topic_id)) and not topic.has_chosen_factor:
                    noted = replace(topic, has_chosen_factor=True)
                    await self._view.commit([topic.guard()], [noted.put()])

    def _settings(self, name: TopicPartition) -> TopicSettings:
        return self._view.topic_settings(self._view.image.topics[name.topic])

    def _is_about_to_finish(self, name: TopicPartition) -> bool:
        try:
            state = self.state_of(name)
        except KafkaError:
            return False
        brokers, minimum = self._view.image.brokers, self._settings(name).min_insync_replicas
        return bool(state.target and reassignment.finished(state, brokers, minimum))

    async def _change(
        self, partitions: Sequence[TopicPartition], decide: _Decide, guards: Sequence[Guard] = ()
    ) -> Outcomes:
        names = list(dict.fromkeys(partitions))
        outcomes: Outcomes = {}
        try:
            for start in range(0, len(names), _PARTITIONS_PER_COMMIT):
                async with store_timeout():
                    some = names[start : start + _PARTITIONS_PER_COMMIT]
                    outcomes |= await self._change_some(some, decide, guards)
                await asyncio.sleep(0)
        except KafkaError as error:
            return {name: outcomes.get(name, error) for name in names}
        return outcomes

    async def _change_some(
        self, names: Sequence[TopicPartition], decide: _Decide, guards: Sequence[Guard]
    ) -> Outcomes:
        image = self._view.image
        #: Those that a commit with an unknown outcome may have changed already.
        attempted: set[TopicPartition] = set()
        while True:
            outcomes: Outcomes = {}
            changed: dict[TopicPartition, Transition] = {}
            for name in names:
                outcomes[name] = None
                try:
                    transition = decide(name, self.state_of(name))
                    if transition.new != transition.old:
                        changed[name] = transition
                except KafkaError as error:
                    is_done = name in attempted and error.code in _ALREADY_DONE
                    outcomes[name] = None if is_done else error.with_traceback(None)
            if not changed:
                return outcomes
            states = [transition.new for transition in changed.values()]
            leaders = (image.brokers.get(state.leader) for state in states)
            held = [*guards, *(s.guard() for s in states), *(b.guard() for b in leaders if b)]
            outcome = await self._committer.commit(
                list(dict.fromkeys(held)), [s.put() for s in states], list(changed.values())
            )
            if isinstance(outcome, Applied):
                return outcomes
            if isinstance(outcome, Unknown):
                attempted.update(changed)


async def keep_leaders_balanced(view: ClusterView, requests: PartitionRequests) -> None:
    """Give partitions back to their preferred leaders at intervals, as after a failover."""
    while view.settings.auto_leader_rebalance_enable:
        await asyncio.sleep(view.settings.leader_imbalance_check_interval_seconds)
        controller = view.image.controller
        if controller and controller.node_id == view.node_id:
            partitions = await requests.without_preferred_leader()
            outcomes = await requests.elect_preferred(partitions, [controller.guard()])
            if count := sum(error is None for error in outcomes.values()):
                logger.info("Gave %d partitions back to their preferred leaders", count)
