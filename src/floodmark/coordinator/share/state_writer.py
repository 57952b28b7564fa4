"""Keeps one share-partition's stored state up with its window, by group commit.

One write is under way at a time, and the next takes all that has changed meanwhile. A write is
tried until it succeeds or is fenced, so a waiter that runs out of time learns nothing either way.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from floodmark.cluster.view import ClusterView
from floodmark.coordinator.group.share.state import ShareState
from floodmark.coordinator.runtime.runtime import resolve
from floodmark.coordinator.share.persister import Persister, StateOperation, StateResult
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.runtime.backoff import backoff_s
from floodmark.runtime.tasks import TaskScope
from floodmark.runtime.waiting import Deadlines

#: The coordinator's refusals that no retry mends, and what consumers are told of them.
_FINAL_ERRORS: dict[int, ErrorCode] = {
    ErrorCode.FENCED_STATE_EPOCH: ErrorCode.NOT_LEADER_OR_FOLLOWER,
    ErrorCode.FENCED_LEADER_EPOCH: ErrorCode.NOT_LEADER_OR_FOLLOWER,
    ErrorCode.GROUP_ID_NOT_FOUND: ErrorCode.GROUP_ID_NOT_FOUND,
    ErrorCode.UNKNOWN_TOPIC_ID: ErrorCode.UNKNOWN_TOPIC_ID,
}


class Storing(NamedTuple):
    """What all the writers of a broker use."""

    view: ClusterView
    persister: Persister
    deadlines: Deadlines
    tasks: TaskScope


class Owner(Protocol):
    def snapshot(self) -> ShareState: ...

    def note_stored(self, state: ShareState) -> None: ...

    def close(self, refusal: ErrorCode) -> None: ...


@dataclass(slots=True, eq=False)
class _Waiter:
    sequence: int
    reply: Callable[[ErrorCode], None]
    queue: dict["_Waiter", None]

    def expire(self) -> None:
        if self in self.queue:
            del self.queue[self]
            self.reply(ErrorCode.COORDINATOR_NOT_AVAILABLE)


class StateWriter:
    def __init__(
        self, storing: Storing, owner: Owner, read: StateOperation, writer_id: bytes
    ) -> None:
        """`read` names the share-partition. No other writer may ever have had `writer_id`."""
        self._storing = storing
        self._owner = owner
        self._read = read
        self._writer_id = writer_id
        #: What the stored state must be, unless it is this writer's.
        self._loaded: ShareState | None = None
        #: The count of changes, and of those that are committed.
        self._sequence = self._committed = 0
        self._is_write_due = False
        self._task: asyncio.Task[None] | None = None
        self._waiters: dict[_Waiter, None] = {}
        self._refusal = ErrorCode.NONE

    @property
    def is_committed(self) -> bool:
        return self._committed == self._sequence

    async def load(self) -> ShareState | None:
        """Raises `KafkaError` if this broker has no business with the state."""
        self._loaded = (await self._ask(lambda: self._read)).state
        return self._loaded

    def note_change(self) -> None:
        self._sequence += 1
        self.check()

    def check(self) -> None:
        """Write now. With no change, that only finds out whether this writer has been fenced."""
        self._is_write_due = True
        if self._task is None and not self._refusal:
            self._task = self._storing.tasks.spawn(self._write())

    def when_committed(self, reply: Callable[[ErrorCode], None]) -> None:
        """Reply, perhaps at once, when every change so far is committed or the time is up."""
        if self._refusal or self.is_committed:
            reply(self._refusal)
            return
        waiter = _Waiter(self._sequence, reply, self._waiters)
        self._waiters[waiter] = None
        timeout_ms = self._storing.view.settings.offsets_commit_timeout_ms
        self._storing.deadlines.add(waiter, timeout_ms / 1000)

    def committed(self) -> asyncio.Future[ErrorCode]:
        outcome: asyncio.Future[ErrorCode] = self._storing.deadlines.loop.create_future()
        self.when_committed(lambda error: resolve(outcome, error))
        return outcome

    def close(self, refusal: ErrorCode) -> None:
        self._refusal = refusal
        if self._task:
            self._task.cancel()
        self._answer(math.inf, refusal)

    async def _write(self) -> None:
        state = ShareState()

        def latest() -> StateOperation:
            nonlocal state
            self._is_write_due = False
            state = self._owner.snapshot()
            state.writer_id, state.sequence = self._writer_id, self._sequence
            return replace(self._read, state=state, loaded=self._loaded)

        while self._is_write_due and not self._refusal:
            try:
                await self._ask(latest)
            except KafkaError as error:
                self._owner.close(error.code)
                return
            # This equals nothing that can be stored, so a state that was deleted stays so.
            self._loaded = ShareState(writer_id=self._writer_id)
            self._committed = state.sequence
            self._answer(state.sequence, ErrorCode.NONE)
            self._owner.note_stored(state)
        self._task = None

    async def _ask(self, operation: Callable[[], StateOperation]) -> StateResult:
        failures = 0
        while (result := await self._storing.persister.apply(operation())).error_code:
            if refusal := _FINAL_ERRORS.get(result.error_code):
                raise KafkaError(refusal)
            await asyncio.sleep(backoff_s(failures))
            failures += 1
        return result

    def _answer(self, sequence: float, outcome: ErrorCode) -> None:
        for waiter in [waiter for waiter in self._waiters if waiter.sequence <= sequence]:
            del self._waiters[waiter]
            self._storing.deadlines.discard(waiter)
            waiter.reply(outcome)
