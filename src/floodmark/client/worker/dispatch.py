"""The schedule behind a lock, and what each outcome of a handler leads to.

A task finishes in two ways only: its handler returned, or its dead letter was acknowledged.
"""

import bisect
import math
import threading
import time
import traceback
from collections.abc import Callable

from floodmark.client.backoff import OUTAGE_BACKOFF, Backoff
from floodmark.client.errors import ClientError, DoNotRetry, WorkerFailed
from floodmark.client.inbox.interface import Fenced, InboxMismatch, InboxUnavailable
from floodmark.client.records.redaction import chain_of, redacted
from floodmark.client.worker.dead_letter_writer import DeadLetterWriter, origin_of, replay_origin_of
from floodmark.client.worker.health import Problems, describe, log
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment, Schedule, Task

DURATION_BOUNDS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0)
PROBE_INTERVAL_S = 0.5

_NETWORK_MODULES = (
    *("socket.", "ssl.", "http.client.", "urllib.request.", "urllib.error.", "urllib3."),
    *("requests.", "httpx", "httpcore", "aiohttp.", "grpc.", "botocore."),
)
_STATUS_NAMES = ("http_status_code", "http_code", "status_code", "status")
#: The service is there, and says that the message names no schema of its. A refused login, by
#: contrast, says nothing about the message.
_NO_SUCH_SCHEMA = (400, 404, 410, 422)
#: confluent-kafka's code for an answer that was not the registry's, such as a proxy's own 404.
_NOT_THE_REGISTRY = -1


class Undecodable(Exception):
    """Wraps what reading the value or the headers raised, as its cause."""


class NotFinished(Exception):
    """The handler returned work that is still to do."""


