"""A queue whose consumers a story moves one request at a time, while the ledger judges them."""

from floodmark.cluster.controller.config_edits import ResourceType
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import alter_share_group_offsets as alter
from floodmark.protocol.messages import describe_share_group_offsets as describe
from floodmark.protocol.records import batches
from tests.simulation.clients import Client
from tests.simulation.queues.books import Rules, Verdict
from tests.simulation.queues.ledger import Ledger
from tests.simulation.queues.session import Appetite, Session
from tests.simulation.queues.worker import Membership
from tests.simulation.stories.driver import TOPIC, A, B, C, story
from tests.simulation.tables import Place
from tests.simulation.transactions import OFFSETS

GROUP = "packing"
JOBS = Place(TOPIC)
LETTERS = f"{TOPIC}.queue.dlq"
RULES = Rules()
LOCK_S = RULES.lock_ms / 1000
GAP, ACCEPT, RELEASE, REJECT, RENEW = Verdict


def queue_story(*fails_with, rules=RULES, settings=None, coordinators=(B, C, A), **options):
    """Turn `async def test_...(play, queue)` into a test. B coordinates the group."""

    def decorate(script):
        async def with_queue(play):
            await play.create_topic(OFFSETS.topic, [coordinators])
            await play.settle()
            await script(play, Queue(play, GROUP, rules))

        return story(*fails_with, settings=rules.settings() | (settings or {}), **options)(
            with_queue
        )

    return decorate


def seen(handouts):
    """Each one's key and delivery count."""
    return [(handout.record.key.decode(), handout.count) for handout in handouts]


class Queue:
    def __init__(self, play, group_id, rules=RULES):
        self.ledger = Ledger(play.cluster, play.checker, group_id, rules)
        self.ledger.is_healed = True
        self._play = play
        self._group_id = group_id

    @property
    def waiting(self):
        return self.ledger.waiting(JOBS)

    @property
    def letters(self):
        """The offsets of the jobs that have one."""
        return sorted({offset for _, offset in self.ledger.letters})

    async def put(self, *keys, value=b"job"):
        """In one batch."""
        records = [batches.Record(key.encode(), value, headers=[(b"trace", b"7")]) for key in keys]
        offset = await self._play.send(self._play.state.leader, batches.build(records))
        assert isinstance(offset, int), offset

    async def join(self, name):
        consumer = Consumer(self._play, self.ledger, name)
        await consumer.beat()
        return consumer

    async def configure(self, settings):
        await self._play.configure(settings, self._group_id, ResourceType.GROUP)
        await self._play.elapse(0.2)

    async def reset(self, offset):
        self.ledger.resets.add((JOBS, offset))
        partitions = [alter.AlterShareGroupOffsetsRequestPartition(0, offset)]
        topics = [alter.AlterShareGroupOffsetsRequestTopic(TOPIC, partitions)]
        response = await self._ask(alter.AlterShareGroupOffsetsRequest(self._group_id, topics), 0)
        assert not (response.error_code or response.responses[0].partitions[0].error_code), response

    async def describe(self):
        group = describe.DescribeShareGroupOffsetsRequestGroup(self._group_id, None)
        response = await self._ask(describe.DescribeShareGroupOffsetsRequest([group]), 1)
        return response.groups[0].topics[0].partitions[0]

    async def _ask(self, request, version):
        node = await Client(self._play.cluster, "operator").coordinator(self._group_id)
        return await self._play.ask(node, request, version)


class Consumer:
    """It asks the broker that the store names as the leader, unless it is given another."""

    def __init__(self, play, ledger, name):
        self._play = play
        self._name = name
        self._membership = Membership(play.cluster, ledger.group_id, name, [TOPIC])
        self._sessions = {n: Session(play.cluster, ledger, name, n) for n in play.machines}

    async def beat(self):
        while not (await self._membership.beat() and self._membership.assigned):
            await self._play.elapse(0.3)

    async def fetch(self, node=None, **appetite):
        session = self._sessions[node or self._play.state.leader]
        outcome = await session.fetch([JOBS], Appetite(**appetite))
        await self._play.elapse(0.1 if outcome.errors else 0)
        return outcome.handouts

    async def take(self, **appetite):
        """Fetch until something comes."""
        while not (handouts := await self.fetch(**appetite)):
            pass
        return handouts

    async def gets_nothing(self, seconds=2 * LOCK_S):
        """Whether so many seconds of fetches that succeed bring no job."""
        while seconds > 0:
            session = self._sessions[self._play.state.leader]
            outcome = await session.fetch([JOBS], Appetite(max_wait_ms=1000))
            if outcome.handouts:
                return False
            await self._play.elapse(0.1)
            seconds -= not outcome.errors
        return True

    async def tell(self, verdict, handouts, node=None):
        """Returns the name of the error."""
        session = self._sessions[node or self._play.state.leader]
        answers = await session.acknowledge([(handout, verdict) for handout in handouts])
        self._play.checker.inspect()
        return ErrorCode(answers[JOBS]).name

    async def finish(self, count):
        """Accept so many jobs, and return what it has seen."""
        taken = []
        while len(taken) < count:
            taken += (handouts := await self.take())
            assert await self.tell(ACCEPT, handouts) == "NONE"
        return seen(taken)

    async def close(self):
        for session in self._sessions.values():
            if session.is_open:
                await session.acknowledge([], closes=True)
        await self.leave()

    async def leave(self):
        await self._membership.leave()

    def die(self, *, silently=False):
        self._play.cluster.network.detach(self._name, silently=silently)
