"""An asyncio event loop on virtual time, on which the same program always runs the same way.

Callbacks with equal deadlines run in the order in which they were scheduled. Each belongs to the
`Process` that scheduled it, which can be paused or killed without running any of its code.
"""

import asyncio
import collections
import contextlib
import contextvars
import functools
import heapq
import inspect
import itertools
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

T = TypeVar("T")

_owner: contextvars.ContextVar["Process | None"] = contextvars.ContextVar("owner", default=None)


class Stalled(Exception):
    """Everything waits, and no timer is left, or time stands still while callbacks run."""


class _Unwinding(BaseException):
    """Ends the tasks that a run leaves behind."""


class _Callback(list[Any]):
    """What asyncio needs of a handle: time, sequence number, function, arguments and context.

    It is a list so that making one, and ordering timers, runs no Python code.
    """

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def cancel(self) -> None:
        self[2] = None

    def cancelled(self) -> bool:
        return self[2] is None

    def when(self) -> float:
        return float(self[0])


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
        self._timers: list[_Callback] = []
        self._sequence = itertools.count()
        #: Held so that garbage collection, which has no fixed timing, never unwinds a task.
        self._tasks: list[asyncio.Task[Any]] = []
        self._tasks_max = 0
        # These two are called for every future, and so are not written in Python.
        self.create_future: Any = functools.partial(asyncio.Future, loop=cast(Any, self))
        self.get_debug = bool

    def time(self) -> float:
        return self._now

    def call_soon(
        self, callback: Callable[..., object], *args: object, context: Any = None
    ) -> _Callback:
        if context is None:
            context = contextvars.copy_context()
        self.ready.append(handle := _Callback((0.0, next(self._sequence), callback, args, context)))
        return handle

    def call_at(
        self, when: float, callback: Callable[..., object], *args: object, context: Any = None
    ) -> _Callback:
        if context is None:
            context = contextvars.copy_context()
        handle = _Callback((when, next(self._sequence), callback, args, context))
        heapq.heappush(self._timers, handle)
        return handle

    def call_later(
        self, delay: float, callback: Callable[..., object], *args: object, context: Any = None
    ) -> _Callback:
        if context is None:
            context = contextvars.copy_context()
        handle = _Callback((self._now + delay, next(self._sequence), callback, args, context))
        heapq.heappush(self._timers, handle)
        return handle

    def create_task(self: Any, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if len(self._tasks) >= self._tasks_max:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._tasks_max = 2 * len(self._tasks)
        self._tasks.append(task := asyncio.Task(coro, loop=self, **options))
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Only garbage collection calls this, and its timing is not fixed."""

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def drive(self, main: asyncio.Future[Any]) -> None:
        ready, timers = self.ready, self._timers
        budget = self._CALLBACKS_PER_INSTANT_MAX
        while not main.done():
            if ready:
                handle = ready.popleft()
            elif timers:
                handle = heapq.heappop(timers)
            else:
                raise Stalled(f"nothing is left to run at {self._now:.3f} s")
            when, _, function, arguments, context = handle
            if function is None:
                continue
            if when > self._now:
                self._now, budget = when, self._CALLBACKS_PER_INSTANT_MAX
            if (owner := context.get(_owner)) is not None:
                if not owner.is_alive:
                    continue
                if owner.parked is not None:
                    owner.parked.append(handle)
                    continue
            try:
                context.run(function, *arguments)
            except Exception:
                if owner is None or owner.is_alive:
                    raise
            if not (budget := budget - 1):
                raise Stalled(f"something spins at {self._now:.3f} s: {function}")

    def unwind(self) -> None:
        while left := [task for task in self._tasks if not task.done()]:
            self._tasks = []  # A `finally` block may start more.
            self._unwind(left)

    def _unwind(self, tasks: list[asyncio.Task[Any]]) -> None:
        for task in tasks:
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
