"""Amends a handler's response, whichever of its forms the reply takes (see api.py)."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any, cast

from floodmark.protocol.schema import Response
from floodmark.server.api import Reply

Amend = Callable[[Any], Response | None]


def amended(reply: Reply, amend: Amend) -> Reply:
    """A reply of the same form, whose response has been through `amend`."""
    if reply is None or isinstance(reply, Response):
        return amend(reply)
    if not isinstance(reply, asyncio.Future):
        return _Amended(reply, amend)
    result = asyncio.get_running_loop().create_future()

    def finish(source: asyncio.Future[Any]) -> None:
        if source.cancelled() or result.done():
            result.cancel()
            return
        try:
            result.set_result(amend(source.result()))
        except Exception as error:
            result.set_exception(error)

    reply.add_done_callback(finish)
    return result


class _Amended(Coroutine[Any, Any, Reply]):
    """Unlike an `async def` around it, this ends `work` even if cancelled before it starts."""

    def __init__(self, work: Coroutine[Any, Any, Reply], amend: Amend) -> None:
        self._work = work
        self._amend = amend
        self.__qualname__ = getattr(work, "__qualname__", "")

    def send(self, value: Any = None) -> Any:
        return self._step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    __next__ = send

    def __await__(self) -> Generator[Any, Any, Reply]:
        return cast(Generator[Any, Any, Reply], self)

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return resume(*arguments)
        except StopIteration as finished:
            raise StopIteration(amended(finished.value, self._amend)) from None
