"""A worker's side of a `SqlInbox`: runs its transactions, retries conflicts, and reports outages.

No message from below the watermark reaches a handler.
"""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.util import await_only

from floodmark.client.backoff import Backoff
from floodmark.client.database import engines
from floodmark.client.database.failures import explain, is_conflict, is_permanent
from floodmark.client.errors import ConfigError
from floodmark.client.inbox import identity
from floodmark.client.inbox.identity import Identity, scope_of
from floodmark.client.inbox.interface import Claim, Finished, InboxUnavailable, ReadRecord, log
from floodmark.client.inbox.sql import keys, queues, tables
from floodmark.client.inbox.sql.attempt import Attempt, Commits, StoreFailed, store_errors
from floodmark.client.inbox.sql.connections import Connections
from floodmark.client.records.message import Message
from floodmark.client.records.samples import Samples

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

T = TypeVar("T")
Source: TypeAlias = "URL | Engine | AsyncEngine"

_CONFLICT_RETRIES = 5
_CONFLICT_BACKOFF = Backoff(0.01, jitter=(0, 1))
_PRUNE_STEPS = 20
_NO_SUCH_TABLE = re.compile(
    r"(?P<before>floodmark_inbox_\w+)['\"] does(n't| not) exist"
    r"|no such table: (?P<after>floodmark_inbox_\w+)"
)


def check_source(source: object) -> Source:
    if isinstance(source, Engine) or engines.is_async_engine(source):
        engines.parse_url(source.url)
        return source
    if not isinstance(source, str | URL):
        raise ConfigError("SqlInbox takes a database's URL, or a SQLAlchemy engine.")
    return engines.parse_url(source)


def needs_loop(source: Source) -> bool:
    if isinstance(source, URL):
        return source.drivername.partition("+")[2] in engines.ASYNC_ONLY_DRIVERS
    return engines.is_async_engine(source)


