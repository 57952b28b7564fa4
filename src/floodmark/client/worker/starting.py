"""Where work on a partition starts: at the inbox's offset, else the group's, else `start_at`.

If the log has lost records below that offset, work starts before the first of them.
"""

import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import NamedTuple

from confluent_kafka import KafkaException

from floodmark.client.errors import WorkerFailed
from floodmark.client.inbox.interface import Backend, Claim, InboxUnavailable, TopicIdChanged
from floodmark.client.records.commit_metadata import CommitMetadata
from floodmark.client.records.samples import Samples
from floodmark.client.worker.cluster import Cluster
from floodmark.client.worker.dead_letter_writer import load_parked
from floodmark.client.worker.health import log
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment, Partition
from floodmark.client.worker.truncation import read_record
from floodmark.provenance.ids import ConsumerRecord


class Progress(NamedTuple):
    offset: int
    """All below it is finished."""
    samples: Samples


class Starter:
    def __init__(self, options: Options, cluster: Cluster, closed: threading.Event) -> None:
        self.inbox_is_open = False
        self._options = options
        self._cluster = cluster
        self._opening = threading.Lock()
        self._closed = closed

    def start(
        self, assignments: list[Assignment], before: Progress | None
    ) -> list[tuple[Assignment, Progress, int]]:
        """Each one's progress, and its log's start. After an outage it may be called again."""
        names = [each.name for each in assignments]
        commits = self._cluster.committed(names)
        for assignment in assignments:
            assignment.committed = commits[assignment.name][0]
        self._claim(assignments, {name for name in names if commits[name][1].has_sql_inbox})
        if self._options.park:
            load_parked(self._options, assignments)
        logs = self._cluster.logs(names)
        starts = []
        for assignment in assignments:
            if assignment.halted:
                continue
            offsets = logs[assignment.name]
            metadata = commits[assignment.name][1]
            progress = self._find(assignment, metadata, before, offsets)
            if self._options.dead_letters is not None and metadata != CommitMetadata():
                # A restore can take letters away. Only the group's commit shows that they remain.
                keys_from = assignment.claim and assignment.claim.keys_from
                committed = max(assignment.committed, keys_from or 0, offsets.start)
                progress = progress._replace(offset=min(progress.offset, committed))
            if before is not None or max(progress.offset, progress.samples.end) > offsets.stop:
                progress = self._go_back(assignment, progress, offsets)
            if not offsets.start <= progress.offset <= offsets.stop:
                gap = (
                    f"{assignment} should go on at offset {progress.offset}, but its log has "
                    f"{offsets.start} to {offsets.stop}, so messages may have been deleted "
                    "unhandled"
                )
                progress = self._reset(gap, offsets)
            if progress.offset == offsets.start and not progress.samples.taken:
                progress = Progress(progress.offset, Samples(from_start=True))
            if self._options.inbox is not None:
                claim, assignment.claim = assignment.claim, None  # If this fails, claim again.
                assignment.claim = self._options.inbox.begin_at(claim, *progress)
            assignment.crashes = metadata.crashes
            assignment.end_at_start = offsets.stop
            starts.append((assignment, progress, offsets.start))
        return starts

    def _claim(self, assignments: list[Assignment], had_sql_inbox: set[Partition]) -> None:
        if (inbox := self._options.inbox) is None:
            return
        self._open(inbox)
        ids = self._cluster.topic_ids({each.topic for each in assignments})
        for assignment in assignments:
            if assignment.claim is None and not assignment.halted:
                claim = partial(
                    inbox.claim,
                    self._options.group,
                    *assignment.name,
                    topic_id=ids[assignment.topic],
                    committed=assignment.committed if assignment.committed >= 0 else None,
                    was_claimed=assignment.name in had_sql_inbox,
                )
                self._claim_by(claim, assignment)

    def _open(self, inbox: Backend) -> None:
        with self._opening:
            if not self.inbox_is_open and not self._closed.is_set():
                inbox.open(self._options.concurrency, self._options.is_async, self._read)
                self.inbox_is_open = True

    def _claim_by(self, claim: Callable[..., Claim], assignment: Assignment) -> None:
        try:
            assignment.claim = claim()
        except TopicIdChanged as change:
            found = self._cluster.compare(assignment, change.samples)
            if not found.samples.taken:
                raise
            assignment.claim = claim(has_moved=True)

    def _read(self, topic: str, partition: int, offset: int) -> ConsumerRecord | None:
        try:
            return read_record(self._options, (topic, partition), offset)
        except KafkaException as error:
            cause = error.args[0].str()
            raise InboxUnavailable(f"Cannot read {topic}[{partition}] again: {cause}") from None

    def _find(
        self,
        assignment: Assignment,
        metadata: CommitMetadata,
        before: Progress | None,
        offsets: range,
    ) -> Progress:
        claim = assignment.claim
        if claim is not None and claim.offset is not None:
            # Release 0.1.0 commits before it tells the inbox, and a log need not keep what is done.
            if not metadata.has_sql_inbox and claim.offset < offsets.start <= assignment.committed:
                return Progress(offsets.start, claim.samples)
            return Progress(claim.offset, claim.samples)
        if before is not None:
            return before
        if assignment.committed >= 0:
            return Progress(assignment.committed, metadata.samples)
        return Progress(self._first_start(assignment, offsets), Samples())

    def _first_start(self, assignment: Assignment, offsets: range) -> int:
        name = assignment.name
        if self._options.needs_commit:
            raise WorkerFailed(
                f"The group has no offset for {assignment}, and auto.offset.reset is 'error'. "
                "Give start_at."
            )
        start = self._options.start_at
        if start is None:
            start = "end" if self._options.reset == "end" else "start"
        if isinstance(start, Mapping):
            return start.get(name, offsets.start)
        if isinstance(start, datetime):
            found = self._cluster.offset_at(name, start)
            return offsets.stop if found < 0 else found
        # All that a partition holds is new if the partition is newer than the worker.
        if start == "start" or name not in self._cluster.existing:
            return offsets.start
        return self._cluster.last_stable_offsets([name])[name] if start == "end" else start

    def _go_back(self, assignment: Assignment, progress: Progress, offsets: range) -> Progress:
        """To where the log is still what was read."""
        if progress.samples == Samples():
            return progress
        found = self._cluster.compare(assignment, progress.samples)
        common = found.last_common_offset(offsets.start)
        keys_from = assignment.claim and assignment.claim.keys_from
        if not found.is_truncated and progress.offset <= offsets.stop:
            if common is None or not found.calls_for_going_back(keys_from):
                common = progress.offset
            return Progress(min(common, progress.offset), found.samples)
        lost = (
            f"The cluster has lost messages of {assignment} that were read, as after a restore or "
            "an unclean election, and new ones may have taken their offsets"
        )
        # Below an SQL inbox's keys, reading again would apply messages twice.
        if common is None or common < (keys_from or 0):
            remedy = ""
            if keys_from is not None:
                remedy = f"call inbox.reset({self._options.group!r}, {assignment.topic!r}) and "
            return self._reset(
                f"{lost}. It cannot be told which are new. Stop the workers, {remedy}move the "
                "group to the first new one with `floodmark groups reset`",
                offsets,
            )
        log.error("%s. Going back to offset %d.", lost, start := min(common, progress.offset))
        self._cluster.resets += 1
        return Progress(start, found.samples)

    def _reset(self, trouble: str, offsets: range) -> Progress:
        if self._options.reset is None:
            raise WorkerFailed(f"{trouble}. To go on regardless, set auto.offset.reset in config.")
        start = offsets.start if self._options.reset == "start" else offsets.stop
        log.error("%s. Going on at %d, as auto.offset.reset allows.", trouble, start)
        self._cluster.resets += 1
        return Progress(start, Samples())
