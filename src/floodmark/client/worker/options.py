"""A worker's arguments, checked before anything connects."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, cast

from floodmark.client.config import (
    Bootstrap,
    Config,
    check_choice,
    check_count,
    check_seconds,
    check_topic,
    consumer_config,
    is_true,
    uses_consumer_protocol,
)
from floodmark.client.errors import ConfigError
from floodmark.client.inbox.interface import Backend
from floodmark.client.records.dead_letters import ledger_topic
from floodmark.client.worker.schedule import Partition

Order = Literal["key", "partition", "none"]
Assignor = Literal["cooperative-sticky", "range", "roundrobin", "uniform"]
Start = Literal["start", "end"] | int | datetime | Mapping[Partition, int]
Hook = Callable[[list[Partition]], object]

_RESETS = {"earliest": "start", "smallest": "start", "beginning": "start"}
_RESETS |= {"latest": "end", "largest": "end", "end": "end"}
_DEFAULTS = {
    "topic.metadata.refresh.interval.ms": 5000,  # How soon a new topic or partition is seen.
    "fetch.queue.backoff.ms": 10,  # The default second starves a worker that empties the queue.
    "fetch.wait.max.ms": 100,  # A resumed partition waits for the fetch that is under way.
    "queued.max.messages.kbytes": 16 * 1024,
    "queued.min.messages": 20_000,
    "receive.message.max.bytes": 1_000_000_000,  # It is also the most that zstd may expand to.
}
_CONSUMER_ONLY = (
    *("group.", "session.", "heartbeat.", "coordinator.", "partition.assignment.", "max.poll."),
    *("fetch.", "max.partition.", "queued.", "auto.", "enable.auto.", "enable.partition."),
    *("isolation.", "check.", "offset.", "consume.", "stat", "on_commit", "error_cb", "logger"),
    "receive.message.",
)
#: They describe a place in a consumer group, or its reading, which a member of a queue lacks.
_NOT_FOR_QUEUES = (
    *("group.instance.id", "group.protocol", "group.protocol.type", "group.remote.assignor"),
    *("partition.assignment.strategy", "session.timeout.ms", "heartbeat.interval.ms"),
    *("topic.blacklist", "on_commit"),
)


class _Unsaid(str):
    """A default that can be told from the same value when it is given."""


DEFAULT_ORDER = cast(Order, _Unsaid("key"))


@dataclass(frozen=True, kw_only=True)
class Retry:
    """How often a handler is tried for one message. `attempts` counts the first try.

    The wait starts at `backoff` seconds and doubles, with jitter, up to `max_backoff`. A new owner
    of the partition, or holder of the job, counts afresh.
    """

    attempts: int = 5
    backoff: float = 0.2
    max_backoff: float = 30.0

    def __post_init__(self) -> None:
        check_count("attempts", self.attempts)
        check_seconds("backoff", self.backoff, least=0)
        check_seconds("max_backoff", self.max_backoff, least=0)


@dataclass(kw_only=True)
class Options:
    bootstrap: Bootstrap
    group: str
    topics: list[str]
    handler: Callable[..., Any]
    queue: bool
    concurrency: int
    order: Order
    decode: Callable[[bytes], Any] | None
    retry: Retry
    dead_letters: str | None
    breaker: int | None
    park: bool
    max_parked: int
    inbox: Backend | None
    start_at: Start | None
    assignor: Assignor | None
    on_assign: Hook | None
    on_revoke: Hook | None
    max_buffered: int
    max_buffered_bytes: int
    commit_interval: float
    drain_timeout: float
    connect_timeout: float
    stuck_after: float | None
    config: Config | None

    def __post_init__(self) -> None:
        for name in ("concurrency", "max_parked", "max_buffered", "max_buffered_bytes"):
            check_count(name, getattr(self, name))
        for name in ("commit_interval", "drain_timeout", "connect_timeout"):
            check_seconds(name, getattr(self, name))
        if self.stuck_after is not None:
            check_seconds("stuck_after", self.stuck_after)
        if self.breaker is not None:
            check_count("breaker", self.breaker)
        check_choice("order", self.order, ("key", "partition", "none"))
        check_choice("park", self.park, (True, False))
        if not isinstance(self.retry, Retry):
            raise ConfigError("retry is a Retry, such as Retry(attempts=5, backoff=0.2).")
        check_choice("queue", self.queue, (True, False))
        if self.queue:
            self._check_queue()
        self._check_topics()
        self._check_callables()
        self._check_start()
        self.is_async = _is_kind(inspect.iscoroutinefunction, self.handler)
        self._read_config()

    def connection_config(self) -> dict[str, Any]:
        """The settings for the clients that work beside the consumer: addresses and security."""
        items = self.consumer.items()
        return {name: value for name, value in items if not name.startswith(_CONSUMER_ONLY)}

    def reads(self, topic: str) -> bool:
        return any(
            re.search(name, topic) if name.startswith("^") else name == topic
            for name in self.topics
        )

    def _check_queue(self) -> None:
        if self.park or not (self.order is DEFAULT_ORDER or self.order == "none"):
            name = "park" if self.park else f"order={self.order!r}"
            raise ConfigError(f"A queue's jobs run in no order. Drop {name}, or use a group.")
        self.order = "none"
        for name in ("assignor", "on_assign", "on_revoke"):
            if getattr(self, name) is not None:
                raise ConfigError(f"A member of a queue owns no partition. Drop {name}.")
        if self.start_at not in (None, "start", "end"):
            raise ConfigError(
                "For a queue, start_at is 'start' or 'end'. To begin elsewhere, place the group "
                "with `floodmark groups reset --queue`."
            )

    def _check_topics(self) -> None:
        if not self.topics:
            raise ConfigError("topics is empty. Name at least one.")
        for topic in self.topics:
            if isinstance(topic, str) and topic.startswith("^"):
                try:
                    re.compile(topic)
                except re.error as error:
                    raise ConfigError(f"The pattern {topic!r} is not valid: {error}.") from None
            else:
                check_topic(topic)
        self.topics = list(dict.fromkeys(self.topics))
        if self.park and (self.dead_letters is None or self.order != "key"):
            raise ConfigError("park needs dead_letters and order='key'.")
        if self.dead_letters is not None:
            check_topic(self.dead_letters)
            for own in (self.dead_letters, ledger_topic(self.dead_letters))[: 1 + bool(self.park)]:
                check_topic(own)
                if self.reads(own):
                    raise ConfigError(f"The worker would read {own}, which it writes failures to.")

    def _check_callables(self) -> None:
        for name in ("handler", "decode", "on_assign", "on_revoke"):
            function: Any = getattr(self, name)
            if function is None and name != "handler":
                continue
            if not callable(function):
                raise ConfigError(f"{name} is a function, and {function!r} is not.")
            if _is_kind(inspect.isgeneratorfunction, function) or _is_kind(
                inspect.isasyncgenfunction, function
            ):
                raise ConfigError(f"{name} is a generator, so a call would not run it.")
        if _is_kind(inspect.iscoroutinefunction, self.decode):
            raise ConfigError("decode is a plain function. Await in the handler instead.")
        passes_connection = self.inbox is not None and self.inbox.passes_connection
        arguments = ["message", "connection"] if passes_connection else ["message"]
        try:
            inspect.signature(self.handler, follow_wrapped=False).bind(*arguments)
        except TypeError:
            why = "With an SqlInbox" if passes_connection else "Without an SqlInbox"
            raise ConfigError(f"{why}, the handler must take ({', '.join(arguments)}).") from None
        except ValueError:  # A built-in function may have no signature.
            pass

    def _check_start(self) -> None:
        def is_offset(value: object) -> bool:
            return type(value) is int and 0 <= value < 2**63

        match self.start_at:
            case None | "start" | "end":
                return
            case datetime() as moment:
                if moment.tzinfo is None or moment.timestamp() < 0:
                    raise ConfigError("start_at needs a time zone, and a time after 1970.")
                return
            case Mapping() as offsets:
                for name, offset in offsets.items():
                    pair = isinstance(name, tuple) and [type(part) for part in name] == [str, int]
                    if not (pair and self.reads(name[0]) and is_offset(offset)):
                        raise ConfigError(
                            f"start_at maps (topic, partition) of the worker's topics to an "
                            f"offset, and has {name!r}: {offset!r}."
                        )
                return
        if not is_offset(self.start_at):
            raise ConfigError(
                "start_at is 'start', 'end', an offset, a datetime, or a mapping of "
                f"(topic, partition) to an offset, and not {self.start_at!r}."
            )

    def _read_config(self) -> None:
        settings = consumer_config(self.bootstrap, self.group, self.config)
        given = {name.strip().removeprefix("topic.") for name in self.config or {}}
        self.bootstrap = settings["bootstrap.servers"]
        # Without automatic storing it asks for regular commits of finished work, as a worker makes.
        settings["enable.auto.commit"] = False
        if not is_true(settings.get("enable.partition.eof", True)):
            raise ConfigError("enable.partition.eof=false is refused: lag would not reach 0.")
        #: Where to go on when an offset has left the log; None to stop.
        self.reset: str | None = None
        if "auto.offset.reset" in given:
            self.reset = _RESETS.get(str(settings["auto.offset.reset"]).strip().lower())
        self.needs_commit = self.start_at is None and "auto.offset.reset" in given
        self.needs_commit &= self.reset is None
        if self.queue:
            spelt = given | {name.strip() for name in self.config or {}}
            for name in sorted(spelt.intersection(_NOT_FOR_QUEUES)):
                raise ConfigError(f"{name} does not apply to a queue. Drop the setting.")
            if self.needs_commit:
                raise ConfigError("For a queue, auto.offset.reset is earliest or latest.")

        self.max_poll_interval = int(settings.get("max.poll.interval.ms", 300_000)) / 1000
        self.uses_consumer_protocol = uses_consumer_protocol(settings)
        if self.uses_consumer_protocol:
            self._set_up_consumer_protocol(settings)
        else:
            self._set_up_classic_protocol(settings)
        own = {"auto.offset.reset": "error", "enable.partition.eof": True}
        self.consumer: dict[str, Any] = _DEFAULTS | settings | own

    def _set_up_consumer_protocol(self, settings: dict[str, Any]) -> None:
        self._choose_assignor(settings, "group.remote.assignor", ("uniform", "range"))
        self.cooperative = True
        if "topic.blacklist" in settings and any(name.startswith("^") for name in self.topics):
            raise ConfigError(
                "Under group.protocol=consumer the broker matches patterns, and knows nothing of "
                "topic.blacklist. Narrow the pattern instead."
            )

    def _set_up_classic_protocol(self, settings: dict[str, Any]) -> None:
        name = "partition.assignment.strategy"
        self._choose_assignor(settings, name, ("cooperative-sticky", "range", "roundrobin"))
        self.cooperative = "cooperative" in str(settings.setdefault(name, "cooperative-sticky"))
        if self.max_poll_interval < 45:  # librdkafka refuses a session that is longer.
            settings.setdefault("session.timeout.ms", int(self.max_poll_interval * 1000))
        if "session.timeout.ms" in settings:
            beat = max(1, min(3000, int(settings["session.timeout.ms"]) // 3))
            settings.setdefault("heartbeat.interval.ms", beat)

    def _choose_assignor(
        self, settings: dict[str, Any], name: str, choices: tuple[Assignor, ...]
    ) -> None:
        if self.assignor is not None:
            protocol = settings["group.protocol"]
            check_choice(f"Under group.protocol={protocol}, assignor", self.assignor, choices)
            if settings.setdefault(name, self.assignor) != self.assignor:
                raise ConfigError(f"{name} differs from the assignor argument. Drop it.")


def _is_kind(test: Callable[[object], bool], function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return callable(function) and (test(function) or test(type(function).__call__))
