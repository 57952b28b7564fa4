"""The part of a share consumer's library that talks to one partition leader.

It tells the ledger what it sends, and what it is given and told.
"""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import share_acknowledge, share_fetch
from floodmark.protocol.records import batches
from floodmark.protocol.schema import Request
from tests.simulation.clients import RETRIABLE, Client
from tests.simulation.cluster import Cluster
from tests.simulation.groups.ownership import now_s
from tests.simulation.history import Violation
from tests.simulation.queues.books import Acknowledgement, Handout, Verdict
from tests.simulation.queues.ledger import Ledger
from tests.simulation.tables import Place

_OPEN, _CLOSE = 0, -1
_SESSION_ERRORS = (ErrorCode.SHARE_SESSION_NOT_FOUND, ErrorCode.INVALID_SHARE_SESSION_EPOCH)
#: Any other error of a partition comes out of Java's `poll` as an exception.
_PASSING_ERRORS = (
    ErrorCode.NOT_LEADER_OR_FOLLOWER,
    ErrorCode.REPLICA_NOT_AVAILABLE,
    ErrorCode.KAFKA_STORAGE_ERROR,
    ErrorCode.FENCED_LEADER_EPOCH,
    ErrorCode.UNKNOWN_LEADER_EPOCH,
    ErrorCode.OFFSET_NOT_AVAILABLE,
    ErrorCode.UNKNOWN_TOPIC_OR_PARTITION,
    ErrorCode.UNKNOWN_TOPIC_ID,
    ErrorCode.UNKNOWN_SERVER_ERROR,
)


class Library(NamedTuple):
    """Where real libraries differ, unwise choices included."""

    name: str
    #: Version 2 brings renewals, and the mode in which `max_records` is a strict limit.
    version: int = 2
    #: Whether one batch of acknowledgements may have a type for each offset.
    mixes_types: bool = False
    renews_in_fetches: bool = False
    #: Whether it sends acknowledgements again after a retriable error.
    retries: bool = False
    #: Whether it sends an unanswered ShareAcknowledge again, in the same epoch.
    repeats_requests: bool = False
    #: Whether it acknowledges what it got in an earlier session, and from an earlier leader.
    outlives_sessions: bool = False
    outlives_leaders: bool = False


JAVA = Library(
    "Java", mixes_types=True, renews_in_fetches=True, retries=True, outlives_sessions=True
)
LIBRDKAFKA = Library("librdkafka", version=1, outlives_sessions=True, outlives_leaders=True)
FRANZ_GO = Library("franz-go", retries=True, repeats_requests=True)


class Appetite(NamedTuple):
    max_records: int = 500
    is_strict: bool = False
    max_bytes: int = 1 << 20
    max_wait_ms: int = 500


class Outcome(NamedTuple):
    handouts: list[Handout]
    #: Of each partition that was fetched from in vain.
    errors: dict[Place, ErrorCode]
    #: For each partition that had acknowledgements.
    answers: dict[Place, ErrorCode]


