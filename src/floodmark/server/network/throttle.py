"""Holds one connection to its client's quotas, and counts its traffic for the metrics.

A request that leaves its client in debt is served, and its reply says how long to wait. For that
long the connection is muted, as Kafka calls it: it is not read, and begins no request that it has.

What is exempt depends on the request, and never on a client id, which anybody can choose.
"""

import asyncio
import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Final

from floodmark.protocol.framing import API_VERSIONS_KEY
from floodmark.protocol.messages.add_partitions_to_txn import AddPartitionsToTxnRequest
from floodmark.protocol.messages.fetch import FetchRequest, FetchResponse
from floodmark.protocol.messages.list_groups import ListGroupsResponse
from floodmark.protocol.messages.produce import ProduceRequest
from floodmark.protocol.messages.sasl_authenticate import SaslAuthenticateRequest
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest
from floodmark.protocol.messages.share_fetch import ShareFetchResponse
from floodmark.protocol.messages.write_txn_markers import WriteTxnMarkersRequest
from floodmark.protocol.schema import Response
from floodmark.runtime.meters import ClientMeters
from floodmark.runtime.tasks import Timed
from floodmark.server.auth.acls import Operation
from floodmark.server.network.client_quotas import ClientQuotas
from floodmark.server.requests.call import Call
from floodmark.server.requests.charges import (
    FETCH,
    PRODUCE,
    REQUEST_TIME,
    Buckets,
    Charges,
    wait_s_for,
)
from floodmark.server.requests.rules import amended

_PRODUCE_KEY: Final = ProduceRequest.API_KEY
_FETCH_KEY: Final = FetchRequest.API_KEY
_MARKERS_KEY: Final = WriteTxnMarkersRequest.API_KEY
_ADD_PARTITIONS_KEY: Final = AddPartitionsToTxnRequest.API_KEY
_ADD_PARTITIONS_FROM_BROKERS_SINCE: Final = 4
#: With these a broker ends a long poll and renews its login, between its other requests.
_UPKEEP_KEYS: Final = (
    API_VERSIONS_KEY,
    SaslHandshakeRequest.API_KEY,
    SaslAuthenticateRequest.API_KEY,
)
#: How soon a muted connection notices that its quota has been raised or removed.
_REVIEW_INTERVAL_S: Final = 1.0