class SqlStore:
    def __init__(self, source: Source, size: int, idle_limit: float, is_async: bool) -> None:
        self.connections = Connections(source, size, idle_limit, is_async)
        self._url = self.connections.url
        self._errors = store_errors(self.connections.dialect)
        try:
            self.transact(tables.prepare, starting=True)
        except BaseException:
            self.connections.close()
            raise

    def save(self, commits: Commits, offset: int, samples: Samples, may_go_back: bool) -> None:
        claim, expected = commits.claim, commits.expect()
        is_news = (offset, samples) != (commits.watermark, commits.samples)

        def write(connection: Connection) -> None:
            tables.store_samples(connection, claim, samples)
            commits.check(connection, expected)
            tables.move_watermark(connection, claim, offset, may_go_back)

        self.transact(write if is_news else partial(commits.look, expected))
        commits.watermark = offset if may_go_back else max(offset, expected.watermark)
        commits.samples = samples

    def raise_mark(self, commits: Commits, offset: int) -> None:
        claim, expected = commits.claim, commits.expect()

        def write(connection: Connection) -> None:
            queues.raise_mark(connection, claim, 0)  # Every transaction that writes begins so.
            commits.check(connection, expected)  # First, since the new mark would hide a restore.
            queues.raise_mark(connection, claim, offset)

        self.transact(write if offset > expected.mark else partial(commits.look, expected))
        commits.mark = max(commits.mark, offset)

    def prune(self, commits: Commits, offset: int, keep_s: float) -> bool:
        """Whether it got to the end of what has expired."""
        claim = commits.claim
        for _ in range(_PRUNE_STEPS):
            if expired := self.transact(keys.find_expired, claim, offset, keep_s):
                if commits.is_shared:
                    end = self.transact(queues.end_of, expired, offset)
                    self.transact(tables.move_watermark, claim, end, False)
                self.transact(keys.remove, expired, claim, offset)
            if len(expired) < keys.PRUNE_ROWS:
                return True
        return False

    def reset(self, group: str, topic: str) -> None:
        """The topic's id goes last, so that a reset which is cut short lets no worker start."""
        scope = scope_of(group, topic)
        self.transact(tables.fence_all, scope)
        while digests := self.transact(keys.find_any, scope):
            self.transact(keys.remove, digests, None)
        self.transact(tables.forget_offsets, group, topic)

    def run(self, commits: Commits, identity: Identity, handler: Callable[..., Any]) -> bool:
        tries = 0
        while True:
            try:
                return self._try(Attempt(commits, identity), identity.message, handler)
            except StoreFailed as failure:
                tries += 1
                time.sleep(self._pause_after(failure.__cause__ or failure, tries))

    async def run_async(
        self, commits: Commits, identity: Identity, handler: Callable[..., Any]
    ) -> bool:
        if (read := identity.read) is not None:  # It is called on the loop, and must not block it.
            identity = replace(identity, read=lambda *at: await_only(asyncio.to_thread(read, *at)))
        tries = 0
        while True:
            try:
                return await self._try_async(Attempt(commits, identity), identity.message, handler)
            except StoreFailed as failure:
                tries += 1
                await asyncio.sleep(self._pause_after(failure.__cause__ or failure, tries))

    def _try(self, attempt: Attempt, message: Message, handler: Callable[..., Any]) -> bool:
        try:
            connection = self.connections.connect()
        except Exception as error:
            raise StoreFailed from error
        try:
            if not attempt.begin(connection):
                return False
            try:
                handler(message, connection)
                attempt.commit(connection)
            except Exception as error:
                attempt.fail(connection, error)
            return True
        finally:
            attempt.lift_guard(connection)
            with suppress(*self._errors):  # A rollback that fails has lost its connection.
                connection.close()

    async def _try_async(
        self, attempt: Attempt, message: Message, handler: Callable[..., Any]
    ) -> bool:
        try:
            connection = await self.connections.connect_async()
        except Exception as error:
            raise StoreFailed from error
        try:
            if not await connection.run_sync(attempt.begin):
                return False
            try:
                await handler(message, connection)
                await connection.run_sync(attempt.commit)
            except Exception as error:
                await connection.run_sync(attempt.fail, error)
            return True
        finally:
            assert connection.sync_connection is not None
            attempt.lift_guard(connection.sync_connection)
            with suppress(*self._errors):
                await asyncio.shield(connection.close())

    def transact(self, work: Callable[..., T], *arguments: object, starting: bool = False) -> T:
        tries = 0
        while True:
            try:
                return self.connections.transact(lambda connection: work(connection, *arguments))
            except self._errors as error:
                if starting and is_permanent(error):
                    raise ConfigError(self._describe(error)) from None
                tries += 1
                time.sleep(self._pause_after(error, tries))

    def _pause_after(self, error: BaseException, tries: int) -> float:
        """Seconds until the next try. Raises if the worker should do the waiting."""
        if gone := _NO_SUCH_TABLE.search(explain(error, self._url)):
            name = gone["before"] or gone["after"]
            raise tables.missing_tables_error(f"The table {name} is gone") from None
        if tries > _CONFLICT_RETRIES or not is_conflict(error):
            raise InboxUnavailable(self._describe(error)) from None
        return _CONFLICT_BACKOFF.after(tries)

    def _describe(self, error: BaseException) -> str:
        name = engines.display_name(self._url)
        return f"The inbox cannot use {name}: {explain(error, self._url)}."


