"""The SQL inbox's tables, which later releases must open, and each partition's owner and offset.

A handler's transaction inserts the message's rows first, which makes a duplicate wait, and marks
them done last. That last statement takes a shared lock on the owner's row and checks the epoch in
it. A claim changes that row, so a former owner's transaction commits before the claim or never.
The watermark has a table of its own, so that moving it holds up no handler.

No column is ever added: an application's login may not alter tables, and release 0.1.0 has to work
beside this one. So a partition's samples are in a second row of offsets, whose index is negative.

Every transaction here begins with a write. SQLite then waits for its lock, where it would fail
after a read, and Python's driver, which sends BEGIN only before a write, covers all of it.
"""

import time
from dataclasses import replace
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    bindparam,
    case,
    delete,
    func,
    insert,
    inspect,
    select,
    update,
)
from sqlalchemy.dialects import mysql, postgresql

from floodmark.client.database.engines import create_tables
from floodmark.client.errors import ConfigError
from floodmark.client.inbox.identity import (
    fenced_error,
    mismatch_error,
    scope_of,
)
from floodmark.client.inbox.interface import Claim, InboxMismatch, TopicIdChanged
from floodmark.client.records.samples import Sample, Samples

FORMAT = 1

#: The index of an owner's row that says that the inbox was emptied on purpose.
RESET = -1


def _digest(size: int) -> Any:
    """Text, which people can paste and every driver can send, compared byte by byte."""
    return (
        String(size)
        .with_variant(String(size, collation="C"), "postgresql")
        .with_variant(mysql.CHAR(size, charset="ascii", collation="ascii_bin"), "mysql", "mariadb")
    )


def _partition_key() -> list[Column[Any]]:
    return [
        Column("scope", _digest(32), primary_key=True),
        Column("partition_index", Integer, primary_key=True, autoincrement=False),
    ]


_OPTIONS: dict[str, Any] = {
    f"{kind}_{name}": value
    for kind in ("mysql", "mariadb")
    for name, value in (("engine", "InnoDB"), ("charset", "utf8mb4"))
}
metadata = MetaData()
owners = Table(
    "floodmark_inbox_owners",
    metadata,
    *_partition_key(),
    Column("format", Integer, nullable=False),
    Column("epoch", BigInteger, nullable=False),
    Column("group_name", Text, nullable=False),
    Column("topic_name", Text, nullable=False),
    **_OPTIONS,
)
offsets = Table(
    "floodmark_inbox_offsets",
    metadata,
    *_partition_key(),
    Column("watermark", BigInteger),
    Column("topic_id", Text),
    **_OPTIONS,
)
messages = Table(
    "floodmark_inbox_messages",
    metadata,
    Column("digest", _digest(64), primary_key=True),
    Column("scope", _digest(32), nullable=False),
    Column("partition_index", Integer, nullable=False),
    Column("message_offset", BigInteger, nullable=False),
    Column("timestamp_ms", BigInteger, nullable=False),
    Column("handled_ms", BigInteger, nullable=False),
    Column("done", Boolean, nullable=False),
    Index("floodmark_inbox_messages_place", "scope", "partition_index", "message_offset"),
    **_OPTIONS,
)


def of_partition(table: Table) -> Any:
    return (table.c.scope == bindparam("in_scope")) & (
        table.c.partition_index == bindparam("in_partition")
    )


def inserts_if_absent(table: Table) -> dict[str, Any]:
    plain = insert(table)
    statements = {
        "postgresql": postgresql.insert(table).on_conflict_do_nothing(),
        "mysql": plain.prefix_with("IGNORE"),
        "mariadb": plain.prefix_with("IGNORE"),
        "sqlite": plain.prefix_with("OR IGNORE"),
    }
    return {kind: it.execution_options(preserve_rowcount=True) for kind, it in statements.items()}


