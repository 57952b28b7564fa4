"""The delivery states of one share-partition's records. It is synchronous and does no I/O.

Only unfinished records are kept, as runs of neighbours in one state. A record leaves the window
when it is accepted, when its dead letter is committed, or when the log no longer has it, and by no
other way. The limit counts the unfinished records and not the offsets between them, so a slow one
holds up nobody.
"""

import bisect
import enum
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from floodmark.config.group import GroupSettings
from floodmark.coordinator.group.share.state import Cause, RecordState, StateBatch
from floodmark.protocol.errors import ErrorCode, KafkaError

#: Doubling stops here, unless the first back-off is longer still.
BACKOFF_MAX_MS = 15 * 60_000
#: How many deliveries a record may go unanswered in company.
_DELIVERIES_IN_COMPANY = 2
#: For how many of its last deliveries an unanswered record is a suspect.
_DELIVERIES_AS_SUSPECT = 2

AVAILABLE, ACQUIRED, ARCHIVING = RecordState.AVAILABLE, RecordState.ACQUIRED, RecordState.ARCHIVING
_END = operator.attrgetter("end")


class AcknowledgeType(enum.IntEnum):
    #: The consumer found no record at the offset.
    GAP = 0
    ACCEPT = 1
    RELEASE = 2
    REJECT = 3
    RENEW = 4


class Acknowledgement(NamedTuple):
    first: int
    end: int
    type: int


@dataclass(slots=True)
class Run:
    """The records from `first` to before `end`."""

    first: int
    end: int
    state: int
    delivery_count: int
    #: How the last delivery that is over has ended.
    cause: int = Cause.RELEASED
    #: Who has acquired them.
    holder: Hashable = None
    #: When their lock or their back-off ends. A lock begins only as they are handed out.
    due: float = math.inf
    #: They may be killing their consumers, and are near the limit. A member holds one at most, or
    #: one that fetches ahead would die with the same two each time.
    is_suspect: bool = False

    @property
    def size(self) -> int:
        return self.end - self.first

    def is_held_by(self, holder: Hashable) -> bool:
        return self.state == ACQUIRED and self.holder == holder and self.due < math.inf


