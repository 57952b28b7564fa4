"""Reads one whole log, and says what is wrong with it and what each segment should hold instead.

This is `floodmark log check`, and the plan for a repair. The pieces of the planned segments hold
every offset from the log's first to its durable one, once.
"""

import contextlib
import sys
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from floodmark.protocol.records.thinning import is_repair_gap
from floodmark.runtime.disk import Disk
from floodmark.storage.errors import Damage
from floodmark.storage.layout import file_name
from floodmark.storage.log.epochs import LeaderEpochCache
from floodmark.storage.log.manifest import LogManifest
from floodmark.storage.log.segment import RELATIVE_MAX
from floodmark.storage.offline.walker import Batch, SegmentWalker, Unreadable

#: A lone batch that claims more elections than this is not believed: it could use up the epochs.
_EPOCH_STEP_MAX = 1 << 20


class SoundBatches(NamedTuple):
    """Sound batches, to be kept as they are."""

    position: int
    size: int


class Gap(NamedTuple):
    """Offsets whose records are gone."""

    offset: int
    end_offset: int
    leader_epoch: int


@dataclass
class SegmentPlan:
    base_offset: int
    #: A `Batch` is one whose header is to be mended.
    pieces: list[SoundBatches | Batch | Gap] = field(default_factory=list)
    differs: bool = False


@dataclass
class LogCheck:
    """What a check of one log found."""

    end_offset: int
    segments: list[SegmentPlan] = field(default_factory=list)
    batches: int = 0
    records: int = 0
    faults: list[Damage] = field(default_factory=list)
    #: Where a write that was never synced begins. A start truncates it.
    torn: Damage | None = None
    mended: list[Damage] = field(default_factory=list)
    #: The first and last offset of each range that is lost.
    lost: list[tuple[int, int]] = field(default_factory=list)
    #: The same, for ranges that an earlier repair has covered.
    covered: list[tuple[int, int]] = field(default_factory=list)


def infer_manifest(disk: Disk, directory: str, manifest: LogManifest, bases: list[int]) -> None:
    """Extend a manifest that is out of date to all that the files show, taking it as durable."""
    known_to = end_offset = manifest.durable_offset
    runs: list[list[int]] = []  # An epoch, its first offset, and its number of batches.
    for base, bound in zip(bases, [*bases[1:], sys.maxsize], strict=False):
        with contextlib.closing(disk.open(f"{directory}/{file_name(base)}")) as file:
            end_offset = max(end_offset, base)
            for step in SegmentWalker(file, base, bound):
                if isinstance(step, Unreadable):
                    end_offset = max(end_offset, step.end_offset)
                    continue
                header = step.header
                end_offset = max(end_offset, header.end_offset)
                if header.record_count <= header.last_offset_delta and not is_repair_gap(header):
                    # Compaction has been here, and what it removed may have been a tombstone.
                    manifest.purged_offset = max(manifest.purged_offset, header.end_offset)
                    manifest.thinned_offset = max(manifest.thinned_offset, header.end_offset)
                if runs and runs[-1][0] == header.leader_epoch:
                    runs[-1][2] += 1
                else:
                    runs.append([header.leader_epoch, header.base_offset, 1])
    epochs = manifest.own_epochs()
    epochs.truncate_from_end(known_to)
    for index, (epoch, offset, count) in enumerate(runs):
        after = runs[index + 1][0] if index + 1 < len(runs) else sys.maxsize
        is_leap = index > 0 and epoch - epochs.latest_epoch > _EPOCH_STEP_MAX
        is_rot = count == 1 and (epochs.latest_epoch <= after < epoch or is_leap)
        if epoch > epochs.latest_epoch and not is_rot:
            epochs.assign(epoch, offset if epochs.entries() else manifest.first_segment)
    manifest.durable_offset = end_offset
    if end_offset > known_to:  # The last segment that it knew of may have had later appends.
        manifest.append_times = manifest.append_times[:-1]


