"""Asks partitions' leaders for their high watermarks, from which a share group's lag follows.

A leader that does not answer in time is left out, so that it hides no other partition's lag.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence
from functools import partial

from floodmark.cluster.view import ClusterView
from floodmark.coordinator.runtime.inter_broker import InterBrokerSender
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.offsets import LATEST
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.list_offsets import (
    ListOffsetsPartition,
    ListOffsetsRequest,
    ListOffsetsResponse,
    ListOffsetsTopic,
)
from floodmark.runtime.network import Network
from floodmark.runtime.tasks import TaskScope, paced

_WAIT_S = 1.5
_VERSION = 5
_CONSUMER_ID = -1
#: A leader's id, a topic's name and a partition's index.
_Question = tuple[int, str, int]


class HighWatermarks:
    def __init__(
        self,
        network: Network,
        view: ClusterView,
        replicas: ReplicaManager,
        read_index: ReadIndex,
        tasks: TaskScope,
    ) -> None:
        self._view = view
        self._replicas = replicas
        self._read_index = read_index
        self._sender = InterBrokerSender[_Question, int | None](
            network, view, tasks, self._to_request, _from_response
        )
        #: Callers share these, since a ListOffsets may name a partition only once.
        self._unsent: dict[_Question, asyncio.Future[int | None]] = {}

    async def of(self, partition_ids: Iterable[PartitionId]) -> dict[PartitionId, int]:
        image, clock = self._view.image, self._replicas.clock
        found: dict[PartitionId, int] = {}
        asked: dict[PartitionId, asyncio.Future[int | None]] = {}
        async for key in paced(partition_ids, clock):
            topic, state = image.topics_by_id.get(key.topic_id), image.partitions.get(key)
            if (replica := self._replicas.local.get(key)) and replica.is_leader:
                if replica not in self._read_index.doubted:
                    found[key] = replica.high_watermark
            elif topic and state and state.leader != self._view.node_id:
                asked[key] = self._ask((state.leader, topic.name, key.partition))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_S):
                async for answer in paced(asked.values(), clock):
                    await asyncio.shield(answer)
        async for key, answer in paced(asked.items(), clock):
            if answer.done() and (offset := answer.result()) is not None:
                found[key] = offset
        return found

    def _ask(self, question: _Question) -> asyncio.Future[int | None]:
        if (answer := self._unsent.get(question)) is None:
            answer = self._unsent[question] = self._sender.send(question[0], question)
            answer.add_done_callback(partial(self._forget, question))
        return answer

    def _forget(self, question: _Question, answer: asyncio.Future[int | None]) -> None:
        if self._unsent.get(question) is answer:
            del self._unsent[question]

    def _to_request(self, questions: Sequence[_Question]) -> tuple[ListOffsetsRequest, int]:
        for question in questions:
            self._unsent.pop(question, None)
        topics = [
            ListOffsetsTopic(name, [ListOffsetsPartition(index, timestamp=LATEST)])
            for _, name, index in questions
        ]
        return ListOffsetsRequest(_CONSUMER_ID, topics=topics), _VERSION


def _from_response(response: ListOffsetsResponse) -> list[int | None]:
    return [None if p.error_code else p.offset for t in response.topics for p in t.partitions]
