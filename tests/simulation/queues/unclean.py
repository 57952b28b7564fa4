"""After some runs, an operator elects an old copy of a partition that a queue has finished.

That gives up the promise, so it comes after every other check. What is left to hold is that the
jobs which then take the lost offsets are delivered.
"""

import asyncio
from collections.abc import Sequence
from typing import Any, cast

from floodmark.protocol.messages.elect_leaders import ElectLeadersRequest, TopicPartitions
from floodmark.protocol.records import batches
from tests.simulation.clients import Client
from tests.simulation.cluster import Cluster
from tests.simulation.disk import FakeDisk
from tests.simulation.history import Violation
from tests.simulation.operations import UNCLEAN
from tests.simulation.queues.books import Handout, Rules
from tests.simulation.queues.ledger import Ledger
from tests.simulation.queues.worker import Scene, Worker
from tests.simulation.tables import Place, produce_request
from tests.simulation.workloads import TOPIC

EVENT = "jobs at offsets that an unclean election has freed"

#: It has no transactions, which could stay open for good once their markers are lost.
_PLACE = Place(TOPIC, 0)
_CHANCE = 0.3
_IDLE_FETCHES_MAX = 40


class Tally:
    """Takes the ledger's place once there is no one history. It awaits jobs by their keys."""

    def __init__(self, group_id: str, rules: Rules, keys: Sequence[bytes] = ()) -> None:
        self.group_id = group_id
        self.rules = rules
        self.awaited = dict.fromkeys(keys)
        self._idle_fetches = 0

    def note_response(self, handouts: Sequence[Handout], asked_s: float) -> None:
        for handout in handouts:
            self.awaited.pop(handout.record and handout.record.key, None)

    def note_nothing(self, place: Place, *, is_error: bool) -> None:
        self._idle_fetches += place == _PLACE and not is_error
        if self.awaited and self._idle_fetches > _IDLE_FETCHES_MAX:
            raise Violation(f"{place}: job {next(iter(self.awaited))!r} has been skipped")

    def note_sent(self, *_: Any) -> None:
        pass

    note_answer = note_sent


class UncleanEnding:
    def __init__(self, cluster: Cluster, scene: Scene) -> None:
        self._cluster = cluster
        self._ledger = scene.ledger
        self._client = Client(cluster, "operator")
        self._machine = cluster.random.choice(list(cluster.machines.values()))
        self._backup: FakeDisk | None = None
        self._generation = 0
        is_possible = len(cluster.machines) > 1 and TOPIC in scene.topics
        if is_possible and cluster.random.random() < _CHANCE:
            cluster.later(cluster.random.uniform(2, 8), self._back_up)

    @property
    def is_due(self) -> bool:
        state = self._cluster.image.partitions[self._cluster.partition_id(*_PLACE)]
        # A restored store forgets which logs it has retired, so the backup's would stay.
        if self._generation != self._store_generation():
            return False
        is_writable = len(state.replicas) >= state.min_isr
        return self._backup is not None and self._machine.node_id in state.replicas and is_writable

    async def play(self) -> None:
        """Call when the cluster has converged, and the checker has stopped."""
        cluster, finished_below = self._cluster, self._ledger.book(_PLACE).end_offset
        await self._elect_backup()
        keys = [b"new%d" % number for number in range(cluster.random.choice((1, 5, 150)))]
        cluster.trace.counts[EVENT] += await self._put(keys) < finished_below
        tally = Tally(self._ledger.group_id, self._ledger.rules, keys)
        worker = Worker(Scene(cluster, cast(Ledger, tally), [TOPIC], is_hurried=True), "heir")
        working = asyncio.ensure_future(worker.run())
        await cluster.until(lambda: working.done() or not tally.awaited, "the new jobs")
        worker.leave()
        await working

    def _back_up(self) -> None:
        machine = self._machine
        if machine.is_ready and not machine.disk.has_rotted and TOPIC in self._cluster.image.topics:
            self._backup = machine.disk.after_process_death()
            self._backup.capacity = None  # Nothing would end this fault once it was restored.
            self._generation = self._store_generation()

    def _store_generation(self) -> int:
        return record.generation if (record := self._cluster.image.cluster) else 0

    async def _elect_backup(self) -> None:
        cluster, node = self._cluster, self._machine.node_id
        key = cluster.partition_id(*_PLACE)
        assert self._backup is not None
        cluster.trace.note("fault", f"ALL STOP, AND A BACKUP OF {self._machine.name} IS ELECTED")
        for machine in cluster.machines.values():
            machine.kill()
        self._machine.restore(self._backup)
        self._machine.start()
        await cluster.until(lambda: self._machine.is_ready, "the restored broker")
        request = ElectLeadersRequest(UNCLEAN, [TopicPartitions(TOPIC, [_PLACE.partition])])
        while cluster.image.partitions[key].leader != node:
            await self._client.call(node, request, 2)
            await self._client.back_off()
        for machine in cluster.machines.values():
            if not machine.is_running:
                machine.start()
        await cluster.until(cluster.is_converged, "the other brokers")

    async def _put(self, keys: Sequence[bytes]) -> int:
        batch = batches.build([batches.Record(key, b"") for key in keys])
        while True:
            leader = await self._client.leader(*_PLACE)
            response = await self._client.call(leader, produce_request(_PLACE, batch, None), 11)
            answer = response and response.responses[0].partition_responses[0]
            if answer and not answer.error_code:
                return int(answer.base_offset)
            await self._client.back_off()
