"""Which of a queue's jobs may run, how many more to take, and what becomes of each. No I/O.

A job is retried here, under its lock, so its delivery count rises only when a holder dies, stops or
loses the lock. A job with a high count is thus a *suspect*, which may have killed its workers.
Suspects run one at a time, while no job is taken, so that the innocent do not share that fate. A
job with no delivery to spare is *spent*, and gets its dead letter without another try.
"""

import heapq
import math
import random
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from floodmark.client.backoff import OUTAGE_BACKOFF
from floodmark.client.errors import ConfigError, DoNotRetry
from floodmark.client.inbox.interface import Fenced, InboxUnavailable
from floodmark.client.records.dead_letters import headers_of_error
from floodmark.client.share.policy import Policy
from floodmark.client.share.records import AcknowledgeType, ShareRecord
from floodmark.client.worker.dispatch import Dispatcher
from floodmark.client.worker.health import Problems, describe
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment, Schedule, Task

#: How many jobs may wait for a retry, and so be kept from other workers, before no more are taken.
RETRYING_MAX = 100
#: A suspect that has run for this long holds up no other job.
ALONE_S = 30
_LIMIT_MIN = 4


class Deliveries(NamedTuple):
    """The delivery counts from which a job is a suspect, and from which it is spent."""

    suspect: int
    spent: int

    @classmethod
    def under(cls, policy: Policy, must_see_letters: bool) -> "Deliveries":
        """A worker must see each job that is given up if it writes the letter, or notes it."""
        limit = policy.delivery_limit
        if policy.keeps_letters:
            spent = limit if must_see_letters else limit + 1
        elif limit < _LIMIT_MIN:
            raise ConfigError(
                f"This Kafka drops a job after {limit} deliveries, which is too soon to save it. "
                f"Raise share.delivery.count.limit, or the brokers' default, to {_LIMIT_MIN}."
            )
        else:  # The worker that writes the letter may die too, and the last delivery is dropped.
            spent = max(limit - 2, min(limit - 1, 5))
        return cls(min(3, max(2, spent - 2)), spent)


class Jobs(Schedule):
    def __init__(self, options: Options) -> None:
        super().__init__(options.max_buffered, options.max_buffered_bytes)
        self.records: dict[Task, ShareRecord] = {}
        self.deliveries = Deliveries(0, 0)
        #: Those that are to be acknowledged, for the polling thread.
        self.ended: dict[AcknowledgeType, list[ShareRecord]] = {}
        #: Called, with the lock held, when there may be room, or something to acknowledge.
        self.on_room: Callable[[], None] = lambda: None
        self._concurrency = options.concurrency
        self._bytes = 0
        self._suspects: list[Task] = []
        self._alone: list[Task] = []
        self._alone_until = 0.0

    def receive(self, jobs: Collection[tuple[Assignment, ShareRecord]]) -> None:
        for assignment, record in jobs:
            task = Task()
            task.assignment, task.offset, task.lane = assignment, record.offset, None
            task.size, task.record = record.size, record.message
            task.attempts = task.outages = 0
            self.records[task] = record
            self._bytes += task.size
            is_suspect = record.delivery_count >= self.deliveries.suspect
            (self._suspects if is_suspect else self.ready).append(task)
        self._suspects.sort(key=self._turn)

    def admit(self, now: float) -> list[Task]:
        """Lets the next suspect run, if it may. Returns the spent jobs, which count as running."""
        self._suspects = [task for task in self._suspects if not task.assignment.halted]
        if spent := [task for task in self._suspects if self._is_spent(task)]:
            self._suspects = [task for task in self._suspects if task not in spent]
            self.running |= dict.fromkeys(spent, now)
            self._alone, self._alone_until = self._alone + spent, now + ALONE_S
        elif self._suspects and not self._is_isolating(now):
            self._alone, self._alone_until = [self._suspects.pop(0)], now + ALONE_S
            self.ready.extend(self._alone)
        return spent

    def room(self, now: float) -> int:
        """How many more jobs could start at once."""
        if self._suspects or self._is_isolating(now) or self._bytes >= self.bytes_max:
            return 0
        held = len(self.records)
        if self.permits is not None:  # An open breaker probes with a job that has not failed yet.
            free = int(all(task.attempts or task.outages for task in self.ready))
        else:
            # A job that waits for this worker's inbox keeps its place, or the worker would hoard.
            stalled = sum(1 for *_, task in self._deferred if task.outages)
            free = self._concurrency - len(self.running) - len(self.ready) - stalled
            free = min(free, self._concurrency + RETRYING_MAX - held)
        return max(0, min(free, self.messages_max - held))

    def finish(self, task: Task, kind: AcknowledgeType = AcknowledgeType.ACCEPT) -> float:
        self._end(task, kind)
        return self.running.pop(task)

    def defer(self, task: Task, until: float) -> None:
        super().defer(task, until)
        self.on_room()

    def is_abandoned(self, task: Task) -> bool:
        """Whether it is another holder's to finish. One that is spent may not have another."""
        return self.records[task].is_lost and not self._is_spent(task)

    def drop_abandoned(self) -> None:
        """Those that are not running."""
        lost = (task for task, record in self.records.items() if record.is_lost)
        if gone := {task for task in lost if task not in self.running and self.is_abandoned(task)}:
            self._suspects = [task for task in self._suspects if task not in gone]
            self._deferred = [entry for entry in self._deferred if entry[2] not in gone]
            heapq.heapify(self._deferred)
            for task in gone:
                if task in self.ready:
                    self.ready.remove(task)
                self._end(task, AcknowledgeType.RELEASE)

    def wind_down(self, assignments: Collection[Assignment]) -> None:
        """Each job that was taken may still run, since to release it would use up a delivery."""

    def is_busy(self, assignments: Collection[Assignment]) -> bool:
        return bool(self.running or (self.permits is None and (self.ready or self._suspects)))

    def buffered(self) -> tuple[int, int]:
        return len(self.records), self._bytes

    def _end(self, task: Task, kind: AcknowledgeType) -> None:
        self.ended.setdefault(kind, []).append(self.records.pop(task))
        self._bytes -= task.size
        self.on_room()

    def _is_spent(self, task: Task) -> bool:
        return self.records[task].delivery_count >= self.deliveries.spent

    def _is_isolating(self, now: float) -> bool:
        self._alone = [task for task in self._alone if task in self.running or task in self.ready]
        return bool(self._alone) and now < self._alone_until

    def _turn(self, task: Task) -> tuple[int, float]:
        """Suspects that wait behind a killer die with it, so each delivery has another order."""
        count = self.records[task].delivery_count
        orders = {0: task.offset, 1: -task.offset}
        return count, orders.get(count - self.deliveries.suspect, random.random())


