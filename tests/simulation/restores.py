"""Rolls the metadata store back under a cluster, and then does what the runbook says.

The checker knows one history, the original, and all that it acknowledged must survive. So it does
not see the store while that is rolled back, nor the brokers that run on it meanwhile: those run as
twins, on a network of their own, and give their disks back afterwards.
"""

import asyncio
import contextlib
from dataclasses import replace

from floodmark.cluster.image import MetadataImage
from floodmark.cluster.lifecycle import MembershipError
from floodmark.cluster.records import Restore
from floodmark.cluster.restore.copy import copy_metadata
from floodmark.cluster.stores.interface import Update
from floodmark.cluster.view import StoreMismatch
from floodmark.partition.partition import Partition
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records import batches
from floodmark.storage import bookmark
from tests.simulation.cluster import Cluster
from tests.simulation.history import Violation
from tests.simulation.machine import DATA_DIR, Machine
from tests.simulation.network import FakeNetwork
from tests.simulation.store import FakeStoreServer

EVENTS = ("restores of the store", "appends under a rolled-back store")

_CHANCE = 0.1
_RESTORE_KEY = Restore((), 0).key


class Rollback:
    """Making one rolls the store back."""

    def __init__(self, cluster: Cluster, backup: Update) -> None:
        cluster.trace.note("fault", f"THE STORE IS ROLLED BACK to revision {backup.revision}")
        self._cluster = cluster
        self._network = FakeNetwork(cluster.random)
        states = cluster.image.partitions.items()
        self._unchanged = [key for key, state in states if state.revision <= backup.revision]
        (image := MetadataImage()).apply(backup)
        # An election that no leader has acted on changes no log, and the twin may use its epoch.
        self._unchanged += [
            key
            for key, state in states
            if (old := image.partitions.get(key))
            and cluster.led_epochs.get(key, -1) <= old.leader_epoch < state.leader_epoch
        ]
        self._observers, cluster.store.observers = cluster.store.observers, []
        self._exits = {machine: machine.on_exit for machine in cluster.machines.values()}
        self.twins: dict[int, Machine] = {}
        #: The error with which each broker last stopped, or refused to start.
        self.failures: dict[int, Exception | None] = {}
        for machine in cluster.machines.values():
            machine.on_exit = self._note_exit
        cluster.store.roll_back(backup)

    def run_apart(self, node_id: int) -> Machine:
        """Start a broker on the rolled-back store, where the checker and clients cannot see it."""
        machine = self._cluster.machines[node_id]
        _hold(machine)
        twin = self.twins[node_id] = machine.twin(self._network, self._note_leadership)
        twin.start()
        return twin

    async def copy(self, source: Update | None = None) -> None:
        """Stop every broker, and copy from the rolled-back store unless `source` is given."""
        cluster = self._cluster
        for node_id, machine in cluster.machines.items():
            if twin := self.twins.pop(node_id, None):
                machine.restore(twin.disk)
                twin.kill()
            _hold(machine)
        old, new = FakeStoreServer(cluster.random), FakeStoreServer(cluster.random)
        old.roll_back(source or cluster.store.snapshot())
        new.revision = cluster.image.revision + cluster.store.revision  # So no late commit fits.
        now_ms = cluster.machines[1].clock.wall_ms()
        await copy_metadata(old.client("cli"), new.client("cli"), from_backup=True, now_ms=now_ms)
        cluster.store.roll_back(new.snapshot())
        cluster.store.observers = [self._rejoin_checker]
        for machine, on_exit in self._exits.items():
            machine.kill()
            machine.on_exit = on_exit

    def _note_leadership(self, replica: Partition) -> None:
        """Where the rolled-back store is right, a twin's coordinators continue the one history."""
        if replica.is_leader and replica.partition_id in self._unchanged:
            for listener in self._cluster.on_leadership_apart:
                listener(replica)

    def _note_exit(self, machine: Machine, error: Exception | None) -> None:
        self.failures[machine.node_id] = error

    def _rejoin_checker(self, update: Update) -> None:
        store = self._cluster.store
        if _RESTORE_KEY not in store.entries:
            self._cluster.trace.note("store", "the restore is over")
            self._cluster.image.load(store.snapshot())
            store.observers = self._observers


