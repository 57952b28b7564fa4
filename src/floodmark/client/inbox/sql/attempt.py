"""One try at one message, inside one transaction, and whose fault it is when that fails.

The steps are plain functions of a connection, so that plain and async handlers share them.

A restore, or a failover to a replica that was behind, loses the latest commits and no others. So
each transaction looks for the latest ones before it commits, and then takes their place. No message
is applied after an earlier one of its key was lost, and the watermark passes no lost message.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from sqlalchemy import Connection, Dialect, bindparam, exc, select

from floodmark.client.database.failures import is_conflict, is_outage
from floodmark.client.inbox.identity import Identity
from floodmark.client.inbox.interface import Claim, Fenced, log
from floodmark.client.inbox.sql import keys
from floodmark.client.inbox.sql.keys import TransactionBroken
from floodmark.client.inbox.sql.lost_writes import Writes
from floodmark.client.inbox.sql.tables import (
    check_owner,
    messages,
    of_partition,
    offsets,
    parameters,
)

_STORED = (
    select(offsets.c.watermark, messages.c.digest)
    .outerjoin_from(offsets, messages, messages.c.digest.in_(bindparam("in_rows", expanding=True)))
    .where(of_partition(offsets))
)
_second = offsets.alias()
_STORED_WITH_MARK = _STORED.add_columns(
    select(_second.c.watermark)
    .where(_second.c.scope == bindparam("in_scope"))
    .where(_second.c.partition_index == bindparam("in_second"))
    .scalar_subquery()
    .label("mark")
)


class Expected(NamedTuple):
    watermark: int
    rows: dict[str, int]
    """The digests and offsets of messages, at most one for each handler that may run at once."""
    mark: int


class Commits:
    """What an owner has committed, so that it notices a database that has lost some of it."""

    def __init__(self, claim: Claim, is_shared: bool = False) -> None:
        self.claim = claim
        self.is_shared = is_shared
        self.has_lost_work = False
        self.watermark = claim.offset
        self.samples = claim.samples
        self.mark = 0
        """A queue's is at least this, so even a worker that has had no job notices a restore."""
        self.pruned_to: int | None = None
        self.unanswered: dict[int, str] = {}
        """By offset, the digests whose commit may or may not have happened, until the next try."""
        self._latest: dict[str, int] = {}
        self._lock = threading.Lock()

    def expect(self) -> Expected:
        """Call it before the transaction begins, whose snapshot must include all of them."""
        with self._lock:
            return Expected(self.watermark or 0, dict(self._latest), self.mark)

    def check(self, connection: Connection, expected: Expected, job: int | None = None) -> None:
        """`job` is the offset of the message whose transaction this is."""
        claim = self.claim
        where = parameters(claim) | {"in_rows": [*expected.rows], "in_second": ~claim.partition}
        found = connection.execute(_STORED_WITH_MARK if expected.mark else _STORED, where).all()
        has_mark = not expected.mark or (found and (found[0].mark or 0) >= expected.mark)
        watermark = (found[0].watermark if found else None) or 0
        # Below the watermark, a row may have been pruned.
        wanted = {digest for digest, offset in expected.rows.items() if offset >= watermark}
        if has_mark and watermark >= expected.watermark and wanted <= {row.digest for row in found}:
            self.check_unpruned(job, watermark)
            return
        check_owner(connection, claim)
        has_reported, self.has_lost_work = self.has_lost_work, True
        if not (has_reported or self.is_shared):
            log.error(
                "The database has lost work on partition %d of %r, as after a restore. "
                "Going back to its offset, %d.",
                *(claim.partition, claim.topic, watermark),
            )
        raise Fenced(f"The database has lost work on partition {claim.partition}.")

    def look(self, expected: Expected, connection: Connection) -> None:
        """A transaction with nothing to write, which only notices a restore or a new owner."""
        self.check(connection, expected)
        check_owner(connection, self.claim)

    def check_unpruned(self, job: int | None, watermark: int) -> None:
        """In a queue, another worker may have finished the job and pruned its rows."""
        if self.is_shared and job is not None and job < watermark:
            raise Fenced(f"The group has finished offset {job}, unless it was moved back.")

    def add(self, digest: str, offset: int, replaces: Iterable[str] = ()) -> None:
        with self._lock:
            for former in replaces:
                self._latest.pop(former, None)
            self._latest[digest] = offset