class Session:
    EVENTS = ("share requests that arrive late", "share sessions lost")

    def __init__(
        self, cluster: Cluster, ledger: Ledger, member: str, node: int, library: Library = JAVA
    ) -> None:
        self.node = node
        self.places: list[Place] = []
        #: That an answer is lost, or that a request times out and arrives later.
        self.mishap_chance = 0.0
        self._cluster = cluster
        self._ledger = ledger
        self._member = member
        self._library = library
        self._client = Client(cluster, member)
        self._epoch = _OPEN
        self._serial = 0

    @property
    def is_open(self) -> bool:
        return self._epoch != _OPEN

    def may_acknowledge(self, handout: Handout) -> bool:
        node, serial = handout.session
        if node != self.node:
            return self.is_open and self._library.outlives_leaders
        return self.is_open and (serial == self._serial or self._library.outlives_sessions)

    async def fetch(
        self, places: Collection[Place], appetite: Appetite, sent: Sequence[Acknowledgement] = ()
    ) -> Outcome:
        """One that renews a lock fetches nothing."""
        is_renewal = any(verdict is Verdict.RENEW for _, verdict in sent)
        named = [*(p for p in places if p not in self.places), *_places_of(sent)]
        topics = [
            share_fetch.FetchTopic(topic_id, [share_fetch.FetchPartition(*each) for each in found])
            for topic_id, found in self._by_topic(share_fetch, named, sent).items()
        ]
        kept = list(dict.fromkeys((*places, *named)))
        dropped = self._by_topic(share_fetch, (p for p in self.places if p not in kept), ())
        request = share_fetch.ShareFetchRequest(
            self._ledger.group_id,
            self._member,
            self._epoch,
            max_bytes=0,
            share_acquire_mode=int(appetite.is_strict),
            is_renew_ack=is_renewal,
            topics=topics,
            forgotten_topics_data=[
                share_fetch.ForgottenTopic(topic_id, [index for index, _ in found])
                for topic_id, found in dropped.items()
            ],
        )
        if not is_renewal:
            request.max_wait_ms, request.max_bytes = appetite.max_wait_ms, appetite.max_bytes
            request.max_records = request.batch_size = appetite.max_records
            request.min_bytes = 1
        self.places, asked_s = kept, now_s()
        error, found = await self._exchange(request, sent)
        outcome = Outcome([], dict.fromkeys(places, error) if error else {}, {})
        for place, data in found.items():
            if data.error_code:
                outcome.errors[place] = self._expect(data.error_code, _PASSING_ERRORS)
            outcome.handouts.extend(self._unpack(place, data, asked_s))
        codes = {place: data.acknowledge_error_code for place, data in found.items()}
        outcome.answers.update(self._settle(sent, asked_s, error, codes))
        self._report(outcome, () if is_renewal else places, asked_s)
        return outcome

    async def acknowledge(
        self, sent: Sequence[Acknowledgement], *, closes: bool = False
    ) -> dict[Place, ErrorCode]:
        topics = [
            share_acknowledge.AcknowledgeTopic(
                topic_id, [share_acknowledge.AcknowledgePartition(*each) for each in found]
            )
            for topic_id, found in self._by_topic(share_acknowledge, _places_of(sent), sent).items()
        ]
        request = share_acknowledge.ShareAcknowledgeRequest(
            self._ledger.group_id,
            self._member,
            _CLOSE if closes else self._epoch,
            any(verdict is Verdict.RENEW for _, verdict in sent),
            topics,
        )
        sent_s = now_s()
        error, found = await self._exchange(request, sent)
        if error is ErrorCode.REQUEST_TIMED_OUT and self._library.repeats_requests:
            error, found = await self._exchange(request, sent)
        if closes:
            self._note("closes its session")
            self._reset()
        codes = {place: data.error_code for place, data in found.items()}
        return self._settle(sent, sent_s, error, codes)

    async def _exchange(
        self, request: Request, sent: Sequence[Acknowledgement]
    ) -> tuple[ErrorCode, dict[Place, Any]]:
        """The error of the whole request, and the answer for each partition."""
        random, counts = self._cluster.random, self._cluster.trace.counts
        version = self._library.version
        self._ledger.note_sent(sent)
        for place in _places_of(sent):
            runs = _runs(sent, place, mixes_types=False)
            verdicts = (f"{Verdict(kind).name} {first}-{last}" for first, last, (kind,) in runs)
            self._note(f"sends for {place}: {', '.join(verdicts)}")
        response = None
        is_lost = self.mishap_chance and random.random() < self.mishap_chance
        delay_s = random.choice((0.0, 0.3, 1.5)) if is_lost else 0.0
        if is_lost and self._client.abandon(self.node, request, version, delay_s):
            counts["share requests that arrive late"] += bool(delay_s)
        else:
            response = await self._client.call(self.node, request, version)
        if not response or response.error_code:
            counts["share sessions lost"] += self.is_open
            self._reset()
            if not response:
                return ErrorCode.REQUEST_TIMED_OUT, {}
            return self._expect(response.error_code, _SESSION_ERRORS), {}
        if self._epoch == request.share_session_epoch:
            self._epoch += 1
        topics = self._cluster.image.topics_by_id
        return ErrorCode.NONE, {
            Place(topics[topic.topic_id].name, data.partition_index): data
            for topic in response.responses
            for data in topic.partitions
        }

    def _settle(
        self,
        sent: Sequence[Acknowledgement],
        sent_s: float,
        error: ErrorCode,
        codes: dict[Place, int],
    ) -> dict[Place, ErrorCode]:
        answers = {}
        for place in _places_of(sent):
            if not error and place not in codes:
                raise Violation(f"{self._member} gets no answer for what it sent for {place}")
            expected = (ErrorCode.INVALID_RECORD_STATE, *RETRIABLE, *_PASSING_ERRORS)
            answer = answers[place] = error or self._expect(codes[place], expected)
            self._note(f"is told {answer.name} for {place}")
            self._ledger.note_answer((a for a in sent if a[0].place == place), sent_s, answer)
        return answers

    def _unpack(self, place: Place, data: Any, asked_s: float) -> list[Handout]:
        """Like real libraries, it knows nothing of aborted transactions."""
        records = {
            record.offset: record
            for header, batch in batches.split(data.records)
            if not header.attributes & batches.CONTROL
            for record in batches.read_records(batch)
        }
        session, handouts = (self.node, self._serial), []
        for run in data.acquired_records:
            first, last, count = run.first_offset, run.last_offset, run.delivery_count
            self._note(f"gets delivery {count} of {place} at {first}-{last}")
            handouts += (
                Handout(self._member, place, at, count, records.get(at), session, asked_s, now_s())
                for at in range(first, last + 1)
            )
        return handouts

    def _report(self, outcome: Outcome, asked: Iterable[Place], asked_s: float) -> None:
        self._ledger.note_response(outcome.handouts, asked_s)
        for place in () if outcome.handouts else asked:
            self._ledger.note_nothing(place, is_error=place in outcome.errors)

    def _by_topic(
        self, messages: Any, places: Iterable[Place], sent: Sequence[Acknowledgement]
    ) -> dict[bytes, list[tuple[int, list[Any]]]]:
        """Each partition's index and batches of acknowledgements, in the classes of `messages`."""
        topics: dict[bytes, list[tuple[int, list[Any]]]] = {}
        for place in dict.fromkeys(places):
            found = _runs(sent, place, mixes_types=self._library.mixes_types)
            runs = [messages.AcknowledgementBatch(*run) for run in found]
            topic_id = self._cluster.partition_id(*place).topic_id
            topics.setdefault(topic_id, []).append((place.partition, runs))
        return topics

    def _expect(self, code: int, expected: Collection[ErrorCode]) -> ErrorCode:
        error = ErrorCode(code)
        if error and error not in expected:
            raise Violation(f"{self._member} kept to the protocol, and got {error.name}")
        return error

    def _reset(self) -> None:
        self._epoch, self.places = _OPEN, []
        self._serial += 1

    def _note(self, text: str) -> None:
        self._cluster.trace.note(self._member, text)


def _places_of(sent: Iterable[Acknowledgement]) -> list[Place]:
    return list(dict.fromkeys(handout.place for handout, _ in sent))


def _runs(
    sent: Iterable[Acknowledgement], place: Place, *, mixes_types: bool
) -> Iterator[tuple[int, int, list[int]]]:
    """The first and last offsets of each run of neighbours, and its type, or one for each."""
    verdicts = sorted((h.offset, int(verdict)) for h, verdict in sent if h.place == place)
    labelled = (
        ((offset - index, mixes_types or kind), offset, kind)
        for index, (offset, kind) in enumerate(verdicts)
    )
    for _, run in itertools.groupby(labelled, operator.itemgetter(0)):
        _, offsets, types = zip(*run, strict=True)
        yield offsets[0], offsets[-1], list(types if len(set(types)) > 1 else types[:1])
