"""One random run: load and faults together, then no faults, and the cluster must converge."""

import asyncio
import collections
import gc
import traceback
from collections.abc import Coroutine
from dataclasses import dataclass
from random import Random
from typing import Any

from floodmark.protocol.errors import KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.create_topics import (
    CreatableTopic,
    CreatableTopicConfig,
    CreateTopicsRequest,
)
from floodmark.protocol.records import batches
from floodmark.protocol.schema import Buffer
from floodmark.storage.log.reader import ReadRange
from floodmark.storage.log.segment import Segment
from tests.simulation import durability, loop, restores, stragglers
from tests.simulation.census import Census
from tests.simulation.clients import TRANSACTION_KEY, Client
from tests.simulation.cluster import Cluster
from tests.simulation.events import LOGGED_EVENTS
from tests.simulation.faults import Nemesis
from tests.simulation.groups import turnover
from tests.simulation.history import Violation
from tests.simulation.invariants import Checker
from tests.simulation.machine import Machine
from tests.simulation.moments import LETTER, QUEUE_MOMENTS
from tests.simulation.operations import Operator
from tests.simulation.producers import Newcomers, Producer
from tests.simulation.queues import crew
from tests.simulation.queues.books import Rules
from tests.simulation.sending import Habits
from tests.simulation.tables import STOCK, CommittedReader, Place
from tests.simulation.trace import Trace
from tests.simulation.transactions import PLACES, LateMarkers, Transactor
from tests.simulation.workloads import (
    GROUP,
    TOPIC,
    Committer,
    Consumer,
    Throttler,
    Trimmer,
    Workload,
)

FAULTY_S = 7.0
CONVERGENCE_MAX_S = 90.0
#: The checks keep virtual time going, so a story that hangs would run on and on.
_RUN_MAX_S = 600.0

#: Past `producer.id.expiration.ms`, however far the clocks then jump.
_TWO_DAYS_MS = 48 * 3_600_000


@dataclass(frozen=True)
class Result:
    seed: int
    #: None if every invariant held.
    failure: str | None
    counts: collections.Counter[str]
    trace: list[str]
    #: Whether the failure is a broken invariant, and not a time-out or a stray exception.
    is_violation: bool


def has_queue(seed: int) -> bool:
    return seed % 5 == 3


def run_seed(seed: int) -> Result:
    trace = Trace()
    # From a stream of their own, so that the rest of a seed's mix is the same with a queue.
    rules = crew.draw_rules(Random(f"queue {seed}")) if has_queue(seed) else None
    failure, is_violation = None, False

    async def main() -> None:
        with trace.capturing_logs():
            await _Run(Random(seed), trace, rules).play()

    gc.disable()  # A run makes little garbage until it ends.
    try:
        loop.run(main())
    except Violation as violation:
        failure, is_violation = str(violation), True
    except Exception:
        failure = traceback.format_exc()
    finally:
        gc.enable()
    story = "\n".join(trace.lines)
    trace.counts.update({event: story.count(text) for text, event in LOGGED_EVENTS.items()})
    return Result(seed, failure, trace.counts, trace.lines, is_violation)