_INSERT = {table: inserts_if_absent(table) for table in (owners, offsets, messages)}
_OWNER = select(owners.c.epoch).where(of_partition(owners), owners.c.epoch == bindparam("in_epoch"))
STILL_OWNER = _OWNER.with_for_update(read=True).exists()


def parameters(claim: Claim) -> dict[str, object]:
    scope = scope_of(claim.group, claim.topic)
    return {"in_scope": scope, "in_partition": claim.partition, "in_epoch": claim.epoch}


def insert_if_absent(connection: Connection, table: Table, **row: object) -> bool:
    return bool(connection.execute(_INSERT[table][connection.dialect.name], row).rowcount)


def prepare(connection: Connection) -> None:
    """Creates the tables, and tries whether a rollback undoes a write to them."""
    _check_none_is_missing(connection)
    create_tables(connection, metadata)
    probe = offsets.c.scope == "probe"
    insert_if_absent(connection, offsets, scope="probe", partition_index=time.time_ns() % 2**31)
    connection.rollback()
    if connection.scalar(select(offsets.c.scope).where(probe).limit(1)):
        connection.execute(delete(offsets).where(probe))
        raise ConfigError(
            "A rollback undoes nothing here, so a message could be half applied. "
            "Turn off the engine's AUTOCOMMIT, and on MySQL use InnoDB tables."
        )


def _check_none_is_missing(connection: Connection) -> None:
    """The owners have rows only once all the tables are there."""
    has_table = inspect(connection).has_table
    if has_table(owners.name) and connection.scalar(select(owners.c.scope).limit(1)):
        for table in (offsets, messages):
            if not has_table(table.name):
                raise missing_tables_error(
                    f"The table {table.name} is gone", f"drop {owners.name} too and "
                )
    connection.rollback()


def missing_tables_error(evidence: str, first: str = "") -> InboxMismatch:
    return InboxMismatch(
        f"{evidence}, so the inbox cannot tell what was applied. Check the database's URL, or "
        "restore the tables, and add SqlInbox.metadata to your migrations if one dropped them. "
        f"To go on from the group's offsets instead, {first}call inbox.reset(group, topic)."
    )


class Evidence(NamedTuple):
    """What the worker knows of a partition that it claims. See `Backend.claim`."""

    topic_id: str | None
    has_moved: bool
    was_claimed: bool
    former_epoch: int
    #: The claim of a queue, which fences nobody.
    is_shared: bool = False


def take_over(
    connection: Connection, group: str, topic: str, partition: int, evidence: Evidence
) -> Claim:
    topic_id, has_moved, was_claimed, former_epoch, is_shared = evidence
    place = {"scope": scope_of(group, topic), "partition_index": partition}
    where = {"in_scope": place["scope"], "in_partition": partition}
    # A restore takes epochs back, and this process may still have handlers under its last one.
    epoch = case((owners.c.epoch < former_epoch, former_epoch), else_=owners.c.epoch) + 1
    next_epoch = (
        update(owners)
        .where(of_partition(owners))
        .values(epoch=owners.c.epoch if is_shared else epoch)
    )
    if not connection.execute(next_epoch, where).rowcount:
        was_reset = select(owners.c.epoch).where(of_partition(owners))
        if was_claimed and connection.scalar(was_reset, where | {"in_partition": RESET}) is None:
            raise missing_tables_error(
                f"Group {group!r} had an inbox for partition {partition} of {topic!r}, and this "
                "database has no row for it"
            )
        names = {"group_name": group, "topic_name": topic}
        insert_if_absent(connection, owners, **place, **names, format=FORMAT, epoch=0)
        connection.execute(next_epoch, where)
    owner = connection.execute(select(owners).where(of_partition(owners)), where).one()
    if owner.format != FORMAT:
        raise InboxMismatch(
            f"The inbox's rows for {topic!r} have format {owner.format}, and this release of "
            f"Floodmark knows only {FORMAT}. Upgrade it."
        )
    insert_if_absent(connection, offsets, **place)
    stored = connection.execute(select(offsets).where(of_partition(offsets)), where).one()
    claim = Claim(group, topic, partition, owner.epoch, stored.watermark)
    insert_if_absent(connection, offsets, scope=place["scope"], partition_index=~partition)
    end = end_of_rows(connection, claim) if is_shared else stored.watermark
    if end is not None:
        text = select(offsets.c.topic_id).where(of_partition(offsets))
        samples = Samples.decode(connection.scalar(text, where | {"in_partition": ~partition}))
        claim = _with_rows(connection, claim, end, samples)
    if topic_id is not None and stored.topic_id != topic_id:
        if stored.topic_id is not None and not has_moved:
            change = f"the topic's id was {stored.topic_id} and is {topic_id}"
            error = TopicIdChanged(*mismatch_error(claim, change).args)
            error.samples = claim.samples
            raise error
        learn = update(offsets).where(of_partition(offsets)).values(topic_id=topic_id)
        connection.execute(learn, where)
    return claim


