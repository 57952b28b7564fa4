"""The worker as its users see it."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from floodmark.client.config import Bootstrap, Config
from floodmark.client.errors import ClientError, ConfigError
from floodmark.client.inbox.inboxes import RedisInbox, SqlInbox
from floodmark.client.worker.health import Health
from floodmark.client.worker.lifecycle import Lifecycle
from floodmark.client.worker.options import (
    DEFAULT_ORDER,
    Assignor,
    Hook,
    Options,
    Order,
    Retry,
    Start,
)
from floodmark.client.worker.runners import Coroutines, Threads

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_WATCH_S = 0.02
_CLEAN_UP_S = 1.0

_DEFAULT_HANDLERS = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_stops: list[Callable[[], None]] = []
_on_main_thread: list[Callable[[], None]] = []


class Worker:
    """Calls `handler` at least once for each message, and commits only what is finished.

    A plain handler runs on `concurrency` threads, and an `async` one as that many tasks. A worker
    runs once. Times are in seconds, and an argument that cannot work raises ConfigError.

    - `topics` are names, or patterns that begin with `^`. A missing topic is reported and waited
      for. New topics and partitions are seen within 5 s, or under `group.protocol=consumer` when
      the broker assigns them.
    - `queue` makes `group` a share group, whose workers share each partition, job by job. A worker
      takes jobs as it can start them, keeps their locks, and accepts each when it is finished. It
      refuses `park`, `assignor`, the hooks, an `order` but "none", and a `start_at` but "start" or
      "end". Without `dead_letters`, a job that keeps failing goes to its topic plus `.queue.dlq`.
    - `order` says which messages wait for each other: those of one key in a partition, those of one
      partition, or none. Under "key", messages without a key are in no order.
    - `decode` turns the value's bytes into `message.value`. A tombstone's value stays None.
    - `dead_letters` is the topic for messages that keep failing. After `breaker` of them in a row
      the worker pauses; None means no limit.
    - `park` sends a key's later messages after its dead letter. The worker stops when `max_parked`
      are waiting.
    - `start_at` applies where neither the inbox nor the group has an offset: "start" (the default),
      "end", an offset, a datetime with a time zone, or an offset for each (topic, partition). Under
      "end" or a single offset, a partition that is newer than the worker is read from its start.
    - `assignor` is "cooperative-sticky" by default, "range" or "roundrobin". A group's members must
      have one in common. Under `group.protocol=consumer` it is "uniform" or "range", and by default
      the broker chooses.
    - `on_assign` and `on_revoke` are plain or async functions of a list of (topic, partition). They
      hold up polling, and one that raises stops the worker. After `on_revoke` has raised there is
      no last commit.
    - `max_buffered` and `max_buffered_bytes` bound the unfinished messages. Half is split evenly
      among the partitions, and one that has used its room is paused. One read of up to 200 messages
      may pass the bounds, and librdkafka prefetches about 16 MiB more.
    - `drain_timeout` is how long handlers get at a revocation or a stop. In its first half,
      messages below one that has started may start too, so that the commit covers all finished
      work. A rebalance allows at most half of `max.poll.interval.ms`, and a stop adds 5 s for the
      commit.
    - `connect_timeout` bounds the wait for the first broker. Later outages are waited out.
    - `stuck_after` (by default `max.poll.interval.ms`) is how long a handler may run before the
      worker is unhealthy. Polling goes on, so a slow handler causes no rebalance.
    - `config` takes librdkafka's consumer settings, except those that would void a guarantee.
    """

    def __init__(
        self,
        bootstrap: Bootstrap,
        *,
        group: str,
        topics: Iterable[str],
        handler: Callable[..., Any],
        queue: bool = False,
        concurrency: int = 16,
        order: Order = DEFAULT_ORDER,
        decode: Callable[[bytes], Any] | None = None,
        retry: Retry = Retry(),  # noqa: B008  # It is frozen.
        dead_letters: str | None = None,
        breaker: int | None = 20,
        park: bool = False,
        max_parked: int = 100_000,
        inbox: SqlInbox | RedisInbox | None = None,
        start_at: Start | None = None,
        assignor: Assignor | None = None,
        on_assign: Hook | None = None,
        on_revoke: Hook | None = None,
        max_buffered: int = 20_000,
        max_buffered_bytes: int = 64 * 1024 * 1024,
        commit_interval: float = 0.5,
        drain_timeout: float = 10.0,
        connect_timeout: float = 10.0,
        stuck_after: float | None = None,
        config: Config | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        if isinstance(topics, bytes) or not isinstance(topics, Iterable):
            raise ConfigError("topics is a list of names.")
        arguments["topics"] = [topics] if isinstance(topics, str) else list(topics)
        if inbox is not None:
            if not isinstance(inbox, SqlInbox | RedisInbox):
                raise ConfigError("inbox is an SqlInbox or a RedisInbox.")
            arguments["inbox"] = inbox._backend
        self._set_up(arguments)

    def _set_up(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._options = Options(**arguments)
        self._lifecycle = Lifecycle(self._options)

    def _join_as_queue(self) -> None:
        """For `floodmark work --queue`. The application may hold this worker and its metrics."""
        self._set_up(self._arguments | {"queue": True})

    def run(self) -> None:
        """Works until `stop`, SIGTERM or Ctrl-C. Raises a ClientError if it cannot go on.

        It takes those signals only on the main thread, and only if the application has no handler
        of its own. A second signal acts as it would have without the worker.
        """
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            raise ClientError("run() would block the event loop. Use `await worker.run_async()`.")
        with _stopping_on_signal(self.stop):
            if self._options.is_async:
                asyncio.run(self.run_async())
                return
            self._lifecycle.claim()
            runners = Threads(self._options, self._lifecycle.dispatcher)
            try:
                self._lifecycle.start(runners)
                while not self._lifecycle.is_over():
                    time.sleep(_WATCH_S)
            finally:
                self._lifecycle.end()
                runners.close()
                self._close_inbox().join(_CLEAN_UP_S)
        self._lifecycle.raise_failure()

    async def run_async(self) -> None:
        """`run` for asyncio. Cancelling it stops the worker gracefully first."""
        options, lifecycle = self._options, self._lifecycle
        lifecycle.claim()
        runners = (Coroutines if options.is_async else Threads)(options, lifecycle.dispatcher)
        with _stopping_on_signal(self.stop):
            try:
                lifecycle.start(runners)
                try:
                    await self._until(lifecycle.is_over)
                except asyncio.CancelledError:
                    self.stop()
                    await self._until(lifecycle.is_over)
                    raise
            finally:
                lifecycle.end()
                if isinstance(runners, Threads):
                    runners.close()
                else:
                    await runners.close(_CLEAN_UP_S)
                    if (inbox := lifecycle.open_inbox) is not None:
                        with contextlib.suppress(TimeoutError):
                            await asyncio.wait_for(inbox.aclose(), _CLEAN_UP_S)
                closing, deadline = self._close_inbox(), time.monotonic() + _CLEAN_UP_S
                await self._until(lambda: not closing.is_alive() or time.monotonic() > deadline)
        lifecycle.raise_failure()

    def stop(self) -> None:
        """Asks the worker to drain, commit and return. Safe in any thread, handler or signal."""
        self._lifecycle.dispatcher.stop()

    def health(self) -> Health:
        """The worker's state and problems just now. Any thread may ask."""
        return self._lifecycle.health()

    @cached_property
    def metrics(self) -> "CollectorRegistry":
        """A Prometheus registry with this worker's metrics alone."""
        from floodmark.client.worker.metrics import WorkerMetrics

        return WorkerMetrics(lambda: self._lifecycle).registry

    @staticmethod
    async def _until(condition: Callable[[], bool]) -> None:
        while not condition():
            await asyncio.sleep(_WATCH_S)

    def _close_inbox(self) -> threading.Thread:
        """On a thread, since a store that hangs must not hold up the exit."""
        inbox = self._lifecycle.open_inbox
        closing = threading.Thread(target=None if inbox is None else inbox.close, daemon=True)
        closing.start()
        return closing


@contextlib.contextmanager
def _stopping_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Turns the first SIGTERM or Ctrl-C into a request that every running worker stop."""
    is_main = threading.current_thread() is threading.main_thread()
    _stops.append(stop)
    if is_main:
        _on_main_thread.append(stop)
        for number, default in _DEFAULT_HANDLERS.items():
            if signal.getsignal(number) == default:
                signal.signal(number, _stop_all)
    try:
        yield
    finally:
        _stops.remove(stop)
        if is_main:
            _on_main_thread.remove(stop)
            if not _on_main_thread:
                _restore_signals()


def _stop_all(number: int, frame: Any) -> None:
    _restore_signals()
    for stop in list(_stops):
        stop()


def _restore_signals() -> None:
    for number, default in _DEFAULT_HANDLERS.items():
        if signal.getsignal(number) is _stop_all:
            signal.signal(number, default)  # type: ignore[arg-type]
