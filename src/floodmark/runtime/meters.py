"""What one broker counts as it works. Plain numbers, which `/metrics` reads when it is asked.

Counting does no I/O and starts no timer. Only the event loop counts, so nothing is locked. No key
here comes from a client's text, so a client cannot make the tables grow.
"""

import collections
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, get_args

#: The `limit` label of `floodmark_refusals_total`.
Limit = Literal[
    "connections",
    "connections_per_address",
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


class Meters:
    def __init__(self) -> None:
        #: By the key of an API that is served.
        self.request_seconds: dict[int, Histogram] = collections.defaultdict(Histogram)
        self.received_bytes = 0
        self.sent_bytes = 0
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
