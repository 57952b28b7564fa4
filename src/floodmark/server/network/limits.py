"""The limits on all connections together: their number, their memory and their idle time.

Kafka's counterpart is ConnectionQuotas. Clients cannot stop replication by using these up: other
brokers have budgets of their own, and some connections beyond the limits are kept for them. A
connection beyond a limit is provisional, and stays only if its first request is a broker's.
"""

import asyncio
import collections
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from floodmark.cluster.view import ClusterView
from floodmark.config.syntax import parse_address_limits
from floodmark.partition.produce_order import ProduceOrderBudget
from floodmark.runtime.environment import Environment
from floodmark.runtime.log_limiter import LogLimiter
from floodmark.runtime.meters import Limit
from floodmark.runtime.waiting import Deadlines
from floodmark.server.network.budgets import Holder, ReplyBudget, RequestBudget
from floodmark.server.network.client_quotas import ClientQuotas
from floodmark.server.network.long_work import LongWork
from floodmark.server.network.slow_queue import SlowQueue
from floodmark.server.requests.call import Session

logger = logging.getLogger(__name__)

#: Connections let in beyond the limits, which stay if their first request is a broker's.
KEPT_FOR_BROKERS = 256
KEPT_FOR_BROKERS_PER_ADDRESS = 64

#: Of the connections that are closed for one limit, one is logged in this time.
LOG_INTERVAL_S = 10.0
_SWEEP_INTERVAL_MAX_S = 10.0

#: A limit that a connection is beyond, and the words for the log.
Excess = tuple[Limit, str]


class OpenConnection(Holder, Protocol):
    """What the limits and the server need of a `Connection`."""

    number: int
    session: Session

    @property
    def may_be_idle(self) -> bool: ...

    def expire(self) -> None: ...

    def refuse(self, limit: Limit, cause: str) -> None: ...

    def end(self) -> None: ...

    def abort(self) -> None: ...


class Budgets(NamedTuple):
    requests: RequestBudget
    replies: ReplyBudget


