"""Cuts a broker's logs back to the history that a restore keeps, so that the longest may lead.

A log's beginning stays, because it may be the only intact copy. Its tail is durable in another
directory before it is cut off. After a crash, the same reports lead to the same cuts.
"""

import logging

from floodmark.cluster.restore.histories import Histories
from floodmark.storage.log.log import Log
from floodmark.storage.log_manager import LogManager

logger = logging.getLogger(__name__)


async def set_aside_tails(histories: Histories, node_id: int, storage: LogManager) -> None:
    original_count, unusable = histories.last_original_count(node_id), []
    for key, log in storage.logs.items():
        if node_id not in histories.holders.get(key, ()):
            continue
        is_diverged = node_id in histories.diverged(key)
        tail = log.first_epoch_after(original_count) if is_diverged else None
        tail = _with_uncommitted(log, tail, histories.uncommitted_epochs(key, node_id))
        if tail is None and not is_diverged:
            continue
        if not await _keep_beginning(storage, log, histories.start_offset(key), tail):
            unusable.append(log)
            logger.error(
                "%s does not fit the restored history. It is set aside, as a directory whose name"
                " ends in .set-aside, and copied afresh",
                log.directory,
            )
        elif is_diverged:
            storage.note_forked(log)
    await storage.set_aside(unusable)
    await storage.flush()


def _with_uncommitted(log: Log, tail: int | None, uncommitted: range) -> int | None:
    """Where the tail begins if it takes in the uncommitted epochs that come just before it."""
    epochs = log.manifest.epochs
    last_epoch = epochs.latest_epoch if tail is None else epochs.span_at(tail - 1)[0]
    if last_epoch not in uncommitted:
        return tail
    return epochs.end_offset_for(uncommitted.start - 1, log.log_end_offset)[1]


async def _keep_beginning(
    storage: LogManager, log: Log, start_offset: int, tail: int | None
) -> bool:
    """Returns False, and changes nothing, unless a true part of the history would be left."""
    end_offset = log.log_end_offset if tail is None else min(tail, log.log_end_offset)
    # A replica from which a fork has deleted would make the others delete too, once it led.
    if not log.manifest.start_offset <= start_offset <= end_offset:
        return False
    if tail is None:
        return True
    if end_offset == log.manifest.start_offset or not log.is_whole_below(end_offset):
        return False
    if has_room := await storage.copy_end_aside(log, end_offset):
        await storage.truncate_to(log, end_offset)
    return has_room
