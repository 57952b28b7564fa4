"""One run of a worker: its parts are started in order, and it ends within a deadline."""

import threading
import time
from typing import TYPE_CHECKING

from floodmark.client.errors import ClientError
from floodmark.client.inbox.interface import Backend
from floodmark.client.worker.background import Background
from floodmark.client.worker.cluster import Cluster
from floodmark.client.worker.dead_letter_writer import DeadLetterWriter
from floodmark.client.worker.dispatch import Dispatcher
from floodmark.client.worker.health import Health, Problems, State, log
from floodmark.client.worker.options import Options
from floodmark.client.worker.polling import Poller
from floodmark.client.worker.runners import Coroutines, Threads
from floodmark.client.worker.schedule import Partition

if TYPE_CHECKING:
    from floodmark.client.worker.queue.polling import QueuePoller

#: The time for the last commit and for leaving the group, after the handlers have had theirs.
CLOSE_S = 5.0


class Lifecycle:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.problems = Problems()
        self.dispatcher = _dispatcher_for(options, self.problems)
        self.cluster: Cluster | None = None
        self.poller: Poller | QueuePoller | None = None
        self._claimed = threading.Lock()
        self._background: Background | None = None
        self._done = threading.Event()
        self._ended = False

    def claim(self) -> None:
        if not self._claimed.acquire(blocking=False):
            raise ClientError("A worker runs once. Make a new one to run again.")

    def start(self, runners: Threads | Coroutines) -> None:
        # A daemon, because closing a consumer takes no timeout and may wait for a dead broker.
        threading.Thread(
            target=self._run, args=[runners], name="floodmark-poll", daemon=True
        ).start()

    def is_over(self) -> bool:
        if self._done.is_set():
            return True
        if (stop_time := self.dispatcher.stop_time) is None:
            return False
        drained_at = self.poller and self.poller.drained_at
        if time.monotonic() < (drained_at or stop_time + self.options.drain_timeout) + CLOSE_S:
            return False
        log.warning("Stopped without an answer from the cluster, so some work may be redone.")
        return True

    def end(self) -> None:
        self._ended = True
        self.dispatcher.stop()
        with self.dispatcher.lock:
            self.dispatcher.schedule.halt(self.dispatcher.schedule.assignments.values())
        if self._background is not None:
            self._background.close()
        if self.dispatcher.letters is not None:
            self.dispatcher.letters.close()

    @property
    def open_inbox(self) -> Backend | None:
        is_open = self._background and self._background.starter.inbox_is_open
        return self.options.inbox if is_open else None

    def raise_failure(self) -> None:
        if self.dispatcher.failure is not None:
            raise self.dispatcher.failure

    def health(self) -> Health:
        now = time.monotonic()
        with self.dispatcher.lock:
            partitions = tuple(sorted(self.dispatcher.schedule.assignments))
            oldest = next(iter(self.dispatcher.schedule.running.items()), None)
        if self.poller and not isinstance(self.poller, Poller):
            partitions = tuple(sorted(self.poller.partitions))
        state = self._state()
        problems = [] if self._ended else self.problems.current()
        limit = self.options.stuck_after or self.options.max_poll_interval
        if oldest is not None and now - oldest[1] > limit:
            problems.append(f"The handler of {oldest[0]} has run for {now - oldest[1]:.0f} s.")
        if state == "running" and self.poller and now - self.poller.polled_at > limit:
            problems.append(f"No poll for {now - self.poller.polled_at:.0f} s. Is a hook hung?")
        if self.dispatcher.failure is not None:
            problems.append(str(self.dispatcher.failure))
        return Health(state=state, problems=tuple(problems), partitions=partitions)

    def lags(self) -> dict[Partition, int]:
        if not isinstance(self.poller, Poller):
            return self.poller.lags if self.poller else {}
        assert self.cluster is not None
        with self.dispatcher.lock:
            owned = self.dispatcher.schedule.assignments
            points = {name: each.commit_point for name, each in owned.items()}
        known = self.poller.end_offsets, self.cluster.end_offsets
        ends = {name: max(each.get(name, -1) for each in known) for name in points}
        return {
            name: max(0, ends[name] - at) for name, at in points.items() if min(at, ends[name]) >= 0
        }

    def _state(self) -> State:
        if self._ended:
            return "stopped"
        if not self._claimed.locked():
            return "new"
        if self.dispatcher.stop_time is not None:
            return "stopping"
        return "running" if self.poller and self.poller.has_joined else "starting"

    def _run(self, runners: Threads | Coroutines) -> None:
        options, dispatcher, problems = self.options, self.dispatcher, self.problems
        try:
            self.cluster = Cluster(options, problems)
            deadline = time.monotonic() + options.connect_timeout
            while dispatcher.stop_time is None and not self.cluster.connect(deadline):
                pass
            self.cluster.disconnect()
            if dispatcher.stop_time is None and options.queue:
                self._run_queue(runners, self.cluster)
            elif dispatcher.stop_time is None:
                if options.dead_letters is not None:
                    dispatcher.letters = DeadLetterWriter(options, problems, dispatcher.stop_at)
                self._background = Background(options, dispatcher, self.cluster, problems)
                self.poller = Poller(options, dispatcher, runners, self._background, problems)
                self.poller.run()
        except BaseException as error:
            dispatcher.stop(error)
        finally:
            self._done.set()

    def _run_queue(self, runners: Threads | Coroutines, cluster: Cluster) -> None:
        from floodmark.client.worker.queue.jobs import JobDispatcher
        from floodmark.client.worker.queue.polling import QueuePoller

        assert isinstance(self.dispatcher, JobDispatcher)
        self.poller = QueuePoller(self.options, self.dispatcher, runners, cluster, self.problems)
        self._background = self.poller.background
        self.poller.run()


def _dispatcher_for(options: Options, problems: Problems) -> Dispatcher:
    """Only a queue needs Floodmark's own protocol code, which takes a while to import."""
    if not options.queue:
        return Dispatcher(options, problems)
    from floodmark.client.share.consumer import identity_for
    from floodmark.client.worker.queue.jobs import JobDispatcher

    identity_for(options.consumer)  # So that a setting is refused before anything connects.
    return JobDispatcher(options, problems)