def end_of_rows(connection: Connection, claim: Claim) -> int | None:
    last = select(func.max(messages.c.message_offset)).where(of_partition(messages))
    return None if (offset := connection.scalar(last, parameters(claim))) is None else offset + 1


def _with_rows(connection: Connection, claim: Claim, watermark: int, samples: Samples) -> Claim:
    """Rows of messages are samples too, and release 0.1.0 leaves no others."""
    offset, where = messages.c.message_offset, parameters(claim)
    rows = select(offset, messages.c.timestamp_ms).where(of_partition(messages)).limit(1)
    lowest = connection.execute(rows.order_by(offset), where).first()
    if lowest is None or lowest[0] >= watermark:
        return replace(claim, samples=samples, keys_from=watermark)
    # With a sample where the keys begin, going back to the last good one stays among the keys.
    found = [Sample.by_time(*lowest)]
    latest = rows.order_by(offset.desc(), messages.c.handled_ms.desc())
    distance = 1
    while watermark - distance >= max(samples.end, lowest[0]):
        if row := connection.execute(latest.where(offset <= watermark - distance), where).first():
            found.append(Sample.by_time(*row))
        distance *= 2
    taken = sorted({each.offset: each for each in (*found, *samples.taken)}.values())
    end = max(samples.end, taken[-1].offset + 1)
    samples = Samples(tuple(taken), end, samples.from_start or lowest[0] == 0)
    return replace(claim, samples=samples, keys_from=lowest[0])


def check_owner(connection: Connection, claim: Claim) -> None:
    if connection.scalar(_OWNER, parameters(claim)) is None:
        raise fenced_error(claim)


def move_watermark(connection: Connection, claim: Claim, offset: int, may_go_back: bool) -> None:
    behind = offsets.c.watermark.is_(None) | (offsets.c.watermark < offset) | may_go_back
    move = update(offsets).where(of_partition(offsets), behind, STILL_OWNER)
    if not connection.execute(move.values(watermark=offset), parameters(claim)).rowcount:
        check_owner(connection, claim)


def store_samples(connection: Connection, claim: Claim, samples: Samples) -> None:
    row = offsets.c.scope == bindparam("in_scope"), offsets.c.partition_index == ~claim.partition
    store = update(offsets).where(*row, STILL_OWNER).values(topic_id=samples.encode())
    connection.execute(store, parameters(claim))


def fence_all(connection: Connection, scope: str) -> None:
    connection.execute(
        update(owners).where(owners.c.scope == scope).values(epoch=owners.c.epoch + 1)
    )


def forget_offsets(connection: Connection, group: str, topic: str) -> None:
    scope = scope_of(group, topic)
    connection.execute(delete(offsets).where(offsets.c.scope == scope))
    row = {"scope": scope, "partition_index": RESET, "group_name": group, "topic_name": topic}
    insert_if_absent(connection, owners, **row, format=FORMAT, epoch=0)
