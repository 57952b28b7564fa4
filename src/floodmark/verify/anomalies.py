"""The kinds of anomaly. All are counted, and neighbours are kept together as one range."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

N = TypeVar("N", int, float)

RANGES_PER_KIND_MAX = 2000


class Kind(StrEnum):
    LOST = "lost"
    DUPLICATED = "duplicated"
    REORDERED = "reordered"
    ABORTED_READ = "aborted_read"
    FAILED_READ = "failed_read"
    PARTIAL_TRANSACTIONS = "partial_transactions"
    CONFLICTING_OFFSETS = "conflicting_offsets"
    VANISHED = "vanished"
    SKIPPED = "skipped"
    CORRUPT = "corrupt"
    COMMITS_REWOUND = "commits_rewound"
    RESURRECTED = "resurrected"

    @property
    def label(self) -> str:
        return self.replace("_", " ")

    def is_checked(self, *, transactions: bool, queue: bool) -> bool:
        if self in (Kind.ABORTED_READ, Kind.PARTIAL_TRANSACTIONS):
            return transactions
        return self is not (Kind.COMMITS_REWOUND if queue else Kind.RESURRECTED)


MEANINGS = {
    Kind.LOST: "Acknowledged, but absent from the final read.",
    Kind.DUPLICATED: "In the final read at more than one offset.",
    Kind.REORDERED: "Acknowledged, but stored after a message that its producer sent later.",
    Kind.ABORTED_READ: "Read, though its transaction was never committed.",
    Kind.FAILED_READ: "Read, though the cluster refused it.",
    Kind.PARTIAL_TRANSACTIONS: "The final read has some of a transaction's messages, but not all.",
    Kind.CONFLICTING_OFFSETS: "Acknowledgements or reads disagree on what an offset holds.",
    Kind.VANISHED: "Never acknowledged, but read during the load and absent from the final read.",
    Kind.SKIPPED: "In the final read, but the live consumer went past it.",
    Kind.CORRUPT: "A record that no producer sent to this partition.",
    Kind.COMMITS_REWOUND: "The group's position fell below an acknowledged commit.",
    Kind.RESURRECTED: "Delivered again after its acceptance was answered.",
}
QUEUE_MEANINGS = MEANINGS | {
    Kind.LOST: "Acknowledged, but neither accepted nor dead-lettered, or absent from the log.",
    Kind.SKIPPED: "Acknowledged, but the group began after it.",
    Kind.ABORTED_READ: "Delivered or read, though its transaction was never committed.",
}


@dataclass(slots=True)
class Anomaly:
    """Consecutive messages of one producer, or else consecutive offsets or transactions."""

    kind: Kind
    count: int = 1
    partition: int | None = None
    producer: int | None = None
    sequences: tuple[int, int] | None = None
    offsets: tuple[int, int] | None = None
    transactions: tuple[int, int] | None = None
    #: When the messages were sent, or the position was fetched.
    times_s: tuple[float, float] | None = None
    #: About the first of the range.
    detail: str = ""

    def absorb(self, other: "Anomaly") -> bool:
        """Takes in a single anomaly, if that comes right after this range."""
        mine = self.sequences or self.transactions or self.offsets
        theirs = other.sequences or other.transactions or other.offsets
        if self.kind is Kind.COMMITS_REWOUND or not mine or not theirs or theirs[0] != mine[1] + 1:
            return False
        self.count += 1
        self.sequences = _spanning(self.sequences, other.sequences)
        self.offsets = _spanning(self.offsets, other.offsets)
        self.transactions = _spanning(self.transactions, other.transactions)
        self.times_s = _spanning(self.times_s, other.times_s)
        return True


def _spanning(one: tuple[N, N] | None, other: tuple[N, N] | None) -> tuple[N, N] | None:
    if one is None or other is None:
        return one or other
    return min(one[0], other[0]), max(one[1], other[1])


class Anomalies:
    def __init__(self) -> None:
        self.counts: Counter[Kind] = Counter()
        self.ranges: dict[Kind, list[Anomaly]] = {kind: [] for kind in Kind}
        self._latest: dict[tuple[Kind, int | None, int | None], Anomaly] = {}

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, anomaly: Anomaly) -> None:
        self.counts[anomaly.kind] += 1
        key = anomaly.kind, anomaly.partition, anomaly.producer
        if key in self._latest and self._latest[key].absorb(anomaly):
            return
        if len(self.ranges[anomaly.kind]) < RANGES_PER_KIND_MAX:
            self._latest[key] = anomaly
            self.ranges[anomaly.kind].append(anomaly)

    def sort(self) -> None:
        for ranges in self.ranges.values():
            ranges.sort(key=lambda anomaly: anomaly.times_s or (0, 0))

    def unlisted(self, kind: Kind) -> int:
        """How many are counted but in no range, for want of room."""
        return self.counts[kind] - sum(anomaly.count for anomaly in self.ranges[kind])