class Window:
    def __init__(
        self, settings: GroupSettings, end_offset: int, stored: Sequence[StateBatch], now: float
    ) -> None:
        """Locks are not stored, so whatever was acquired counts as unanswered."""
        self.settings = settings
        #: The first offset that was never acquired.
        self.end_offset = end_offset
        self._runs = [
            Run(
                each.first_offset, each.last_offset + 1, each.state, each.delivery_count, each.cause
            )
            for each in stored
        ]
        self.unfinished = sum(run.size for run in self._runs)
        for run in self._runs:
            if run.state != ARCHIVING:
                self._end_delivery(run, run.cause, now)

    @property
    def start_offset(self) -> int:
        return self._runs[0].first if self._runs else self.end_offset

    def to_batches(self) -> list[StateBatch]:
        batches: list[StateBatch] = []
        end, previous = -1, None
        for run in self._runs:
            cause = Cause.UNANSWERED if run.state == ACQUIRED else run.cause
            condition = run.state, run.delivery_count, cause
            if run.first == end and condition == previous:
                batches[-1].last_offset = run.end - 1
            else:
                batches.append(StateBatch(run.first, run.end - 1, *condition))
            end, previous = run.end, condition
        return batches

    def next_available(
        self, offset: int, now: float, *, in_company: bool, takes_suspects: bool = True
    ) -> tuple[int, int] | None:
        """The first range from `offset` on that can be acquired, if the log has it."""
        for index in range(self._index_of(offset), len(self._runs)):
            run = self._runs[index]
            if run.state == AVAILABLE and run.due <= now:
                first = max(run.first, offset)
                if not self._goes_alone(run):
                    return first, run.end
                if not in_company and (takes_suspects or not run.is_suspect):
                    return first, first + 1
        room = self.settings.share_partition_max_record_locks - self.unfinished
        if room <= 0 or self.end_offset < offset:
            return None
        return self.end_offset, self.end_offset + room

    def acquire(self, first: int, end: int, holder: Hashable, acquired: list[Run]) -> bool:
        """Add some of what `next_available` gave to `acquired`. True if it must travel alone."""
        if first == self.end_offset:
            self.end_offset = end
            self.unfinished += end - first
            if acquired and acquired[-1].end == first and acquired[-1].delivery_count == 1:
                acquired[-1].end = end
                return False
            self._runs.append(run := Run(first, end, AVAILABLE, 0))
        else:
            (run,) = self._runs[self._isolate(first, end)]
        assert (run.first, run.end, run.state) == (first, end, AVAILABLE), "acquired twice"
        goes_alone = self._goes_alone(run)
        run.state, run.holder, run.due = ACQUIRED, holder, math.inf
        run.delivery_count += 1
        acquired.append(run)
        return goes_alone

    def hand_out(self, acquired: Sequence[Run], now: float) -> None:
        for run in acquired:
            run.due = now + self.settings.share_record_lock_duration_ms / 1000

    def take_back(self, acquired: Sequence[Run], now: float) -> None:
        """Records that no consumer saw have used up no delivery."""
        for run in acquired:
            run.state, run.due = AVAILABLE, now
            run.delivery_count -= 1

    def acknowledge(
        self, holder: Hashable, acknowledgements: Sequence[Acknowledgement], now: float
    ) -> list[Run]:
        """Apply all of them, or raise and apply none. Returns the runs that were accepted."""
        for acknowledgement in acknowledgements:
            self._check_held(holder, acknowledgement)
        accepted: list[Run] = []
        for first, end, kind in acknowledgements:
            runs = self._runs[place := self._isolate(first, end)]
            if kind == AcknowledgeType.ACCEPT:
                accepted += runs
                self._remove(place)
            elif kind == AcknowledgeType.RENEW:
                self.hand_out(runs, now)
            else:
                # A gap goes the way of a rejection, which finds out whether there is a record.
                cause = Cause.RELEASED if kind == AcknowledgeType.RELEASE else Cause.REJECTED
                for run in runs:
                    self._end_delivery(run, cause, now)
        return accepted

    def undo_acceptance(self, accepted: Sequence[Run]) -> None:
        """They get their old locks back, which their member may use or let run out."""
        for run in accepted:
            self._runs.insert(self._index_of(run.first), run)
            self.unfinished += run.size

    def has_suspect_with(self, holder: Hashable) -> bool:
        return any(run.is_suspect and run.is_held_by(holder) for run in self._runs)

    def release_all(self, holder: Hashable, now: float) -> int:
        """Returns how many it held."""
        return self._end_unanswered([run for run in self._runs if run.is_held_by(holder)], now)

    def expire_locks(self, now: float) -> int:
        """Returns how many have run out."""
        expired = [run for run in self._runs if run.state == ACQUIRED and run.due <= now]
        return self._end_unanswered(expired, now)

    def next_due(self, now: float) -> float:
        """When the next lock or back-off ends."""
        dues = (run.due for run in self._runs if run.state == ACQUIRED or run.due > now)
        return min(dues, default=math.inf)

    def finish_archiving(self, first: int, end: int) -> int:
        """Their dead letters are committed. Returns how many still waited for that."""
        place = self._isolate(first, end)
        assert all(run.state == ARCHIVING for run in self._runs[place]), "archived, yet delivered"
        return self._remove(place)

    def skip(self, first: int, end: int) -> int:
        """Pass offsets that have nothing to deliver. Returns how many were not yet finished.

        Those that are acquired stay, since their member may have their records.
        """
        assert first <= self.end_offset, "offsets would be passed unseen"
        place = self._isolate(first, end, spare_acquired=True)
        acquired = [run for run in self._runs[place] if run.state == ACQUIRED]
        passed = self._remove(place, keep=acquired) + max(end - self.end_offset, 0)
        self.end_offset = max(end, self.end_offset)
        return passed

    def _goes_alone(self, run: Run) -> bool:
        """A record that may be killing its consumers must not take its neighbours with it."""
        if run.delivery_count + 1 >= self.settings.share_delivery_count_limit:
            return True
        return run.cause == Cause.UNANSWERED and run.delivery_count >= _DELIVERIES_IN_COMPANY

    def _end_unanswered(self, runs: Sequence[Run], now: float) -> int:
        for run in runs:
            self._end_delivery(run, Cause.UNANSWERED, now)
        return sum(run.size for run in runs)

    def _end_delivery(self, run: Run, cause: int, now: float) -> None:
        run.cause = cause
        left = self.settings.share_delivery_count_limit - run.delivery_count
        is_near_limit = left <= _DELIVERIES_AS_SUSPECT
        run.is_suspect = cause == Cause.UNANSWERED and is_near_limit and self._goes_alone(run)
        if cause == Cause.REJECTED or left <= 0:
            run.state, run.due = ARCHIVING, math.inf
        else:
            run.state, run.due = AVAILABLE, now + self._backoff_ms(run.delivery_count) / 1000

    def _backoff_ms(self, delivery_count: int) -> int:
        if not delivery_count:
            return 0
        first_ms = self.settings.share_redelivery_backoff_ms
        return min(first_ms << (delivery_count - 1), max(first_ms, BACKOFF_MAX_MS))

    def _check_held(self, holder: Hashable, acknowledgement: Acknowledgement) -> None:
        first, end, kind = acknowledgement
        # Some clients report as gaps the offsets between those that they were given.
        may_have_holes = kind == AcknowledgeType.GAP and end <= self.end_offset
        offset = first
        for run in self._overlapping(first, end):
            if run.first > offset and not may_have_holes:
                break
            if not run.is_held_by(holder):
                raise _not_held(max(run.first, offset))
            offset = run.end
        if offset < end and not may_have_holes:
            raise _not_held(offset)

    def _index_of(self, offset: int) -> int:
        """The index of the run that has `offset`, or else of the next one."""
        return bisect.bisect_right(self._runs, offset, key=_END)

    def _overlapping(self, first: int, end: int) -> Iterator[Run]:
        for index in range(self._index_of(first), len(self._runs)):
            if self._runs[index].first >= end:
                return
            yield self._runs[index]

    def _isolate(self, first: int, end: int, *, spare_acquired: bool = False) -> slice:
        """Split runs so that none crosses either bound, and give the place of those between."""
        return slice(self._split_at(first, spare_acquired), self._split_at(end, spare_acquired))

    def _split_at(self, offset: int, spare_acquired: bool) -> int:
        index = self._index_of(offset)
        if index == len(self._runs) or (run := self._runs[index]).first >= offset:
            return index
        if spare_acquired and run.state == ACQUIRED:
            return index  # The fetch that has acquired it may have yet to hand it out.
        self._runs.insert(index + 1, replace(run, first=offset))
        run.end = offset
        return index + 1

    def _remove(self, place: slice, keep: Sequence[Run] = ()) -> int:
        removed = sum(run.size for run in self._runs[place]) - sum(run.size for run in keep)
        self._runs[place] = keep
        self.unfinished -= removed
        return removed


def _not_held(offset: int) -> KafkaError:
    return KafkaError(
        ErrorCode.INVALID_RECORD_STATE,
        f"The member holds no lock on offset {offset}. Its lock has run out, or the record was"
        " acknowledged before.",
    )
