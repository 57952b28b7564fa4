"""The one thread that uses the consumer: it reads, pauses, commits and follows rebalances.

It never waits for a handler except in a revocation, and then for a bounded time. Whenever a
partition is resumed it is sought to the last record that was read, so nothing depends on what
librdkafka dropped or remembered across a pause, a rebalance or a lost connection.
"""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

from confluent_kafka import (
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from floodmark.client.errors import WorkerFailed
from floodmark.client.records.message import read_headers
from floodmark.client.worker.background import Background
from floodmark.client.worker.commits import Committer
from floodmark.client.worker.crashes import CrashWatch
from floodmark.client.worker.dispatch import Dispatcher
from floodmark.client.worker.health import Problems, describe, log
from floodmark.client.worker.membership import Membership
from floodmark.client.worker.options import Hook, Options
from floodmark.client.worker.runners import Coroutines, Threads
from floodmark.client.worker.schedule import Assignment, Fetched, Partition
from floodmark.client.worker.starting import Progress
from floodmark.client.worker.truncation import LogCheck, Verdict

_POLL_S = 0.05
#: A pause throws away prefetched records, so a full buffer gets this long to drain first.
_DRAIN_BEFORE_PAUSE_S = 0.1
_READ_AHEAD_S = 0.005
_HEADER_OVERHEAD_BYTES = 100
_RESUME_LEVEL = 0.7
_SEEK_TIMEOUT_S = 5
_ADVANCE_WAIT_S = 2
_PREPARE_WAIT_S = 0.5
#: librdkafka skips a batch after any of the first three errors, and no retry cures the others.
_FATAL = {
    KafkaError._BAD_MSG,
    KafkaError._BAD_COMPRESSION,
    KafkaError._NOT_IMPLEMENTED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError.INVALID_GROUP_ID,
    KafkaError.FENCED_INSTANCE_ID,
    KafkaError._FATAL,
}


class Poller:
    lost_locks = 0

    def __init__(
        self,
        options: Options,
        dispatcher: Dispatcher,
        runners: Threads | Coroutines,
        background: Background,
        problems: Problems,
    ) -> None:
        self.polled_at = time.monotonic()
        self.drained_at: float | None = None
        self.end_offsets: dict[Partition, int] = {}
        self.times_assigned = 0
        self._options = options
        self._dispatcher = dispatcher
        self._schedule = dispatcher.schedule
        self._owned = dispatcher.schedule.assignments
        self._runners = runners
        self._background = background
        self._problems = problems
        self._rebalanced = False
        self._seek_failing_since: float | None = None
        self._next_commit = 0.0
        self._crashes = CrashWatch(options, dispatcher)
        self.committer = Committer(options, self._owned, self._crashes, problems)
        self._checks: WeakKeyDictionary[Assignment, LogCheck] = WeakKeyDictionary()
        self.membership = Membership(
            options,
            problems,
            self.committer.on_commit,
            on_assign=self._assigned,
            on_revoke=functools.partial(self._revoked, lost=False),
            on_lost=functools.partial(self._revoked, lost=True),
        )
        self._log = self.membership.log

    @property
    def has_joined(self) -> bool:
        return self.membership.has_joined

    @property
    def commit_failures(self) -> int:
        return self.committer.failures

    @property
    def _consumer(self) -> Consumer:
        return self.membership.consumer

    def run(self) -> None:
        try:
            self.membership.subscribe()
            while self._dispatcher.stop_time is None:
                self._step()
        except BaseException as error:
            self._dispatcher.stop(error)
        try:
            self._release(list(self._owned.values()), lost=False)
        finally:
            self._consumer.close()

    def _step(self) -> None:
        self.polled_at = time.monotonic()
        self.membership.step()
        self._begin_prepared()
        self._apply_back_pressure()
        self._crashes.step()
        is_urgent = self._crashes.needs_commits and not self.committer.has_failed
        if is_urgent or self.polled_at >= self._next_commit:
            self._next_commit = self.polled_at + self._options.commit_interval
            self._commit()
        wait = min(
            0 if is_urgent else _POLL_S, self._options.commit_interval, self._dispatcher.tick()
        )
        if not all(each.is_fetching for each in self._owned.values()):
            wait = min(wait, 0.01)
        # Reading ahead of quick handlers only gives the garbage collector more to walk through.
        self._dispatcher.has_idle_runner.clear()
        if self._schedule.startable() >= self._options.concurrency:
            self._dispatcher.has_idle_runner.wait(_READ_AHEAD_S)
        # `consume` waits for a whole batch, so it is only asked for what is there.
        records = self._consumer.consume(self._schedule.batch_size(), 0)
        if not records and not self._rebalanced:
            records = self._consumer.consume(1, max(wait, 0.001))
        if self._rebalanced:  # The records may be from either side of it.
            self._rebalanced = False
            self.membership.note_rebalance()
            self._pause([each for each in self._owned.values() if each.is_fetching])
        if self._log.has_lost_a_connection:  # The records may be from either side of that too.
            self._log.has_lost_a_connection = False
            fetching = [each for each in self._owned.values() if each.is_fetching]
            self._pause([each for each in fetching if records or self._checks[each].is_confirmed])
        has_read = any(record.error() is None for record in records[:1])
        self._log.check(has_read)
        if has_read:
            self._log.check_heartbeats()
        if self._owned and self.membership.is_cut_off(self._background.session_timeout_s):
            log.warning("The group's coordinator has not answered for a whole session.")
            self._release(list(self._owned.values()), lost=True)
            self.membership.must_rejoin = True
        self._accept(records)

    def _accept(self, records: list[Any]) -> None:
        order = self._options.order
        by_key, one_lane = order == "key", b"" if order == "partition" else None
        topic = partition = assignment = None
        fetched: list[Fetched] = []
        for record in records:
            error = record.error()
            if error is not None or record.partition() != partition or record.topic() != topic:
                self._add(assignment, fetched)
                topic, partition, fetched = record.topic(), record.partition(), []
                assignment = self._owned.get((topic, partition))
                if error is not None:
                    self._handle_error(error, assignment, record.offset())
                    continue
            key = record.key()
            size = len(record) + len(key) if key else len(record)
            if headers := read_headers(record):
                for name, value in headers:
                    size += len(name) + len(value or b"") + _HEADER_OVERHEAD_BYTES
            fetched.append((record.offset(), key if by_key else one_lane, size, record))
        self._add(assignment, fetched)

    def _add(self, assignment: Assignment | None, fetched: list[Fetched]) -> None:
        if fetched and assignment is not None and assignment.is_fetching:
            records = [each[3] for each in fetched[:2] + fetched[2:][-1:]]
            verdict = self._checks[assignment].judge(records, assignment.position)
            if self._act_on(assignment, verdict):
                with self._dispatcher.lock:
                    self._schedule.add(assignment, fetched)
                self._dispatcher.wake()

    def _act_on(self, assignment: Assignment, verdict: Verdict) -> bool:
        """Whether the partition is still being read."""
        if verdict != "same":
            self._pause([assignment])
        if verdict == "differs":
            self._checks[assignment].is_being_compared = True
            self._background.compare(assignment, self._checks[assignment].samples)
        return verdict == "same"

    def _handle_error(self, error: KafkaError, assignment: Assignment | None, offset: int) -> None:
        code = error.code()
        where = f" in {assignment}" if assignment else ""
        if code == KafkaError._PARTITION_EOF:
            # It may lie past trailing markers.
            if (
                assignment is not None
                and assignment.is_fetching
                and self._act_on(assignment, self._checks[assignment].judge_end(offset))
            ):
                with self._dispatcher.lock:
                    self._schedule.reach(assignment, offset)
        elif code in (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION):
            # The partition fetches no more. A new assignment compares the offset with the log.
            log.warning("Joining again, for an offset out of range%s: %s", where, error.str())
            self.membership.must_rejoin = True
        elif code in _FATAL or error.fatal():
            if not self.membership.waits_out(error):
                raise WorkerFailed(f"Cannot go on reading{where}: {error.str()}")
        elif code != KafkaError.UNKNOWN_TOPIC_OR_PART:  # That one is reported while it lasts.
            self._problems.report("consumer", f"Reading failed{where}: {error.str()}", lasts=3)

    def _begin_prepared(self) -> None:
        while self._background.prepared:
            assignment, progress, log_start = self._background.prepared.popleft()
            self._checks[assignment] = LogCheck(progress.samples, log_start)
            assignment.position = progress.offset
            self.committer.forget(assignment)  # The crash watch waits for a commit of its own.
            self._crashes.begin(assignment)
        while self._background.compared:
            assignment, found = self._background.compared.popleft()
            keys_from = assignment.claim and assignment.claim.keys_from
            if not found.calls_for_going_back(keys_from):
                self._checks[assignment].samples = found.samples
                self._checks[assignment].is_being_compared = False
            elif not assignment.halted:
                self._reopen(assignment, before=self._progress([assignment]).get(assignment))
        for fenced in [each for each in self._owned.values() if each.fenced]:
            # Another claim may be a zombie's. If it is not, a rebalance is on its way here.
            log.warning("The inbox no longer has this worker's claim of %s. Claiming it.", fenced)
            self._reopen(fenced, delay_s=random.uniform(0.5, 1.5))

    def _reopen(
        self, assignment: Assignment, delay_s: float = 0, before: Progress | None = None
    ) -> None:
        self._pause([assignment])
        with self._dispatcher.lock:
            successor = self._schedule.open(*assignment.name)
        self._runners.interrupt()
        self._background.prepare([successor], delay_s, before)

    def _apply_back_pressure(self) -> None:
        """Pauses the partitions that have too much in the buffer, and resumes the others."""
        deadline = time.monotonic() + _DRAIN_BEFORE_PAUSE_S
        while overfull := [each for each in self._schedule.overfull() if each.is_fetching]:
            if time.monotonic() > deadline:
                self._pause(overfull)
            else:
                time.sleep(0.002)
                self._dispatcher.tick()
        if idle := [each for each in self._owned.values() if not each.is_fetching]:
            held = self._schedule.overfull(_RESUME_LEVEL) | self._crashes.uncounted
            begun = [each for each in idle if each.position >= 0 and each not in held]
            self._resume([each for each in begun if not self._checks[each].is_being_compared])

    def _pause(self, assignments: list[Assignment]) -> None:
        self._consumer.pause([TopicPartition(*each.name) for each in assignments])
        for assignment in assignments:
            assignment.is_fetching = False

    def _resume(self, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            log_start = self._watermarks(assignment.name)[0]
            offset = self._checks[assignment].where_to_seek(assignment.position, log_start)
            at = TopicPartition(*assignment.name, offset)
            try:
                self._consumer.seek(at)
                self._consumer.resume([at])
            except KafkaException:  # Its fetcher has not started yet, or has failed.
                self._seek_failing_since = self._seek_failing_since or time.monotonic()
                if time.monotonic() > self._seek_failing_since + _SEEK_TIMEOUT_S:
                    self._seek_failing_since, self.membership.must_rejoin = None, True
            else:
                self._seek_failing_since = None
                assignment.is_fetching = True
        # A connection with nothing to fetch sleeps for a second, unless a request wakes it.
        if resumed := [each for each in assignments if each.is_fetching]:
            ends = [TopicPartition(*each.name, OFFSET_END) for each in resumed]
            timeout = 1 + int(self._options.consumer["fetch.wait.max.ms"]) / 1000
            with contextlib.suppress(KafkaException):
                self._consumer.offsets_for_times(ends, timeout)

    def _watermarks(self, name: Partition) -> tuple[int, int]:
        """As of the last fetch, or negative."""
        return self._consumer.get_watermark_offsets(TopicPartition(*name), cached=True) or (-1, -1)

    def _progress(self, assignments: Collection[Assignment]) -> dict[Assignment, Progress]:
        with self._dispatcher.lock:
            begun = [each for each in assignments if each.position >= 0 and not each.fenced]
            return {each: Progress(each.commit_point, self._checks[each].samples) for each in begun}

    def _commit(self) -> None:
        progress = self._background.advance(self._progress(self._owned.values()))
        if not self.committer.is_in_flight:
            self.committer.send(self._consumer, progress, wait=False)
        self.end_offsets = {name: self._watermarks(name)[1] for name in self._owned}

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._rebalanced = True
        with self._dispatcher.lock:
            assignments = [self._schedule.open(each.topic, each.partition) for each in partitions]
        if assignments:
            self.times_assigned += 1
            log.info("Assigned %s", ", ".join(map(str, assignments)))
            if self._call("on_assign", self._options.on_assign, assignments):
                self._background.prepare(assignments).join(_PREPARE_WAIT_S)
        # A fetch may slip out before the pause, so the offset had best be in range. It is never a
        # logical one, which librdkafka looks up late and could prefer to the seek that follows.
        starts = {each: at.offset for each, at, _ in self._background.prepared.copy()}
        places = [
            TopicPartition(*each.name, starts.get(each, max(each.committed, 0)))
            for each in assignments
        ]
        (consumer.incremental_assign if self._options.cooperative else consumer.assign)(places)
        consumer.pause(places)

    def _revoked(self, consumer: Consumer, partitions: list[TopicPartition], lost: bool) -> None:
        self._rebalanced = True
        names = [(each.topic, each.partition) for each in partitions]
        self._release([self._owned[name] for name in names if name in self._owned], lost)

    def _release(self, assignments: list[Assignment], lost: bool) -> None:
        if not lost:
            self._drain(set(assignments))
        progress = self._progress(assignments)
        with self._dispatcher.lock:
            self._schedule.close(assignments)
            left = [task for task in self._schedule.running if task.assignment in progress]
        if left:
            log.warning("Leaving %d running handlers behind, such as for %s.", len(left), left[0])
            self._runners.interrupt()
        if assignments:
            log.info("%s %s", "Lost" if lost else "Giving up", ", ".join(map(str, assignments)))
        # The hook may be what makes the handlers' work last, so no commit follows its failure.
        may_commit = self._call("on_revoke", self._options.on_revoke, assignments) and not lost
        if self._dispatcher.stop_time is not None and not self._owned:
            self.drained_at = self.drained_at or time.monotonic()
        if may_commit:
            progress = self._background.advance(progress, wait=_ADVANCE_WAIT_S)
            self.committer.send(self._consumer, progress, wait=True)

    def _drain(self, assignments: set[Assignment]) -> None:
        """Fills gaps for half of the time, and leaves the rest to handlers that are running."""
        began = self._dispatcher.stop_time or time.monotonic()
        # The group waits for this member no longer than the poll interval.
        allowed = self._options.drain_timeout
        if self._dispatcher.stop_time is None:
            allowed = min(allowed, self._options.max_poll_interval / 2)
        steps: list[tuple[Callable[[set[Assignment]], None], float]] = [
            (self._schedule.wind_down, began + allowed / 2),
            (self._schedule.halt, began + allowed),
        ]
        for step, deadline in steps:
            with self._dispatcher.lock:
                step(assignments)
            while time.monotonic() < deadline:
                self.polled_at = time.monotonic()
                self._dispatcher.tick()
                with self._dispatcher.lock:
                    if not self._schedule.is_busy(assignments):
                        break
                time.sleep(0.005)

    def _call(self, name: str, hook: Hook | None, assignments: list[Assignment]) -> bool:
        if hook is not None and assignments:
            try:
                self._runners.call(lambda: hook(sorted(each.name for each in assignments)))
            except BaseException as error:
                self._dispatcher.fail(f"{name} raised {describe(error)}", error)
                return False
        return True
