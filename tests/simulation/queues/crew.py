"""Starts, stops and kills the workers of one queue, and at the end sees them finish every job."""

import asyncio
import itertools
from random import Random
from typing import Any

from floodmark.partition.partition import Partition
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import alter_share_group_offsets as alter
from floodmark.protocol.messages import delete_share_group_offsets as delete
from floodmark.protocol.messages.delete_groups import DeleteGroupsRequest
from floodmark.protocol.records import batches
from floodmark.protocol.schema import Request
from tests.simulation import moments
from tests.simulation.cluster import Cluster
from tests.simulation.groups.ownership import now_s
from tests.simulation.invariants import Checker
from tests.simulation.queues import unclean
from tests.simulation.queues.books import Rules
from tests.simulation.queues.ledger import Ledger
from tests.simulation.queues.session import Session
from tests.simulation.queues.worker import HEARTBEAT_MS, Scene, Worker
from tests.simulation.tables import STOCK, Place
from tests.simulation.transactions import OFFSETS
from tests.simulation.workloads import TOPIC, Workload

GROUP = "packing:eu"
EVENTS = (*Ledger.EVENTS, *Session.EVENTS, *Worker.EVENTS, unclean.EVENT)

_SESSION_MS = 2500
SETTINGS = {
    "group.share.heartbeat.interval.ms": str(HEARTBEAT_MS),
    "group.share.min.heartbeat.interval.ms": str(HEARTBEAT_MS),
    "group.share.session.timeout.ms": str(_SESSION_MS),
    "group.share.min.session.timeout.ms": str(_SESSION_MS),
    "group.share.assignment.interval.ms": "200",
}


def draw_rules(random: Random) -> Rules:
    return Rules(
        lock_ms=random.choice((1000, 1000, 2500)),
        backoff_ms=random.choice((0, 50, 200)),
        delivery_limit=random.choice((2, 3, 5)),
    )