def store_errors(dialect: Dialect) -> tuple[type[Exception], ...]:
    """With the driver's own, which SQLAlchemy lets by when it sets or resets an isolation level."""
    return exc.SQLAlchemyError, OSError, dialect.loaded_dbapi.Error


class StoreFailed(Exception):
    """Raised from an error that is the database's doing and not the message's."""


class Attempt:
    def __init__(self, commits: Commits, identity: Identity) -> None:
        self._claim = commits.claim
        self._commits = commits
        self._expected = commits.expect()
        self._identity = identity
        self._offset = identity.message.offset
        self._digests: list[str] = []
        self._tried_to_roll_back = False

    def begin(self, connection: Connection) -> bool:
        """False if the message was done before."""
        try:
            self._digests = keys.begin_message(connection, self._claim, self._identity)
        except store_errors(connection.dialect) as error:
            raise StoreFailed from error
        unanswered = self._commits.unanswered.pop(self._offset, None)
        if not self._digests:
            if unanswered is not None:
                self._commits.add(unanswered, self._offset)
            return False
        self._writes = Writes(connection)
        # An AsyncConnection calls these too. What gets past them, `commit` and `begin` notice.
        vars(connection).update(commit=_refuse, close=_refuse, rollback=self._refuse_rollback)
        return True

    def commit(self, connection: Connection) -> None:
        """If the answer is lost, the message's row tells the next attempt what happened."""
        self.lift_guard(connection)
        if self._tried_to_roll_back:
            _refuse()
        self._writes.check()
        try:
            self._commits.check(connection, self._expected, self._offset)
            finished = keys.finish_message(connection, self._claim, self._digests)
        except exc.DBAPIError as error:
            if is_conflict(error) or is_outage(error):
                raise
            raise RuntimeError(
                "The transaction failed under the handler, which may have swallowed a database "
                "error. Nothing was applied. To go on after an error, use begin_nested()."
            ) from error
        if not finished:
            raise RuntimeError(
                "The transaction was rolled back under the handler, which may have swallowed a "
                "deadlock. Nothing was applied."
            )
        self._commits.unanswered[self._offset] = self._digests[-1]
        connection.commit()
        self._commits.unanswered.pop(self._offset, None)
        self._commits.add(self._digests[-1], self._offset, replaces=self._expected.rows)

    def fail(self, connection: Connection, error: Exception) -> NoReturn:
        """Rolls back, and raises `error` if it is the message's own."""
        self.lift_guard(connection)
        if connection.invalidated or is_conflict(error) or is_outage(error):
            raise StoreFailed from error
        try:
            connection.rollback()
            # After a COMMIT that failed, SQLite's transaction is open, and SQLAlchemy's is not.
            connection.connection.rollback()
            keys.check_after_failure(connection, self._claim, self._digests)
            self._commits.check(connection, self._expected, self._offset)
        except store_errors(connection.dialect) as second:
            raise StoreFailed from second
        raise error

    @staticmethod
    def lift_guard(connection: Connection) -> None:
        for name in ("commit", "close", "rollback"):
            vars(connection).pop(name, None)

    def _refuse_rollback(self) -> NoReturn:
        # Should the handler swallow the refusal, the writes that it disowned must not be committed.
        self._tried_to_roll_back = True
        _refuse()


def _refuse() -> NoReturn:
    raise TransactionBroken(
        "A handler must not commit, roll back or close the inbox's connection. "
        "Return to commit, raise to roll back, and use begin_nested() to undo a part."
    )
