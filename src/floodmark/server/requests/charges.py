"""What one request costs a client that has quotas, and how long the client must wait for it.

Work is paid for afterwards: a request is served, and then its connection waits until the buckets
that it drew on are out of debt. So no request is too large to pass, and the averages hold.
"""

from collections.abc import Callable
from typing import Final

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.runtime.token_bucket import TokenBucket

#: The kinds of quota, as indexes into `Buckets`.
PRODUCE: Final = 0
FETCH: Final = 1
REQUEST_TIME: Final = 2
MUTATIONS: Final = 3

#: The least that `throttle_time_ms` can tell. A smaller debt waits for the next request.
WAIT_MIN_S: Final = 0.001
#: A connection that is not read cannot be seen to close, so no one wait is longer.
WAIT_MAX_S: Final = 300.0
#: As in Kafka, so that one pause of the broker does not silence a client for long.
_REQUEST_TIME_WAIT_MAX_S: Final = 1.0
#: A consumer that has used up its burst gets this much of its rate in each fetch.
_FETCH_S: Final = 1.0

#: A client's bucket for each kind of quota, or None where it has no such quota.
Buckets = list[TokenBucket | None]


class Charges:
    def __init__(self, buckets: Buckets, now: Callable[[], float], has_waited: bool) -> None:
        self._buckets = buckets
        self._now = now
        #: Whether its connection has sat out a wait since it last got records.
        self.has_waited = has_waited
        #: It is the work of another broker, which costs nothing.
        self.is_exempt = False
        #: The longest wait that it has earned, and the kind of quota that asks for it.
        self.wait_s = 0.0
        self.cause = PRODUCE
        #: How long a ShareFetch was held for the client's debt.
        self.held_s = 0.0

    def spend(self, kind: int, amount: float) -> None:
        if (bucket := self._buckets[kind]) is not None:
            bucket.spend(amount, self._now())

    def wait_for(self, kind: int) -> bool:
        """Make the client wait until this bucket is out of debt. False if it is not in debt."""
        wait_s = wait_s_for(self._buckets, kind, self._now())
        if wait_s > self.wait_s:
            self.wait_s, self.cause = wait_s, kind
        return wait_s > 0

    def fetch_bytes_max(self, bytes_max: int) -> int:
        """How much a consumer's fetch may read. With 0, it must be answered with nothing.

        A connection that has waited its turn gets records even if others have run up a new debt,
        or one of several consumers that share a quota could starve.
        """
        bucket = self._buckets[FETCH]
        if bucket is None:
            return bytes_max
        if not self.has_waited and self.wait_for(FETCH):
            return 0
        allowed = max(bucket.tokens(self._now()), bucket.rate * _FETCH_S)
        return bytes_max if allowed >= bytes_max else max(int(allowed), 1)

    def debt_s(self, kind: int) -> float:
        """How long this bucket will be in debt. The client is not made to wait."""
        return wait_s_for(self._buckets, kind, self._now())

    def mutate(self, partitions: int, *, may_refuse: bool) -> None:
        """Pay for partitions that are about to be created or deleted (KIP-599).

        A request of a version that has no error for this is always served, and waits afterwards.
        """
        if may_refuse and self.wait_for(MUTATIONS):
            reason = "This client has used up its controller_mutation_rate. Try again later."
            raise KafkaError(ErrorCode.THROTTLING_QUOTA_EXCEEDED, reason)
        self.spend(MUTATIONS, partitions)
        if not may_refuse:
            self.wait_for(MUTATIONS)

    def has(self, kind: int) -> bool:
        return self._buckets[kind] is not None


def wait_s_for(buckets: Buckets, kind: int, now: float) -> float:
    bucket = buckets[kind]
    wait_s = 0.0 if bucket is None else bucket.wait_s(now)
    if wait_s < WAIT_MIN_S:
        return 0.0
    return min(wait_s, _REQUEST_TIME_WAIT_MAX_S if kind == REQUEST_TIME else WAIT_MAX_S)
