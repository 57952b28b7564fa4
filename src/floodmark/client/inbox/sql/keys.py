"""The SQL inbox's rows of messages: how a handler's transaction writes them, and when they go.

A message has a row under its key's digest, which is all that release 0.1.0 reads and writes. Unless
the key is the application's own, it has a second row, whose digest is the start of the first, a
hyphen and the message's fingerprint. Another message with the same id has only the second.
"""

import time
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, or_, select, update

from floodmark.client.errors import DoNotRetry
from floodmark.client.inbox.identity import Identity, scope_of, timestamp_of
from floodmark.client.inbox.interface import Claim, InboxUnavailable
from floodmark.client.inbox.sql.tables import (
    STILL_OWNER,
    check_owner,
    insert_if_absent,
    inserts_if_absent,
    messages,
    of_partition,
    parameters,
)

PRUNE_ROWS = 500


class TransactionBroken(DoNotRetry):
    """A handler ended the inbox's transaction itself, or tried to."""


_ROW = {column.name: bindparam(f"new_{column.name}", type_=column.type) for column in messages.c}
_INSERT_BOTH = {
    kind: statement.values([_ROW, _ROW | {"digest": bindparam("new_marked")}])
    for kind, statement in inserts_if_absent(messages).items()
}
_THESE = messages.c.digest.in_(bindparam("in_digests", expanding=True))
_FIND = select(messages).where(_THESE)
_FINISH = (
    update(messages)
    .where(_THESE, ~messages.c.done, STILL_OWNER)
    .values(done=True)
    # MySQL may choose to scan a small table, and would wait for every other handler's rows.
    .with_hint("FORCE INDEX (PRIMARY)", dialect_name="mysql")
    .with_hint("FORCE INDEX (PRIMARY)", dialect_name="mariadb")
)


def begin_message(connection: Connection, claim: Claim, identity: Identity) -> list[str]:
    """Inserts the message's rows, and returns their digests. There are none if it was done."""
    row = {
        "digest": identity.digest,
        "scope": scope_of(claim.group, claim.topic),
        "partition_index": claim.partition,
        "message_offset": identity.message.offset,
        "timestamp_ms": timestamp_of(identity.message),
        "handled_ms": time.time_ns() // 1_000_000,
        "done": False,
    }
    digests = [identity.digest]
    if identity.fingerprint is None:
        inserted = int(insert_if_absent(connection, messages, **row))
    else:
        digests.append(_second_digest(identity, identity.fingerprint))
        values = {f"new_{name}": value for name, value in row.items()} | {"new_marked": digests[1]}
        inserted = connection.execute(_INSERT_BOTH[connection.dialect.name], values).rowcount
    if inserted == len(digests):
        return digests
    found = {each.digest: each for each in connection.execute(_FIND, {"in_digests": digests})}
    if len(found) < len(digests):
        raise InboxUnavailable("The message's row was pruned just as it was looked up.")
    undone = [digest for digest in digests if not found[digest].done]
    if len(undone) > inserted:
        raise half_applied_error(undone)
    if identity.fingerprint is not None and digests[1] not in undone:
        return []
    if _was_done(connection, claim, identity, found[identity.digest]):
        return []
    identity.assign_own_id()
    return undone


def _was_done(connection: Connection, claim: Claim, identity: Identity, first: Row[Any]) -> bool:
    """For a message whose digest is known, but not its fingerprint."""
    if identity.fingerprint is not None:

        def exists(fingerprints: tuple[str, ...], *conditions: ColumnElement[bool]) -> bool:
            starts = [_second_digest(identity, fingerprint) for fingerprint in fingerprints]
            begins = or_(*(messages.c.digest.between(each, f"{each}~") for each in starts))
            query = select(messages.c.digest).where(begins, messages.c.done, *conditions)
            return connection.scalar(query.limit(1)) is not None

        if exists(identity.matches):
            return True
        beside = ("scope", "partition_index", "message_offset", "handled_ms")
        if exists(("",), *(messages.c[name] == getattr(first, name) for name in beside)):
            return False
    place = first.partition_index, first.message_offset
    return identity.is_same_as(claim, *place, first.timestamp_ms)


def _second_digest(identity: Identity, fingerprint: str) -> str:
    return f"{identity.digest[:28]}-{fingerprint}"


def finish_message(connection: Connection, claim: Claim, digests: list[str]) -> bool:
    """False if the claim is stale, or if this is no longer the transaction that began it."""
    return bool(connection.execute(_FINISH, parameters(claim) | {"in_digests": digests}).rowcount)


def check_after_failure(connection: Connection, claim: Claim, digests: list[str]) -> None:
    """Raises if there is more to a failure, now rolled back, than the message's own fault."""
    check_owner(connection, claim)
    rows = connection.execute(_FIND, {"in_digests": digests})
    if undone := [row.digest for row in rows if not row.done]:
        raise half_applied_error(undone)


def half_applied_error(digests: list[str]) -> TransactionBroken:
    return TransactionBroken(
        "A handler committed part of this message's work, by COMMIT or by DDL, and did not finish. "
        f"Undo that part, delete each row of {messages.name} whose digest is "
        f"{' or '.join(digests)}, and replay the message."
    )


def find_expired(connection: Connection, claim: Claim, watermark: int, keep_s: float) -> list[str]:
    """One step's worth of rows that can go. A message's rows go together.

    Those that stay have no gap, since after a restore a worker may go back to the lowest.
    """
    where = parameters(claim)
    offset = messages.c.message_offset
    below = of_partition(messages) & (offset < watermark)
    last = select(messages.c.timestamp_ms).where(below).order_by(offset.desc()).limit(1)
    # A worker that is behind has yet to meet the resends, so its time is that of the log.
    now_ms = time.time_ns() // 1_000_000
    cutoff_ms = min(now_ms, connection.scalar(last, where) or now_ms) - round(keep_s * 1000)
    edge = select(offset).where(below).order_by(offset).offset(2 * PRUNE_ROWS - 1).limit(1)
    if (highest := connection.scalar(edge, where)) is not None:
        below &= offset <= highest
    recent = select(offset).where(below, messages.c.handled_ms > cutoff_ms).order_by(offset)
    if (first_kept := connection.scalar(recent.limit(1), where)) is not None:
        below &= offset < first_kept
    expired = select(messages.c.digest).where(below, messages.c.handled_ms <= cutoff_ms)
    return list(connection.scalars(expired, where))


def find_any(connection: Connection, scope: str) -> list[str]:
    some = select(messages.c.digest).where(messages.c.scope == scope).limit(PRUNE_ROWS)
    return list(connection.scalars(some))


def remove(connection: Connection, digests: list[str], claim: Claim | None, below: int = 0) -> None:
    """By primary key, which locks no range. A former owner's list may be out of date.

    So may that of a queue's worker, and a key on it may have come again at a later offset.
    """
    rows = delete(messages).where(messages.c.digest.in_(digests))
    if claim is None:
        connection.execute(rows)
        return
    rows = rows.where(messages.c.message_offset < below, STILL_OWNER)
    if not connection.execute(rows, parameters(claim)).rowcount:
        check_owner(connection, claim)
