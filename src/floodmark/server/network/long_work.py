"""Cuts the work on long requests into slices, so that other clients are served in between.

All such requests share one slice in each round of the loop. Only a few are under way at once, since
the memory of a reply counts in no budget until the reply is finished.
"""

import asyncio
import collections
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Generator, Iterable
from typing import Any, TypeVar

from floodmark.protocol import framing
from floodmark.runtime.environment import Clock
from floodmark.server.network.budgets import ReplyBudget
from floodmark.server.requests.api import Reply, Route
from floodmark.server.requests.call import Call

T = TypeVar("T")
#: Work that yields after each small item, and may be left off there.
Steps = Generator[None, None, T]

#: A shorter request has too few elements to be slow to decode.
LONG_REQUEST_BYTES = 8 << 10
SLICE_S = 0.003
UNDER_WAY_MAX = 4

#: Fewer items than this never wait, however many long requests there are.
_ITEMS_BETWEEN_CHECKS = 32
#: A handler with no more steps than this needs no task.
_STEPS_AT_ONCE = 500


class LongWork:
    def __init__(self, clock: Clock, replies: ReplyBudget) -> None:
        self._now = clock.monotonic
        self._replies = replies
        #: None until somebody uses this round's slice.
        self._slice_end: float | None = None
        #: Each wakes one task for a slice. Those under way take turns, and the others wait.
        self._under_way: collections.deque[asyncio.Future[None]] = collections.deque()
        self._waiting: collections.deque[asyncio.Future[None]] = collections.deque()
        #: A task leaves its place while it waits for something else, and takes it again afterwards.
        self._admitted: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._is_scheduled = False

    async def serve(
        self, route: Route, call: Call, header: framing.RequestHeader, frame: bytearray
    ) -> Any:
        """Decode a long request, and wait for its response."""
        request = await self.finish(framing.read_request_in_steps(route.request, header, frame))
        return await _response(route.serve(call, request))

    def reply(self, steps: Steps[Reply]) -> Reply:
        """For a handler whose work is nearly always short. Only if it is long is it put off."""
        try:
            for _ in range(_STEPS_AT_ONCE):
                next(steps)
        except StopIteration as finished:
            reply: Reply = finished.value
            return reply
        return self._reply_later(steps)

    async def each(self, items: Iterable[T]) -> AsyncIterator[T]:
        """The items, for a loop that may be long. Anything can change between two of them."""
        for count, item in enumerate(items, 1):
            yield item
            if not count % _ITEMS_BETWEEN_CHECKS:
                await self.give_way()

    async def gather(self, answers: Iterable[Awaitable[T]]) -> list[T]:
        """Take all the futures from `answers`, which may make them as it goes, and then wait."""
        begun = [answer async for answer in self.each(answers)]
        return [await answer async for answer in self.each(begun)]

    async def run(self, steps: Steps[T]) -> T:
        return await self.finish(steps, _ITEMS_BETWEEN_CHECKS)

    async def finish(self, steps: Steps[T], between_checks: int = 1) -> T:
        """Run `steps` to its end, and return its result."""
        while True:
            try:
                for _ in range(between_checks):
                    next(steps)
            except StopIteration as finished:
                result: T = finished.value
                return result
            await self.give_way()

    async def give_way(self) -> None:
        """Wait for another slice, if this round's is used up."""
        self._schedule()
        if self._slice_end is None:
            self._slice_end = self._now() + SLICE_S
        elif self._now() >= self._slice_end:
            task, woken = asyncio.current_task(), asyncio.get_running_loop().create_future()
            assert task is not None
            is_under_way = task in self._admitted
            (self._under_way if is_under_way else self._waiting).append(woken)
            await woken
            if not is_under_way:
                await self._replies.wait_for_room(0)
                self._admitted.add(task)
            self._slice_end = None

    async def _reply_later(self, steps: Steps[Reply]) -> Any:
        return await _response(await self.run(steps))

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._begin_round)

    def _begin_round(self) -> None:
        self._is_scheduled, self._slice_end = False, None
        has_place = self._waiting and len(self._under_way) < UNDER_WAY_MAX
        if queue := self._waiting if has_place else self._under_way:
            if not (woken := queue.popleft()).cancelled():
                woken.set_result(None)
            self._schedule()  # Behind the task, which has had its slice by then.


async def _response(reply: Any) -> Any:
    while inspect.isawaitable(reply):
        reply = await reply
    return reply
