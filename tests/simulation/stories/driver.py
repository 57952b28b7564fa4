"""Plays stories on a simulated cluster: one partition, on brokers A, B and C, with A leading.

A story runs once as it is, and once with each bug that it names planted, when an assertion or
an invariant must fail. A wait that runs out is no catch, since any breakage would cause that.
"""

import asyncio
import gc
from random import Random

import pytest

from floodmark.cluster import transitions
from floodmark.cluster.controller import reassignment
from floodmark.cluster.controller.config_edits import ResourceType
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import fetch, list_offsets, produce
from floodmark.protocol.records import batches
from tests.simulation import loop
from tests.simulation.bugs import planted
from tests.simulation.clients import Client
from tests.simulation.cluster import Cluster
from tests.simulation.contents import stored_bytes
from tests.simulation.history import without_aborted
from tests.simulation.invariants import Checker
from tests.simulation.tables import Place, aborted_in, committed_fetch
from tests.simulation.trace import Trace

A, B, C = 1, 2, 3
TOPIC = "orders"

#: Settings under which no broker is ever found lagging, or dead.
NO_LAG_LIMIT = {"replica.lag.time.max.ms": "600000"}
LONG_LEASES = {"broker.session.timeout.ms": "600000"}


def story(*fails_with, settings=None, topic=None, replicas=(A, B, C), brokers=3):
    """Turn `async def test_...(play)` into a test. `settings` are the brokers'."""

    def decorate(script):
        async def main(trace):
            with trace.capturing_logs():
                play = Play(Cluster(Random(0), trace, brokers, settings))
                await play.cluster.start()
                await play.create_topic(TOPIC, [replicas], topic)
                await play.settle()
                async with asyncio.timeout(300):
                    await script(play)
                play.checker.inspect()

        bugs = [pytest.param(bug, marks=pytest.mark.interpreted) for bug in fails_with]

        @pytest.mark.parametrize("bug", [None, *bugs], ids=lambda bug: bug or "holds")
        def test(bug):
            trace = Trace()
            gc.disable()  # A story is short, and collections would take much of its time.
            try:
                if bug is None:
                    loop.run(main(trace))
                else:
                    with planted(bug), pytest.raises(AssertionError) as caught:
                        loop.run(main(trace))
                    trace.lines.append(f"Caught '{bug}': {caught.value!r}")
            finally:
                gc.enable()
                print(*trace.lines, sep="\n")

        return test

    return decorate


def batch(value, producer_id=-1, sequence=-1):
    return batches.build(
        [batches.Record(value.encode(), None)],
        producer_id=producer_id,
        producer_epoch=0 if producer_id >= 0 else -1,
        base_sequence=sequence,
    )


