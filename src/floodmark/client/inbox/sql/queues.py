"""What the SQL inbox keeps of a queue, whose workers all share one claim of each partition.

Jobs end in any order, so only a job's own rows say that it is done. The watermark is just the
offset below which rows may have been pruned. It moves before they go, never passes the group's
first unfinished job, and no job below it is applied.

A partition's second row of offsets has the group's start offset as it was last seen. In place of
samples it says whether the database has lost jobs that were accepted, since no worker can rewind a
queue, and the next one to start must not go on either.
"""

from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, update

from floodmark.client.inbox.interface import Claim, InboxMismatch
from floodmark.client.inbox.sql import tables
from floodmark.client.inbox.sql.tables import STILL_OWNER, messages, offsets, owners, parameters

_LOST = "lost"
_SECOND_ROW = (offsets.c.scope == bindparam("in_scope")) & (
    offsets.c.partition_index == bindparam("in_second")
)


class Joined(NamedTuple):
    claim: Claim
    has_lost_jobs: bool
    #: The inbox knows of no job at or above this offset. None if it has not served a queue yet.
    known_to: int | None


def join(
    connection: Connection,
    name: tuple[str, str, int],
    evidence: tables.Evidence,
    has_lost_jobs: bool,
    group_start: int | None,
) -> Joined:
    """`group_start` was read before this began. It is None at the start of the log."""
    claim = tables.take_over(connection, *name, evidence)
    where = _parameters(claim)
    seen, note = connection.execute(
        select(offsets.c.watermark, offsets.c.topic_id).where(_SECOND_ROW), where
    ).one()
    write_note = update(offsets).where(_SECOND_ROW)
    if has_lost_jobs or claim.epoch < evidence.former_epoch:
        connection.execute(write_note.values(topic_id=_LOST), where)
        fence = update(owners).where(tables.of_partition(owners))
        connection.execute(fence.values(epoch=max(claim.epoch, evidence.former_epoch) + 1), where)
        return Joined(claim, True, None)
    if note == _LOST:
        if group_start is not None and group_start > (claim.offset or 0):
            return Joined(claim, True, None)
        connection.execute(write_note.values(topic_id=None, watermark=None), where)
    known_to = None if seen is None else max(seen, tables.end_of_rows(connection, claim) or 0)
    return Joined(claim, False, known_to)


def note_start(connection: Connection, claim: Claim, offset: int) -> None:
    note = update(offsets).where(_SECOND_ROW, STILL_OWNER).values(watermark=offset)
    connection.execute(note, _parameters(claim))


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
