"""The SQL inbox's connections: those for handlers, and those for its own short transactions.

Its own have a pool apart, so that a claim or a watermark never queues behind slow handlers.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from floodmark.client import database
from floodmark.client.errors import ConfigError

T = TypeVar("T")

_OWN_CONNECTIONS = 2


class Connections:
    """An engine that was given is used as it is, and is left open."""

    def __init__(
        self, source: URL | Engine | AsyncEngine, size: int, idle_limit: float, is_async: bool
    ) -> None:
        self.url = source if isinstance(source, URL) else source.url
        self._borrowed = not isinstance(source, URL)
        self._one_writer = self.url.get_backend_name() == "sqlite"
        # SQLite has no queue for its lock, so handlers that follow each other would never let go.
        self._right_of_way = threading.Lock()
        self._handlers: Engine | AsyncEngine
        self._own: Engine | AsyncEngine
        if isinstance(source, URL):
            make = database.make_async_engine if is_async else database.make_engine
            self._handlers = make(source, 1 if self._one_writer else size, idle_limit)
            self._own = make(source, _OWN_CONNECTIONS, idle_limit)
        elif isinstance(source, AsyncEngine) != is_async:
            raise ConfigError(
                "An async handler needs an AsyncEngine, and a plain one an Engine, or a URL."
            )
        else:
            self._handlers = source
            self._own = _twin(source) if isinstance(source, AsyncEngine) else source
        self.dialect = self._handlers.dialect
        if is_async:
            # The blocking calls come from any thread, but a connection belongs to one loop.
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(
                target=self._loop.run_forever, name="floodmark-inbox", daemon=True
            )
            self._thread.start()

    def connect(self) -> Connection:
        assert isinstance(self._handlers, Engine)
        with self._right_of_way:
            pass
        return self._handlers.connect()

    async def connect_async(self) -> AsyncConnection:
        assert isinstance(self._handlers, AsyncEngine)
        while self._right_of_way.locked():
            await asyncio.sleep(0.005)
        return await self._handlers.connect()

    def transact(self, work: Callable[[Connection], T]) -> T:
        """Runs one of the inbox's own transactions, and commits it."""

        def committed(connection: Connection) -> T:
            result = work(connection)
            connection.commit()
            return result

        async def on_loop(engine: AsyncEngine) -> T:
            async with engine.connect() as connection:
                return await connection.run_sync(committed)

        with self._right_of_way if self._one_writer else nullcontext():
            if isinstance(self._own, AsyncEngine):
                return asyncio.run_coroutine_threadsafe(on_loop(self._own), self._loop).result()
            with self._own.connect() as connection:
                return committed(connection)

    async def aclose(self) -> None:
        if isinstance(self._handlers, AsyncEngine) and not self._borrowed:
            await self._handlers.dispose()

    def close(self) -> None:
        if isinstance(self._own, AsyncEngine):
            asyncio.run_coroutine_threadsafe(self._shut_down(self._own), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        elif isinstance(self._handlers, Engine) and not self._borrowed:
            self._own.dispose()
            self._handlers.dispose()

    async def _shut_down(self, engine: AsyncEngine) -> None:
        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            if task is not None:
                task.cancel()
        await asyncio.gather(*filter(None, running), return_exceptions=True)
        await engine.dispose()


def _twin(engine: AsyncEngine) -> AsyncEngine:
    """An engine that connects in the same way, from a pool of its own."""
    inner = engine.sync_engine
    options = inner.get_execution_options()
    return AsyncEngine(
        Engine(inner.pool.recreate(), inner.dialect, inner.url, execution_options=options)
    )
