"""The slow work around an assignment, each kind on a thread of its own, so that polling goes on.

An outage of the cluster or the inbox is waited out and reported. Other failures stop the worker.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from confluent_kafka import KafkaException

from floodmark.client.inbox.interface import Fenced, InboxUnavailable
from floodmark.client.worker.cluster import Cluster
from floodmark.client.worker.dispatch import OUTAGE_RETRY, Dispatcher
from floodmark.client.worker.health import Problems, describe
from floodmark.client.worker.letters import load_parked
from floodmark.client.worker.options import Options, wait_after
from floodmark.client.worker.schedule import Assignment

_CHECK_INTERVAL_S = 2


class Errands:
    def __init__(
        self, options: Options, dispatcher: Dispatcher, cluster: Cluster, problems: Problems
    ) -> None:
        #: Assignments that may begin, and their first offsets, for the polling thread.
        self.prepared: deque[tuple[Assignment, int]] = deque()
        self.inbox_is_open = False
        self._options = options
        self._dispatcher = dispatcher
        self._cluster = cluster
        self._problems = problems
        self._closed = threading.Event()
        self._opening = threading.Lock()
        self._advancing: threading.Thread | None = None
        self._advanced: dict[Assignment, int] = {}
        self._spawn(self._watch)

    def close(self) -> None:
        self._closed.set()

    def prepare(self, assignments: list[Assignment], delay_s: float = 0) -> threading.Thread:
        return self._spawn(lambda: self._prepare(assignments, delay_s))

    def advance(self, points: dict[Assignment, int], wait: float = 0) -> None:
        """Tells the inbox. Without `wait`, does nothing while the last telling is under way."""
        if self._options.inbox is None:
            return
        deadline = time.monotonic() + wait
        if self._advancing is not None:
            self._advancing.join(wait)
            if self._advancing.is_alive():
                return
        self._advanced = {each: at for each, at in self._advanced.items() if not each.halted}
        if points := {each: at for each, at in points.items() if self._advanced.get(each) != at}:
            self._advancing = self._spawn(lambda: self._advance(points))
            self._advancing.join(max(0, deadline - time.monotonic()))

    def _spawn(self, errand: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                errand()
            except BaseException as error:
                if not self._closed.is_set():
                    self._dispatcher.stop(error)

        thread = threading.Thread(target=run, name="floodmark-errand", daemon=True)
        thread.start()
        return thread

    def _watch(self) -> None:
        while not self._closed.is_set():
            self._cluster.check()
            with self._dispatcher.lock:
                owned = list(self._dispatcher.schedule.assignments.values())
            self._cluster.find_ends([each.name for each in owned if not each.flowing])
            self._closed.wait(_CHECK_INTERVAL_S)

    def _prepare(self, assignments: list[Assignment], delay_s: float) -> None:
        subject = f"start {id(assignments)}"
        failures = 0
        while not self._closed.wait(delay_s):
            if not (wanted := [each for each in assignments if not each.halted]):
                break
            try:
                committed = self._cluster.committed([each.name for each in wanted])
                for assignment in wanted:
                    assignment.committed = committed[assignment.name]
                self._claim(wanted)
                if self._options.park:
                    load_parked(self._options, wanted)
                self.prepared.extend(self._cluster.starts(wanted).items())
                break
            except (KafkaException, InboxUnavailable, Fenced) as error:
                self._cluster.disconnect()
                failures += 1
                delay_s = wait_after(failures, OUTAGE_RETRY)
                if failures > 2:  # A new topic or coordinator takes a moment.
                    self._problems.report(subject, f"Cannot start {wanted[0]}: {describe(error)}")
        self._problems.clear(subject)

    def _claim(self, assignments: list[Assignment]) -> None:
        if (inbox := self._options.inbox) is None:
            return
        with self._opening:
            if not self.inbox_is_open and not self._closed.is_set():
                inbox.open(self._options.concurrency, self._options.is_async)
                self.inbox_is_open = True
        ids = self._cluster.topic_ids({each.topic for each in assignments})
        for assignment in assignments:
            if assignment.claim is None and not assignment.halted:
                assignment.claim = inbox.claim(
                    self._options.group,
                    *assignment.name,
                    topic_id=ids[assignment.topic],
                    committed=assignment.committed if assignment.committed >= 0 else None,
                )

    def _advance(self, points: dict[Assignment, int]) -> None:
        assert self._options.inbox is not None
        for assignment, offset in points.items():
            try:
                self._options.inbox.advance(assignment.claim, offset)
                self._advanced[assignment] = offset
            except Fenced:
                self._dispatcher.fence(assignment)
            except InboxUnavailable as error:
                self._problems.report("inbox", f"Waiting for the inbox: {describe(error)}", lasts=3)
                return
