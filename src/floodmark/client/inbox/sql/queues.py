"""What the SQL inbox keeps of a queue, whose workers all share one claim of each partition.

Jobs end in any order, so only a job's own rows say that it is done. The watermark is just the
offset below which rows may have been pruned. It moves before they go, never passes the group's
first unfinished job, and no job below it is applied.

No job is acknowledged before the database knows of its offset or a later one: by a job's rows, or
by the *mark* in the partition's second row of offsets, which never goes back. So a group that has
finished a later job shows a database that was restored. In place of samples, that row says whether
a running worker has seen such a loss, since none can rewind a queue, and the next must not go on.
"""

from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update

from floodmark.client.inbox.identity import scope_of
from floodmark.client.inbox.interface import Claim, Finished, InboxMismatch
from floodmark.client.inbox.sql import tables
from floodmark.client.inbox.sql.tables import (
    RESET,
    STILL_OWNER,
    messages,
    offsets,
    owners,
    parameters,
)

_LOST = "lost"
_SECOND_ROW = (offsets.c.scope == bindparam("in_scope")) & (
    offsets.c.partition_index == bindparam("in_second")
)


class Joined(NamedTuple):
    claim: Claim
    has_lost_jobs: bool
    #: The inbox knows of no job at or above this offset. None if it has not served a queue yet.
    known_to: int | None


def is_known(connection: Connection, group: str, topic: str, partition: int) -> bool:
    """Whether the inbox has served the partition, or was emptied on purpose."""
    rows = select(owners.c.epoch).where(
        owners.c.scope == scope_of(group, topic), owners.c.partition_index.in_([partition, RESET])
    )
    return connection.scalar(rows.limit(1)) is not None


def join(
    connection: Connection,
    name: tuple[str, str, int],
    evidence: tables.Evidence,
    has_lost_jobs: bool,
    finished: Finished,
) -> Joined:
    """`finished` was read before this began."""
    claim = tables.take_over(connection, *name, evidence)
    where = _parameters(claim)
    mark, note = connection.execute(
        select(offsets.c.watermark, offsets.c.topic_id).where(_SECOND_ROW), where
    ).one()
    write_note = update(offsets).where(_SECOND_ROW)
    if has_lost_jobs or claim.epoch < evidence.former_epoch:
        connection.execute(write_note.values(topic_id=_LOST), where)
        fence = update(owners).where(tables.of_partition(owners))
        connection.execute(fence.values(epoch=max(claim.epoch, evidence.former_epoch) + 1), where)
        return Joined(claim, True, None)
    if note == _LOST:
        if finished.below and finished.below.stop > (claim.offset or 0):
            return Joined(claim, True, None)
        connection.execute(write_note.values(topic_id=None), where)
    ends = [end for end in (mark, tables.end_of_rows(connection, claim)) if end is not None]
    if not ends and finished.end is not None:
        raise_mark(connection, claim, finished.end)
    return Joined(claim, False, max(ends, default=None))


def raise_mark(connection: Connection, claim: Claim, offset: int) -> None:
    behind = offsets.c.watermark.is_(None) | (offsets.c.watermark < offset)
    move = update(offsets).where(_SECOND_ROW, behind, STILL_OWNER).values(watermark=offset)
    if not connection.execute(move, _parameters(claim)).rowcount:
        tables.check_owner(connection, claim)


def end_of(connection: Connection, digests: list[str], below: int) -> int:
    """The offset after the last of these rows, or 0 if another worker has pruned them."""
    offset = messages.c.message_offset
    last = select(func.max(offset)).where(messages.c.digest.in_(digests), offset < below)
    return 0 if (found := connection.scalar(last)) is None else found + 1


def lost_jobs_error(claim: Claim) -> InboxMismatch:
    return _error(
        claim,
        "The database has lost jobs that were accepted, as after a restore",
        "the jobs that it still has are then skipped",
        "To go on without the lost ones",
    )


def unknown_jobs_error(claim: Claim) -> InboxMismatch:
    return _error(
        claim,
        "The group has finished jobs that the inbox knows nothing of, as after a restore of the "
        "database or with a wrong URL",
        "the jobs that the database has are then skipped",
        "If the group was moved on purpose, or ran without this inbox",
    )


def pruned_error(claim: Claim, group_start: int) -> InboxMismatch:
    return _error(
        claim,
        f"The group is back at offset {group_start}, as after a reset or a restore, and the inbox "
        "no longer knows which jobs there were applied",
        "all below it was finished",
        "To apply them anyway, as when they are new",
    )


def _error(claim: Claim, trouble: str, reason: str, otherwise: str) -> InboxMismatch:
    return InboxMismatch(
        f"Partition {claim.partition} of {claim.topic!r}: {trouble}. Stop the workers, and move "
        f"{claim.group!r} to offset {claim.offset or 0} with `floodmark groups reset`; {reason}. "
        f"{otherwise}, call inbox.reset({claim.group!r}, {claim.topic!r}) instead."
    )


def _parameters(claim: Claim) -> dict[str, object]:
    return parameters(claim) | {"in_second": ~claim.partition}
