"""Judges a history. It is pure, and reports only what no correct cluster could have done.

A message of unknown outcome may be present or absent, and may arrive after later ones. Absence
proves nothing in a partition that was not read to its end.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from floodmark.verify.anomalies import Anomalies, Anomaly, Kind
from floodmark.verify.history import (
    FOREIGN,
    NO_OFFSET,
    NO_TRANSACTION,
    CommitEvent,
    History,
    Outcome,
    Reads,
    identity,
    producer_and_sequence,
)

Verdict = Literal["pass", "fail", "inconclusive"]

_PAGE = 256
_EMPTY = -2


@dataclass
class Jobs:
    """What a share group made of the acknowledged messages."""

    accepted: int = 0
    #: Finished by the cluster after an acceptance whose answer did not come.
    unconfirmed: int = 0
    dead_lettered: int = 0
    #: Of those, how many have a letter without the record.
    bare_letters: int = 0
    unfinished: int = 0
    deliveries: int = 0
    redeliveries: int = 0
    by_consumer: list[int] = field(default_factory=list)


@dataclass
class Findings:
    outcomes: Counter[int] = field(default_factory=Counter)
    transactions: Counter[int] = field(default_factory=Counter)
    anomalies: Anomalies = field(default_factory=Anomalies)
    unknown_present: int = 0
    #: Acknowledged, and not found in a partition that was not read to its end.
    unchecked: int = 0
    unfinished_partitions: list[int] = field(default_factory=list)
    #: Only of a queue.
    jobs: Jobs | None = None

    @property
    def verdict(self) -> Verdict:
        if self.anomalies:
            return "fail"
        if self.unfinished_partitions or not self.outcomes[Outcome.ACKNOWLEDGED]:
            return "inconclusive"
        return "inconclusive" if self.jobs and self.jobs.unfinished else "pass"


def check(history: History, *, is_read_in_order: bool = True) -> Findings:
    """The members of a share group do not read in order, so none of them goes past a message."""
    findings = Findings(transactions=Counter(history.transactions))
    transactions = _Transactions(len(history.transactions))
    for partition in range(len(history.partitions)):
        _PartitionCheck(history, partition, findings, transactions).run(is_read_in_order)
    transactions.find_partial(findings.anomalies)
    findings.anomalies.sort()
    return findings


class _Transactions:
    """How much of each transaction the final read found, and certainly did not find."""

    def __init__(self, count: int) -> None:
        self._present = array("i", [0]) * count
        self._absent = array("i", [0]) * count
        self._times_s = array("f", [0]) * count

    def note(self, transaction: int, present: bool, at_s: float) -> None:
        (self._present if present else self._absent)[transaction] += 1
        self._times_s[transaction] = at_s

    def find_partial(self, anomalies: Anomalies) -> None:
        for number, (present, absent) in enumerate(zip(self._present, self._absent, strict=True)):
            if present and absent:
                at_s = self._times_s[number]
                anomalies.add(
                    Anomaly(
                        Kind.PARTIAL_TRANSACTIONS,
                        transactions=(number, number),
                        times_s=(at_s, at_s),
                        detail=f"{present} of its messages present, {absent} absent",
                    )
                )


class _ByOffset:
    """The first message claimed for each offset. In pages, since offsets may be far apart."""

    def __init__(self, claims: Iterable[tuple[int, int]] = ()) -> None:
        self._pages: dict[int, array[int]] = {}
        for offset, message in claims:
            self.claim(offset, message)

    def __contains__(self, offset: int) -> bool:
        page = self._pages.get(offset // _PAGE)
        return page is not None and page[offset % _PAGE] != _EMPTY

    def __iter__(self) -> Iterator[tuple[int, int]]:
        for number in sorted(self._pages):
            for offset, message in enumerate(self._pages[number], number * _PAGE):
                if message != _EMPTY:
                    yield offset, message

    def __getitem__(self, offset: int) -> int:
        return self._pages[offset // _PAGE][offset % _PAGE]

    def claim(self, offset: int, message: int) -> int:
        """Returns the message that holds the offset."""
        number, index = divmod(offset, _PAGE)
        if number not in self._pages:
            self._pages[number] = array("i", [_EMPTY]) * _PAGE
        page = self._pages[number]
        if page[index] == _EMPTY:
            page[index] = message
        return page[index]


class _PartitionCheck:
    def __init__(
        self, history: History, partition: int, findings: Findings, transactions: _Transactions
    ) -> None:
        self._history = history
        self._partition = partition
        self._seen = history.partitions[partition]
        self._findings = findings
        self._transactions = transactions
        self._stored_at = self._first_offsets(self._seen.final)
        self._read_live_at = self._first_offsets(self._seen.live)

    def run(self, is_read_in_order: bool) -> None:
        for producer in range(len(self._seen.sends)):
            self._check_sends(producer)
        self._check_log(is_read_in_order)
        self._check_offsets()
        if self._seen.read_to_end:
            self._check_live_copies()
            self._check_acknowledged_offsets()
        else:
            self._findings.unfinished_partitions.append(self._partition)
        self._check_commits()

    def _sent(self, reads: Reads) -> Iterator[tuple[int, int, int]]:
        """The offset, producer and sequence number of each read of a message that was sent."""
        for offset, message in reads:
            if name := self._seen.name_of(message):
                yield offset, *name

    def _first_offsets(self, reads: Reads) -> "list[array[int]]":
        found = [array("q", [NO_OFFSET]) * len(sends) for sends in self._seen.sends]
        for offset, producer, sequence in self._sent(reads):
            if found[producer][sequence] == NO_OFFSET:
                found[producer][sequence] = offset
        return found

    def _check_sends(self, producer: int) -> None:
        sends, findings, ended = self._seen.sends[producer], self._findings, self._seen.read_to_end
        for sequence, stored_at in enumerate(self._stored_at[producer]):
            outcome = self._history.outcome(sends, sequence)
            findings.outcomes[outcome] += 1
            live_at = self._read_live_at[producer][sequence]
            stored, read_live = stored_at != NO_OFFSET, live_at != NO_OFFSET
            if outcome == Outcome.ACKNOWLEDGED:
                if not stored and ended:
                    detail = "the live consumer had read it" if read_live else ""
                    self._report(Kind.LOST, producer, sequence, sends.offsets[sequence], detail)
                findings.unchecked += not stored and not ended
            elif outcome == Outcome.UNKNOWN:
                findings.unknown_present += stored
                if read_live and not stored and ended:
                    self._report(Kind.VANISHED, producer, sequence, live_at)
            elif stored or read_live:
                kind = Kind.FAILED_READ if outcome == Outcome.FAILED else Kind.ABORTED_READ
                detail = "" if stored else "only by the live consumer"
                self._report(kind, producer, sequence, stored_at if stored else live_at, detail)
            transaction = sends.transactions[sequence]
            if transaction != NO_TRANSACTION and (stored or ended):
                self._transactions.note(transaction, stored, sends.times_s[sequence])

    def _check_log(self, is_read_in_order: bool) -> None:
        """Duplicates and order in the final read, and what the live consumer missed of it."""
        read_live = _ByOffset(self._seen.live)
        live_end = max((offset for offset, _ in self._seen.live), default=NO_OFFSET)
        highest = [-1] * len(self._seen.sends)
        repeated = [bytearray(len(sends)) for sends in self._seen.sends]
        for offset, producer, sequence in self._sent(self._seen.final):
            first_at = self._stored_at[producer][sequence]
            if offset != first_at:
                if not repeated[producer][sequence]:
                    repeated[producer][sequence] = True
                    detail = f"first at offset {first_at}"
                    self._report(Kind.DUPLICATED, producer, sequence, offset, detail)
                continue
            outcome = self._history.outcome(self._seen.sends[producer], sequence)
            if sequence < highest[producer] and outcome == Outcome.ACKNOWLEDGED:
                detail = f"after message {highest[producer]}"
                self._report(Kind.REORDERED, producer, sequence, offset, detail)
            highest[producer] = max(highest[producer], sequence)
            missed = self._read_live_at[producer][sequence] == NO_OFFSET
            # Where the live consumer got another message, the offset is reported as conflicting.
            if is_read_in_order and missed and offset < live_end and offset not in read_live:
                self._report(Kind.SKIPPED, producer, sequence, offset)

    def _check_live_copies(self) -> None:
        """A message that the log has, which the live consumer got at an offset that it lacks."""
        known = _ByOffset(self._seen.final)
        for offset, producer, sequence in self._sent(self._seen.live):
            stored_at = self._stored_at[producer][sequence]
            if stored_at != NO_OFFSET and offset not in known:
                known.claim(offset, identity(producer, sequence))
                detail = f"the log has it only at offset {stored_at}"
                self._report(Kind.VANISHED, producer, sequence, offset, detail)

    def _claims(self) -> Iterator[tuple[int, int]]:
        yield from self._seen.final
        for producer, sends in enumerate(self._seen.sends):
            for sequence, offset in enumerate(sends.offsets):
                if offset != NO_OFFSET:
                    yield offset, identity(producer, sequence)
        yield from self._seen.live

    def _check_offsets(self) -> None:
        holders, rivals, corrupt = _ByOffset(), _ByOffset(), _ByOffset()
        for offset, message in self._claims():
            if not self._seen.name_of(message):
                corrupt.claim(offset, FOREIGN)
            elif holders.claim(offset, message) != message:
                rivals.claim(offset, message)
        for offset, _ in corrupt:
            self._add(Kind.CORRUPT, (offset, offset))
        for offset, rival in rivals:
            producer, sequence = producer_and_sequence(rival)
            at_s = self._seen.sends[producer].times_s[sequence]
            detail = f"{_named(rival)}, and {_named(holders[offset])}"
            self._add(Kind.CONFLICTING_OFFSETS, (offset, offset), at_s, detail)

    def _check_acknowledged_offsets(self) -> None:
        """A stored message whose acknowledgement named an offset at which the log has none."""
        stored = _ByOffset(self._seen.final)
        for producer, sends in enumerate(self._seen.sends):
            for sequence, offset in enumerate(sends.offsets):
                stored_at = self._stored_at[producer][sequence]
                # One that the live consumer got there is reported as vanished.
                was_read = offset == self._read_live_at[producer][sequence]
                if NO_OFFSET not in (offset, stored_at) and offset not in stored and not was_read:
                    detail = f"acknowledged there, but stored at offset {stored_at}"
                    self._report(Kind.CONFLICTING_OFFSETS, producer, sequence, offset, detail)

    def _check_commits(self) -> None:
        floor = NO_OFFSET
        may_arrive_late = set()
        for event, offset, at_s in self._seen.commits:
            if event == CommitEvent.UNKNOWN:
                may_arrive_late.add(offset)
            elif event == CommitEvent.ACKNOWLEDGED:
                floor = offset
            elif offset < floor:
                if offset not in may_arrive_late:
                    fell_to = "no position" if offset == NO_OFFSET else offset
                    detail = f"from {floor} to {fell_to}"
                    self._add(Kind.COMMITS_REWOUND, (max(offset, 0), floor), at_s, detail)
                floor = offset

    def _add(
        self, kind: Kind, offsets: tuple[int, int], at_s: float | None = None, detail: str = ""
    ) -> None:
        """For an anomaly that is no one message's."""
        times_s = None if at_s is None else (at_s, at_s)
        self._findings.anomalies.add(
            Anomaly(
                kind, partition=self._partition, offsets=offsets, times_s=times_s, detail=detail
            )
        )

    def _report(
        self, kind: Kind, producer: int, sequence: int, offset: int, detail: str = ""
    ) -> None:
        found = about_message(self._history, kind, self._partition, producer, sequence, offset)
        found.detail = detail
        self._findings.anomalies.add(found)


def about_message(
    history: History, kind: Kind, partition: int, producer: int, sequence: int, offset: int
) -> Anomaly:
    at_s = history.partitions[partition].sends[producer].times_s[sequence]
    return Anomaly(
        kind,
        partition=partition,
        producer=producer,
        sequences=(sequence, sequence),
        offsets=None if offset == NO_OFFSET else (offset, offset),
        times_s=(at_s, at_s),
    )


def _named(message: int) -> str:
    producer, sequence = producer_and_sequence(message)
    return f"message {sequence} of producer {producer}"
