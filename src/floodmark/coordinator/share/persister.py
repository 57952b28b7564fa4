"""Reads and writes delivery state at its group's coordinator, on this broker or another.

Between brokers, the two messages travel in tagged fields of ShareAcknowledge. Nothing is retried
here. No answer needs a proof that the coordinator still leads: a write is one, and a state that
was stale when it was read fails the compare-and-set that follows.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.shard import GroupCoordinatorShard
from floodmark.coordinator.group.share.state import ShareState
from floodmark.coordinator.runtime.inter_broker import InterBrokerSender
from floodmark.protocol import codec
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.share_acknowledge import (
    ShareAcknowledgeRequest,
    ShareAcknowledgeResponse,
)
from floodmark.protocol.schema import Message, Request, wire
from floodmark.runtime.environment import Clock
from floodmark.runtime.network import Network
from floodmark.runtime.tasks import TaskScope, paced

_VERSION = 0
_CARRIER_VERSION = 1
_REMINDER_INTERVAL_S = 2.0


@dataclass(slots=True)
class StateOperation:
    """A write of `state`, or a read if there is none."""

    group_id: str = wire("string")
    topic_id: bytes = wire("uuid")
    partition: int = wire("int32")
    leader_epoch: int = wire("int32")
    state: ShareState | None = wire(ShareState, null_since=0, default=None)
    #: What the writer has read, which a state of its own may replace.
    loaded: ShareState | None = wire(ShareState, null_since=0, default=None)
    #: It goes the other way, and asks the partition's leader to load the state if it has not.
    is_reminder: bool = wire("bool")


@dataclass(slots=True)
class StateResult:
    error_code: int = wire("int16")
    state: ShareState | None = wire(ShareState, null_since=0, default=None)


@dataclass(slots=True)
class StateRequest(Message):
    VERSIONS = range(0, 1)
    FLEXIBLE_SINCE = 0

    operations: Sequence[StateOperation] = wire([StateOperation])


@dataclass(slots=True)
class StateResponse(Message):
    VERSIONS = range(0, 1)
    FLEXIBLE_SINCE = 0

    results: Sequence[StateResult] = wire([StateResult])


class Persister:
    def __init__(
        self, network: Network, view: ClusterView, groups: GroupCoordinator, tasks: TaskScope
    ) -> None:
        self._view = view
        self._groups = groups
        self._tasks = tasks
        self._sender = InterBrokerSender(network, view, tasks, _to_request, _from_response)
        #: Each is given a group's id and a partition that this broker is taken to lead.
        self.reminder_listeners: list[Callable[[str, PartitionId], None]] = []

    async def keep_reminding(self, clock: Clock) -> None:
        """A new leader would otherwise write no dead letter until some consumer fetched."""
        while True:
            await asyncio.sleep(_REMINDER_INTERVAL_S)
            shards = self._groups.loaded_shards()
            stalled = (key for shard in shards for key in shard.share_states.stalled())
            async for group_id, partition_id in paced(stalled, clock):
                if state := self._view.image.partitions.get(partition_id):
                    reminder = StateOperation(group_id, *partition_id, is_reminder=True)
                    self._send(state.leader, reminder)

    async def apply(self, operation: StateOperation) -> StateResult:
        """After an error, a write may still have been stored."""
        coordinator = self._groups.partition_state(operation.group_id)
        if coordinator is None:
            return StateResult(ErrorCode.GROUP_ID_NOT_FOUND)
        result = await self._send(coordinator.leader, operation)
        return result or StateResult(ErrorCode.COORDINATOR_NOT_AVAILABLE)

    def serve(self, request: ShareAcknowledgeRequest) -> asyncio.Future[ShareAcknowledgeResponse]:
        """Answer another broker. Its next request need not wait for this one's commits."""
        operations = codec.decode(StateRequest, _VERSION, request.state_request).operations
        if not all(each.state.could_be_a_leaders() for each in operations if each.state):
            raise codec.MalformedMessage("a share-partition's state contradicts itself")
        return self._tasks.spawn(_to_response([self._submit(each) for each in operations]))

    def _send(self, node_id: int, operation: StateOperation) -> Awaitable[StateResult | None]:
        if node_id == self._view.node_id:
            return self._submit(operation)
        return self._sender.send(node_id, operation)

    def _submit(self, operation: StateOperation) -> asyncio.Future[StateResult]:
        if operation.is_reminder:
            for listener in self.reminder_listeners:
                listener(operation.group_id, PartitionId(operation.topic_id, operation.partition))
            done: asyncio.Future[StateResult] = asyncio.get_running_loop().create_future()
            done.set_result(StateResult())
            return done
        index = self._groups.partition_for(operation.group_id)
        run = partial(self._run, operation)
        return self._groups.submit_to(index, run, StateResult, is_routine=lambda result: True)

    def _run(self, operation: StateOperation, shard: GroupCoordinatorShard) -> StateResult:
        image, group_id = self._view.image, operation.group_id
        partition_id = PartitionId(operation.topic_id, operation.partition)
        shard.share.group(group_id)  # No state is kept without its group.
        if operation.topic_id in image.deletions:
            raise KafkaError(ErrorCode.UNKNOWN_TOPIC_ID)
        if operation.topic_id not in image.topics_by_id:
            # Its metadata lags, and expiry would take the state for that of a deleted topic.
            raise KafkaError(ErrorCode.COORDINATOR_NOT_AVAILABLE)
        # Safety rests on the compare-and-set. This keeps a busy old leader from always winning it.
        known = image.partitions.get(partition_id)
        if known is not None and operation.leader_epoch < known.leader_epoch:
            raise KafkaError(ErrorCode.FENCED_LEADER_EPOCH)
        if operation.state is None:
            return StateResult(ErrorCode.NONE, shard.share_states.read(group_id, partition_id))
        shard.share_states.write(group_id, partition_id, operation.state, operation.loaded)
        return StateResult()


def _to_request(operations: Sequence[StateOperation]) -> tuple[Request, int]:
    encoded = codec.encode(StateRequest(operations), _VERSION)
    return ShareAcknowledgeRequest(state_request=encoded), _CARRIER_VERSION


async def _to_response(pending: Sequence[asyncio.Future[StateResult]]) -> ShareAcknowledgeResponse:
    response = StateResponse([await result for result in pending])
    return ShareAcknowledgeResponse(state_response=codec.encode(response, _VERSION))


def _from_response(response: ShareAcknowledgeResponse) -> Sequence[StateResult]:
    if not response.state_response:
        return ()
    return codec.decode(StateResponse, _VERSION, response.state_response).results