class Dispatcher:
    def __init__(
        self, options: Options, problems: Problems, schedule: Schedule | None = None
    ) -> None:
        self.lock = threading.Lock()
        self.schedule = schedule or Schedule(options.max_buffered, options.max_buffered_bytes)
        self.letters: DeadLetterWriter | None = None
        #: Called, with the lock free, when tasks may have become ready.
        self.wake: Callable[[], None] = lambda: None
        #: Set when a runner has found nothing to do.
        self.has_idle_runner = threading.Event()
        self.failure: BaseException | None = None
        #: When the worker was asked to stop. Setting it takes no lock, so a signal handler can.
        self.stop_time: float | None = None
        self.counts = dict.fromkeys(("retried", "dead_lettered", "parked", "duplicate"), 0)
        self.durations = [0] * (len(DURATION_BOUNDS_S) + 1)
        self.seconds = 0.0
        self._options = options
        self._backoff = Backoff(options.retry.backoff, options.retry.max_backoff)
        self._problems = problems
        self._letters_in_a_row = 0
        self._next_probe = 0.0
        self._probes = 0
        self._is_winding_down = False

    def stop(self, failure: BaseException | None = None) -> None:
        if failure is not None and not isinstance(failure, ClientError):
            self.fail(f"The worker cannot go on: {describe(failure)}", failure)
        if self.failure is None:
            self.failure = failure
        if self.stop_time is None:
            self.stop_time = time.monotonic()

    def fail(self, text: str, cause: BaseException | None = None) -> None:
        failure = WorkerFailed(text)
        failure.__cause__ = None if cause is None else redacted(cause)
        self.stop(failure)

    def next(self, done: Task | None, take: bool = True) -> Task | None:
        """Notes that a handler returned, if one did, and takes a task."""
        now = time.monotonic()
        schedule, reopened = self.schedule, False
        self.lock.acquire()  # Measurably quicker than `with`, once for each message.
        try:
            if done is not None:
                duration = now - schedule.finish(done)
                self.seconds += duration
                is_quick = duration <= DURATION_BOUNDS_S[0]
                self.durations[0 if is_quick else bisect.bisect(DURATION_BOUNDS_S, duration)] += 1
                if self._letters_in_a_row:
                    reopened = schedule.permits is not None
                    self._letters_in_a_row = 0
                    schedule.permits = None
            if self.stop_time is not None and not self._is_winding_down:
                self._is_winding_down = True  # At once, and not when the polling thread notices.
                schedule.wind_down(schedule.assignments.values())
            task = schedule.take(now) if take else None
        finally:
            self.lock.release()
        if task is None and not self.has_idle_runner.is_set():
            self.has_idle_runner.set()
        if reopened:
            self._problems.clear("breaker")
            self.wake()
        return task

    def tick(self) -> float:
        """Lets due retries and probes run. Returns the seconds until the next retry."""
        now = time.monotonic()
        with self.lock:
            due = self.schedule.tick(now)
            if self.schedule.permits == 0 and now >= self._next_probe:
                self._allow_probe(now)
            startable = self.schedule.startable()
        if startable:
            self.wake()
        return due - now

    def _allow_probe(self, now: float) -> None:
        """Every other probe is the newest untried message, so that bad ones cannot hold it up."""
        self._probes += 1
        if self._probes % 2:
            untried = (t for t in reversed(self.schedule.ready) if not (t.attempts or t.outages))
            if newest := next(untried, None):
                self.schedule.put_first(newest)
        self.schedule.permits = 1
        self._next_probe = now + PROBE_INTERVAL_S

    def count(self, outcome: str) -> None:
        with self.lock:
            self.counts[outcome] += 1

    def failed(self, task: Task, error: BaseException) -> None:
        if task.assignment.halted:
            self.defer(task, math.inf)
        elif isinstance(error, Fenced):
            self.fence(task.assignment)
            self.defer(task, math.inf)
        elif isinstance(error, InboxUnavailable):
            self._wait_out(task, "inbox", f"Waiting for the inbox: {describe(error)}")
        elif isinstance(error, NotFinished | InboxMismatch):
            self.stop_at(task, str(error), error)
        elif isinstance(error, Undecodable):
            cause = error.__cause__
            assert cause is not None
            if _is_outage(cause):
                self._wait_out(task, "decode", f"Waiting to decode {task}: {describe(cause)}")
            else:
                self._no_more_attempts(task, cause)
        elif not isinstance(error, Exception):
            self.stop_at(task, f"The handler raised {describe(error)}.", error)
        else:
            task.attempts += 1
            if isinstance(error, DoNotRetry) or task.attempts >= self._options.retry.attempts:
                self._no_more_attempts(task, error)
            else:
                log.info("Attempt %d failed for %s: %s", task.attempts, task, describe(error))
                self.count("retried")
                self.defer(task, self._backoff.after(task.attempts))

    def defer(self, task: Task, seconds: float) -> None:
        with self.lock:
            self.schedule.defer(task, time.monotonic() + seconds)

    def fence(self, assignment: Assignment) -> None:
        with self.lock:
            assignment.fenced = True
            self.schedule.halt([assignment])

    def parks(self, task: Task) -> bool:
        """Parks the task if an earlier record of its key is a dead letter."""
        offsets = task.assignment.parked.get(task.record.key())
        if not offsets or offsets[0] >= origin_of(task, self._options.group).offset:
            return False
        self._dead_letter(task, None)
        return True

    def releases(self, task: Task) -> bool:
        """Takes over a handled task that has an entry in the ledger, to delete the entry first."""
        assignment, key = task.assignment, task.record.key()
        offsets = assignment.parked.get(key)
        if not offsets or offsets[0] != origin_of(task, self._options.group).offset:
            return False

        def released() -> None:
            with self.lock:
                del offsets[0]
                assignment.parked_count -= 1
                if not offsets:
                    del assignment.parked[key]
            self.next(task, take=False)
            self.wake()

        assert self.letters is not None
        self.letters.release(task, released)
        return True

    def _wait_out(self, task: Task, subject: str, problem: str) -> None:
        """An outage is not the message's fault, so it uses up no attempt."""
        task.outages += 1
        # The next report is as slow in coming as this one was, if each try ends in a time-out.
        took = time.monotonic() - self.schedule.running[task]
        self._problems.report(subject, problem, lasts=3 + took)
        self.defer(task, OUTAGE_BACKOFF.after(task.outages))

    def _no_more_attempts(self, task: Task, error: BaseException) -> None:
        if self.letters is None:
            tries = f"after {task.attempts} attempts" if task.attempts > 1 else "at once"
            remedy = "Fix the cause, or give the worker a dead_letters topic."
            self.stop_at(task, f"It failed {tries}: {describe(error)}. {remedy}", error)
        else:
            self._give_up(task, error)

    def _give_up(self, task: Task, error: BaseException) -> None:
        if self._trips_breaker(task, error):
            self._problems.report(
                "breaker",
                f"Paused after {self._options.breaker} dead letters in a row, until a message "
                f"succeeds. {task} failed with {describe(error)}",
            )
            task.attempts, task.outages = 0, task.outages + 1
            self.defer(task, 0)
        else:
            log.warning("Writing a dead letter for %s: %s", task, describe(error))
            self._dead_letter(task, error)

    def _trips_breaker(self, task: Task, error: BaseException) -> bool:
        limit = self._options.breaker
        # Neither DoNotRetry nor a replay that fails again is a sign of an outage.
        if limit is None or isinstance(error, DoNotRetry) or replay_origin_of(task):
            return False
        with self.lock:
            if self._letters_in_a_row < limit:
                self._letters_in_a_row += 1
                return False
            self.schedule.permits = 0
            self._next_probe = time.monotonic() + PROBE_INTERVAL_S
            return True

    def _dead_letter(self, task: Task, error: BaseException | None) -> None:
        assignment, key = task.assignment, task.record.key()
        offset = origin_of(task, self._options.group).offset
        parks = self._options.park and key is not None
        if parks and not self._note_parked(assignment, key, offset):
            remedy = "Raise max_parked, then replay the dead letters."
            self.stop_at(task, f"{self._options.max_parked} are parked already. {remedy}", error)
            return

        def written() -> None:
            with self.lock:
                self.counts["parked" if error is None else "dead_lettered"] += 1
                self.schedule.finish(task)
            self.wake()

        assert self.letters is not None
        self.letters.write(task, error, parks, written)

    def _note_parked(self, assignment: Assignment, key: bytes, offset: int) -> bool:
        """Notes a letter of a key, unless too many are noted."""
        with self.lock:
            offsets = assignment.parked.get(key, [])
            index = bisect.bisect_left(offsets, offset)
            if offsets[index : index + 1] != [offset]:
                total = sum(each.parked_count for each in self.schedule.assignments.values())
                if total >= self._options.max_parked:
                    return False
                offsets.insert(index, offset)
                assignment.parked[key] = offsets
                assignment.parked_count += 1
            return True

    def stop_at(self, task: Task, reason: str, cause: BaseException | None = None) -> None:
        self.fail(f"Stopped at {task}, which is not committed. {reason}", cause)
        self.defer(task, math.inf)


def _is_outage(error: BaseException) -> bool:
    """Whether `decode` failed for want of a service, such as a schema registry, not for bad bytes.

    Decoders raise anything at all for bad bytes, even OSError, so it is the outage that is
    recognised: by an HTTP status, or else by the library that the error came from or through.
    """
    if isinstance(error, DoNotRetry):
        return False
    for link in chain_of(error):
        if (status := _status(link)) is not None:
            is_from_registry = getattr(link, "error_code", 0) != _NOT_THE_REGISTRY
            return not (is_from_registry and status in _NO_SUCH_SCHEMA)
        if _is_from_network(link):
            return True
    return False


def _status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in _STATUS_NAMES:
            if isinstance(status := getattr(holder, name, None), int) and 100 <= status < 600:
                return status
    return None


def _is_from_network(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [kind.__module__ for kind in type(error).__mro__]
    modules += [frame.f_globals.get("__name__", "") for frame in frames]
    return isinstance(error, ConnectionError | TimeoutError) or any(
        f"{module}.".startswith(_NETWORK_MODULES) for module in modules
    )