class SqlBackend:
    passes_connection = True

    def __init__(
        self,
        source: Source,
        key: identity.KeyFunction | None,
        keep: float,
        max_connections: int,
        idle_limit: float,
    ) -> None:
        self._source = source
        self._key = key
        self._read: ReadRecord | None = None
        self._keep = keep
        self._max_connections = max_connections
        self._idle_limit = idle_limit
        self._store: SqlStore | None = None
        self._commits: dict[tuple[str, str, int], Commits] = {}
        """Of each partition's latest claim."""

    def reset(self, group: str, topic: str) -> None:
        store = SqlStore(self._source, 1, self._idle_limit, needs_loop(self._source))
        with closing(store.connections):
            store.reset(group, topic)

    def open(self, concurrency: int, is_async: bool, read: ReadRecord | None = None) -> None:
        if self._store is not None:
            raise ConfigError("This inbox is in use. Give each worker a SqlInbox of its own.")
        self._read = read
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
        was_claimed: bool = False,
        has_moved: bool = False,
    ) -> Claim:
        name = group, topic, partition
        former_epoch = self._commits[name].claim.epoch if name in self._commits else 0
        evidence = tables.Evidence(topic_id, has_moved, was_claimed, former_epoch)
        claim = self._opened().transact(tables.take_over, *name, evidence)
        self._commits[name] = Commits(claim)
        if claim.offset is None or committed is None:
            return claim
        # A worker's own commit trails the watermark.
        if committed > claim.offset or (committed < claim.offset and not was_claimed):
            log.warning(
                "Partition %d of %r resumes at the inbox's offset, %d, and not at the group's, %d. "
                "That is right after a crash or a restore. If the group was moved on purpose, stop "
                "the workers, call inbox.reset(%r, %r), and move it again.",
                *(partition, topic, claim.offset, committed, group, topic),
            )
        return claim

    def join(
        self,
        group: str,
        topic: str,
        partition: int,
        *,
        topic_id: str | None,
        finished: Callable[[], Finished],
        has_moved: bool = False,
    ) -> Claim:
        name = group, topic, partition
        former = self._commits.get(name)
        former_epoch = former.claim.epoch if former else 0
        evidence = tables.Evidence(topic_id, has_moved, bool(former), former_epoch, is_shared=True)
        # Other workers move the group and the inbox meanwhile. So the group is read before the
        # inbox to see whether it is ahead, and after it to see whether it is behind.
        before, store = finished(), self._opened()
        is_new = not (former or before.may_have_skipped or store.transact(queues.is_known, *name))
        if is_new and before.has_job_from(0):
            raise queues.unknown_jobs_error(Claim(*name, epoch=0, offset=None))
        claim, has_lost_jobs, known_to = store.transact(
            queues.join, name, evidence, bool(former and former.has_lost_work), before
        )
        if has_lost_jobs:
            raise queues.lost_jobs_error(claim)
        if claim.offset and (now := finished().below.stop) < claim.offset:
            raise queues.pruned_error(claim, now)
        if known_to is not None and before.has_job_from(known_to):
            raise queues.unknown_jobs_error(claim)
        if former is None or former_epoch != claim.epoch:
            self._commits[name] = Commits(claim, is_shared=True)
        else:
            former.watermark = max(former.watermark or 0, claim.offset or 0)
        return claim

    def pass_over(self, claim: Claim, offset: int) -> None:
        if offset >= (commits := self._commits_of(claim)).mark:
            self._opened().raise_mark(commits, offset + 1)

    def begin_at(self, claim: Claim, offset: int, samples: Samples) -> Claim:
        self._opened().save(self._commits_of(claim), offset, samples, may_go_back=True)
        keys_from = offset if claim.keys_from is None else min(offset, claim.keys_from)
        return replace(claim, offset=offset, samples=samples, keys_from=keys_from)

    def run(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        commits, identity = self._admit(claim, message)
        is_applied = self._opened().run(commits, identity, handler)
        if commits.is_shared and not is_applied:  # A resend has no rows at its own offset.
            self.pass_over(claim, message.offset)
        return is_applied

    async def run_async(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        commits, identity = self._admit(claim, message)
        is_applied = await self._opened().run_async(commits, identity, handler)
        if commits.is_shared and not is_applied:
            await asyncio.to_thread(self.pass_over, claim, message.offset)
        return is_applied

    def advance(self, claim: Claim, offset: int, samples: Samples | None = None) -> None:
        commits = self._commits_of(claim)
        if commits.is_shared:
            self._opened().raise_mark(commits, offset)
        else:
            self._opened().save(commits, offset, samples or commits.samples, may_go_back=False)
        if commits.pruned_to != offset and self._opened().prune(commits, offset, self._keep):
            commits.pruned_to = offset

    async def aclose(self) -> None:
        if self._store is not None:
            await self._store.connections.aclose()

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.connections.close()

    def _opened(self) -> SqlStore:
        if (store := self._store) is None:
            raise InboxUnavailable("The inbox is closed.")
        return store

    def _commits_of(self, claim: Claim) -> Commits:
        commits = self._commits[claim.group, claim.topic, claim.partition]
        if commits.claim.epoch != claim.epoch:
            raise identity.fenced_error(claim)
        return commits

    def _admit(self, claim: Claim, message: Message) -> tuple[Commits, identity.Identity]:
        """Below the watermark, rows may be gone and prove nothing."""
        commits = self._commits_of(claim)
        commits.check_unpruned(message.offset, commits.watermark or 0)
        if message.offset < (watermark := commits.watermark or 0):
            evidence = f"all below offset {watermark} is done, but offset {message.offset} arrived"
            raise identity.mismatch_error(claim, evidence)
        return commits, identity.identify(claim, message, self._key, self._read)
