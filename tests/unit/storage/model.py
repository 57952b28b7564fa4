"""What a log must hold after a crash, and the checks that compare a real one with that."""

from dataclasses import dataclass
from typing import NamedTuple

from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import BatchHeader
from floodmark.storage.log.reader import ReadRange, TimestampAndOffset


class Batch(NamedTuple):
    header: BatchHeader
    data: bytes
    stamps: tuple[TimestampAndOffset, ...]


@dataclass
class Expected:
    #: Everything appended and not cut, including what retention has removed.
    batches: tuple[Batch, ...] = ()
    origin: int = 0
    #: The log may end at any batch from here on.
    stable: int = 0
    #: The start offset that is promised, and the highest that was asked for.
    start: int = 0
    start_asked: int = 0
    may_be_absent: bool = True
    restarting_at: int | None = None

    @property
    def end(self):
        return self.batches[-1].header.end_offset if self.batches else self.origin

    def cut(self, offset):
        self.batches = tuple(b for b in self.batches if b.header.end_offset <= offset)


async def read_from(storage, log, offset):
    parts = []
    while offset < log.log_end_offset:
        found = await storage.reader.read(log, ReadRange(offset, log.log_end_offset, 30_000))
        records, after = found.records, found.next_offset
        assert after > offset
        parts.append(bytes(records))
        offset = after
    return b"".join(parts)


async def verify(storage, log, expected, random):
    """Check `log`, and return exactly what it holds."""
    start, end = log.log_start_offset, log.log_end_offset
    assert log.damage is None, f"false corruption: {log.damage}"
    assert log.durable_end_offset == end
    if expected.restarting_at and start == end and end in (0, expected.restarting_at):
        expected = Expected(origin=end, stable=end, start=end, start_asked=end)
    assert end >= expected.stable, f"lost offsets {end} to {expected.stable}"
    assert expected.start <= start <= expected.start_asked
    found = Expected(expected.batches, expected.origin, end, start, start, may_be_absent=False)
    found.cut(end)
    assert found.end == end, f"the log ends at {end}, where no batch of the model does"

    held = [batch for batch in found.batches if batch.header.end_offset > start]
    is_same = await read_from(storage, log, start) == b"".join(batch.data for batch in held)
    assert is_same, "the log holds other bytes than were written"
    for header, _, _ in held:
        assert log.epochs.span_at(header.base_offset)[0] == header.leader_epoch
    assert log.epochs.latest_epoch == (
        found.batches[-1].header.leader_epoch if found.batches else -1
    )
    assert _remembered(log.producers) == _latest_batches(found.batches)
    await _verify_look_ups(storage, log, held, random)
    return found


async def _verify_look_ups(storage, log, held, random):
    stamps = [s for batch in held for s in batch.stamps if s.offset >= log.log_start_offset]
    for probe in random.sample(stamps, min(2, len(stamps))):
        records = (
            await storage.reader.read(log, ReadRange(probe.offset, log.log_end_offset, 1))
        ).records
        header = batches.read_header(records)
        assert header.base_offset <= probe.offset < header.end_offset
        assert len(records) == header.size
        first = next(stamp for stamp in stamps if stamp.timestamp >= probe.timestamp)
        assert (
            await storage.reader.offset_for_timestamp(log, probe.timestamp, log.log_end_offset)
            == first
        )
    newest = max(stamps, key=lambda stamp: stamp.timestamp, default=None)
    assert await storage.reader.offset_of_max_timestamp(log, log.log_end_offset) == newest


def _remembered(producers):
    return {
        producer_id: [(kept.base_sequence, kept.base_offset) for kept in producer.batches]
        for producer_id, producer in producers._producers.items()
    }


def _latest_batches(written):
    latest = {}
    for header, _, _ in written:
        if header.producer_id >= 0:
            earlier = latest.get(header.producer_id, [])[-4:]
            latest[header.producer_id] = [*earlier, (header.base_sequence, header.base_offset)]
    return latest