class Play:
    def __init__(self, cluster):
        self.cluster = cluster
        self.machines = cluster.machines
        self.checker = Checker(cluster)
        self._cuts = []
        for machine in self.machines.values():
            machine.on_exit = _raise_failed_invariant

    # Looking on.

    @property
    def partition_id(self):
        return self.cluster.partition_id(TOPIC)

    @property
    def state(self):
        """What the store holds, which no broker need know yet."""
        return self.cluster.image.partitions[self.partition_id]

    def replica(self, node):
        return self.machines[node].replica(self.partition_id)

    def log(self, node):
        return self.replica(node).log

    def segment_path(self, node):
        """The file of its first segment, with all that has been appended to it."""
        self.log(node).write_tail()
        return self.log(node).segments[0].path

    def times_logged(self, text):
        return sum(text in line for line in self.cluster.trace.lines)

    # Waiting.

    async def until(self, condition, timeout_s=30):
        what = f"{condition.__qualname__}, line {condition.__code__.co_firstlineno}"
        await self.cluster.until(condition, what, timeout_s)
        self.checker.inspect()

    async def until_leads(self, node):
        await self.until(
            lambda: (
                self.state.leader == node
                and (replica := self.replica(node))
                and replica.is_leader
                and replica.leader_epoch == self.state.leader_epoch
            )
        )

    async def until_isr(self, *nodes):
        await self.until(lambda: self.state.isr == nodes)
        await self.elapse(0.1)

    async def elapse(self, seconds):
        """Let time pass, to show what does or does not happen within it."""
        await asyncio.sleep(seconds)
        self.checker.inspect()

    async def settle(self):
        await self.until(self.cluster.is_converged)

    # Faults. `play.machines[node]` has more.

    def kill(self, *nodes):
        for node in nodes:
            self.machines[node].kill()

    async def stop(self, node):
        self.machines[node].stop()
        await self.until(lambda: not self.machines[node].is_running)

    async def start(self, *nodes):
        for node in nodes:
            self.machines[node].start()
        await self.until(lambda: all(self.replica(node) for node in nodes))

    def block(self, source, *targets):
        """Hold back what `source` sends to `targets`."""
        for target in targets:
            self._cuts.append(link := (self.machines[source].name, self.machines[target].name))
            self.cluster.network.block(*link)

    def unblock(self, source, target):
        self._cuts.remove(link := (self.machines[source].name, self.machines[target].name))
        self.cluster.network.unblock(*link)

    def cut(self, one, *others):
        for other in others:
            self.block(one, other)
            self.block(other, one)

    def cut_from_store(self, node):
        self.cluster.store.cut_off.add(self.machines[node].name)

    def hang_disk(self, node, seconds):
        self.machines[node].latency.hung_until = asyncio.get_running_loop().time() + seconds

    def heal(self):
        self.cluster.store.cut_off.clear()
        while self._cuts:
            self.cluster.network.unblock(*self._cuts.pop())

    def elect(self, node, topic=TOPIC):
        """Commit a clean election, and spare the story the failures that would lead to it."""
        state = self.cluster.image.partitions[self.cluster.partition_id(topic)]
        state = transitions.with_leader(state, self.cluster.image.brokers[node])
        self.cluster.store.commit([state.guard()], [state.put()])

    def reassign(self, target):
        """Commit what a request and then the controller would, with no broker's help."""
        state = reassignment.begun(self.state, target)
        state = reassignment.finished(state, self.cluster.image.brokers, 2) or state
        self.cluster.store.commit([state.guard()], [state.put()])

    def hold_commit(self, node, containing=b'"isr"'):
        """Keep a broker's next change to a partition from the store."""
        return HeldCommit(self.machines[node].broker.view.store, self.cluster.store, containing)

    # Clients.

    async def administer(self, work):
        machine = next(machine for machine in self.machines.values() if machine.is_ready)
        return await machine.execute(work(machine.broker.administration))

    async def create_topic(self, name, assignment, settings=None):
        await self.administer(
            lambda admin: admin.create_topic(name, assignment=assignment, settings=settings)
        )

    async def configure(self, settings, name=TOPIC, kind=ResourceType.TOPIC):
        await self.administer(lambda admin: admin.configure(kind, name, lambda _: settings))

    async def send(self, node, record, timeout_ms=500):
        """Produce once, with acks=all. Return the offset, or the error."""
        records = batch(record) if isinstance(record, str) else record
        data = [produce.PartitionProduceData(0, records)]
        topics = [produce.TopicProduceData(TOPIC, partition_data=data)]
        request = produce.ProduceRequest(None, -1, timeout_ms, topics)
        answer = (await self.ask(node, request, 11)).responses[0].partition_responses[0]
        return ErrorCode(answer.error_code).name if answer.error_code else answer.base_offset

    async def write(self, *values, timeout_ms=500):
        """Produce to the leader, which must acknowledge."""
        for value in values:
            offset = await self.send(self.state.leader, value, timeout_ms)
            assert isinstance(offset, int), offset
            self.checker.note_acknowledged(self.partition_id, offset, [value.encode()])

    async def write_uncommitted(self, node, *records):
        for record in records:
            outcome = await self.send(node, record, 50)
            assert outcome == "REQUEST_TIMED_OUT", outcome

    async def read(self, node=None, epoch=-1):
        """What a consumer gets from offset 0 on, or the error."""
        wanted = fetch.FetchPartition(0, epoch, 0, partition_max_bytes=1 << 20)
        request = fetch.FetchRequest(topics=[fetch.FetchTopic(TOPIC, partitions=[wanted])])
        answer = (await self.ask(node or self.state.leader, request, 12)).responses[0].partitions[0]
        if answer.error_code:
            return ErrorCode(answer.error_code).name
        return _keys(answer.records)

    async def read_committed(self):
        """The keys and values that a reader of committed data gets from offset 0 on."""
        pairs, offset = [], 0
        while True:
            request = committed_fetch(Place(TOPIC), offset, 1 << 20)
            answer = (await self.ask(self.state.leader, request, 12)).responses[0].partitions[0]
            assert not answer.error_code, ErrorCode(answer.error_code).name
            if not (found := list(batches.split(answer.records))):
                return pairs
            for _, kept in without_aborted(found, aborted_in(answer)):
                records = batches.read_records(kept)
                pairs += [(r.key.decode(), r.value and r.value.decode()) for r in records]
            offset = found[-1][0].end_offset

    async def latest_offset(self, node):
        wanted = [list_offsets.ListOffsetsPartition(0, -1, -1)]
        request = list_offsets.ListOffsetsRequest(
            -1, 0, [list_offsets.ListOffsetsTopic(TOPIC, wanted)]
        )
        answer = (await self.ask(node, request, 7)).topics[0].partitions[0]
        return ErrorCode(answer.error_code).name if answer.error_code else answer.offset

    async def ask(self, node, request, version):
        # A connection may have died with an earlier process, so each request gets its own.
        response = await Client(self.cluster, "client").call(node, request, version)
        if not response:
            raise TimeoutError(f"broker {node} did not answer")
        return response

    def stored(self, node):
        """The values in a replica's log."""
        return _keys(stored_bytes(self.machines[node].disk, self.log(node)))

    async def ends_with(self, *values):
        """End all faults, and see that every replica comes to hold just these."""
        self.heal()
        for machine in self.machines.values():
            machine.resume() if machine.is_running else machine.start()
        await self.settle()
        assert (read := await self.read()) == list(values), read
        for node in self.state.replicas:
            assert self.stored(node) == list(values), (node, self.stored(node))


class HeldCommit:
    """A commit on its way. The story decides when it applies, and what its broker hears."""

    def __init__(self, store, server, containing):
        self.is_held = False
        self._server = server
        self._reply = asyncio.get_running_loop().create_future()

        async def commit(guards, changes):
            if containing not in (changes[0].value or b""):
                return await type(store).commit(store, guards, changes)
            del store.commit
            self.is_held, self._commit = True, (guards, changes)
            return await self._reply

        store.commit = commit

    def apply(self):
        return self._server.commit(*self._commit)

    def reply(self, outcome):
        self._reply.set_result(outcome)


def _raise_failed_invariant(machine, error):
    if isinstance(error, AssertionError):
        raise error


def _keys(records):
    found = (batches.read_records(one) for _, one in batches.split(records))
    return [record.key.decode() for some in found for record in some]
