"""Small data directories for the recovery target to damage, taken at moments of one busy life."""

import asyncio
import functools
from random import Random
from typing import NamedTuple

from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import TRANSACTIONAL, Record
from floodmark.protocol.records.markers import Marker, build_marker
from floodmark.protocol.schema import Buffer
from floodmark.storage.compaction.cleanable import CompactionPolicy
from floodmark.storage.log.log import Log, LogConfig
from floodmark.storage.log.reader import ReadRange
from floodmark.storage.log_manager import LogManager, StorageOptions, open_storage
from tests.simulation import loop
from tests.simulation.disk import FakeDisk
from tests.simulation.environment import EPOCH_MS, fake_environment

DATA_DIR = "/data"
_POLICY = LogConfig(segment_bytes=700, index_interval_bytes=150)


class Moment(NamedTuple):
    disk: FakeDisk
    #: By topic, the offset below which everything was acknowledged.
    promised: dict[str, int]


class History(NamedTuple):
    moments: list[Moment]
    #: The `identity` of every batch that a log ever held.
    written: set[bytes]


def identity(batch: Buffer) -> bytes:
    """All but the leader epoch, which nothing vouches for in a batch that was never synced."""
    return bytes(batch[:12]) + bytes(batch[16:])


async def open_on(disk: FakeDisk, failures: list[BaseException]) -> LogManager:
    options = StorageOptions(DATA_DIR, 1, 64 << 10)
    storage = await open_storage(fake_environment(disk, Random(0)), options, failures.append)
    for log in storage.logs.values():
        log.configure(_POLICY)
    return storage


def append(log: Log, batch: bytearray, epoch: int) -> bytes:
    log.append(batch, [batches.place(batch, log.log_end_offset, epoch)], EPOCH_MS)
    return identity(batch)


async def read_all(storage: LogManager, log: Log) -> list[bytes]:
    found = []
    offset = log.log_start_offset
    while offset < log.log_end_offset:
        read = await storage.reader.read(log, ReadRange(offset, log.log_end_offset, 4096))
        records, after = read.records, read.next_offset
        assert after > offset, f"a reader is stuck at offset {offset}"
        for header, batch in batches.split(records):
            assert header.base_offset <= offset < header.end_offset
            offset = header.end_offset
            found.append(identity(batch))
    return found


@functools.cache
def history() -> History:
    return loop.run(_Life().live())


class _Life:
    def __init__(self) -> None:
        self._disk = FakeDisk(Random(0))
        self._history = History([], set())
        self._logs: list[Log] = []
        self._count = 0

    async def live(self) -> History:
        storage = await open_on(self._disk, [])
        await storage.create([(PartitionId(name.encode() * 16, 0), name) for name in "ab"])
        a, b = self._logs = list(storage.logs.values())
        for log in self._logs:
            log.configure(_POLICY)
        await self._write(0)
        await storage.checkpoint()
        await self._write(1)
        await storage.truncate_to(a, a.log_end_offset - 3)
        await storage.advance_log_start_offset(a, a.segments[1].base_offset + 1)
        await self._write(2)

        self._disk.step = lambda call, path: self._note() if call == "rename" else None
        b.high_watermark = b.log_end_offset
        assert await storage.compact(b, CompactionPolicy(delete_retention_ms=0), b.log_end_offset)
        self._disk.step = lambda call, path: None
        self._history.written.update(await read_all(storage, b))
        await self._write(3)
        await storage.close()
        self._note()
        return self._history

    async def _write(self, epoch: int) -> None:
        for step in range(2):
            for log in self._logs:
                for batch in (self._batch(-1, 0), self._batch(7, 0), self._batch(8, TRANSACTIONAL)):
                    self._history.written.add(append(log, batch, epoch))
                marker = build_marker(Marker(8, 0, bool(step), 0), EPOCH_MS)
                self._history.written.add(append(log, marker, epoch))
            while any(log.stored_end_offset < log.log_end_offset for log in self._logs):
                await asyncio.sleep(0.001)
        for log in self._logs:
            log.high_watermark = max(log.high_watermark, log.log_end_offset - 3)
        self._note()

    def _batch(self, producer_id: int, attributes: int) -> memoryview:
        self._count += 2
        numbers = self._count, self._count + 1
        return batches.build(
            [Record(b"%d" % (n % 7), b"%020d" % n, EPOCH_MS + n) for n in numbers],
            attributes=attributes,
            producer_id=producer_id,
            producer_epoch=min(producer_id, 0),
            base_sequence=self._count if producer_id >= 0 else -1,
        )

    def _note(self) -> None:
        promised = {log.manifest.topic_name: log.stored_end_offset for log in self._logs}
        self._history.moments.append(Moment(self._disk.after_process_death(), promised))