class _Run:
    """Its mix is drawn before any broker starts, so a seed keeps it when the broker changes."""

    def __init__(self, random: Random, trace: Trace, queue_rules: Rules | None) -> None:
        brokers = random.choice((1, 3, 3, 3, 4))
        is_relaxed = brokers > 1 and random.random() < 0.1
        # Either time-out may be the shorter, so that leaders and the controller both shrink ISRs.
        lag_ms, lease_ms = random.choice(((2000, 1500), (700, 3000)))
        settings = {
            "durability": "relaxed" if is_relaxed else "strict",
            "replica.lag.time.max.ms": str(lag_ms),
            "broker.session.timeout.ms": str(lease_ms),
            # Without scrubbing, rot lies in wait for longer.
            "log.scrub.bytes.per.second": random.choice(("0", "100000")),
            "leader.imbalance.check.interval.seconds": random.choice(("3", "300")),
            "offsets.topic.segment.bytes": "1024",
            "transaction.state.log.segment.bytes": random.choice(("1024", "2048")),
            "log.cleaner.backoff.ms": random.choice(("500", "1500")),
            "log.cleaner.delete.retention.ms": random.choice(("0", "0", "500", "2000")),
            "log.cleaner.min.cleanable.ratio": random.choice(("0.1", "0.5")),
            "log.retention.check.interval.ms": "3000",
            "log.segment.bytes": random.choice(("1024", "4096")),
            "compression.type": random.choice((*["producer"] * 8, "lz4", "uncompressed")),
            "quota.window.num": "2",
            **turnover.SETTINGS,
        }
        if queue_rules:
            settings |= crew.SETTINGS | queue_rules.settings()
        self._segment_bytes = "1024"
        if random.random() < 0.35:
            # Each new segment brings a checkpoint, so only without them does the journal fill.
            self._segment_bytes = "1000000"
            names = (name for name in settings if name.endswith("segment.bytes"))
            settings |= dict.fromkeys(names, self._segment_bytes)
        self._policy = random.choice(("compact", "compact", "compact,delete"))
        self._keys = random.choice((5, 8, 16, 60))
        if self._keys > 32:
            settings["log.cleaner.dedupe.buffer.size"] = "1024"  # Room for 32 keys.
        self._cluster = cluster = Cluster(random, trace, brokers, settings)
        self._checker = Checker(cluster, is_relaxed=is_relaxed)
        durability.Durability(cluster)
        self._census = Census(cluster, self._checker.retired)
        self._nemesis = Nemesis(cluster, is_relaxed=is_relaxed)
        self._outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # Mostly slow, so that something is in flight whenever a fault strikes.
        cluster.network.latency_s = random.choice((0.002, 0.02, 0.05))
        cluster.store.latency_s = random.choice((0.005, 0.03, 0.1))
        for machine in cluster.machines.values():
            machine.latency.typical_s = random.choice((0.002, 0.01, 0.03))
            machine.disk.cold_read_chance = 0.1
            machine.storage_options = machine.storage_options._replace(
                checkpoint_interval_ms=random.choice((1000, 4000, 60_000)),
                journal_bytes=random.choice((48 << 10, 96 << 10)),
                many_logs=random.choice((1, 100, 100)),
            )
        self._workloads = self._draw_workloads()
        self._sleepers = self._draw_sleepers() if random.random() < 0.2 else []
        self._operator = Operator(cluster, self._checker, "operator", random.choice((0.3, 1.5)))
        self._has_operator = brokers > 1 and random.random() < 0.4
        self._crew = self._add_queue(queue_rules) if queue_rules else None
        trace.note("run", f"{len(cluster.machines)} brokers, {settings}")

    async def play(self) -> None:
        self._inspecting = self._spawn(self._checker.keep_inspecting())
        self._spawn(self._census.keep_counting())
        self._spawn(self._story()).add_done_callback(lambda task: self._conclude(None))
        hang = loop.Stalled(f"the story still waits after {_RUN_MAX_S:.0f} s")
        asyncio.get_running_loop().call_later(_RUN_MAX_S, self._conclude, hang)
        await self._outcome

    async def _story(self) -> None:
        cluster = self._cluster
        await cluster.start()
        restoring = restores.Restores(cluster, FAULTY_S, is_relaxed=self._checker.is_relaxed)
        await self._create_topics()
        if self._sleepers:
            await self._let_producers_age()
        workloads = [*self._workloads, *self._sleepers]
        tasks = [self._spawn(workload.run()) for workload in self._workloads]
        tasks += (self._spawn(w.return_after(cluster.random.uniform(2, 7))) for w in self._sleepers)
        if self._has_operator:
            tasks.append(self._spawn(self._operator.run()))
        queue = self._spawn(self._crew.run()) if self._crew else None
        await self._nemesis.run(FAULTY_S)
        self._nemesis.heal()
        await restoring.strike()
        self._operator.end()
        self._spawn(self._operator.give_up_rotten_beginnings())
        try:
            async with asyncio.timeout(CONVERGENCE_MAX_S) as patience:
                await cluster.until(self._has_one_view, "", CONVERGENCE_MAX_S)
                for workload in workloads:
                    workload.end()
                await asyncio.gather(*tasks)
                if self._crew and queue:
                    await cluster.until(self._has_no_open_transaction, "", CONVERGENCE_MAX_S)
                    self._crew.end()
                    # A poison job's neighbours come one by one, and the ledger notices a stall.
                    patience.reschedule(None)
                    await queue
                    patience.reschedule(asyncio.get_running_loop().time() + CONVERGENCE_MAX_S)
                while not await self._compare_logs():
                    pass
        except TimeoutError:
            problem = f"no convergence {CONVERGENCE_MAX_S} s after the faults ended"
            if stuck := self._checker.stuck_partitions():
                problem += f", and the last stable offset sticks on {', '.join(stuck)}"
            raise TimeoutError(problem) from None
        self._checker.inspect()
        self._checker.outcomes.check_all_over()
        if self._crew and self._crew.unclean_ending.is_due:
            self._inspecting.cancel()
            self._checker.forgive_losses()
            await self._crew.unclean_ending.play()
            self._checker.check_no_errors_logged()
        cluster.trace.counts["fault: unknown_commits"] += cluster.store.unknown_outcomes
        for machine in cluster.machines.values():
            cluster.trace.note(machine.name, f"its writes' checksum is {machine.disk.digest:08x}")
        cluster.trace.note(
            "run", f"converged; the traffic's checksum is {cluster.network.digest:08x}"
        )

    async def _create_topics(self) -> None:
        client = Client(self._cluster, "admin")
        settings = {"cleanup.policy": self._policy, "segment.bytes": self._segment_bytes}
        configs = [CreatableTopicConfig(*setting) for setting in settings.items()]
        copies = self._cluster.replication_factor
        topics = [
            CreatableTopic(TOPIC, 2, copies),
            CreatableTopic(STOCK.topic, 1, copies, configs=configs),
        ]
        while any(topic.name not in self._cluster.image.topics for topic in topics):
            await client.call(client.any_node(), CreateTopicsRequest(topics, 1000), 7)
        await client.coordinator(GROUP)
        await client.coordinator(GROUP, TRANSACTION_KEY)

    async def _let_producers_age(self) -> None:
        """They write, and are silent for two days. They expire amid the faults, and then go on."""
        for workload in self._sleepers:
            workload.end()
        await asyncio.gather(*(self._spawn(workload.run()) for workload in self._sleepers))
        await self._cluster.until(lambda: not self._checker.stuck_partitions(), "markers")
        self._checker.retire_producers()
        self._cluster.skip_time(_TWO_DAYS_MS)

    def _draw_sleepers(self) -> list[Workload]:
        cluster, checker, place = self._cluster, self._checker, self._cluster.random.choice(PLACES)
        return [
            Producer(cluster, checker, "early1", 0.8, self._draw_habits("early1"), place),
            Transactor(cluster, checker, "early2", 0.8, self._draw_habits("early2")),
        ]

    def _draw_habits(self, name: str) -> Habits:
        habits = Habits.draw(self._cluster.random, self._keys)
        self._cluster.trace.note(name, f"uses {habits.library.name}")
        return habits

    def _draw_workloads(self) -> list[Workload]:
        """Each run has only some kinds, so that none always hides what another would show."""
        cluster, checker, random = self._cluster, self._checker, self._cluster.random
        pause_s, orders = random.choice((0.4, 0.7, 1.0)), (Place(TOPIC, 0), Place(TOPIC, 1))

        def producer(name: str, place: Place) -> Producer:
            return Producer(cluster, checker, name, pause_s, self._draw_habits(name), place)

        def transactor(name: str) -> Transactor:
            return Transactor(cluster, checker, name, pause_s / 4, self._draw_habits(name))

        chances: dict[Workload, float] = {
            producer("producer1", orders[0]): 1.0,
            producer("producer2", random.choice(orders)): 0.2,
            producer("keys", STOCK): 0.8 if self._segment_bytes == "1024" else 0.2,
            Newcomers(cluster, checker, 0.5, self._draw_habits("newcomers")): 0.5,
            transactor("billing1"): 0.8,
            transactor("billing2"): 0.4,
            Consumer(cluster, checker, "consumer", pause_s, random.choice((0, 0, 1))): 0.6,
            CommittedReader(cluster, checker, pause_s, random.choice((STOCK, *PLACES))): 0.8,
            Committer(cluster, checker, "committer", 2 * pause_s): 0.5,
            LateMarkers(cluster, checker, "late", 0.3): 0.5,
            turnover.Turnover(cluster, checker, pause_s): 0.3,
            Throttler(cluster, checker, "throttler", 3.0): 0.15,
        }
        workloads = [workload for workload, chance in chances.items() if random.random() < chance]
        workloads.append(stragglers.Straggler(cluster, checker, "straggler", 0.25))
        places = list(orders) if random.random() < 0.3 else []
        places += [STOCK] if "delete" in self._policy else []
        if places:
            workloads.append(Trimmer(cluster, checker, 1.5, places))
        return workloads

    def _add_queue(self, rules: Rules) -> crew.Crew:
        cluster, checker, random = self._cluster, self._checker, self._cluster.random
        self._nemesis.aim_at(QUEUE_MOMENTS)
        if random.random() < 0.7:
            self._nemesis.lie_in_wait(LETTER)
        if random.random() < 0.25:  # More jobs than the queue has locks.
            habits = self._draw_habits("bulk")._replace(records_max=120, batches_max=2)
            place = Place(TOPIC, random.randrange(2))
            self._workloads.append(Producer(cluster, checker, "bulk", 2.0, habits, place))
        return crew.Crew(cluster, checker, rules, self._nemesis.moments)

    def _has_no_open_transaction(self) -> bool:
        return not any(self._checker.history(key).open for key in self._cluster.image.partitions)

    def _has_one_view(self) -> bool:
        """The clients work on until then, while brokers come back and catch up."""
        revision = self._cluster.store.revision
        return all(
            machine.broker and machine.is_ready and machine.broker.view.image.revision == revision
            for machine in self._cluster.machines.values()
        )

    def _is_at_rest(self) -> bool:
        return self._cluster.is_converged() and not self._checker.stuck_partitions()

    async def _compare_logs(self) -> bool:
        """False if compaction or a late power cut came between, or rot that must then be healed."""
        cluster = self._cluster
        await cluster.until(self._is_at_rest, "", CONVERGENCE_MAX_S)
        for partition_id in list(cluster.image.partitions):
            state = cluster.image.partitions[partition_id]
            segments, history = self._segments(partition_id), self._checker.history(partition_id)
            end_offset = history.end_offset  # A coordinator may yet write its last record.
            readings = [_read_log(cluster.machines[node], partition_id) for node in state.replicas]
            logs = await asyncio.gather(*readings)
            whole = {n: log for n, log in zip(state.replicas, logs, strict=True) if log is not None}
            if len(whole) < len(logs) or not self._is_at_rest():
                return False
            if segments != self._segments(partition_id) or end_offset != history.end_offset:
                return False
            self._checker.check_final_logs(partition_id, whole)
        return True

    def _segments(self, partition_id: PartitionId) -> list[list[Segment]]:
        return [list(r.log.segments) for r in self._cluster.replicas(partition_id).values()]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        task.add_done_callback(self._note_end)
        return task

    def _note_end(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self._conclude(task.exception())

    def _conclude(self, error: BaseException | None) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error) if error else self._outcome.set_result(None)


async def _read_log(machine: Machine, partition_id: PartitionId) -> list[Buffer] | None:
    """A replica's batches, read by its own broker as for a fetch. None if that failed."""
    broker, replica = machine.broker, machine.replica(partition_id)
    if broker is None or replica is None:
        return None

    async def read() -> list[Buffer] | None:
        log = replica.log
        found: list[Buffer] = []
        offset = log.log_start_offset
        while replica.is_online and log.log_start_offset <= offset < log.log_end_offset:
            try:
                span = ReadRange(offset, log.log_end_offset, 1 << 20)
                result = await broker.storage.reader.read(log, span)
                records, offset = result.records, result.next_offset
            except KafkaError:
                return None
            found += (batch for _, batch in batches.split(records))
        return found if offset == log.log_end_offset else None

    return await machine.attempt(read())
