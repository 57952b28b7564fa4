"""Cuts the work on long requests into slices, so that other clients are served in between.

All such requests share one slice in each round of the loop. Only a few are under way at once, since
the memory of a reply counts in no budget until the reply is finished.
"""

import asyncio
import collections
import inspect
from collections.abc import AsyncIterator, Generator, Iterable
from typing import Any, TypeVar

from floodmark.protocol import framing
from floodmark.runtime.environment import Clock
from floodmark.server.network.budgets import ReplyBudget
from floodmark.server.requests.api import Route
from floodmark.server.requests.call import Call

T = TypeVar("T")

#: A shorter request has too few elements to be slow to decode.
LONG_REQUEST_BYTES = 8 << 10
SLICE_S = 0.003
UNDER_WAY_MAX = 4

#: Fewer items than this never wait, however many long requests there are.
_ITEMS_BETWEEN_CHECKS = 32


class LongWork:
    def __init__(self, clock: Clock, replies: ReplyBudget) -> None:
        self._now = clock.monotonic
        self._replies = replies
        #: None until somebody uses this round's slice.
        self._slice_end: float | None = None
        #: Each wakes one task for a slice. Those under way take turns, and the others wait.
        self._under_way: collections.deque[asyncio.Future[None]] = collections.deque()
        self._waiting: collections.deque[asyncio.Future[None]] = collections.deque()
        #: The task that has been woken. It stays under way if it next waits for a slice.
        self._working: asyncio.Task[Any] | None = None
        self._is_scheduled = False

    async def serve(
        self, route: Route, call: Call, header: framing.RequestHeader, frame: memoryview
    ) -> Any:
        """Decode a long request, and wait for its response."""
        request = await self.finish(framing.read_request_in_steps(route.request, header, frame))
        reply = route.serve(call, request)
        while inspect.isawaitable(reply):
            reply = await reply
        return reply

    async def each(self, items: Iterable[T]) -> AsyncIterator[T]:
        """The items, for a loop that may be long. Anything can change between two of them."""
        for count, item in enumerate(items, 1):
            yield item
            if not count % _ITEMS_BETWEEN_CHECKS:
                await self.give_way()

    async def finish(self, steps: Generator[None, None, T]) -> T:
        """Run `steps` to its end, and return its result."""
        while True:
            try:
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
            is_under_way = task is self._working
            (self._under_way if is_under_way else self._waiting).append(woken)
            await woken
            if not is_under_way:
                await self._replies.wait_for_room(0)
            self._working, self._slice_end = task, None

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._begin_round)

    def _begin_round(self) -> None:
        self._is_scheduled, self._slice_end, self._working = False, None, None
        has_place = self._waiting and len(self._under_way) < UNDER_WAY_MAX
        if queue := self._waiting if has_place else self._under_way:
            if not (woken := queue.popleft()).cancelled():
                woken.set_result(None)
            self._schedule()  # Behind the task, which has had its slice by then.
