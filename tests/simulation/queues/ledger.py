"""What must hold for a queue, judged by what its consumers see and by what brokers commit.

The jobs, the dead letters and the delivery state all come from the checker's histories. So a job
that is lost shows in the very commit that loses it, whether or not a crash follows.
"""

import collections
from collections.abc import Iterable, Sequence

from floodmark.coordinator.group.share.state import (
    SHARE_STATE,
    RecordState,
    ShareState,
    StateBatch,
)
from floodmark.coordinator.runtime.records import CoordinatorRecord
from floodmark.partition.partition import Partition
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records.batches import Record
from floodmark.protocol.schema import NO_UUID
from tests.simulation.cluster import Cluster
from tests.simulation.groups.ownership import now_s
from tests.simulation.history import Violation
from tests.simulation.invariants import Checker
from tests.simulation.queues.books import Acknowledgement, Book, Handout, Rules, Verdict
from tests.simulation.tables import Place
from tests.simulation.transactions import OFFSETS

#: Beyond a lock and a back-off, time enough for every retry within a healed cluster.
_STARVED_S = 12.0


class Ledger:
    EVENTS = (
        "jobs accepted",
        "jobs delivered again",
        "jobs dead-lettered at the limit",
        "jobs dead-lettered on rejection",
        "locks renewed",
        "acknowledgements refused",
        "aborted records and markers passed over by a queue",
        "queues with all their locks taken",
        "delivery states taken over",
        "queues reset",
        "queues deleted",
    )

    def __init__(self, cluster: Cluster, checker: Checker, group_id: str, rules: Rules) -> None:
        self.group_id = group_id
        self.rules = rules
        #: Each job that has a committed letter, in order, as often as it has one.
        self.letters: list[tuple[Place, int]] = []
        #: What an operator has asked for. An offset of None stands for a deletion.
        self.resets: set[tuple[Place, int | None]] = set()
        #: Set it once no fault can excuse a job that waits.
        self.is_healed = False
        self._cluster = cluster
        self._checker = checker
        self._counts = cluster.trace.counts
        self._books: dict[Place, Book] = {}
        self._writers: dict[Place, bytes] = {}
        #: A letter may land after a reset, so these outlast the books.
        self._archived: set[tuple[Place, int]] = set()
        self._batches_read: collections.Counter[PartitionId] = collections.Counter()
        cluster.on_commit.append(self._read_commits)

    def book(self, place: Place) -> Book:
        if place not in self._books:
            self._open_book(place, 0, opened_s=-1)
        return self._books[place]

    def waiting(self, place: Place) -> list[int]:
        """The offsets that the queue has yet to finish."""
        book = self.book(place)
        fresh = range(book.end_offset, book.history.last_stable_offset)
        return [*book.unfinished, *(offset for offset in fresh if self._is_owed(book, offset))]

    # What consumers see.

    def note_response(self, handouts: Sequence[Handout], asked_s: float) -> None:
        self._checker.raise_deferred()
        for handout in handouts:
            book = self.book(handout.place)
            book.idle_since_s = None
            record = book.record_at(handout.offset)
            if record is None:
                raise Violation(f"{handout} is of no committed record")
            if handout.record != record and (handout.record or self._is_owed(book, handout.offset)):
                raise Violation(f"{handout} comes without its record")
            if handout.count > self.rules.delivery_limit:
                raise Violation(f"{handout} is past the limit")
            if handout.count == self.rules.delivery_limit and len(handouts) > 1:
                raise Violation(f"{handout} is its last, and a neighbour could spoil it")
            if book.opened_s < asked_s:
                self._check_handout(book, handout, asked_s)

    def note_nothing(self, place: Place, *, is_error: bool) -> None:
        """A fetch has brought no job from there."""
        book, rules = self.book(place), self.rules
        waiting = self.is_healed and not is_error and self.waiting(place)
        if not waiting or not self._cluster.is_converged():
            book.idle_since_s = None
        elif book.idle_since_s is None:
            book.idle_since_s = now_s()
        elif now_s() - book.idle_since_s > (
            rules.lock_ms / 1000 + rules.backoff_s(rules.delivery_limit) + _STARVED_S
        ):
            raise Violation(f"{place} at {waiting[0]} is unfinished, and is offered to nobody")

    def note_sent(self, acknowledgements: Iterable[Acknowledgement]) -> None:
        for handout, verdict in acknowledgements:
            self.book(handout.place).jobs[handout.offset].verdicts[verdict] += 1

    def note_answer(
        self, acknowledgements: Iterable[Acknowledgement], sent_s: float, error: ErrorCode
    ) -> None:
        """To report a gap where all is finished is no fault, as the offset may have had no job."""
        self._checker.raise_deferred()
        for handout, verdict in acknowledgements:
            book = self.book(handout.place)
            if book.opened_s >= sent_s or not self._is_owed(book, handout.offset):
                continue
            if error is ErrorCode.INVALID_RECORD_STATE:
                self._counts["acknowledgements refused"] += 1
                book.jobs[handout.offset].verdicts[verdict] -= 1
                if book.is_finished(handout.offset):
                    self._check_finished(book, handout.offset)
            elif not error and verdict is Verdict.RENEW:
                self._counts["locks renewed"] += 1
                book.idle_since_s = None
            elif not error and not (verdict is Verdict.GAP and book.is_finished(handout.offset)):
                self._check_granted(book, handout, verdict, sent_s)

    def _check_handout(self, book: Book, handout: Handout, asked_s: float) -> None:
        job = book.jobs[handout.offset]
        if job.accepted_s is not None and job.accepted_s < asked_s:
            raise Violation(f"{handout} comes after its acceptance was answered")
        if handout.count in job.handouts:
            raise Violation(f"{handout} has been made before")
        if handout.count > job.count:
            raise Violation(f"{handout} is made before it is committed")
        for count, earlier in job.handouts.items():
            waited_s = handout.received_s - earlier.held_until_s
            if count < handout.count and waited_s < self.rules.backoff_s(count) - 0.002:
                raise Violation(f"{handout} has backed off for only {waited_s:.3f} s")
        job.handouts[handout.count] = handout
        self._counts["jobs delivered again"] += handout.count > 1

    def _check_granted(self, book: Book, handout: Handout, verdict: Verdict, sent_s: float) -> None:
        """An acknowledgement names no delivery, so it may count for a later one to its member."""
        job, run = book.jobs[handout.offset], book.unfinished.get(handout.offset)
        latest = job.handouts.get(job.count)
        if latest and latest.received_s <= sent_s:
            if latest.member != handout.member:
                raise Violation(f"{handout} is acknowledged, though {latest.member} has the job")
            if latest.is_settled:
                raise Violation(f"{handout} is acknowledged twice")
            latest.is_settled, latest.held_until_s = True, sent_s
        if verdict is Verdict.ACCEPT:
            is_committed = book.is_finished(handout.offset) and not job.has_letter
            job.accepted_s = now_s()
            self._counts["jobs accepted"] += 1
        elif verdict is Verdict.RELEASE:
            is_held = run is not None and run.state == RecordState.ACQUIRED
            is_committed = not (is_held and latest and latest.received_s <= sent_s)
        else:
            is_committed = (book.place, handout.offset) in self._archived
        if not is_committed:
            raise Violation(f"{handout}: its {verdict.name} is answered before it is committed")

    # What brokers commit.

    def _read_commits(self, leader: Partition) -> None:
        is_letters = leader.settings.errors_deadletterqueue_group_enable
        if not is_letters and leader.topic_name != OFFSETS.topic:
            return
        written = self._checker.history(leader.partition_id).written
        fresh = written[self._batches_read[leader.partition_id] :]
        self._batches_read[leader.partition_id] = len(written)
        with self._checker.deferring():
            for record in (record for batch in fresh for record in batch.records):
                if is_letters:
                    self._check_letter(record)
                elif found := self.state_in(record):
                    self._note_state(*found)

    def state_in(self, record: Record) -> tuple[Place, ShareState | None] | None:
        """What a record of the groups' topic says about this queue."""
        stored = CoordinatorRecord(record.key or b"", record.value)
        if not SHARE_STATE.matches(stored):
            return None
        key, state = SHARE_STATE.decode(stored)
        if key.group_id != self.group_id:
            return None
        return Place(self._cluster.image.topics_by_id[key.topic_id].name, key.partition), state

    def _note_state(self, place: Place, state: ShareState | None) -> None:
        self._cluster.trace.note("queue", f"{place}: {_describe(state)}")
        if state is None or state.writer_id == NO_UUID:
            offset = state.end_offset if state else None
            if (place, offset) in self.resets:
                self._counts["queues reset" if state else "queues deleted"] += 1
                self._open_book(place, offset or 0, now_s())
                return
        if state is None:
            raise Violation(f"the delivery state of {place} is deleted, and nobody asked for that")
        last_writer, self._writers[place] = self._writers.get(place), state.writer_id
        self._counts["delivery states taken over"] += last_writer not in (None, state.writer_id)
        self._counts["queues with all their locks taken"] += (
            state.unfinished == self.rules.locks_max
        )
        self._advance(self.book(place), state)

    def _advance(self, book: Book, state: ShareState) -> None:
        if state.end_offset < book.end_offset:
            raise Violation(
                f"{book.place} goes back from offset {book.end_offset} to {state.end_offset}"
            )
        if state.end_offset > book.history.last_stable_offset:
            raise Violation(
                f"{book.place} passes offset {state.end_offset - 1} before it is stable"
            )
        unfinished = {
            offset: run
            for run in state.batches
            for offset in range(run.first_offset, run.last_offset + 1)
        }
        # An acceptance that times out is undone, when other jobs may have taken its room.
        held = sum(not book.jobs[offset].verdicts[Verdict.ACCEPT] for offset in unfinished)
        if held > self.rules.locks_max:
            raise Violation(f"{book.place} has {held} unfinished jobs, which is past its bound")
        for offset, run in unfinished.items():
            if book.unfinished.get(offset) != run:
                self._check_unfinished(book, offset, run)
        for offset in (*book.unfinished, *range(book.end_offset, state.end_offset)):
            if offset not in unfinished:
                self._check_finished(book, offset)
        if (book.end_offset, book.unfinished) != (state.end_offset, unfinished):
            book.end_offset, book.unfinished, book.idle_since_s = state.end_offset, unfinished, None

    def _check_unfinished(self, book: Book, offset: int, run: StateBatch) -> None:
        job, before, name = book.jobs[offset], book.unfinished.get(offset), book.place
        is_in_doubt = job.verdicts[Verdict.ACCEPT] and job.accepted_s is None and not job.has_letter
        if book.is_finished(offset) and not is_in_doubt:
            raise Violation(f"{name} at {offset} was finished, and is unfinished again")
        if run.delivery_count < max(job.handouts, default=0):
            raise Violation(f"{name} at {offset} goes back to {run.delivery_count} deliveries")
        job.count = max(job.count, run.delivery_count)
        if run.state == RecordState.ARCHIVING:
            is_rejected = job.verdicts[Verdict.REJECT] or job.verdicts[Verdict.GAP]
            if not is_rejected and run.delivery_count < self.rules.delivery_limit:
                raise Violation(f"{name} at {offset} is given up, with deliveries to spare")
            self._archived.add((name, offset))
        elif before and before.state == RecordState.ARCHIVING:
            raise Violation(f"{name} at {offset} was given up, and is to be delivered again")

    def _check_finished(self, book: Book, offset: int) -> None:
        if not self._is_owed(book, offset):
            is_unseen = book.record_at(offset) is None
            self._counts["aborted records and markers passed over by a queue"] += is_unseen
        elif not (book.jobs[offset].has_letter or book.jobs[offset].verdicts[Verdict.ACCEPT]):
            raise Violation(f"{book.place} at {offset} is finished, with no acceptance or letter")

    def _check_letter(self, letter: Record) -> None:
        headers = {name.removeprefix(b"kafka_dlt-original-"): v for name, v in letter.headers}
        if headers[b"consumer-group"] != self.group_id.encode():
            return
        place = Place(headers[b"topic"].decode(), int.from_bytes(headers[b"partition"]))
        book, offset = self.book(place), int.from_bytes(headers[b"offset"])
        self._cluster.trace.note("queue", f"{place}: {offset} has a dead letter")
        if (place, offset) not in self._archived:
            raise Violation(f"{place} at {offset} has a letter before it is given up")
        record = book.record_at(offset)
        is_alike = record and (letter.key, letter.value) == (record.key, record.value)
        if not is_alike or any(header not in letter.headers for header in record.headers):
            raise Violation(f"{place} at {offset} has a letter with another record")
        self.letters.append((place, offset))
        if (run := book.unfinished.get(offset)) and run.state == RecordState.ARCHIVING:
            book.jobs[offset].has_letter = True
            is_spent = run.delivery_count == self.rules.delivery_limit
            self._counts[
                f"jobs dead-lettered {'at the limit' if is_spent else 'on rejection'}"
            ] += 1

    def _open_book(self, place: Place, offset: int, opened_s: float) -> None:
        history = self._checker.history(self._cluster.partition_id(*place))
        self._books[place] = Book(place, history, opened_s, offset)

    def _is_owed(self, book: Book, offset: int) -> bool:
        """Whether there is a job, which neither a deletion nor compaction may have removed."""
        record = book.record_at(offset)
        if record is None or offset < book.history.deleted_below:
            return False
        if not self._checker.is_compacted(self._cluster.partition_id(*book.place)):
            return True
        return record.value is not None and book.history.table[record.key].offset == offset


def _describe(state: ShareState | None) -> str:
    if state is None:
        return "the state is deleted"
    runs = "".join(
        f", {run.first_offset}-{run.last_offset} {RecordState(run.state).name} {run.delivery_count}"
        for run in state.batches
    )
    return f"write {state.sequence} of {state.writer_id.hex()[:4]} ends at {state.end_offset}{runs}"