class Restores:
    """In some runs, takes a backup of the store amid the faults, and restores one after them."""

    def __init__(self, cluster: Cluster, faulty_s: float, *, is_relaxed: bool) -> None:
        self._cluster = cluster
        self._is_relaxed = is_relaxed
        self._random = random = cluster.random
        self._is_due = random.random() < _CHANCE
        self._backup = cluster.store.snapshot()
        cluster.later(random.uniform(0, 2 * faulty_s), self._back_up)

    async def strike(self) -> None:
        """Call when the other faults have ended. It returns once the brokers are restarted."""
        cluster, random = self._cluster, self._random
        if not self._is_due:
            return
        machines = list(cluster.machines.values())
        if len(machines) > 1 and random.random() < 0.7:
            await self._leave_one_behind(random.choice(machines))
        await cluster.until(lambda: not cluster.store.is_down, "the store")
        backup = self._backup
        ahead = [machine for machine in machines if _is_ahead(machine, backup)]
        # Two stale brokers could acknowledge writes of their own, in a history that is given up.
        stale = [machine for machine in machines if machine not in ahead]
        # Elsewhere the rolled-back store is right, and what is written under it may be kept.
        moved_on = [
            key
            for key in cluster.image.partitions
            for replica in cluster.replicas(key).values()
            if replica.is_leader and replica.state.revision > backup.revision
        ]
        for machine in stale + [machine for machine in ahead if random.random() < 0.5]:
            _hold(machine)
        rollback = Rollback(cluster, backup)
        if stale and ahead and len(machines) > 1:
            _pass_for_stopped(chosen := random.choice(stale))
            await self._write_under(rollback.run_apart(chosen.node_id), moved_on)
        await self._see_refused(rollback, ahead)
        await rollback.copy(backup if not rollback.twins and random.random() < 0.5 else None)
        cluster.trace.counts["restores of the store"] += 1
        for machine in random.sample(machines * 2, 2 * len(machines)):
            if machine.is_running and not machine.is_ready:
                # Under `relaxed`, several power cuts may destroy what was acknowledged.
                machine.kill() if self._is_relaxed else machine.cut_power()
            if not machine.is_running:
                machine.start()
            await asyncio.sleep(random.choice((0.02, 0.2, 1.0)) * random.random())

    def _back_up(self) -> None:
        if self._cluster.store.observers and _RESTORE_KEY not in self._cluster.store.entries:
            self._backup = self._cluster.store.snapshot()

    async def _leave_one_behind(self, machine: Machine) -> None:
        await asyncio.sleep(3 * self._random.random())
        self._back_up()
        backup = self._backup
        _hold(machine)
        await asyncio.sleep(5 * self._random.random())
        self._backup = backup

    async def _write_under(self, twin: Machine, partitions: list[PartitionId]) -> None:
        """It appends to each of them that it comes to lead, as soon as it does."""
        for _ in range(100):
            await asyncio.sleep(0.05)
            if replicas := [replica for key in partitions if (replica := twin.replica(key))]:
                await twin.attempt(self._append(replicas))

    async def _append(self, replicas: list[Partition]) -> None:
        for replica in replicas:
            if replica.is_leader and replica.log.epochs.latest_epoch < replica.leader_epoch:
                with contextlib.suppress(KafkaError):
                    replica.append(
                        batches.build([batches.Record(b"stale", b"")]), needs_min_isr=False
                    )
                    self._cluster.trace.counts["appends under a rolled-back store"] += 1

    async def _see_refused(self, rollback: Rollback, ahead: list[Machine]) -> None:
        for machine in ahead:
            rollback.failures.pop(machine.node_id, None)
            machine.resume() if machine.is_running else machine.start()
        await asyncio.sleep(3)
        for machine in ahead:
            failure = rollback.failures.get(machine.node_id)
            if machine.is_ready and not isinstance(failure, MembershipError | StoreMismatch):
                raise Violation(f"{machine.name} runs on a store that has been rolled back")


def _hold(machine: Machine) -> None:
    """Kill its broker, and keep it down: one that is paused before its first step does nothing."""
    machine.kill()
    machine.start()
    machine.pause()


def _pass_for_stopped(machine: Machine) -> None:
    """After a crash it would not lead alone, and a stop that the store misses takes long."""
    saved = bookmark.prepare(machine.disk, DATA_DIR) if machine.disk.exists(DATA_DIR) else None
    if saved and saved.count:
        stopped = replace(saved, sequence=saved.sequence + 1, is_running=False)
        bookmark.write(machine.disk, DATA_DIR, stopped)


def _is_ahead(machine: Machine, backup: Update) -> bool:
    (image := MetadataImage()).apply(backup)
    count = image.bookmark(machine.node_id).count
    return bookmark.read(machine.disk.after_power_loss(), DATA_DIR).count > count
