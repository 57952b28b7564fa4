"""An application that takes jobs from a queue, with all the ways in which it can fail at one."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from tests.simulation.clients import RETRIABLE, Client
from tests.simulation.cluster import Cluster
from tests.simulation.history import Violation
from tests.simulation.queues.books import Acknowledgement, Handout, Verdict
from tests.simulation.queues.ledger import Ledger
from tests.simulation.queues.session import FRANZ_GO, JAVA, LIBRDKAFKA, Appetite, Session
from tests.simulation.tables import Place

HEARTBEAT_MS = 800

_JOIN, _LEAVE = 0, -1
_FENCES = (ErrorCode.FENCED_MEMBER_EPOCH, ErrorCode.UNKNOWN_MEMBER_ID, ErrorCode.GROUP_ID_NOT_FOUND)
#: What every worker makes of a job that is at fault. None is its own death.
_FLAWS = (None, Verdict.RELEASE, Verdict.REJECT, Verdict.REJECT, Verdict.GAP)
#: Each can cost as many workers as it has deliveries.
_FLAWED_MAX = 8


@dataclass
class Scene:
    """What the workers of a run share."""

    cluster: Cluster
    ledger: Ledger
    topics: Sequence[str]
    #: That a job is at fault, and that an attempt at a sound one fails.
    flaw_chance: float = 0.0
    failure_chance: float = 0.0
    #: That the jobs of one fetch take longer than their locks last.
    slow_chance: float = 0.0
    #: That a request goes astray, and that an acknowledgement which was granted is sent again.
    mishap_chance: float = 0.0
    #: Whether the workers take all that they can get, so that the run ends soon.
    is_hurried: bool = False
    _fates: dict[tuple[Place, int], Verdict | None] = field(default_factory=dict)
    _flawed: int = 0

    def attempt(self, handout: Handout) -> Verdict | None:
        random, job = self.cluster.random, (handout.place, handout.offset)
        if handout.record is None:
            return Verdict.GAP
        if job not in self._fates:
            is_flawed = self._flawed < _FLAWED_MAX and random.random() < self.flaw_chance
            self._flawed += is_flawed
            self._fates[job] = random.choice(_FLAWS) if is_flawed else Verdict.ACCEPT
        if self._fates[job] is Verdict.ACCEPT and random.random() < self.failure_chance:
            return Verdict.RELEASE
        return self._fates[job]


class Membership:
    """Heartbeats, which say what the member subscribes to until one has been answered."""

    def __init__(self, cluster: Cluster, group_id: str, name: str, topics: Sequence[str]) -> None:
        self.assigned: list[Place] = []
        self._cluster = cluster
        self._client = Client(cluster, name)
        self._ids = group_id, name
        self._topics = topics
        self._epoch = _JOIN
        self._coordinator: int | None = None
        self._is_heard = False

    async def beat(self) -> bool:
        """Whether it was answered with no error."""
        topics = None if self._is_heard else self._topics
        response = await self._send(
            ShareGroupHeartbeatRequest(*self._ids, self._epoch, None, topics)
        )
        error = ErrorCode(response.error_code) if response else ErrorCode.REQUEST_TIMED_OUT
        self._is_heard = not error
        if error in RETRIABLE:
            self._coordinator = None
        elif error in _FENCES:
            self._cluster.trace.note(self._client.name, f"is told {error.name}")
            self._epoch, self.assigned = _JOIN, []
        elif error:
            raise Violation(f"{self._client.name} is told {error.name}")
        else:
            self._epoch, names = response.member_epoch, self._cluster.image.topics_by_id
            if response.assignment:
                self.assigned = [
                    Place(names[topic.topic_id].name, index)
                    for topic in response.assignment.topic_partitions
                    for index in topic.partitions
                ]
        return not error

    async def leave(self) -> None:
        await self._send(ShareGroupHeartbeatRequest(*self._ids, _LEAVE))
        self._epoch, self._is_heard, self.assigned = _JOIN, False, []

    async def _send(self, request: ShareGroupHeartbeatRequest):
        if self._coordinator is None:
            self._coordinator = await self._client.coordinator(request.group_id)
        return await self._client.call(self._coordinator, request, 1)


class _Death(Exception):
    pass


class Worker:
    """It deals with each broker by itself, one request at a time, as real libraries do."""

    EVENTS = (
        "workers killed by a job",
        "workers that outstay their locks",
        "sessions closed with jobs in hand",
    )

    def __init__(self, scene: Scene, name: str) -> None:
        cluster, random = scene.cluster, scene.cluster.random
        self.name = name
        self._scene = scene
        self._random = random
        self._counts = cluster.trace.counts
        self._library = library = random.choice((JAVA, LIBRDKAFKA, FRANZ_GO))
        self._appetite = Appetite(
            max_records=random.choice((1, 3, 500)),
            is_strict=library.version > 1 and random.random() < 0.5,
            max_bytes=random.choice((200, 1 << 20, 1 << 20)),
        )
        #: Whether acknowledgements wait for the next fetch, and whether a slow job renews its lock.
        self._piggybacks = random.random() < 0.5
        self._renews = library.version > 1 and random.random() < 0.6
        self._membership = Membership(cluster, scene.ledger.group_id, name, scene.topics)
        self._sessions = [
            Session(cluster, scene.ledger, name, node, library) for node in cluster.machines
        ]
        self._leaders: dict[Place, int] = {}
        self._pending: dict[tuple[Place, int], Acknowledgement] = {}
        self._is_leaving = False

    def leave(self) -> None:
        self._is_leaving = True

    async def run(self) -> None:
        """Until it has left or died. To cancel this is to kill its process."""
        self._note(f"starts with {self._library.name}, {self._appetite}")
        try:
            async with asyncio.TaskGroup() as tasks:
                chores = [
                    tasks.create_task(c) for c in (self._keep_beating(), self._find_leaders())
                ]
                await asyncio.wait([tasks.create_task(self._work(s)) for s in self._sessions])
                for chore in chores:
                    chore.cancel()
            await self._membership.leave()
        except ExceptionGroup as failures:
            if not isinstance(failures.exceptions[0], _Death):
                raise failures.exceptions[0] from None
        finally:
            # If its machine goes with it, no broker hears of that, and its locks must run out.
            self._scene.cluster.network.detach(self.name, silently=self._random.random() < 0.3)

    async def _keep_beating(self) -> None:
        while True:
            is_settled = await self._membership.beat() and self._membership.assigned
            await asyncio.sleep(HEARTBEAT_MS / 1000 if is_settled else 0.3)

    async def _find_leaders(self) -> None:
        client = Client(self._scene.cluster, self.name)
        while True:
            for place in self._membership.assigned:
                if place not in self._leaders:
                    self._leaders[place] = await client.leader(*place)
            await asyncio.sleep(0.2)

    async def _work(self, session: Session) -> None:
        held: list[Handout] = []
        while not self._is_leaving:
            session.mishap_chance = self._scene.mishap_chance
            await self._handle(session, held)
            if not self._piggybacks:
                await self._acknowledge(session)
            places = [p for p in self._membership.assigned if self._leaders.get(p) == session.node]
            if places or session.places:
                held = await self._fetch(session, places)
            else:
                held = []
                await asyncio.sleep(0.2)
        if session.is_open:
            self._counts["sessions closed with jobs in hand"] += bool(held)
            await session.acknowledge(self._take_pending(session), closes=True)

    async def _fetch(self, session: Session, places: list[Place]) -> list[Handout]:
        sent = self._take_pending(session)
        appetite = Appetite() if self._scene.is_hurried else self._appetite
        outcome = await session.fetch(places, appetite, sent)
        self._follow_up(sent, outcome.answers, may_retry=self._library is FRANZ_GO)
        for place in outcome.errors:
            self._leaders.pop(place, None)
        return outcome.handouts

    async def _acknowledge(self, session: Session) -> None:
        if sent := self._take_pending(session):
            answers = await session.acknowledge(sent)
            self._follow_up(sent, answers, may_retry=self._library.retries)

    async def _handle(self, session: Session, handouts: list[Handout]) -> None:
        if handouts and self._random.random() < self._scene.slow_chance:
            await self._dawdle(session, handouts)
        for handout in handouts:
            if (verdict := self._scene.attempt(handout)) is None:
                self._counts["workers killed by a job"] += 1
                self._note(f"dies of {handout}")
                raise _Death
            self._pending[handout.place, handout.offset] = handout, verdict
        if handouts:
            await asyncio.sleep(0.2 * self._random.random())

    async def _dawdle(self, session: Session, handouts: list[Handout]) -> None:
        self._note("is slow")
        self._counts["workers that outstay their locks"] += not self._renews
        for _ in range(self._random.randint(2, 4)):
            await asyncio.sleep(0.6 * self._scene.ledger.rules.lock_ms / 1000)
            renewals = [(h, Verdict.RENEW) for h in handouts if session.may_acknowledge(h)]
            if not (self._renews and renewals):
                continue
            if self._library.renews_in_fetches and self._piggybacks:
                await session.fetch(session.places, self._appetite, renewals)
            else:
                await session.acknowledge(renewals)

    def _take_pending(self, session: Session) -> list[Acknowledgement]:
        """What is for this broker. The library fails those that it sees no use in sending."""
        keys = [
            (place, offset)
            for (place, offset), (handout, _) in self._pending.items()
            if self._leaders.get(place, handout.session[0]) == session.node
        ]
        return [each for each in map(self._pending.pop, keys) if session.may_acknowledge(each[0])]

    def _follow_up(
        self, sent: list[Acknowledgement], answers: dict[Place, ErrorCode], *, may_retry: bool
    ) -> None:
        repeats = bool(sent) and self._random.random() < self._scene.mishap_chance
        for handout, verdict in sent:
            answer = answers[handout.place]
            if answer is ErrorCode.NOT_LEADER_OR_FOLLOWER:
                self._leaders.pop(handout.place, None)
            elif (may_retry and answer in RETRIABLE) or (repeats and not answer):
                self._pending.setdefault((handout.place, handout.offset), (handout, verdict))

    def _note(self, text: str) -> None:
        self._scene.cluster.trace.note(self.name, text)
