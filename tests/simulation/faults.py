"""Injects faults at random. Each one passes after a while, and `heal` ends all that have not.

Committed data is on at least two brokers. Faults that destroy data strike only one broker of a run,
the victim, so they always spare a copy.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from floodmark.cluster.lifecycle import MembershipError
from floodmark.cluster.records import NO_LEADER, PartitionState
from floodmark.cluster.stores.interface import StoreUnavailable
from floodmark.runtime.disk import SyncError, is_out_of_space
from floodmark.storage.directory import read_identity
from floodmark.storage.errors import DirectoryError
from floodmark.storage.space import RESERVE_BYTES
from tests.simulation.cluster import Cluster
from tests.simulation.disk import FakeDisk
from tests.simulation.machine import DATA_DIR, Machine
from tests.simulation.moments import MOMENTS, Moments

#: Each kind, which is also a method of `Nemesis`, and how often it is chosen.
FAULTS = {
    "process_death": 3,
    "power_loss": 3,
    "power_loss_everywhere": 1,
    "graceful_stop": 1,
    "wiped_disk": 2,
    "restored_backup": 2,
    "bit_rot": 2,
    "full_disk": 1,
    "failed_sync": 1,
    "hung_disk": 1,
    "pause": 2,
    "clock_jump": 1,
    "one_way_partition": 2,
    "two_way_partition": 2,
    "connection_reset": 1,
    "store_outage": 1,
    "cut_off_from_store": 1,
    "unknown_commits": 2,
    "slow_commits": 2,
    "flapping_follower": 2,
    "long_absence": 3,
    "isolated_leader": 3,
    "crash_on_election": 1,
    "changed_minimum_isr": 1,
}

#: Those that can strike a given machine at once.
_AIMABLE = (
    "process_death",
    "power_loss",
    "power_loss_everywhere",
    "full_disk",
    "failed_sync",
    "hung_disk",
    "pause",
    "one_way_partition",
    "two_way_partition",
    "connection_reset",
    "cut_off_from_store",
    "isolated_leader",
)
#: Those that a lone broker can meet, and must survive with all its data.
_ALONE = (
    "process_death",
    "power_loss",
    "graceful_stop",
    "full_disk",
    "failed_sync",
    "hung_disk",
    "pause",
    "clock_jump",
    "connection_reset",
    "unknown_commits",
)

_ROTTING = (".log", ".log", "journal", "checkpoint", ".summary", "index")
_HOUR_MS = 3_600_000


class Nemesis:
    def __init__(self, cluster: Cluster, *, is_relaxed: bool) -> None:
        self._cluster = cluster
        self._random = cluster.random
        self._machines = list(cluster.machines.values())
        self._victim = self._random.choice(self._machines)
        # Under `relaxed`, a loss of power and a failed sync destroy acknowledged data too.
        self._is_relaxed = is_relaxed
        self._backup: FakeDisk | None = None
        self._remedies: dict[asyncio.TimerHandle, Callable[[], object]] = {}
        self._is_healed = False
        for machine in self._machines:
            machine.on_exit = self._on_exit
        self._elections_to_strike = 0
        cluster.on_state.append(self._strike_new_leader)
        self.moments = Moments(cluster)
        #: The machine whose moment has come, while a fault that waited for it strikes.
        self._aimed_at: Machine | None = None
        self._durations_s = self._random.choice(((0.3, 1.0), (0.3, 2.0, 5.0), (0.3, 2.0, 5.0)))
        # Each run draws on only some kinds and moments, so that those meet each other more often.
        possible = list(FAULTS if len(self._machines) > 1 else _ALONE)
        count = self._random.choice((2, 3, 5, 8, 30))
        self._kinds = self._random.choices(possible, [FAULTS[kind] for kind in possible], k=count)
        self._aims = self._random.choices(MOMENTS, k=3)
        self._aim_chance = self._random.choice((0.0, 0.5, 0.9))
        self._gap_s = self._random.choice((0.4, 0.7, 1.2, 2.0))

    def aim_at(self, moments: Sequence[str]) -> None:
        """Mostly at these, and not at those that it has drawn."""
        self._aims[1:] = self._random.choices(moments, k=3)
        self._aim_chance = max(self._aim_chance, 0.5)

    def lie_in_wait(self, moment: str) -> None:
        """From the start, for a moment that comes too seldom to be hit otherwise."""
        kind = self._random.choice([k for k in self._kinds if k in _AIMABLE] or ["process_death"])
        self.moments.wait_for(moment, partial(self._strike_at, moment, kind))

    async def run(self, duration_s: float) -> None:
        random, loop = self._random, asyncio.get_running_loop()
        end = loop.time() + duration_s
        self._backup = self._victim.disk.after_process_death()
        if "long_absence" in self._kinds:  # Early, or it would not be long.
            self._cluster.later(1 + random.random(), self.long_absence)
        while (now := loop.time()) < end:
            await asyncio.sleep(min(random.expovariate(1 / self._gap_s), end - now + 0.001))
            kind, moment = random.choice(self._kinds), random.choice(self._aims)
            if kind in _AIMABLE and random.random() < self._aim_chance:
                self.moments.wait_for(moment, partial(self._strike_at, moment, kind))
            else:
                getattr(self, kind)()

    def heal(self) -> None:
        self._is_healed = True
        self._elections_to_strike = 0
        self._cluster.trace.note("fault", "all faults end")
        for timer, remedy in list(self._remedies.items()):
            timer.cancel()
            remedy()
        for machine in self._machines:
            machine.disk.step = lambda call, path: None
            machine.disk.fails_sync = lambda path: False
            machine.disk.capacity = None
            self._revive(machine)

    def process_death(self) -> None:
        machine = self._target()
        self._soon(machine, lambda: self._crash("process_death", machine, machine.kill))

    def power_loss(self) -> None:
        machine = self._victim if self._is_relaxed else self._target()
        self._soon(machine, lambda: self._crash("power_loss", machine, machine.cut_power))

    def power_loss_everywhere(self) -> None:
        """Within a moment of each other, and each in the middle of a sync if it makes one."""
        if self._is_relaxed:
            return
        self._note("power_loss_everywhere")
        powered = dict.fromkeys(self._machines)

        def strike(machine: Machine, call: str = "sync", path: str = "") -> None:
            if call == "sync" and machine in powered:
                del powered[machine]
                self._cluster.trace.note("fault", f"{machine.name} goes dark")
                machine.cut_power()
                self._revive_later(machine)

        moment_s = 0.0 if self._aimed_at else self._random.choice((0.0, 0.3, 1.0))
        for machine in self._machines:
            machine.disk.step = partial(strike, machine)
            self._cluster.later(moment_s, partial(strike, machine))

    def graceful_stop(self) -> None:
        if (machine := self._target()).is_running:
            self._note("graceful_stop", machine.name)
            machine.stop()

    def wiped_disk(self) -> None:
        """Often all stop with it, so that no leader is left to take it out of the ISR."""
        self._crash("wiped_disk", self._victim, self._victim.wipe)
        for machine in self._machines if self._random.random() < 0.5 else ():
            if machine.is_running:
                self._crash("process_death", machine, machine.kill)

    def restored_backup(self) -> None:
        """The backup is from the last time that this struck, or from a moment ago."""
        victim, backup = self._victim, self._backup
        self._backup = victim.disk.after_process_death()
        if backup and self._random.random() < 0.5:
            self._crash("restored_backup", victim, partial(victim.restore, backup))
        else:
            restore = partial(victim.restore, self._backup)
            self._for_a_while(partial(self._crash, "restored_backup", victim, restore))

    def bit_rot(self) -> None:
        random, disk = self._random, self._victim.disk
        ending = random.choice(_ROTTING)
        if files := [(path, size) for path, size in disk.files() if path.endswith(ending) and size]:
            path, size = random.choice(files)
            # Often in a header, where the fields that no CRC covers are.
            page = random.randrange(size) // 4096 * 4096 if ending == "journal" else 0
            position = page + random.randrange(min(size, random.choice((17, 400, size - page))))
            self._note("bit_rot", f"{self._victim.name} {path} at {position}")
            disk.flip_bit(path, position, random.randrange(8))

    def full_disk(self) -> None:
        machine = self._target()
        self._note("full_disk", machine.name)
        # Something else takes the free space, but never the reserve.
        reserve = 0 if machine.disk.exists(f"{DATA_DIR}/reserve") else RESERVE_BYTES
        machine.disk.capacity = machine.disk.used_bytes() + reserve + self._random.randrange(500)
        self._for_a_while(lambda: setattr(machine.disk, "capacity", None))

    def failed_sync(self) -> None:
        machine = self._victim if self._is_relaxed else self._target()
        disk = machine.disk

        def fails(path: str) -> bool:
            if self._random.random() < 0.5:
                return False
            self._note("failed_sync", f"{machine.name} {path}")
            disk.fails_sync = lambda path: False
            return True

        disk.fails_sync = fails

    def hung_disk(self) -> None:
        machine = self._target()
        self._note("hung_disk", machine.name)
        machine.latency.hung_until = asyncio.get_running_loop().time() + self._duration_s()

    def pause(self) -> None:
        if (machine := self._target()).is_running:
            self._note("pause", machine.name)
            machine.pause()
            self._for_a_while(machine.resume, f"{machine.name} resumes")

    def clock_jump(self) -> None:
        machine = self._target()
        # Less than a day apart: beyond that, producers are meant to expire.
        machine.clock.skew_ms = self._random.randint(-11 * _HOUR_MS, 11 * _HOUR_MS)
        self._note("clock_jump", f"{machine.name} is off by {machine.clock.skew_ms} ms")

    def one_way_partition(self) -> None:
        self._partition("one_way_partition", self._random.choice(((True, False), (False, True))))

    def two_way_partition(self) -> None:
        self._partition("two_way_partition", (True, True))

    def connection_reset(self) -> None:
        machine = self._target()
        self._note("connection_reset", machine.name)
        self._cluster.network.reset_connections(machine.name)

    def store_outage(self) -> None:
        self._note("store_outage")
        self._cluster.store.set_down(True)
        self._for_a_while(lambda: self._cluster.store.set_down(False), "the store is back")

    def cut_off_from_store(self) -> None:
        store, name = self._cluster.store, self._target().name
        self._note("cut_off_from_store", name)
        store.cut_off.add(name)
        self._for_a_while(lambda: store.cut_off.discard(name), f"{name} reaches the store")

    def unknown_commits(self) -> None:
        store = self._cluster.store
        self._cluster.trace.note("fault", "the store begins to lose replies")
        store.unknown_chance = 0.4
        self._for_a_while(lambda: setattr(store, "unknown_chance", 0.0), scale=2)

    def slow_commits(self) -> None:
        store = self._cluster.store
        self._note("slow_commits")
        store.commit_delay_s = 1.5
        self._for_a_while(lambda: setattr(store, "commit_delay_s", 0.0), scale=3)

    def flapping_follower(self) -> None:
        """It falls behind and catches up, often while the leader's commits go astray."""
        cluster, random = self._cluster, self._random
        state = random.choice(list(cluster.image.partitions.values()))
        if state.leader == NO_LEADER:
            return
        follower = random.choice([node for node in state.replicas if node != state.leader])
        link = cluster.machines[state.leader].name, cluster.machines[follower].name
        self._note("flapping_follower", "{} -> {}".format(*link))
        random.choice((self.slow_commits, self.unknown_commits, lambda: None))()

        def flap(times: int) -> None:
            if times and not self._is_healed:
                cluster.network.block(*link)
                cluster.later(down_s := random.uniform(0.5, 2.5), unblock)
                cluster.later(down_s + random.random(), partial(flap, times - 1))

        unblock = partial(cluster.network.unblock, *link)
        flap(3)

    def long_absence(self) -> None:
        """Long enough for the others to write tombstones and markers, and to purge them again."""
        machine = self._random.choice(self._machines)
        if all(other.is_running for other in self._machines):
            self._note("long_absence", machine.name)
            machine.kill()
            self._for_a_while(partial(self._revive, machine), scale=20)

    def isolated_leader(self) -> None:
        """Only clients reach it, so it goes on believing that it leads."""
        store, network, name = self._cluster.store, self._cluster.network, self._target().name
        self._note("isolated_leader", name)
        others = [machine.name for machine in self._machines if machine.name != name]
        links = [(name, other) for other in others] + [(other, name) for other in others]
        store.cut_off.add(name)
        for link in links:
            network.block(*link)

        def rejoin() -> None:
            store.cut_off.discard(name)
            for link in links:
                network.unblock(*link)

        self._for_a_while(rejoin, f"{name} is no longer isolated", scale=5)

    def crash_on_election(self) -> None:
        """Failovers in quick succession, each before the followers have caught up."""
        self._elections_to_strike = self._random.randint(1, 3)
        self.process_death()

    def changed_minimum_isr(self) -> None:
        topic = self._random.choice(list(self._cluster.image.topics.values()))
        name = "min.insync.replicas"
        minimum = "2" if topic.settings.get(name) == "3" else "3"
        self._note("changed_minimum_isr", f"{topic.name} to {minimum}")
        changed = replace(topic, settings={**topic.settings, name: minimum})
        self._cluster.store.commit((), [changed.put()])

    def _strike_at(self, moment: str, kind: str, machine: Machine) -> None:
        if not self._is_healed and not self._aimed_at:
            self._cluster.trace.counts[f"faults {moment}"] += 1
            self._cluster.trace.note("fault", f"{machine.name} is {moment}")
            self._aimed_at = machine
            getattr(self, kind)()
            self._aimed_at = None

    def _strike_new_leader(self, old: PartitionState | None, new: PartitionState) -> None:
        def strike() -> None:
            if not self._is_healed:
                self._crash("crash_on_election", machine, machine.kill)

        if self._elections_to_strike and old and new.leader not in (old.leader, NO_LEADER):
            self._elections_to_strike -= 1
            machine = self._cluster.machines[new.leader]
            self._cluster.later(0.6 * self._random.random(), strike)

    def _partition(self, kind: str, directions: tuple[bool, bool]) -> None:
        network, one = self._cluster.network, self._target()
        others = [machine for machine in self._machines if machine is not one]
        others = self._random.sample(others, self._random.randint(1, len(others)))
        links = [(one.name, other.name) for other in others if directions[0]]
        links += [(other.name, one.name) for other in others if directions[1]]
        self._note(kind, ", ".join(f"{source} -> {target}" for source, target in links))
        for link in links:
            network.block(*link)
            self._for_a_while(partial(network.unblock, *link), "{} reaches {}".format(*link))

    def _target(self) -> Machine:
        """Leaders more often than not."""
        if self._aimed_at:
            return self._aimed_at
        leaders = [state.leader for state in self._cluster.image.partitions.values()]
        return self._random.choice(
            self._machines + [self._cluster.machines[node] for node in leaders if node >= 0]
        )

    def _soon(self, machine: Machine, strike: Callable[[], None]) -> None:
        """At once, or just before one of the machine's next few calls to its disk."""
        steps = self._random.choice((0, 1, 2, 3, self._random.randrange(30)))

        def count_down(call: str, path: str) -> None:
            nonlocal steps
            if not (steps := steps - 1):
                strike()

        if steps and not self._aimed_at:
            machine.disk.step = count_down
        else:
            strike()

    def _crash(self, kind: str, machine: Machine, end: Callable[[], None]) -> None:
        self._note(kind, machine.name)
        end()
        self._revive_later(machine)

    def _on_exit(self, machine: Machine, error: Exception | None) -> None:
        if isinstance(error, DirectoryError) and machine.disk.has_rotted:
            self._note("wiped_disk", f"{machine.name}, as it is beyond recovery")
            machine.wipe()
        elif error and not (_is_expected(error) or self._is_overtaken(machine, error)):
            raise AssertionError(f"{machine.name} failed: {error!r}") from error
        self._revive_later(machine)

    def _is_overtaken(self, machine: Machine, error: Exception) -> bool:
        """A commit from before its disk was wiped has registered its node, so it has to stop."""
        if not (isinstance(error, MembershipError) and "has registered" in str(error)):
            return False
        identity = read_identity(machine.disk, DATA_DIR)
        node = self._cluster.image.nodes[machine.node_id]
        return identity is not None and identity.directory_id != node.directory_id

    def _revive_later(self, machine: Machine) -> None:
        delay_s = 0.2 if self._is_healed else self._duration_s()
        self._cluster.later(delay_s, lambda: self._revive(machine))

    def _revive(self, machine: Machine) -> None:
        if not machine.is_running:
            self._cluster.trace.note("fault", f"{machine.name} starts")
            machine.start()

    def _for_a_while(self, remedy: Callable[[], object], text: str = "", scale: float = 1) -> None:
        def end() -> None:
            del self._remedies[timer]
            if text:
                self._cluster.trace.note("fault", text)
            remedy()

        timer = self._cluster.later(scale * self._duration_s(), end)
        self._remedies[timer] = end

    def _duration_s(self) -> float:
        """From too short for anyone to notice, to longer than every time-out."""
        return self._random.random() * self._random.choice(self._durations_s)

    def _note(self, kind: str, detail: str = "") -> None:
        self._cluster.trace.counts[f"fault: {kind}"] += 1
        self._cluster.trace.note("fault", f"{kind.replace('_', ' ').upper()} {detail}")


def _is_expected(error: Exception) -> bool:
    """The reasons for which a broker is meant to stop, or not to start."""
    if isinstance(error, SyncError | StoreUnavailable):
        return True
    return isinstance(error, OSError) and is_out_of_space(error)
