"""The slow work around an assignment, each kind on a thread of its own, so that polling goes on.

An outage of the cluster or the inbox is waited out and reported. Other failures stop the worker.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaException

from floodmark.client.backoff import OUTAGE_BACKOFF
from floodmark.client.errors import ClusterUnavailable
from floodmark.client.inbox.interface import Fenced, InboxUnavailable
from floodmark.client.records.samples import Samples
from floodmark.client.worker.cluster import Cluster
from floodmark.client.worker.dispatch import Dispatcher
from floodmark.client.worker.health import Problems, describe
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment
from floodmark.client.worker.starting import Progress, Starter
from floodmark.client.worker.truncation import Comparison

_CHECK_INTERVAL_S = 2
_SESSION_CHECK_INTERVAL_S = 60
#: The brokers' default under the consumer protocol, and by default the least that they allow.
_DEFAULT_SESSION_TIMEOUT_S = 45.0

_Step = Callable[[list[Assignment]], None]


class Background:
    def __init__(
        self,
        options: Options,
        dispatcher: Dispatcher,
        cluster: Cluster,
        problems: Problems,
        starter: Callable[[Options, Cluster, threading.Event], Starter] = Starter,
    ) -> None:
        #: Assignments that may begin, where, and their logs' starts, for the polling thread.
        self.prepared: deque[tuple[Assignment, Progress, int]] = deque()
        #: The answers to `compare`, also for the polling thread.
        self.compared: deque[tuple[Assignment, Comparison]] = deque()
        #: The group's, under the consumer protocol.
        self.session_timeout_s = _DEFAULT_SESSION_TIMEOUT_S
        self._closed = threading.Event()
        self.starter = starter(options, cluster, self._closed)
        self._options = options
        self._dispatcher = dispatcher
        self._cluster = cluster
        self._problems = problems
        self._advancing: threading.Thread | None = None
        self._advanced: dict[Assignment, Progress] = {}
        self._next_check = 0.0
        self._spawn(self._watch)

    def close(self) -> None:
        self._closed.set()

    def prepare(
        self, assignments: list[Assignment], delay_s: float = 0, before: Progress | None = None
    ) -> threading.Thread:
        """`before` is how far this worker had got in the one partition, when its log changed."""

        def start(wanted: list[Assignment]) -> None:
            self.prepared.extend(self.starter.start(wanted, before))

        return self._spawn(self._retry_until_done, start, assignments, delay_s)

    def compare(self, assignment: Assignment, samples: Samples) -> None:
        def compare(_: list[Assignment]) -> None:
            self.compared.append((assignment, self._cluster.compare(assignment, samples)))

        self._spawn(self._retry_until_done, compare, [assignment])

    def advance(
        self, progress: dict[Assignment, Progress], wait: float = 0
    ) -> dict[Assignment, Progress]:
        """Tells the inbox, and returns what the group may commit, which is never ahead of it.

        Without `wait`, the inbox is told nothing new while the last call to it is under way.
        """
        if self._options.inbox is None:
            return progress
        now = time.monotonic()
        if self._advancing is not None:
            self._advancing.join(wait)
        if self._advancing is None or not self._advancing.is_alive():
            owned = self._dispatcher.schedule.assignments
            self._advanced = {
                each: at
                for each, at in self._advanced.items()
                if each in progress or owned.get(each.name) is each
            }
            news = {each: at for each, at in progress.items() if self._advanced.get(each) != at}
            if now >= self._next_check:  # With no traffic, only this finds a restored database.
                news, self._next_check = progress, now + _CHECK_INTERVAL_S
            if news:
                self._advancing = self._spawn(self._advance, news)
                self._advancing.join(max(0, now + wait - time.monotonic()))
        return {each: self._advanced[each] for each in progress if each in self._advanced}

    def _spawn(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                if not self._closed.is_set():
                    self._dispatcher.stop(error)

        thread = threading.Thread(target=run, name="floodmark-background", daemon=True)
        thread.start()
        return thread

    def _watch(self) -> None:
        ask_at = 0.0
        while not self._closed.is_set():
            if self._options.uses_consumer_protocol and time.monotonic() >= ask_at:
                with suppress(KafkaException):
                    told = self._cluster.session_timeout_s()
                    self.session_timeout_s = told or _DEFAULT_SESSION_TIMEOUT_S
                    ask_at = time.monotonic() + _SESSION_CHECK_INTERVAL_S if told else math.inf
            with self._dispatcher.lock:
                owned = list(self._dispatcher.schedule.assignments.values())
            self._cluster.check([each.name for each in owned])
            self._cluster.find_ends([each.name for each in owned if not each.is_fetching])
            self._closed.wait(_CHECK_INTERVAL_S)

    def _retry_until_done(
        self, step: _Step, assignments: list[Assignment], delay_s: float = 0
    ) -> None:
        """Tries until it works. A leader that does not answer holds up only its own partitions."""
        subject = f"start {id(assignments)}"
        failures = 0
        while not self._closed.wait(delay_s):
            if not (wanted := [each for each in assignments if not each.halted]):
                break
            try:
                step(wanted)
                break
            except (KafkaException, ClusterUnavailable, InboxUnavailable, Fenced) as error:
                self._cluster.disconnect()
                failures += 1
                delay_s = OUTAGE_BACKOFF.after(failures)
                if failures > 2:  # A new topic or coordinator takes a moment.
                    self._problems.report(subject, f"Cannot start {wanted[0]}: {describe(error)}")
                if isinstance(error, KafkaException) and self._split(step, wanted):
                    break
        self._problems.clear(subject)

    def _split(self, step: _Step, wanted: list[Assignment]) -> bool:
        """Gives each leader's partitions a thread of their own, if there are several leaders."""
        with suppress(KafkaException):
            if len(wanted) > 1 and len(groups := self._cluster.by_leader(wanted)) > 1:
                for group in groups:
                    self._spawn(self._retry_until_done, step, group)
                return True
        return False

    def _advance(self, progress: dict[Assignment, Progress]) -> None:
        assert self._options.inbox is not None
        for assignment, reached in progress.items():
            try:
                self._options.inbox.advance(assignment.claim, *reached)
                self._advanced[assignment] = reached
            except Fenced:
                self._dispatcher.fence(assignment)
            except InboxUnavailable as error:
                self._problems.report("inbox", f"Waiting for the inbox: {describe(error)}", lasts=3)
                return
