"""Judges a replica's log, or a reader's share of it, by the partition's history.

Each replica compacts by itself, so their bytes differ. Read as committed, all give the same table.
"""

from collections.abc import Container, Iterable, Sequence

from floodmark.protocol.records.batches import CONTROL, TRANSACTIONAL, Record
from floodmark.protocol.records.markers import read_marker
from floodmark.runtime.disk import Disk
from floodmark.storage.log.log import Log
from tests.simulation.history import Batch, History, Violation, without_aborted


def stored_bytes(disk: Disk, log: Log) -> bytes:
    """Its files, and the tail that has yet to reach them. Nothing is written or checked."""
    parts = []
    for segment in log.segments:
        if segment.size:
            parts.append(disk.open(segment.path).read(0, segment.size))
            parts += segment.tail.appends if segment.tail else ()
    return b"".join(parts)


def check_reading(
    history: History, span: range, shown: Iterable[Batch], *, is_compacted: bool
) -> None:
    """`shown` is what a reader of committed data kept of the offsets in `span`."""
    if span.stop > history.last_stable_offset:
        raise Violation(f"{history.name}: offset {span.stop - 1} was read before it was stable")
    offsets = {record.offset for record in _visible(history, shown, history.name)}
    for written in history.between(span.start, span.stop):
        for record in written.records if written.is_visible else ():
            is_spent = record.value is None or history.table[record.key].offset > record.offset
            is_missing = record.offset in span and record.offset not in offsets
            if is_missing and not (is_compacted and is_spent):
                raise Violation(f"{history.name}: a reader missed offset {record.offset}")


def check_copy(history: History, log: Log, stored: Sequence[Batch], floor: int, who: str) -> None:
    """`stored` is a replica that has all that is committed. Below `floor`, anything may be gone."""
    stored = [batch for batch in stored if floor < batch[0].end_offset <= history.end_offset]
    _check_markers(history, stored, who)
    aborted = log.aborted.overlapping(floor, history.last_stable_offset)
    kept = without_aborted(stored, [(a.producer_id, a.first_offset) for a in aborted])
    stable = (batch for batch in kept if batch[0].base_offset < history.last_stable_offset)
    table = {record.key: record for record in _visible(history, stable, who)}
    for key, latest in history.table.items():
        found = table.get(key)
        if latest.offset < floor or found == latest:
            continue
        if latest.value is not None:
            raise Violation(f"{who} has lost the value of {key!r} at offset {latest.offset}")
        if found and found.value is not None and found.offset >= floor:
            raise Violation(f"{who} brings {key!r} back, which offset {latest.offset} deleted")


def check_producers(history: History, offsets: Container[int], who: str) -> None:
    """Without a producer's last batch and marker, a copy of the log could not tell a repeat."""
    for written in (*history.last_batches.values(), *history.last_markers.values()):
        offset, producer_id = written.header.base_offset, written.header.producer_id
        if offset >= history.remembered_from and offset not in offsets:
            raise Violation(f"{who} has lost the last word of producer {producer_id}, at {offset}")


def _visible(history: History, kept: Iterable[Batch], who: str) -> list[Record]:
    records = []
    for header, batch in kept:
        if header.record_count:
            if not history.original_of(header).is_visible:
                raise Violation(f"{who} shows the aborted batch at offset {header.base_offset}")
            records += history.records_of(header, batch)
    return records


def _check_markers(history: History, stored: Sequence[Batch], who: str) -> None:
    """A follower or a coordinator learns a batch's fate from the next marker, and nothing else."""
    outcomes: dict[int, bool] = {}
    for header, batch in reversed(stored):
        if header.attributes & CONTROL:
            outcomes[header.producer_id] = read_marker(header, batch).is_commit
        elif header.attributes & TRANSACTIONAL:
            is_right = history.original_of(header).is_visible == outcomes.get(header.producer_id)
            # An empty batch needs a marker too, or its transaction would stay open.
            if not is_right and (header.record_count or header.producer_id not in outcomes):
                raise Violation(f"{who} has lost the marker for offset {header.base_offset}")
