"""The embedded store: one SQLite file, which the brokers of one machine may share.

A session ends when another process has seen no renewal for its time to live, by that process's own
monotonic clock. So reboots and clock jumps do no harm, and a lone broker never expires itself.
"""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from floodmark.cluster.stores.interface import (
    Applied,
    Change,
    Conflict,
    Guard,
    KeyValue,
    Outcome,
    Store,
    StoreFull,
    StoreSession,
    StoreUnavailable,
    Update,
)
from floodmark.cluster.stores.sqlite_wal import WriteAheadLog, connect
from floodmark.runtime.environment import Environment
from floodmark.runtime.private_files import FILE_MODE, make_private
from floodmark.runtime.tasks import wait_for_event

T = TypeVar("T")

FORMAT_VERSION = 1
HISTORY_REVISIONS = 1000

_POLL_INTERVAL_S = 0.1
#: While no other process has a session, so many polls in a row may only look at the file's time.
_QUIET_POLLS_MAX = 10
#: The records under this prefix hold the hashes of passwords.
_SECRETS = "users/"
_IS_OLD_SECRET = (
    f"key GLOB '{_SECRETS}*' AND value NOT NULL"
    " AND revision IS NOT (SELECT revision FROM entries WHERE entries.key = history.key)"
)
_APPLICATION_ID = 0x466C6D6B
_SCHEMA = (
    "CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB NOT NULL,"
    " revision INTEGER NOT NULL, session INTEGER NOT NULL)",
    "CREATE INDEX leased ON entries (session) WHERE session != 0",
    "CREATE TABLE history (revision INTEGER NOT NULL, key TEXT NOT NULL, value BLOB)",
    "CREATE INDEX by_revision ON history (revision)",
    "CREATE TABLE sessions (id INTEGER PRIMARY KEY AUTOINCREMENT, ttl_s REAL NOT NULL,"
    " renewals INTEGER NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class SqliteStore(Store):
    def __init__(self, environment: Environment, path: str) -> None:
        self._database = _Database(path, environment.clock.monotonic)
        self._worker = environment.workers("metadata", 1)
        self._watchers: list[asyncio.Event] = []

    async def snapshot(self) -> Update:
        return await self._call(self._database.snapshot)

    async def watch(self, after_revision: int) -> AsyncIterator[Update]:
        self._watchers.append(woken := asyncio.Event())
        revision, earlier_stamp = after_revision, None
        try:
            while True:
                stamp = self._database.stamp()
                update = await self._call(self._database.changes_after, revision)
                if update.entries:
                    revision = update.revision
                    yield update
                # A commit shows in the file's time a little before it can be read.
                is_quiet = stamp == earlier_stamp and not self._database.is_shared
                earlier_stamp = stamp
                for _ in range(_QUIET_POLLS_MAX if is_quiet else 1):
                    is_woken = await wait_for_event(woken, _POLL_INTERVAL_S)
                    if is_woken or self._database.stamp() != stamp:
                        break
        finally:
            self._watchers.remove(woken)

    async def _commit(self, guards: Sequence[Guard], changes: Sequence[Change]) -> Outcome:
        outcome = await self._call(self._database.commit, guards, changes)
        for woken in self._watchers:
            woken.set()
        return outcome

    async def session(self, ttl_s: float) -> StoreSession:
        session_id = await self._call(self._database.open_session, ttl_s)
        renew = partial(self._call, self._database.renew_session, session_id)
        end = partial(self._call, self._database.end_session, session_id)
        return StoreSession(session_id, renew, end)

    async def close(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            await self._call(self._database.close)
        await self._worker.close()

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return await self._worker.run(lambda: function(*arguments))
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                remedy = "Make room on the disk that holds its file"
                raise StoreFull(f"{self._database.path}: {error}", remedy) from None
            raise StoreUnavailable(f"{self._database.path}: {error}") from None


class _Database:
    """The blocking half, used from one thread."""

    #: Set by `_connect`.
    _wal: WriteAheadLog

    def __init__(self, path: str, monotonic: Callable[[], float]) -> None:
        self.path = path
        self._wal_path = f"{os.path.realpath(path)}-wal"
        self._monotonic = monotonic
        self._connection: sqlite3.Connection | None = None
        self._own_sessions: set[int] = set()
        #: For each session of another process, its count of renewals and when that was first seen.
        self._sightings: dict[int, tuple[int, float]] = {}

    @property
    def is_shared(self) -> bool:
        return bool(self._sightings)

    def stamp(self) -> int:
        """When the write-ahead log last changed. Any thread may ask."""
        try:
            return os.stat(self._wal_path).st_mtime_ns
        except OSError:
            return 0

    def snapshot(self) -> Update:
        with self._transaction() as db:
            rows = db.execute("SELECT key, value, revision FROM entries ORDER BY key")
            return Update(_revision(db), [KeyValue(*row) for row in rows])

    def changes_after(self, revision: int) -> Update:
        with contextlib.suppress(sqlite3.OperationalError):  # Locked or full: reads can go on.
            self._expire_sessions()
        with self._transaction() as db:
            rows = db.execute(
                "SELECT key, value, revision FROM history WHERE revision > ?"
                " ORDER BY revision, rowid",
                (revision,),
            )
            entries = [KeyValue(*row) for row in rows]
            current = _revision(db)
        if current < revision:
            raise StoreUnavailable(f"{self.path} went back from revision {revision} to {current}")
        if entries and entries[0].revision != revision + 1:
            raise StoreUnavailable(f"{self.path} no longer has revision {revision + 1}")
        return Update(entries[-1].revision if entries else revision, entries)

    def commit(self, guards: Sequence[Guard], changes: Sequence[Change]) -> Applied | Conflict:
        # Each value is written twice: as an entry, and in the history.
        value_bytes = 2 * sum(len(change.value or b"") for change in changes)
        with self._transaction(write=True, value_bytes=value_bytes) as db:
            for key, revision in guards:
                row = db.execute("SELECT revision FROM entries WHERE key = ?", (key,)).fetchone()
                if (row[0] if row else 0) != revision:
                    return Conflict()
            for session_id in {change.session_id for change in changes} - {0}:
                if not db.execute("SELECT 1 FROM sessions WHERE id = ?", (session_id,)).fetchone():
                    return Conflict()
            applied = Applied(_apply(db, changes))
        if any(change.key.startswith(_SECRETS) for change in changes):
            self._erase_old_secrets()
        return applied

    def open_session(self, ttl_s: float) -> int:
        with self._transaction(write=True) as db:
            session_id = db.execute("INSERT INTO sessions VALUES (NULL, ?, 0)", (ttl_s,)).lastrowid
        assert session_id is not None
        self._own_sessions.add(session_id)
        return session_id

    def renew_session(self, session_id: int) -> bool:
        with self._transaction(write=True, durable=False) as db:
            renewal = "UPDATE sessions SET renewals = renewals + 1 WHERE id = ?"
            return db.execute(renewal, (session_id,)).rowcount == 1

    def end_session(self, session_id: int, renewals: int | None = None) -> None:
        """End it, unless `renewals` is given and it has been renewed since."""
        self._own_sessions.discard(session_id)
        with self._transaction(write=True) as db:
            ending = "DELETE FROM sessions WHERE id = ? AND renewals = coalesce(?, renewals)"
            if db.execute(ending, (session_id, renewals)).rowcount:
                leased = "SELECT key FROM entries WHERE session = ? AND session != 0 ORDER BY key"
                _apply(db, [Change(key, None) for (key,) in db.execute(leased, (session_id,))])

    def close(self) -> None:
        if self._connection is not None:
            self._wal.close()
            self._connection.close()

    def _expire_sessions(self) -> None:
        now = self._monotonic()
        rows = self._connect().execute("SELECT id, ttl_s, renewals FROM sessions").fetchall()
        earlier, self._sightings = self._sightings, {}
        for session_id, ttl_s, renewals in rows:
            if session_id not in self._own_sessions:
                seen = earlier.get(session_id)
                since = seen[1] if seen and seen[0] == renewals else now
                self._sightings[session_id] = renewals, since
                if now - since > ttl_s:
                    self.end_session(session_id, renewals)

    @contextlib.contextmanager
    def _transaction(
        self, *, write: bool = False, durable: bool = True, value_bytes: int = 0
    ) -> Iterator[sqlite3.Connection]:
        db = self._connect()
        if write:
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        rows_before = db.total_changes
        with db:
            yield db
        if write:
            self._wal.note_write(db.total_changes - rows_before, value_bytes)

    def _erase_old_secrets(self) -> None:
        """Take the hashes of removed users and former passwords out of every file.

        A watch that lags sees such a value as a deletion, in one update with what replaced it.
        """
        # The change stands even if the file is locked or full. What is left in the history then
        # goes at the next change of a user, or the next start.
        with contextlib.suppress(sqlite3.OperationalError):
            db = self._connect()
            if not db.execute(f"SELECT 1 FROM history WHERE {_IS_OLD_SECRET}").fetchone():
                return
            with self._transaction(write=True):
                db.execute(f"UPDATE history SET value = NULL WHERE {_IS_OLD_SECRET}")
            try:
                db.execute("VACUUM")  # Pages can keep stale copies of rows that moved off them.
            finally:
                self._wal.empty()

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            with contextlib.suppress(OSError):  # SQLite gives its side files the mode of this one.
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, FILE_MODE))
            db = connect(self.path)
            try:
                self._prepare(db)
                self._wal = WriteAheadLog(db, self.path)
            except BaseException:
                db.close()
                raise
            self._connection = db
            self._erase_old_secrets()
        return self._connection

    def _prepare(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("BEGIN IMMEDIATE")
        with db:
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _SCHEMA:
                    db.execute(statement)
            if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise StoreUnavailable(f"{self.path} is not a Floodmark metadata store")
            if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise StoreUnavailable(
                    f"{self.path} was written by a newer Floodmark, so upgrade this one"
                )
        for suffix in ("", "-wal", "-shm"):
            make_private(os.path.realpath(self.path) + suffix)


def _revision(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(revision), 0) FROM history").fetchone()[0])


def _apply(db: sqlite3.Connection, changes: Sequence[Change]) -> int:
    revision = _revision(db) + 1
    for key, value, session_id in changes:
        if value is not None:
            row = (key, value, revision, session_id)
            db.execute("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", row)
        elif not db.execute("DELETE FROM entries WHERE key = ?", (key,)).rowcount:
            continue
        db.execute("INSERT INTO history VALUES (?, ?, ?)", (revision, key, value))
    db.execute("DELETE FROM history WHERE revision <= ?", (revision - HISTORY_REVISIONS,))
    return _revision(db)