class ClientThrottle:
    def __init__(
        self, now: Callable[[], float], quotas: ClientQuotas, meters: ClientMeters, principal: str
    ) -> None:
        self._now = now
        self._quotas = quotas
        self._meters = meters
        self._user = principal.removeprefix("User:")
        #: The client id of the last request, and what follows from it.
        self._client_id = ""
        self.counters = meters.others
        self._buckets: Buckets | None = None
        self._generation = -1

        self.is_muted = False
        #: Set while the connection is open.
        self.on_unmuted: Callable[[], None] | None = None
        self._muted_until = 0.0
        self._cause = PRODUCE
        self._timer: asyncio.TimerHandle | None = None
        self._has_waited = False
        #: Whether its last request was a broker's.
        self._was_exempt = False

    def begin(self, call: Call, api_key: int, size: int) -> None:
        """Count a request, and give it `call.charges` if a quota applies to it."""
        if self._generation != self._quotas.generation or call.client_id != self._client_id:
            self._look_up(call.client_id)
        self.counters.requests += 1
        self.counters.received_bytes += size
        if (buckets := self._buckets) is not None:
            charges = call.charges = Charges(buckets, self._now, self._has_waited)
            if api_key == _PRODUCE_KEY:
                charges.spend(PRODUCE, size)  # First, since a request may end in a hang-up.

    def finish(self, call: Call, charges: Charges, api_key: int, reply: Any, took_s: float) -> Any:
        """The reply, in the form that it has, with `throttle_time_ms` set once that is known."""
        if reply is None or isinstance(reply, (asyncio.Future, Response)):
            return self._settle(call, charges, api_key, reply, took_s)
        settle = functools.partial(self._settle, call, charges, api_key)
        return Timed(reply, self._now, took_s, settle)

    def spend_on_reply(self, seconds: float) -> None:
        """Encoding comes after the reply has its `throttle_time_ms`, so the next request waits."""
        bucket = None if self._buckets is None else self._buckets[REQUEST_TIME]
        if bucket is not None and not self._was_exempt:
            bucket.spend(seconds, self._now())

    def close(self) -> None:
        self.on_unmuted = None
        self._meters.leave(self.counters, self._now())
        if self._timer is not None:
            self._timer.cancel()

    def _look_up(self, client_id: str) -> None:
        if self._generation < 0 or client_id != self._client_id:
            now = self._now()
            self._meters.leave(self.counters, now)
            self.counters = self._meters.enter(self._user, client_id, now)
        self._client_id, self._generation = client_id, self._quotas.generation
        self._buckets = self._quotas.of_client(self._user, client_id)

    def _settle(self, call: Call, charges: Charges, api_key: int, reply: Any, took_s: float) -> Any:
        self._was_exempt = self._is_exempt(call, charges, api_key, reply)
        if self._was_exempt:
            return reply
        if api_key == _PRODUCE_KEY:
            charges.wait_for(PRODUCE)
        elif isinstance(reply, ShareFetchResponse):
            charges.spend(FETCH, _records_bytes(reply))
            self.counters.throttle_seconds[FETCH] += charges.held_s
        elif isinstance(reply, FetchResponse) and (size := _records_bytes(reply)):
            self._has_waited = False
            charges.spend(FETCH, size)
            charges.wait_for(FETCH)
        charges.spend(REQUEST_TIME, took_s)
        charges.wait_for(REQUEST_TIME)
        if not charges.wait_s or self.on_unmuted is None:
            return reply
        self.is_muted, self._cause = True, charges.cause
        self._muted_until = self._now() + charges.wait_s
        self.counters.throttle_seconds[charges.cause] += charges.wait_s
        self._review_after(charges.wait_s)
        return amended(reply, functools.partial(_with_throttle, math.ceil(charges.wait_s * 1000)))

    def _is_exempt(self, call: Call, charges: Charges, api_key: int, reply: Any) -> bool:
        """Whether it is a request that only brokers may make."""
        if api_key == _FETCH_KEY or charges.is_exempt:
            return charges.is_exempt
        if api_key in _UPKEEP_KEYS:
            return self._was_exempt
        is_verification = (
            api_key == _ADD_PARTITIONS_KEY and call.version >= _ADD_PARTITIONS_FROM_BROKERS_SINCE
        )
        if is_verification or api_key == _MARKERS_KEY:
            return call.may(Operation.CLUSTER_ACTION)
        return isinstance(reply, ListGroupsResponse) and bool(reply.report)

    def _review_after(self, left_s: float) -> None:
        assert self._timer is None, "a request was served on a muted connection"
        loop = asyncio.get_running_loop()
        delay_s = min(left_s, _REVIEW_INTERVAL_S)
        self._timer = loop.call_later(delay_s, self._review, left_s <= _REVIEW_INTERVAL_S)

    def _review(self, is_due: bool) -> None:
        self._timer, now = None, self._now()
        if self._generation != self._quotas.generation:
            self._look_up(self._client_id)
            owed_s = 0.0 if self._buckets is None else wait_s_for(self._buckets, self._cause, now)
            self._muted_until = min(self._muted_until, now + owed_s)
        if not is_due and now < self._muted_until:
            self._review_after(self._muted_until - now)
        elif self.on_unmuted is not None:
            self.is_muted, self._has_waited = False, self._cause == FETCH
            self.on_unmuted()


def _records_bytes(response: FetchResponse | ShareFetchResponse) -> int:
    size = 0
    for topic in response.responses:
        for partition in topic.partitions:
            size += 0 if partition.records is None else len(partition.records)
    return size


def _with_throttle(wait_ms: int, response: Any) -> Any:
    """A copy, since a handler may give the same response to others."""
    if not hasattr(response, "throttle_time_ms"):
        return response
    response = copy.copy(response)
    response.throttle_time_ms = wait_ms
    return response
