"""The thread that takes a queue's jobs as runners come free, and acknowledges those that end."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from floodmark.client.errors import ClientError, ClusterUnavailable, ConfigError, WorkerFailed
from floodmark.client.records.samples import Samples
from floodmark.client.share.consumer import ShareConsumer
from floodmark.client.share.policy import Policy, Reset
from floodmark.client.share.records import ShareRecord
from floodmark.client.worker.background import Background
from floodmark.client.worker.cluster import Cluster
from floodmark.client.worker.dead_letter_writer import DeadLetterWriter
from floodmark.client.worker.health import Problems, log
from floodmark.client.worker.options import Options
from floodmark.client.worker.queue.jobs import Deliveries, JobDispatcher
from floodmark.client.worker.queue.starting import QueueStarter
from floodmark.client.worker.runners import Coroutines, Threads
from floodmark.client.worker.schedule import Assignment, Partition
from floodmark.client.worker.starting import Progress
from floodmark.config.group import default_dead_letter_topic

_POLL_S = 0.05
_OFFSETS_INTERVAL_S = 2
#: An operator may lower the delivery limit under a running worker.
_POLICY_INTERVAL_S = 60


class QueuePoller:
    commit_failures = 0

    def __init__(
        self,
        options: Options,
        dispatcher: JobDispatcher,
        runners: Threads | Coroutines,
        cluster: Cluster,
        problems: Problems,
    ) -> None:
        self.polled_at = time.monotonic()
        self.drained_at: float | None = None
        self.times_assigned = 0
        self.partitions: set[Partition] = set()
        self.lags: dict[Partition, int] = {}
        self._options = options
        self._dispatcher = dispatcher
        self._jobs = dispatcher.schedule
        self._owned = dispatcher.schedule.assignments
        self._runners = runners
        self._problems = problems
        self._consumer = ShareConsumer(options.consumer, options.group, options.topics)
        self._jobs.on_room = self._consumer.wake
        starter = partial(QueueStarter, self._consumer)
        self.background = Background(options, dispatcher, cluster, problems, starter)
        self._topic_ids: dict[Partition, bytes] = {}
        self._starting: set[Assignment] = set()
        self._readable: set[object] | None = None
        self._closed = threading.Event()

    @property
    def has_joined(self) -> bool:
        return self._consumer.has_joined

    @property
    def lost_locks(self) -> int:
        return self._consumer.lost_count

    def run(self) -> None:
        try:
            self._join()
            while self._dispatcher.stop_time is None:
                self._follow_assignment()
                self._step(takes_jobs=True)
        except BaseException as error:
            self._dispatcher.stop(error)
        try:
            self._drain()
        finally:
            self._closed.set()
            self.partitions = set()
            self.drained_at = time.monotonic()
            if not self._consumer.close():
                log.warning("Stopped with acknowledgements unanswered, so some jobs may be redone.")

    def _join(self) -> None:
        options, dispatcher = self._options, self._dispatcher
        starter = self.background.starter
        assert isinstance(starter, QueueStarter)
        begins_at_start = (options.start_at or options.reset) == "start"
        policy = self._follow_policy(
            options.connect_timeout, "earliest" if begins_at_start else None
        )
        if starter.begins_at_end and not starter.place_at_end():
            policy = self._follow_policy(options.connect_timeout, "latest")
        starter.distrusts_broker = not policy.keeps_letters
        starter.skips_backlog = policy.skips_backlog
        if options.dead_letters is not None or not policy.keeps_letters:
            dispatcher.letters = DeadLetterWriter(
                options, self._problems, dispatcher.stop_at, default_dead_letter_topic
            )
        self._consumer.restrict([])
        self._consumer.join()
        threading.Thread(target=self._watch, name="floodmark-background", daemon=True).start()

    def _follow_policy(self, timeout_s: float, reset: Reset | None = None) -> Policy:
        policy = self._consumer.make_safe(timeout_s, reset)
        options = self._options
        must_see_letters = options.dead_letters is not None or bool(
            options.inbox and options.inbox.passes_connection
        )
        self._jobs.deliveries = Deliveries.under(policy, must_see_letters)
        return policy

    def _step(self, takes_jobs: bool) -> None:
        now = self.polled_at = time.monotonic()
        self._dispatcher.admit(now)
        wait_s = min(_POLL_S, self._dispatcher.tick())
        with self._dispatcher.lock:
            room = self._jobs.room(now) if takes_jobs else 0
        self._acknowledge()
        for subject, text in self._consumer.problems().items():
            self._problems.report(subject, text, lasts=1)
        try:
            records = self._consumer.poll(room, max(wait_s, 0.001))
        except ClientError as error:
            is_setup = isinstance(error, ConfigError)
            self._dispatcher.stop(error if is_setup else WorkerFailed(str(error)))
            time.sleep(0.005)  # It raises at once from here on, and the handlers have yet to end.
        else:
            if records:
                self._receive(records)

    def _receive(self, records: list[ShareRecord]) -> None:
        names = [(each.message.topic() or "", each.partition.partition) for each in records]
        with self._dispatcher.lock:
            self._jobs.receive(
                [(self._owned[at], each) for at, each in zip(names, records, strict=True)]
            )

    def _acknowledge(self) -> None:
        with self._dispatcher.lock:
            ended, self._jobs.ended = self._jobs.ended, {}
        for kind, records in ended.items():
            self._consumer.acknowledge(records, kind)

    def _follow_assignment(self) -> None:
        """A partition is fetched from once it has been started.

        It stays started when it is taken away, since its jobs may be running, or on their way here.
        """
        while self.background.prepared:
            started = self.background.prepared.popleft()[0]
            self._starting.discard(started)
            started.is_fetching, started.fenced = True, False
        assigned = {(topic, at.partition): at for at, topic in self._consumer.assignment.items()}
        if gained := sorted(assigned.keys() - self.partitions):
            self.times_assigned += 1
            log.info("Assigned %s", ", ".join(f"{topic}[{number}]" for topic, number in gained))
        self.partitions = set(assigned)
        with self._dispatcher.lock:
            for name, at in assigned.items():
                # While it was another worker's, the inbox may have lost that one's jobs.
                if name in gained or self._topic_ids.get(name) != at.topic_id:
                    self._topic_ids[name] = at.topic_id
                    (self._owned.get(name) or self._jobs.open(*name)).fenced = True
            fenced = {each for each in self._owned.values() if each.fenced} - self._starting
            if fenced:
                in_use = {task.assignment.name for task in self._jobs.records} | self.partitions
                fenced = {each for each in fenced if each.name in in_use}
        if fenced:
            for each in fenced:
                each.is_fetching = False
            self._starting |= fenced
            self.background.prepare(list(fenced))
        readable = {at for name, at in assigned.items() if self._owned[name].is_fetching}
        if readable != self._readable:
            self._readable = {*readable}
            self._consumer.restrict(readable)

    def _drain(self) -> None:
        """Jobs may start for half of the time, and the rest is left to those that are running."""
        began = self._dispatcher.stop_time or time.monotonic()
        allowed, owned = self._options.drain_timeout, list(self._owned.values())

        def run_while(is_busy: Callable[[], bool], deadline: float) -> None:
            while time.monotonic() < deadline and is_busy():
                self._step(takes_jobs=False)

        def is_busy() -> bool:
            with self._dispatcher.lock:
                return self._jobs.is_busy(owned)

        self._step(takes_jobs=False)
        run_while(lambda: self._consumer.is_fetching or is_busy(), began + allowed / 2)
        with self._dispatcher.lock:
            self._jobs.halt(owned)
        run_while(lambda: bool(self._jobs.running), began + allowed)
        with self._dispatcher.lock:
            self._jobs.close(owned)
            left = list(self._jobs.running)
        if left:
            log.warning("Leaving %d running handlers behind, such as for %s.", len(left), left[0])
            self._runners.interrupt()
        self._acknowledge()

    def _watch(self) -> None:
        """Learns the lag, and tells the inbox what the whole group has finished."""
        policy_due_at = time.monotonic() + _POLICY_INTERVAL_S
        try:
            while not self._closed.wait(_OFFSETS_INTERVAL_S):
                with suppress(ClusterUnavailable):  # The heartbeats report it.
                    self._read_offsets()
                    if time.monotonic() > policy_due_at:
                        self._follow_policy(0)
                        policy_due_at = time.monotonic() + _POLICY_INTERVAL_S
        except BaseException as error:
            if not self._closed.is_set():
                self._dispatcher.stop(error)

    def _read_offsets(self) -> None:
        with self._dispatcher.lock:
            started = [each for each in self._owned.values() if each.is_fetching]
        started = [each for each in started if each.name in self.partitions]
        offsets = self._consumer.offsets()
        known = {each: offsets[each.name] for each in started if each.name in offsets}
        self.lags = {each.name: at.lag for each, at in known.items() if at.lag >= 0}
        self.background.advance(
            {each: Progress(max(at.start, 0), Samples()) for each, at in known.items()}
        )