class JobDispatcher(Dispatcher):
    schedule: Jobs

    def __init__(self, options: Options, problems: Problems) -> None:
        super().__init__(options, problems, Jobs(options))

    def admit(self, now: float) -> None:
        with self.lock:
            self.schedule.drop_abandoned()
            spent = {task: self.schedule.records[task] for task in self.schedule.admit(now)}
        for task, record in spent.items():
            reason = (
                f"It was delivered {record.delivery_count - 1} times, and each time its worker "
                "died, stopped or lost the lock before it was finished."
            )
            self.failed(task, DoNotRetry(reason))

    def failed(self, task: Task, error: BaseException) -> None:
        if isinstance(error, Fenced):
            self.fence(task.assignment)
            self._wait_out(task, "inbox", f"Waiting for the inbox: {error}")
        else:
            super().failed(task, error)

    def fence(self, assignment: Assignment) -> None:
        """The jobs stay, and wait for the partition's inbox to be joined again."""
        assignment.fenced = True

    def _no_more_attempts(self, task: Task, error: BaseException) -> None:
        if self.schedule.is_abandoned(task):  # Its next holder would write a second letter.
            with self.lock:
                self.schedule.finish(task, AcknowledgeType.RELEASE)
        else:
            self._give_up(task, error)

    def _dead_letter(self, task: Task, error: BaseException | None) -> None:
        if self._options.inbox is None:
            self._write_letter(task, error)
        else:  # The caller may be an event loop, or the thread that polls.
            threading.Thread(
                target=self._pass_over, args=(task, error), name="floodmark-letters", daemon=True
            ).start()

    def _pass_over(self, task: Task, error: BaseException | None) -> None:
        assert self._options.inbox is not None
        failures = 0
        while not task.assignment.halted or not failures:
            try:
                self._options.inbox.pass_over(task.assignment.claim, task.offset)
            except (Fenced, InboxUnavailable) as trouble:
                if isinstance(trouble, Fenced):
                    self.fence(task.assignment)
                self._problems.report(
                    "inbox", f"Waiting for the inbox: {describe(trouble)}", lasts=3
                )
                time.sleep(OUTAGE_BACKOFF.after(failures := failures + 1))
            except Exception as trouble:
                self.stop(trouble)
                break
            else:
                self._write_letter(task, error)
                return
        self.defer(task, math.inf)

    def _write_letter(self, task: Task, error: BaseException | None) -> None:
        if self.letters is not None:
            super()._dead_letter(task, error)
            return
        exception = [value for _, value in headers_of_error(error)] if error is not None else []
        with self.lock:  # The broker writes it.
            self.schedule.records[task].exception = exception
            self.counts["dead_lettered"] += 1
            self.schedule.finish(task, AcknowledgeType.REJECT)