class Crew(Workload):
    """The jobs are what the run's producers write, so some are aborted, compacted or deleted."""

    def __init__(
        self, cluster: Cluster, checker: Checker, rules: Rules, aims: moments.Moments
    ) -> None:
        super().__init__(cluster, checker, "crew", 0.5)
        random = cluster.random
        self._ledger = Ledger(cluster, checker, GROUP, rules)
        self._scene = Scene(
            cluster,
            self._ledger,
            topics=random.choice(((TOPIC,), (TOPIC,), (STOCK.topic,), (TOPIC, STOCK.topic))),
            flaw_chance=random.choice((0.0, 0.05, 0.3)),
            failure_chance=random.choice((0.0, 0.1, 0.3)),
            slow_chance=random.choice((0.0, 0.1, 0.3)),
            mishap_chance=random.choice((0.0, 0.0, 0.1)),
        )
        self.unclean_ending = unclean.UncleanEnding(cluster, self._scene)
        self._size = random.choice((1, 2, 2, 3, 3, 3, 5, 16))
        self._turnover_chance = random.choice((0.0, 0.2, 0.6))
        self._reset_due_s = random.uniform(2, 7) if random.random() < 0.3 else None
        self._workers: dict[Worker, asyncio.Task[None]] = {}
        self._serials = itertools.count(1)
        self._moments = aims
        cluster.on_append.append(self._note_append)
        cluster.on_commit.append(self._note_commit)

    async def run(self) -> None:
        """Call `end` only once no more jobs can come."""
        started_s = now_s()
        try:
            async with asyncio.TaskGroup() as self._tasks:
                while not self.is_ending:
                    if self._reset_due_s and now_s() - started_s > self._reset_due_s:
                        self._reset_due_s = None
                        await self._dismiss_all()
                        await self._start_over()
                    self._replenish()
                    await self._pause()
                    if self._cluster.random.random() < self._turnover_chance:
                        self._dismiss(self._cluster.random.choice(list(self._workers)))
                await self._drain()
                await self._dismiss_all()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _drain(self) -> None:
        scene = self._scene
        scene.failure_chance = scene.slow_chance = scene.mishap_chance = 0
        scene.is_hurried = self._ledger.is_healed = True
        while any(self._ledger.waiting(place) for place in self._places()):
            self._replenish()
            await asyncio.sleep(0.2)

    def _places(self) -> list[Place]:
        topics = (self._cluster.image.topics[name] for name in self._scene.topics)
        return [Place(t.name, index) for t in topics for index in range(len(t.assignment))]

    def _replenish(self) -> None:
        self._workers = {worker: task for worker, task in self._workers.items() if not task.done()}
        while len(self._workers) < self._size:
            worker = Worker(self._scene, f"worker{next(self._serials)}")
            self._workers[worker] = self._tasks.create_task(worker.run())

    def _dismiss(self, worker: Worker) -> None:
        task = self._workers.pop(worker)
        if self._cluster.random.random() < 0.3:
            self._cluster.trace.note(worker.name, "is killed")
            task.cancel()
        else:
            worker.leave()

    async def _dismiss_all(self) -> None:
        tasks = list(self._workers.values())
        for worker in list(self._workers):
            self._dismiss(worker)
        if tasks:
            await asyncio.wait(tasks)

    async def _start_over(self) -> None:
        """As an operator would, while the leaders still have the state that it replaces."""
        request, version, read_error = self._draw_reset()
        deadline_s = now_s() + 2 * _SESSION_MS / 1000
        while now_s() < deadline_s:
            response = await self._client.call(
                await self._client.coordinator(GROUP), request, version
            )
            if response:
                error = ErrorCode(read_error(response))
                self._cluster.trace.note("crew", f"{type(request).__name__}: {error.name}")
                if error in (ErrorCode.NONE, ErrorCode.GROUP_ID_NOT_FOUND):
                    return
            await self._client.back_off()

    def _draw_reset(self) -> tuple[Request, int, Any]:
        random, places = self._cluster.random, self._places()
        topic, index = place = random.choice(places)
        match random.choice(("alter", "alter", "delete offsets", "delete the group")):
            case "alter":
                limit = self._ledger.book(place).history.last_stable_offset
                offset = random.choice((0, random.randint(0, limit)))
                self._ledger.resets.add((place, offset))
                partitions = [alter.AlterShareGroupOffsetsRequestPartition(index, offset)]
                topics = [alter.AlterShareGroupOffsetsRequestTopic(topic, partitions)]
                return alter.AlterShareGroupOffsetsRequest(GROUP, topics), 0, _error_of
            case "delete offsets":
                self._ledger.resets.update((p, None) for p in places if p.topic == topic)
                names = [delete.DeleteShareGroupOffsetsRequestTopic(topic)]
                return delete.DeleteShareGroupOffsetsRequest(GROUP, names), 0, _error_of
            case _:
                self._ledger.resets.update((p, None) for p in places)
                return DeleteGroupsRequest([GROUP]), 2, lambda r: r.results[0].error_code

    def _note_append(self, leader: Partition) -> None:
        if leader.topic_name == OFFSETS.topic and self._moments.is_awaited(moments.STATE_WRITE):
            batch = self._checker.last_appended(leader.partition_id)
            self._reach(moments.STATE_WRITE, leader, list(batches.read_records(batch)))

    def _note_commit(self, leader: Partition) -> None:
        records = self._checker.history(leader.partition_id).written[-1].records
        if leader.topic_name == OFFSETS.topic:
            self._reach(moments.STATE_COMMIT, leader, records)
        elif leader.settings.errors_deadletterqueue_group_enable and self._ledger.letters:
            self._strike(moments.LETTER, leader, self._ledger.letters[-1][0])

    def _reach(self, moment: str, coordinator: Partition, records: list[batches.Record]) -> None:
        is_awaited = records and self._moments.is_awaited(moment)
        if is_awaited and (found := self._ledger.state_in(records[-1])):
            self._strike(moment, coordinator, found[0])

    def _strike(self, moment: str, writer: Partition, place: Place) -> None:
        """At the broker that has the write, or at the one that waits for it."""
        state = self._cluster.image.partitions[self._cluster.partition_id(*place)]
        self._moments.reach_one(moment, (writer.state.leader, state.leader))


def _error_of(response: Any) -> int:
    return response.error_code
