"""An operator who moves partitions, changes their mind, and asks for elections, amid the faults."""

import asyncio
from typing import Any

from floodmark.protocol.messages.alter_partition_reassignments import (
    AlterPartitionReassignmentsRequest,
    ReassignablePartition,
    ReassignableTopic,
)
from floodmark.protocol.messages.elect_leaders import ElectLeadersRequest, TopicPartitions
from floodmark.protocol.messages.incremental_alter_configs import (
    AlterableConfig,
    AlterConfigsResource,
    IncrementalAlterConfigsRequest,
)
from floodmark.protocol.schema import Request
from tests.simulation.workloads import TOPIC, Workload

TOPIC_RESOURCE, _BROKER_RESOURCE = 2, 4
UNCLEAN = 1
_PATIENCE_S = 30.0


class Operator(Workload):
    async def run(self) -> None:
        random = self._cluster.random
        if random.random() < 0.5:
            await self._throttle()
        while not self.is_ending:
            await random.choice((self._move, self._move, self._cancel, self._elect))()
            await self._pause()

    async def give_up_rotten_beginnings(self) -> None:
        """Follow the runbook for a partition whose first records rotted in their only copy.

        No broker can tell that they were never committed, so it rightly stays offline. The checker
        can tell.
        """
        await asyncio.sleep(_PATIENCE_S)
        for key, state in list(self._cluster.image.partitions.items()):
            is_rotten = any(not report.intact for report in state.reports)
            if is_rotten and not self._checker.history(key).end_offset:
                name = self._cluster.image.topics_by_id[key.topic_id].name
                self._cluster.trace.note("operator", f"asks for an unclean election in {name}")
                wanted = [TopicPartitions(name, [key.partition])]
                while not await self._ask(ElectLeadersRequest(UNCLEAN, wanted), 2):
                    await self._client.back_off()

    async def _throttle(self) -> None:
        """So that a move lasts long enough for things to happen to it."""
        role = self._cluster.random.choice(("leader", "follower"))
        replicas = AlterableConfig(f"{role}.replication.throttled.replicas", 0, "*")
        rate = AlterableConfig(f"{role}.replication.throttled.rate", 0, "12000")
        resources = [
            AlterConfigsResource(TOPIC_RESOURCE, TOPIC, [replicas]),
            AlterConfigsResource(_BROKER_RESOURCE, "", [rate]),
        ]
        self._cluster.trace.note("operator", f"throttles the {role}s")
        await self._ask(IncrementalAlterConfigsRequest(resources), 1)

    async def _move(self) -> None:
        random, nodes = self._cluster.random, list(self._cluster.machines)
        topic = random.choice(list(self._cluster.image.topics.values()))
        # Never to one replica, which a destructive fault could leave without a copy.
        target = random.sample(nodes, random.choice((2, 2, 3, 3, len(nodes))))
        await self._reassign(topic.name, random.randrange(len(topic.assignment)), target)

    async def _cancel(self) -> None:
        image = self._cluster.image
        if moving := [state for state in image.partitions.values() if state.target]:
            state = self._cluster.random.choice(moving)
            if await self._reassign(image.topics_by_id[state.topic_id].name, state.partition, None):
                self._cluster.trace.counts["reassignments cancelled"] += 1

    async def _reassign(self, topic: str, partition: int, target: list[int] | None) -> bool:
        self._cluster.trace.note(
            "operator", f"moves {topic}-{partition} to {target or 'where it was'}"
        )
        topics = [ReassignableTopic(topic, [ReassignablePartition(partition, target)])]
        response = await self._ask(AlterPartitionReassignmentsRequest(topics=topics), 1)
        return bool(response and not response.responses[0].partitions[0].error_code)

    async def _elect(self) -> None:
        self._cluster.trace.note("operator", "asks for the preferred leaders")
        response = await self._ask(ElectLeadersRequest(topic_partitions=None), 2)
        for topic in response.replica_election_results if response else ():
            elected = sum(not result.error_code for result in topic.partition_result)
            self._cluster.trace.counts["preferred leaders elected on request"] += elected

    async def _ask(self, request: Request, version: int) -> Any:
        return await self._client.call(self._client.any_node(), request, version)