class ConnectionLimits:
    """A socket counts from `reserve`, before its first byte. `add` follows its login."""

    def __init__(
        self, environment: Environment, view: ClusterView, inter_broker_listener: str
    ) -> None:
        self._view = view
        self._clock = environment.clock
        self._refusals = environment.meters.refusals
        self._inter_broker_listener = inter_broker_listener
        self._overrides = parse_address_limits(view.settings.max_connections_per_ip_overrides)
        self._count = 0
        self._by_host: collections.Counter[str] = collections.Counter()
        #: Oldest first.
        self._provisional: dict[OpenConnection, None] = {}
        self._provisional_by_host: collections.Counter[str] = collections.Counter()
        self._log_limiters: dict[Limit | None, LogLimiter] = collections.defaultdict(
            lambda: LogLimiter(LOG_INTERVAL_S)
        )
        self._sweep_timer: asyncio.TimerHandle | None = None
        #: By their numbers.
        self.connections: dict[int, OpenConnection] = {}
        #: Each is given the number of a connection that has ended.
        self.disconnect_listeners: list[Callable[[int], None]] = []
        self.deadlines = Deadlines(self._clock)
        self.slow_queue = SlowQueue(self._clock)
        self.produce_order_budget = ProduceOrderBudget()
        self.quotas = ClientQuotas(self._clock.monotonic, view)
        self.for_clients = self._new_budgets()
        self.for_brokers = self._new_budgets()
        self.long_work = LongWork(self._clock, self.for_clients.replies)

    def reserve(self, host: str, listener: str) -> bool:
        """Whether a new socket may stay. If so, `release` or `remove` must follow its end."""
        count, from_host = self._count + 1, self._by_host[host] + 1
        if listener == self._inter_broker_listener:
            count -= KEPT_FOR_BROKERS
            from_host -= KEPT_FOR_BROKERS_PER_ADDRESS
        if excess := self._excess(host, count, from_host):
            self.report(host, *excess)
            return False
        self._count += 1
        self._by_host[host] += 1
        return True

    def release(self, host: str) -> None:
        _count_down(self._by_host, host)
        self._count -= 1

    def add(self, connection: OpenConnection) -> Excess | None:
        """If the connection is beyond a limit, it becomes provisional and that is returned."""
        self.connections[connection.number] = connection
        if self._sweep_timer is None:
            self._plan_sweep()
        host, provisional = connection.session.host, self._provisional
        from_host = self._by_host[host] - self._provisional_by_host[host]
        if excess := self._excess(host, self._count - len(provisional), from_host):
            provisional[connection] = None
            self._provisional_by_host[host] += 1
            # Silent connections must not hold the brokers' places, so the oldest is closed.
            if len(provisional) > KEPT_FOR_BROKERS_PER_ADDRESS // 2:
                next(iter(provisional)).expire()
        return excess

    def settle(self, connection: OpenConnection) -> None:
        """It is provisional no longer, whether it stays or goes."""
        if connection in self._provisional:
            del self._provisional[connection]
            _count_down(self._provisional_by_host, connection.session.host)

    def remove(self, connection: OpenConnection) -> None:
        self.settle(connection)
        self.release(connection.session.host)
        del self.connections[connection.number]
        for listener in self.disconnect_listeners:
            listener(connection.number)
        if not self.connections and self._sweep_timer:
            self._sweep_timer.cancel()
            self._sweep_timer = None

    def report(self, host: str, limit: Limit | None, cause: object) -> None:
        """Count a connection that is closed, and log it unless one like it just was."""
        if limit:
            self._refusals[limit] += 1
        if self._log_limiters[limit].allows(self._clock.monotonic()):
            level = logging.INFO if limit == "idle_time" else logging.WARNING
            logger.log(level, "Closing the connection from %s: %s", host, cause)

    def _excess(self, host: str, count: int, from_host: int) -> Excess | None:
        settings = self._view.settings
        allowed = self._overrides.get(host, settings.max_connections_per_ip)
        if from_host > allowed:
            name = "max.connections.per.ip" + (".overrides" if host in self._overrides else "")
            return "connections_per_address", f"{name} allows it {allowed} connections"
        if count > settings.max_connections:
            return "connections", f"max.connections is {settings.max_connections}"
        return None

    def _new_budgets(self) -> Budgets:
        settings = self._view.settings
        for_requests = settings.queued_max_request_bytes
        evict_sender = functools.partial(_evict, "queued.max.request.bytes", "send")
        evict_reader = functools.partial(_evict, "queued.max.response.bytes", "read")
        return Budgets(
            RequestBudget(
                self._clock,
                for_requests if for_requests > 0 else 2**63,  # Kafka's way to say "no limit".
                settings.socket_request_max_bytes,
                evict_sender,
            ),
            ReplyBudget(self._clock, settings.queued_max_response_bytes, evict_reader),
        )

    def _plan_sweep(self) -> None:
        if (idle_ms := self._view.settings.connections_max_idle_ms) > 0:
            delay_s = min(idle_ms / 4000, _SWEEP_INTERVAL_MAX_S)
            self._sweep_timer = asyncio.get_running_loop().call_later(delay_s, self._close_idle)

    def _close_idle(self) -> None:
        idle_ms = self._view.settings.connections_max_idle_ms
        before = self._clock.monotonic() - idle_ms / 1000
        self._plan_sweep()
        for connection in [c for c in self.connections.values() if c.progress_at < before]:
            if connection.may_be_idle:
                cause = f"it has done nothing for connections.max.idle.ms={idle_ms}"
                connection.refuse("idle_time", cause)


def _evict(setting: str, verb: str, holder: Holder) -> None:
    cause = f"{setting} is running out, and this client has been the slowest to {verb}"
    cast(OpenConnection, holder).refuse("buffered_bytes", cause)


def _count_down(counts: collections.Counter[str], host: str) -> None:
    assert counts[host] > 0, "a connection was released that is not counted"
    counts[host] -= 1
    if not counts[host]:
        del counts[host]
