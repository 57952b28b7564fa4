"""`SqlInbox`: a message's effects on a database happen once, whoever crashes and whenever."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from floodmark.client.errors import ConfigError, require_extra
from floodmark.client.inbox import checks, identity
from floodmark.client.inbox.interface import Claim, InboxUnavailable
from floodmark.client.message import Message

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

    from floodmark.client.inbox.sql_store import SqlStore

log = logging.getLogger("floodmark.client.inbox")

_IDLE_LIMIT_S = 300
_MAX_CONNECTIONS = 24


class SqlInbox:
    """Gives a worker's handler a transaction that also records its message as done.

    `key` returns a message's unique key, in place of `message.id`. Keys are remembered for `keep`
    seconds. With a URL, handlers share up to `max_connections`, and the server ends a transaction
    that is silent for `idle_limit` seconds, which frees the locks of a frozen worker.

    `reset` is for applications. The other methods are for the one worker that uses this inbox.
    """

    passes_connection = True

    def __init__(
        self,
        database: "str | URL | Engine | AsyncEngine",
        *,
        key: identity.KeyFunction | None = None,
        keep: float = identity.WEEK_S,
        max_connections: int | None = None,
        idle_limit: float | None = None,
    ) -> None:
        require_extra("sqlalchemy.ext.asyncio", "sql")
        from floodmark.client.inbox import sql_store

        self._source = sql_store.check_source(database)
        checks.check_key(key)
        checks.check_seconds("keep", keep, 0)
        if idle_limit is not None:
            checks.check_seconds("idle_limit", idle_limit, 1)
        if max_connections is not None and not (
            isinstance(max_connections, int) and max_connections > 0
        ):
            raise ConfigError(f"max_connections is 1 or more, and not {max_connections!r}.")
        if hasattr(database, "pool") and (max_connections or idle_limit):
            raise ConfigError(
                "max_connections and idle_limit go with a URL. An engine has its own."
            )
        self._key = key
        self._keep = keep
        self._max_connections = max_connections or _MAX_CONNECTIONS
        self._idle_limit = idle_limit or _IDLE_LIMIT_S
        self._store: SqlStore | None = None
        self._watermarks: dict[tuple[str, str, int], tuple[int, int]] = {}
        """For each partition, an epoch and the offset that it has advanced to."""

    def reset(self, group: str, topic: str) -> None:
        """Forgets the group's offsets and keys for a topic, so that all that it reads is handled.

        Stop the group's workers first. They resume at the group's offsets in the cluster.
        """
        from floodmark.client.inbox.sql_store import SqlStore, needs_loop

        store = SqlStore(self._source, 1, self._idle_limit, needs_loop(self._source))
        with closing(store.connections):
            store.reset(group, topic)

    def open(self, concurrency: int, is_async: bool) -> None:
        from floodmark.client.inbox.sql_store import SqlStore

        if self._store is not None:
            raise ConfigError("This inbox is in use. Give each worker a SqlInbox of its own.")
        size = min(concurrency, self._max_connections)
        self._store = SqlStore(self._source, size, self._idle_limit, is_async)

    def claim(
        self,
        group: str,
        topic: str,
        partition: int,
        *,
        topic_id: str | None = None,
        committed: int | None = None,
    ) -> Claim:
        claim = self._opened().claim(group, topic, partition, topic_id)
        self._watermarks.pop((group, topic, partition), None)
        if None not in (claim.offset, committed) and claim.offset != committed:
            log.warning(
                "Partition %d of %r resumes at the inbox's offset, %d, and not at the group's, %d. "
                "That is right after a crash. If the group was moved on purpose, stop the workers, "
                "call inbox.reset(%r, %r), and move it again.",
                *(partition, topic, claim.offset, committed, group, topic),
            )
        return claim

    def run(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        return self._opened().run(claim, message, self._admit(claim, message), handler)

    async def run_async(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        return await self._opened().run_async(claim, message, self._admit(claim, message), handler)

    def advance(self, claim: Claim, offset: int) -> None:
        self._opened().advance(claim, offset, self._keep)
        reached = (claim.epoch, max(offset, self._watermark(claim)))
        self._watermarks[claim.group, claim.topic, claim.partition] = reached

    async def aclose(self) -> None:
        if self._store is not None:
            await self._store.connections.aclose()

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.connections.close()

    def _opened(self) -> "SqlStore":
        if (store := self._store) is None:
            raise InboxUnavailable("The inbox is closed.")
        return store

    def _watermark(self, claim: Claim) -> int:
        epoch, offset = self._watermarks.get((claim.group, claim.topic, claim.partition), (0, 0))
        return offset if epoch == claim.epoch else claim.offset or 0

    def _admit(self, claim: Claim, message: Message) -> str:
        """The message's digest. Below the watermark, rows may be gone and prove nothing."""
        if message.offset < (watermark := self._watermark(claim)):
            evidence = f"all below offset {watermark} is done, but offset {message.offset} arrived"
            raise identity.made_again(claim, evidence)
        return identity.digest_of(identity.scope_of(claim.group, claim.topic), message, self._key)
