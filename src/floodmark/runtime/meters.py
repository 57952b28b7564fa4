"""What one broker counts as it works. Plain numbers, which `/metrics` reads when it is asked.

Counting does no I/O and starts no timer. Only the event loop counts, so nothing is locked. Only
`ClientMeters` has keys that come from a client's text, and it is bounded.
"""

import collections
import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import Final, Literal, get_args

#: The `limit` label of `floodmark_refusals_total`.
Limit = Literal[
    "connections",
    "connections_per_address",
    "connection_rate",
    "idle_time",
    "unauthenticated_bytes",
    "unauthenticated_time",
    "request_bytes",
    "array_length",
    "decompressed_bytes",
    "buffered_bytes",
    "partitions",
    "group_size",
    "groups",
    "transactional_ids",
]
#: The `method` label of `floodmark_failed_logins_total`.
LoginMethod = Literal["sasl", "tls", "http"]
#: The `kind` label of `floodmark_elections_total`.
ElectionKind = Literal["clean", "longest_log", "unclean"]
#: The `quota` label of `floodmark_client_throttle_seconds_total`.
QuotaKind = Literal["produce", "fetch", "request", "controller_mutation"]
#: The `event` label of `floodmark_queue_records_total`.
QueueEvent = Literal[
    "accepted", "released", "rejected", "expired", "redelivered", "dead_lettered", "deleted"
]

#: The pairs of user and client id that are counted apart.
CLIENTS_MAX: Final = 1000
#: A pair keeps its place for this long after its last connection, so that a scrape sees its end.
CLIENT_KEPT_S: Final = 600.0
_NAME_CHARS_MAX: Final = 200
_QUOTA_KINDS: Final = len(get_args(QuotaKind))

_SECONDS = (0.00025, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_ROUND_BYTES = tuple(4096 << shift for shift in range(0, 13, 2))
_ROUND_ENTRIES = tuple(1 << shift for shift in range(13))


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        #: For each bound, the values up to it and above the one before. Then all that are larger.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class ClientCounters:
    __slots__ = (
        "connections",
        "key",
        "received_bytes",
        "requests",
        "sent_bytes",
        "throttle_seconds",
    )

    def __init__(self, user: str, client_id: str) -> None:
        self.key = user, client_id
        self.connections = 0
        self.requests = 0
        self.received_bytes = 0
        self.sent_bytes = 0
        #: For each `QuotaKind`.
        self.throttle_seconds = [0.0] * _QUOTA_KINDS


class ClientMeters:
    """Counters by user and client id. The clients that find no place share `others`."""

    def __init__(self) -> None:
        #: No user has an empty name.
        self.others = ClientCounters("", "")
        self.counted: dict[tuple[str, str], ClientCounters] = {}
        #: When each pair that has no connection lost its last, oldest first.
        self._left_at: dict[tuple[str, str], float] = {}

    def enter(self, user: str, client_id: str, now: float) -> ClientCounters:
        """The counters for a connection, which must `leave` them."""
        key = bounded_name(user), bounded_name(client_id)
        counters = self.counted.get(key)
        if counters is None:
            if not user or (len(self.counted) >= CLIENTS_MAX and not self._forget_one(now)):
                return self.others
            counters = self.counted[key] = ClientCounters(key[0], key[1])
        counters.connections += 1
        self._left_at.pop(key, None)
        return counters

    def leave(self, counters: ClientCounters, now: float) -> None:
        if counters is not self.others:
            counters.connections -= 1
            if not counters.connections:
                self._left_at[counters.key] = now

    def _forget_one(self, now: float) -> bool:
        oldest = next(iter(self._left_at), None)
        if oldest is None or now - self._left_at[oldest] < CLIENT_KEPT_S:
            return False
        del self._left_at[oldest], self.counted[oldest]
        return True


def bounded_name(name: str) -> str:
    """The name or, if it is long, its start and a digest, to be kept in a table."""
    if len(name) <= _NAME_CHARS_MAX:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return name[:_NAME_CHARS_MAX] + digest[:32]


class Meters:
    def __init__(self) -> None:
        #: By the key of an API that is served.
        self.request_seconds: dict[int, Histogram] = collections.defaultdict(Histogram)
        self.received_bytes = 0
        self.sent_bytes = 0
        self.clients = ClientMeters()
        self.connection_wait_seconds = 0.0
        self.refusals: dict[Limit, int] = dict.fromkeys(get_args(Limit), 0)
        self.failed_logins: dict[LoginMethod, int] = dict.fromkeys(get_args(LoginMethod), 0)
        self.denials = 0
        self.journal_sync_seconds = Histogram()
        self.segment_sync_seconds = Histogram()
        self.round_bytes = Histogram(_ROUND_BYTES)
        self.round_entries = Histogram(_ROUND_ENTRIES)
        self.isr_shrinks = 0
        self.isr_expansions = 0
        self.elections: dict[ElectionKind, int] = dict.fromkeys(get_args(ElectionKind), 0)
        #: Records of share groups, counted by their partition's leader.
        self.queue_records: collections.Counter[QueueEvent] = collections.Counter()
