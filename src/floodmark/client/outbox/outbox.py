"""The Outbox: a message is a row, so it exists only if the application's transaction commits."""

import time
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from floodmark.client.errors import ConfigError, require_extra
from floodmark.client.records.outgoing import Data, HeadersLike, outgoing
from floodmark.provenance.ids import ID_HEADER

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine, MetaData
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
    from sqlalchemy.orm import Session

DEFAULT_TABLE = "floodmark_outbox"

_CHECK_INTERVAL_S = 1.0


class Outbox:
    """Writes messages into a table, from which `floodmark outbox relay` delivers them."""

    def __init__(self, table: str = DEFAULT_TABLE, *, schema: str | None = None) -> None:
        require_extra("sqlalchemy", "sql")
        from floodmark.client.outbox.tables import define_tables

        self._messages, self._lease = define_tables(table, schema)
        self._insert = self._messages.insert().inline()
        #: For each database, when to look at its outbox's tables again.
        self._check_at: WeakKeyDictionary[Engine, float] = WeakKeyDictionary()

    @property
    def metadata(self) -> "MetaData":
        """The tables, for a migration tool such as Alembic."""
        return self._messages.metadata

    def create_tables(self, database: "Engine | Connection") -> None:
        """Creates those that are missing. In asyncio: `await connection.run_sync(...)`."""
        from sqlalchemy import Connection, Engine

        if not isinstance(database, Engine | Connection):
            raise TypeError(
                f"Give an Engine or a Connection, not {type(database).__name__}. In asyncio, use "
                "`await connection.run_sync(outbox.create_tables)`."
            )
        self.metadata.create_all(database)

    def send(
        self,
        connection: "Connection | Session",
        topic: str,
        value: Data,
        key: Data = None,
        *,
        headers: HeadersLike = None,
        partition: int | None = None,
        timestamp: int | None = None,
        id: str | None = None,
    ) -> str:
        """Adds a message to the connection's transaction, and returns the message's id.

        The other arguments are those of `Producer.send`. A Session is flushed first. Behind a
        pooler, this turns off the driver's prepared statements on the connection. Raises
        ConfigError if the table is missing, or if a rollback could not take the row back
        (autocommit, MyISAM).
        """
        from sqlalchemy.exc import DBAPIError

        from floodmark.client.outbox import tables

        message = outgoing(topic, value, key, headers, partition, timestamp, id, is_deferred=True)
        if len(message.id) > tables.ID_CHARACTERS_MAX or "\0" in message.id:
            raise ConfigError(f"An id has up to {tables.ID_CHARACTERS_MAX} characters, and no NUL.")
        stored = [pair for pair in message.headers if pair[0] != ID_HEADER]
        if timestamp is not None:
            stored.append(tables.timestamp_header(timestamp))
        row = {
            "message_id": message.id,
            "topic": topic,
            "message_partition": partition,
            "message_key": message.key,
            "message_value": message.value,
            "headers": tables.encode_headers(stored),
            "timestamp_ms": timestamp,
        }
        try:
            self._in_transaction(connection).execute(self._insert, row)
        except DBAPIError as error:
            error.hide_parameters = True  # Or the message would be in the application's log.
            # A session's flush can fail here too, for a table of the application's.
            if tables.is_missing(self._messages, error):
                raise ConfigError(
                    f"There is no table {self._messages.fullname}. Call "
                    "outbox.create_tables(engine) first, or add outbox.metadata to your migrations."
                ) from error
            raise
        return message.id

    async def send_async(
        self,
        connection: "AsyncConnection | AsyncSession",
        topic: str,
        value: Data,
        key: Data = None,
        *,
        headers: HeadersLike = None,
        partition: int | None = None,
        timestamp: int | None = None,
        id: str | None = None,
    ) -> str:
        """As `send`, for SQLAlchemy's asyncio classes."""
        target: Any = connection() if callable(connection) else connection  # A scoped session.
        if not hasattr(target, "run_sync"):
            raise TypeError(
                f"Give an AsyncConnection or an AsyncSession, not {type(connection).__name__}."
            )
        details = {"headers": headers, "partition": partition, "timestamp": timestamp, "id": id}
        message_id: str = await target.run_sync(self.send, topic, value, key, **details)
        return message_id

    def _in_transaction(self, target: object) -> "Connection":
        from sqlalchemy import Connection

        if isinstance(target, Connection):
            self._check(target)
            return target
        from sqlalchemy.orm import Session, scoped_session

        if isinstance(target, scoped_session):
            target = target()
        if hasattr(target, "run_sync"):
            raise TypeError("In asyncio, use `await outbox.send_async(...)`.")
        if not isinstance(target, Session):
            raise TypeError(
                f"Give the transaction's Connection or Session, not {type(target).__name__}."
            )
        connection = target.connection(bind_arguments={"clause": self._insert})
        self._check(connection)
        # Pending changes take their row locks first, so that ids follow the order of commits.
        if target.autoflush and not getattr(target, "_flushing", False):
            target.flush()
        return connection

    def _check(self, connection: "Connection") -> None:
        from floodmark.client.database.postgres import stop_preparing_behind_pooler
        from floodmark.client.outbox.rollbacks import check_engine, ensure_transaction
        from floodmark.client.outbox.tables import check_format_within_transaction

        stop_preparing_behind_pooler(connection)
        ensure_transaction(connection, self._messages)
        # Not at every message, which would multiply the statements that it costs.
        if (now := time.monotonic()) >= self._check_at.get(connection.engine, now):
            check_format_within_transaction(connection, self._messages, self._lease)
            check_engine(connection, self._messages)
            self._check_at[connection.engine] = now + _CHECK_INTERVAL_S
