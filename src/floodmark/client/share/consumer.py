"""The share consumer as other threads see it, and how its sessions share what is asked of it.

It acquires no more records than `poll` has asked for, and renews the lock of each until it is
acknowledged, on a thread of its own. So its caller may take as long as it likes.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from floodmark.client.backoff import REQUEST_BACKOFF
from floodmark.client.errors import ClientError, ClusterUnavailable, ConfigError
from floodmark.client.logs import log
from floodmark.client.share.brokers import PASSING, Brokers, cause_of
from floodmark.client.share.member import Member, Offsets
from floodmark.client.share.policy import Policy, Reset, make_safe
from floodmark.client.share.records import AcknowledgeType, ShareRecord, Unpacker
from floodmark.client.share.session import Session
from floodmark.config import SettingError
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.tasks import TaskScope, wait_for_event
from floodmark.security.client import ClientIdentity
from floodmark.security.librdkafka import exact_identity_of

T = TypeVar("T")

#: A fetch that waits holds up its session's acknowledgements, and keeps its records from others.
_LONG_WAIT_MS, _SHORT_WAIT_MS = 400, 50
#: How often a leader that has no records is asked.
_PROBE_INTERVAL_S = 0.05


def identity_for(settings: Mapping[str, Any]) -> ClientIdentity:
    """Raises ConfigError for a security setting that only librdkafka can follow."""
    try:
        return exact_identity_of(settings)
    except SettingError as error:
        raise ConfigError(f"A queue is not read through librdkafka. {error}") from None


class ShareConsumer:
    """`settings` are librdkafka's: the servers, `client.id`, `client.rack` and those on security.

    `topics` are names, or patterns that begin with `^`. One thread polls, and any may do the rest.
    """

    def __init__(self, settings: Mapping[str, Any], group: str, topics: Sequence[str]) -> None:
        identity = identity_for(settings)
        self._inbound = _Inbound()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="floodmark-share", daemon=True)
        self._thread.start()

        async def build() -> _Sessions:
            brokers = Brokers(settings, identity, group)
            return _Sessions(brokers, topics, settings.get("client.rack") or None, self._inbound)

        try:
            self._sessions = self._call(build())
        except BaseException:
            self._soon(self._loop.stop)
            raise

    def make_safe(self, timeout_s: float, reset: Reset | None = None) -> Policy:
        """Corrects the group's unsafe defaults, or raises ConfigError. Call it before `join`."""
        deadline, failures = time.monotonic() + timeout_s, 0
        while True:
            try:
                return self._call(make_safe(self._sessions.brokers, reset))
            except ClusterUnavailable:
                if time.monotonic() > deadline:
                    raise
            failures += 1
            time.sleep(REQUEST_BACKOFF.after(failures))

    def join(self) -> None:
        """Returns at once. Outages are waited out, and `poll` raises what is final."""
        self._soon(self._sessions.start)

    def poll(self, count: int, timeout_s: float) -> list[ShareRecord]:
        """The records that have come, as soon as there are any. If none has, it asks for `count`.

        That demand stands until records come or the next call replaces it. A fetch cannot be taken
        back, so a call may return what an earlier one asked for.
        """
        inbound = self._inbound
        with inbound.changed:
            if not inbound.records and inbound.wanted != count:
                inbound.wanted = count
                self._soon(self._sessions.changed)
            inbound.changed.wait_for(
                lambda: inbound.records or inbound.failure or inbound.is_woken, timeout_s
            )
            records, inbound.records, inbound.is_woken = inbound.records, [], False
        if not records and inbound.failure is not None:
            raise inbound.failure
        return records

    def wake(self) -> None:
        """Ends the wait of this `poll`, or of the next."""
        with self._inbound.changed:
            self._inbound.is_woken = True
            self._inbound.changed.notify()

    def acknowledge(
        self, records: Collection[ShareRecord], kind: AcknowledgeType = AcknowledgeType.ACCEPT
    ) -> None:
        """Returns at once. A record whose acknowledgement fails becomes lost, and comes again."""
        self._soon(self._sessions.acknowledge, list(records), kind)

    def flush(self, timeout_s: float) -> bool:
        """Whether, in this time, every acknowledgement was answered or its record was lost."""
        return self._call(self._sessions.settle(timeout_s, fetches_too=False))

    def restrict(self, partitions: Collection[PartitionId]) -> None:
        """From here on, it fetches only from those of its partitions that are among these."""
        self._soon(self._sessions.restrict, frozenset(partitions))

    def offsets(self, needed: Collection[tuple[str, int]] = ()) -> dict[tuple[str, int], Offsets]:
        """Asks the group's coordinator. Raises ClusterUnavailable if that does not answer."""
        return self._call(self._sessions.member.offsets(needed))

    def place(self, offsets: Mapping[tuple[str, int], int]) -> None:
        """Sets the start offsets of a group without members, or raises ClusterUnavailable."""
        self._call(self._sessions.member.place(offsets))

    def close(self, timeout_s: float = 4) -> bool:
        """Releases what is unacknowledged, and leaves the group. Returns what `flush` would."""
        with self._inbound.changed:
            self._inbound.wanted = 0
        try:
            return self._call(self._sessions.close(timeout_s))
        finally:
            self._soon(self._loop.stop)
            self._thread.join(timeout_s)

    @property
    def has_joined(self) -> bool:
        return self._sessions.member.has_joined

    @property
    def assignment(self) -> dict[PartitionId, str]:
        """With the topics' names."""
        return {each: topic for each, (topic, _) in self._sessions.member.assigned.items()}

    @property
    def is_fetching(self) -> bool:
        """Whether records may yet come, although none is asked for."""
        with self._inbound.changed:
            return bool(self._inbound.asked or self._inbound.records)

    @property
    def lost_count(self) -> int:
        return self._sessions.lost_count

    def problems(self) -> dict[str, str]:
        """What has been failing for some seconds, by subject."""
        return self._sessions.brokers.problems()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # It cancels what is left.
            self._loop.run_forever()

    def _soon(self, callback: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and the locks are released.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except PASSING as error:
            raise ClusterUnavailable(f"Cannot ask the cluster: {cause_of(error)}.") from None
        except (CancelledError, RuntimeError):
            if self._loop.is_closed():
                work.close()
            raise ClusterUnavailable("The consumer is closed.") from None


class _Inbound:
    """What the polling thread and the loop share, under one lock."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.wanted = 0
        #: How many records the fetches under way may bring.
        self.asked = 0
        self.records: list[ShareRecord] = []
        self.failure: BaseException | None = None
        self.is_woken = False


class _Sessions:
    """All that lives on the loop."""

    def __init__(
        self, brokers: Brokers, topics: Sequence[str], rack: str | None, inbound: _Inbound
    ) -> None:
        self.brokers = brokers
        self.member = Member(brokers, topics, rack, self._assign)
        self.lost_count = 0
        self._inbound = inbound
        self._by_node: dict[int, Session] = {}
        self._allowed: frozenset[PartitionId] | None = None
        #: The records that the caller has yet to acknowledge, and who acquired each last.
        self._out: dict[tuple[PartitionId, int], tuple[ShareRecord, Session]] = {}
        self._unpacker = Unpacker()
        self._group_tasks = TaskScope(self.fail)
        self._session_tasks = TaskScope(self.fail)
        self._has_changed = asyncio.Event()
        self._probe: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._group_tasks.spawn(self.member.follow_leaders())
        self._group_tasks.spawn(self.member.follow_group())

    def restrict(self, partitions: frozenset[PartitionId]) -> None:
        self._allowed = partitions
        self._assign()

    def acknowledge(self, records: list[ShareRecord], kind: AcknowledgeType) -> None:
        for record in records:
            known, session = self._out.get((record.partition, record.offset), (None, None))
            if known is record and session is not None:
                del self._out[record.partition, record.offset]
                session.acknowledge(record, kind)

    def acquired(self, session: Session, records: list[ShareRecord]) -> None:
        fresh = []
        for record in records:
            key = record.partition, record.offset
            known, former = self._out.get(key, (None, session))
            if known is not None:
                former.forget(known)
                if not known.is_lost:
                    self.lost([known], "it ran out")
                known.is_lost = not known.is_same_as(record)
            if known is None or known.is_lost:
                fresh.append(known := record)
            known.delivery_count = record.delivery_count
            self._out[key] = known, session
            session.hold(known)
        with self._inbound.changed:
            self._inbound.records += fresh
            self._inbound.wanted = 0
            self._inbound.changed.notify()

    def lost(self, records: list[ShareRecord], cause: str) -> None:
        for record in records:
            record.is_lost = True
        self.lost_count += len(records)
        first = records[0]
        log.warning(
            "Lost the lock on %s[%d] at offset %d%s, which may be delivered again: %s.",
            *(first.message.topic(), first.partition.partition, first.offset),
            *(f" and {len(records) - 1} more" if records[1:] else "", cause),
        )

    def changed(self) -> None:
        self._has_changed.set()
        with self._inbound.changed:
            self._order_fetches(0 if self._inbound.failure else self._inbound.wanted)
            self._inbound.asked = sum(each.asked for each in self._by_node.values())

    async def settle(self, timeout_s: float, fetches_too: bool) -> bool:
        deadline, sessions = time.monotonic() + timeout_s, self._by_node.values()
        while any(each.is_acknowledging or (fetches_too and each.asked) for each in sessions):
            if not await wait_for_event(self._has_changed, deadline - time.monotonic()):
                break
        return not any(each.is_acknowledging for each in sessions)

    async def close(self, timeout_s: float) -> bool:
        deadline = asyncio.get_running_loop().time() + timeout_s
        await self._group_tasks.close()
        is_settled = await self.settle(timeout_s * 0.75, fetches_too=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):  # A member that stays blocks any reset.
                closing = [each.close() for each in self._by_node.values()]
                await asyncio.gather(*closing, self.member.leave(), return_exceptions=True)
        await self._session_tasks.close()
        with contextlib.suppress(TimeoutError):  # A callback for tokens may hang.
            await asyncio.wait_for(self.brokers.close(), timeout_s)
        return is_settled

    def _assign(self) -> None:
        led: dict[int, dict[PartitionId, str]] = {node: {} for node in self._by_node}
        for partition, (topic, leader) in self.member.assigned.items():
            if leader >= 0 and (self._allowed is None or partition in self._allowed):
                led.setdefault(leader, {})[partition] = topic
        for node, partitions in led.items():
            if node not in self._by_node:
                self._by_node[node] = Session(node, self.brokers, self.member, self._unpacker, self)
                self._session_tasks.spawn(self._by_node[node].run())
            self._by_node[node].assign(partitions)
        self.changed()

    def _order_fetches(self, wanted: int) -> None:
        """Splits the demand among the leaders, the one that has waited longest first.

        While some have records, each of the others is only asked for one, and is not waited for.
        """
        now, next_probe = time.monotonic(), math.inf
        free = wanted - sum(each.asked for each in self._by_node.values())
        able = [each for each in self._by_node.values() if each.can_fetch]
        busy = [each for each in able if each.has_records]
        for session in sorted(able, key=lambda each: each.fetched_at):
            if free <= 0:
                break
            if session.asked:
                continue
            if not session.has_records and now < session.fetched_at + _PROBE_INTERVAL_S:
                next_probe = min(next_probe, session.fetched_at + _PROBE_INTERVAL_S)
                continue
            if busy:
                count = math.ceil(wanted / len(busy)) if session.has_records else 1
                wait_ms = _SHORT_WAIT_MS if busy == [session] else 0
            else:
                count = max(1, wanted // len(able))
                is_pressed = session.holds_locks or wanted < len(able)
                wait_ms = _SHORT_WAIT_MS if is_pressed else _LONG_WAIT_MS
            session.fetch(min(count, free), wait_ms)
            free -= session.asked
        if self._probe is not None:
            self._probe.cancel()
        if next_probe < math.inf:
            self._probe = asyncio.get_running_loop().call_later(next_probe - now, self.changed)

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, ClientError):
            cause, error = error, ClientError(f"The share consumer failed: {error!r}")
            error.__cause__ = cause
        with self._inbound.changed:
            self._inbound.failure = self._inbound.failure or error
            self._inbound.changed.notify()