class LogChecker:
    """With `is_guess`, the log may have been synced beyond the manifest's durable offset."""

    def __init__(self, disk: Disk, directory: str, manifest: LogManifest, is_guess: bool) -> None:
        self._disk = disk
        self._directory = directory
        self._start = manifest.start_offset
        self._durable = manifest.durable_offset
        self._limit = sys.maxsize if manifest.truncating_to is None else manifest.truncating_to
        self._is_guess = is_guess
        self._epochs: LeaderEpochCache = manifest.epochs.copy()
        self._epochs.truncate_from_end(self._durable)
        self._found = LogCheck(manifest.first_segment)
        self._position = 0

    def run(self, bases: list[int]) -> LogCheck:
        found = self._found
        for base, following in zip(bases, [*bases[1:], sys.maxsize], strict=False):
            self._fill_missing_files(min(base, self._durable))
            if base != found.end_offset:
                problem = f"the segment before it ends at offset {found.end_offset}"
                damage = Damage(found.end_offset, file_name(base), 0, problem)
                if found.end_offset >= self._durable:
                    found.torn = damage
                    return found
                found.faults.append(damage)
                found.segments.append(SegmentPlan(base, differs=True))
            elif not self._read_segment(base, following):
                return found
        self._fill_missing_files(self._durable)
        return found

    def _read_segment(self, base: int, following: int) -> bool:
        """Returns whether the log goes on after it."""
        found, name = self._found, file_name(base)
        found.segments.append(plan := SegmentPlan(base))
        self._position = 0
        bound = min(following, self._durable)
        with contextlib.closing(self._disk.open(f"{self._directory}/{name}")) as file:
            for step in SegmentWalker(file, base, bound):
                if isinstance(step, Unreadable):
                    self._fill_gap(plan, min(step.offset, bound))
                    offset, problem = step.offset, step.problem
                else:
                    offset = step.header.base_offset
                    self._fill_gap(plan, min(offset, bound))
                    if step.header.end_offset > self._limit:
                        return False  # A truncation that was under way ends here.
                    step = self._with_epoch(step)
                    problem = step.problem
                if offset >= following:
                    break  # What a failed write left behind. The next segment has these offsets.
                if problem:
                    damage = Damage(offset, name, step.position, problem)
                    if offset >= self._durable and not self._is_guess:
                        found.torn = damage
                        return False
                    found.faults.append(damage)
                    plan.differs = True
                    if isinstance(step, Batch):
                        found.mended.append(damage)
                if isinstance(step, Batch):
                    self._keep(plan, step)
                else:
                    self._position = -1
        if self._position < 0:
            self._fill_gap(plan, bound)
        return True

    def _with_epoch(self, batch: Batch) -> Batch:
        header, offset = batch.header, batch.header.base_offset
        is_synced = offset < self._durable
        expected = self._epochs.expected_epoch(header.leader_epoch, offset, is_synced=is_synced)
        if header.leader_epoch == expected:
            return batch
        problem = batch.problem or f"the leader epoch is {header.leader_epoch}, not {expected}"
        return Batch(batch.position, replace(header, leader_epoch=expected), problem)

    def _keep(self, plan: SegmentPlan, batch: Batch) -> None:
        found, header, pieces = self._found, batch.header, plan.pieces
        last = pieces[-1] if pieces else None
        if batch.problem:
            pieces.append(batch)
        elif isinstance(last, SoundBatches) and last.position + last.size == batch.position:
            pieces[-1] = SoundBatches(last.position, last.size + header.size)
        else:
            pieces.append(SoundBatches(batch.position, header.size))
        if is_repair_gap(header):
            self._add_range(found.covered, header.base_offset, header.end_offset)
        found.batches += 1
        found.records += header.record_count
        found.end_offset = header.end_offset
        self._position = batch.position + header.size

    def _fill_missing_files(self, offset: int) -> None:
        """Cover what is missing between two files, or after the last, with new segments."""
        found = self._found
        if found.end_offset >= offset:
            return
        last = found.segments[-1] if found.segments else None
        problem = f"the data ends here, but had been synced up to offset {offset}"
        if last is None:
            problem = "the file is missing"
        name = file_name(last.base_offset if last else found.end_offset)
        found.faults.append(Damage(found.end_offset, name, max(self._position, 0), problem))
        while found.end_offset < offset:
            if last is None or last.base_offset != found.end_offset:
                found.segments.append(last := SegmentPlan(found.end_offset))
            self._fill_gap(last, offset)

    def _fill_gap(self, plan: SegmentPlan, end_offset: int) -> None:
        found = self._found
        end_offset = min(end_offset, plan.base_offset + RELATIVE_MAX)
        while found.end_offset < end_offset:
            epoch, epoch_end = self._epochs.span_at(found.end_offset)
            gap = Gap(found.end_offset, min(end_offset, epoch_end), epoch)
            plan.pieces.append(gap)
            plan.differs = True
            self._add_range(found.lost, gap.offset, gap.end_offset)
            found.end_offset = gap.end_offset

    def _add_range(self, ranges: list[tuple[int, int]], offset: int, end_offset: int) -> None:
        if end_offset > self._start:
            if ranges and ranges[-1][1] + 1 == offset:
                offset, _ = ranges.pop()
            ranges.append((max(offset, self._start), end_offset - 1))
