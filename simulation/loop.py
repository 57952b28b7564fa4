"""An asyncio event loop on virtual time, on which the same program always runs the same way.

Callbacks with equal deadlines run in the order in which they were scheduled. Each belongs to the
`Process` that scheduled it, which can be paused or killed without running any of its code.
"""

import asyncio
import collections
import contextlib
import contextvars
import heapq
import inspect
import itertools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_owner: contextvars.ContextVar["Process | None"] = contextvars.ContextVar("owner", default=None)


class Stalled(Exception):
    """Everything waits, and no timer is left, or time stands still while callbacks run."""


class _Unwinding(BaseException):
    """Ends the tasks that a run leaves behind."""


class _Callback:
    """What asyncio needs of a handle, at half the cost of its own."""

    __slots__ = ("arguments", "context", "function", "is_cancelled", "time")

    def __init__(
        self, function: Callable[..., object], arguments: tuple[object, ...], context: Any
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.context = contextvars.copy_context() if context is None else context
        self.is_cancelled = False
        self.time = 0.0

    def cancel(self) -> None:
        self.is_cancelled = True

    def cancelled(self) -> bool:
        return self.is_cancelled

    def when(self) -> float:
        return self.time


class Process:
    """Stands for an operating-system process on the loop."""

    def __init__(self) -> None:
        self.is_alive = True
        self.parked: list[_Callback] | None = None
        self.context = contextvars.copy_context()
        self.context.run(_owner.set, self)
        self._loop: Any = asyncio.get_running_loop()
        self._attempts: list[asyncio.Future[Any]] = []

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task: asyncio.Task[T] = self._loop.create_task(work, context=self.context.copy())
        return task

    def attempt(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T | None]:
        """Gives None if the process dies first. Its task would never end, even if cancelled."""
        outcome: asyncio.Future[T | None] = self._loop.create_future()

        async def run(work: Coroutine[Any, Any, T]) -> None:
            try:
                result = await work
            except Exception as error:
                if not outcome.done():
                    outcome.set_exception(error)
            else:
                if not outcome.done():
                    outcome.set_result(result)

        self._attempts.append(outcome)
        self.start(run(work))
        return outcome

    def kill(self) -> None:
        """Unlike cancelling its tasks, this runs no `finally` block that could flush."""
        self.is_alive = False
        for outcome in self._attempts:
            if not outcome.done():
                outcome.set_result(None)

    def pause(self) -> None:
        self.parked = self.parked or []

    def resume(self) -> None:
        self._loop.ready.extend(self.parked or ())
        self.parked = None


class VirtualLoop:
    """The part of asyncio's loop interface that tasks, futures and timers use."""

    _CALLBACKS_PER_INSTANT_MAX = 2_000_000

    def __init__(self) -> None:
        self.ready: collections.deque[_Callback] = collections.deque()
        self._now = 0.0
        self._timers: list[tuple[float, int, _Callback]] = []
        self._sequence = itertools.count()
        #: Held so that garbage collection, which has no fixed timing, never unwinds a task.
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def time(self) -> float:
        return self._now

    def call_soon(
        self: Any, callback: Callable[..., object], *args: object, context: Any = None
    ) -> _Callback:
        self.ready.append(handle := _Callback(callback, args, context))
        return handle

    def call_at(
        self: Any, when: float, callback: Callable[..., object], *args: object, context: Any = None
    ) -> _Callback:
        handle = _Callback(callback, args, context)
        handle.time = when
        heapq.heappush(self._timers, (when, next(self._sequence), handle))
        return handle

    def call_later(
        self, delay: float, callback: Callable[..., object], *args: object, context: Any = None
    ) -> _Callback:
        return self.call_at(self._now + delay, callback, *args, context=context)

    def create_future(self: Any) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self: Any, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Only garbage collection calls this, and its timing is not fixed."""

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def drive(self, main: asyncio.Future[Any]) -> None:
        ready, timers = self.ready, self._timers
        budget = self._CALLBACKS_PER_INSTANT_MAX
        while not main.done():
            if not ready:
                if not timers:
                    raise Stalled(f"nothing is left to run at {self._now:.3f} s")
                when, _, timer = heapq.heappop(timers)
                if timer.is_cancelled:
                    continue
                if when > self._now:
                    self._now, budget = when, self._CALLBACKS_PER_INSTANT_MAX
                ready.append(timer)
            handle = ready.popleft()
            owner = handle.context.get(_owner)
            if handle.is_cancelled or (owner is not None and not owner.is_alive):
                continue
            if owner is not None and owner.parked is not None:
                owner.parked.append(handle)
                continue
            try:
                handle.context.run(handle.function, *handle.arguments)
            except Exception:
                if owner is None or owner.is_alive:
                    raise
            if not (budget := budget - 1):
                raise Stalled(f"something spins at {self._now:.3f} s: {handle.function}")

    def unwind(self) -> None:
        for task in list(self._tasks):
            coroutine: Any = task.get_coro()
            held = list(coroutine.cr_frame.f_locals.values()) if _is_live(coroutine) else []
            with contextlib.suppress(BaseException):
                for _ in range(100):  # A `finally` block that awaits needs another push.
                    coroutine.throw(_Unwinding())
            # A task's callback may have been due to close these, and no callback runs any more.
            for work in filter(_is_live, held):
                if inspect.getcoroutinestate(work) == inspect.CORO_CREATED:
                    work.close()


def _is_live(work: object) -> bool:
    return inspect.iscoroutine(work) and work.cr_frame is not None


_AsyncioLoop: Any = type("AsyncioLoop", (VirtualLoop, asyncio.AbstractEventLoop), {})


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run `main` on a new virtual loop. Whatever it leaves behind is dropped."""
    loop = _AsyncioLoop()
    outer = asyncio.events._get_running_loop()
    asyncio.events._set_running_loop(loop)
    try:
        task: asyncio.Task[T] = loop.create_task(main, context=contextvars.Context())
        loop.drive(task)
        return task.result()
    finally:
        loop.unwind()
        asyncio.events._set_running_loop(outer)
