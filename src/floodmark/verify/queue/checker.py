"""Judges what a share group did with the jobs in the log. It is pure.

A job is one that the final read found, at one offset. It must end accepted or dead-lettered, but
that is judged only once the cluster calls it finished. An acceptance of unknown outcome may have
taken effect or not.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence

from floodmark.verify.anomalies import Kind
from floodmark.verify.checker import Findings, Jobs, about_message, check
from floodmark.verify.history import History, Outcome
from floodmark.verify.queue.dead_letters import BARE, Letters
from floodmark.verify.queue.deliveries import Deliveries, Delivery, Fate

_NONE = -1
_GIVEN_UP = {
    Fate.ABANDONED: "abandoned",
    Fate.RELEASED: "released",
    Fate.REJECTED: "rejected",
    Fate.REFUSED: "accepted too late",
}


def check_queue(
    history: History,
    deliveries: Sequence[Deliveries],
    letters: Letters | None,
    start_offsets: Mapping[int, int],
) -> Findings:
    """`letters` is None if they could not be read. The group has finished with all that is below
    its `start_offsets`. The deliveries become the history's live reads."""
    for seen, delivered in zip(history.partitions, deliveries, strict=True):
        for delivery in delivered:
            # The members worked on after the final read, and may have got a late send.
            if seen.closed_at is None or delivery.offset < seen.closed_at:
                seen.live.add(delivery.offset, delivery.message)
    findings = check(history, is_read_in_order=False)
    findings.jobs = jobs = Jobs()
    for partition, delivered in enumerate(deliveries):
        judge = _PartitionCheck(history, partition, delivered, findings, jobs)
        judge.find_resurrected()
        if letters is None:
            judge.account({}, finished_below=0)
        else:
            judge.account(letters[partition], start_offsets.get(partition, 0))
    findings.anomalies.sort()
    return findings


class _PartitionCheck:
    def __init__(
        self,
        history: History,
        partition: int,
        deliveries: Deliveries,
        findings: Findings,
        jobs: Jobs,
    ) -> None:
        self._history = history
        self._partition = partition
        self._seen = history.partitions[partition]
        self._deliveries = deliveries
        self._findings = findings
        self._jobs = jobs
        # A message that was stored twice, or at an offset that the log has given up, is several
        # jobs. The log's check reports that, and this one follows the first copy.
        self._offsets = self._by_message("q")
        for offset, message in self._seen.final:
            if (name := self._seen.name_of(message)) and self._offsets[name[0]][name[1]] == _NONE:
                self._offsets[name[0]][name[1]] = offset
        #: Indexes of deliveries: the acceptance that was answered first, and the one that has the
        #: last word otherwise.
        self._accepted = self._by_message("i")
        self._last = self._by_message("i")
        for index, delivery in enumerate(deliveries):
            self._note(index, delivery)

    def _by_message(self, code: str) -> "list[array[int]]":
        return [array(code, [_NONE]) * len(sends) for sends in self._seen.sends]

    def _job_of(self, delivery: Delivery) -> tuple[int, int] | None:
        if name := self._seen.name_of(delivery.message):
            producer, sequence = name
            if self._offsets[producer][sequence] == _NONE and not self._seen.read_to_end:
                self._offsets[producer][sequence] = delivery.offset
            if self._offsets[producer][sequence] == delivery.offset:
                return name
        return None

    def _note(self, index: int, delivery: Delivery) -> None:
        self._jobs.deliveries += 1
        self._jobs.redeliveries += delivery.attempt > 1
        if (job := self._job_of(delivery)) is None:
            return
        producer, sequence = job
        accepted, last = self._accepted[producer][sequence], self._last[producer][sequence]
        if delivery.fate == Fate.ACCEPTED and (
            accepted == _NONE or delivery.settled < self._deliveries[accepted].settled
        ):
            self._accepted[producer][sequence] = index
        # Only a higher count shows that an acceptance of unknown outcome came to nothing.
        earlier = None if last == _NONE else self._deliveries[last]
        is_open = earlier and earlier.fate == Fate.UNKNOWN and delivery.attempt <= earlier.attempt
        if not is_open:
            self._last[producer][sequence] = index

    def find_resurrected(self) -> None:
        """A response that was on its way when the acceptance was answered proves nothing, unless
        it has a higher count. Nor does a higher count that came before the answer, since Kafka
        says yes to a late acceptance of a job that it has finished."""
        found: dict[tuple[int, int], str] = {}
        for delivery in self._deliveries:
            job = self._job_of(delivery)
            if job is None or (index := self._accepted[job[0]][job[1]]) == _NONE:
                continue
            accepted = self._deliveries[index]
            is_later = delivery.asked > accepted.settled or delivery.attempt > accepted.attempt
            if is_later and delivery.arrived > accepted.settled:
                detail = f"delivery {accepted.attempt} was accepted, and {delivery.attempt} came"
                found.setdefault(job, detail)
        for job, detail in sorted(found.items()):
            self._report(Kind.RESURRECTED, *job, detail)

    def account(self, letters: Mapping[int, int], finished_below: int) -> None:
        offsets: Iterable[int] = (delivery.offset for delivery in self._deliveries)
        first_handed_out = min(min(offsets, default=2**63), min(letters, default=2**63))
        jobs = self._jobs
        for offset, message in self._seen.final:
            if (job := self._seen.name_of(message)) is None or self._offsets[job[0]][
                job[1]
            ] != offset:
                continue
            producer, sequence = job
            if self._history.outcome(self._seen.sends[producer], sequence) != Outcome.ACKNOWLEDGED:
                continue
            index = self._last[producer][sequence]
            last = None if index == _NONE else self._deliveries[index]
            if self._accepted[producer][sequence] != _NONE:
                jobs.accepted += 1
            elif letters.get(offset) in (message, BARE):
                jobs.dead_lettered += 1
                jobs.bare_letters += letters[offset] == BARE
            elif offset >= finished_below:
                jobs.unfinished += 1
            elif last and last.fate == Fate.UNKNOWN:
                jobs.unconfirmed += 1
            elif offset < first_handed_out:
                self._report(Kind.SKIPPED, *job)
            else:
                how = "never delivered"
                if last:
                    how = f"{_GIVEN_UP[Fate(last.fate)]} at delivery {last.attempt}"
                letter = "its letter has other bytes" if offset in letters else "it has no letter"
                self._report(Kind.LOST, *job, f"{how}, and {letter}")

    def _report(self, kind: Kind, producer: int, sequence: int, detail: str = "") -> None:
        offset = self._offsets[producer][sequence]
        found = about_message(self._history, kind, self._partition, producer, sequence, offset)
        found.detail = detail
        self._findings.anomalies.add(found)
