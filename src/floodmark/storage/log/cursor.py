"""Steps through the batches of a segment file, and returns none that it has not verified.

The CRC leaves out the base offset, length, leader epoch and magic byte. Those are checked against
the batch before, the file's size and the log's leader epochs.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Final

from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import HEADER_BYTES, BatchHeader, crc32c, read_header
from floodmark.protocol.schema import Buffer
from floodmark.storage.errors import Damage, DamageFound
from floodmark.storage.layout import file_name
from floodmark.storage.log.epochs import LeaderEpochCache

#: Reads `size` bytes at `position`.
Read = Callable[[int, int], Buffer]

CHUNK_BYTES: Final = 1 << 20


class BatchCursor:
    """A place between two batches of one segment. It moves only over sound ones."""

    __slots__ = ("_base_offset", "_epochs", "_read", "file_size", "offset", "position")

    def __init__(
        self, read: Read, base_offset: int, file_size: int, epochs: LeaderEpochCache | None
    ) -> None:
        self._read = read
        self._base_offset = base_offset
        self._epochs = epochs
        self.file_size = file_size
        self.position = 0
        self.offset = base_offset

    def seek(self, offset: int, known_last_offset: int, known_position: int) -> None:
        """Go to the batch that holds `offset`, from an index entry before it.

        The batches passed over are not served, so only their headers are read.
        """
        self.position = window_start = known_position
        window: Buffer = b""
        while self.position < self.file_size:
            if self.position + HEADER_BYTES > window_start + len(window):
                window_start = self.position
                window = self._read(window_start, min(8192, self.file_size - window_start))
            header = self._header(window, self.position - window_start)
            if known_position and self.position == known_position:
                self.offset = known_last_offset - header.last_offset_delta
            self._check_frame(header)
            if header.end_offset > offset:
                return
            self.position += header.size
            self.offset = header.end_offset

    def take(
        self,
        bytes_max: int,
        end_offset: int = sys.maxsize,
        *,
        at_least_one: bool = True,
        headers: list[BatchHeader] | None = None,
    ) -> memoryview:
        """Whole batches below `end_offset`. Damage is raised once the cursor has reached it."""
        left = self.file_size - self.position
        if not left or self.offset >= end_offset:
            return memoryview(b"")
        data = memoryview(self._read(self.position, min(max(bytes_max, HEADER_BYTES), left)))
        first = self._header(data, 0)
        self._check_frame(first)
        if first.size > len(data) or first.size > bytes_max:
            if not at_least_one:
                return data[:0]
            data = memoryview(self._read(self.position, first.size))
            if len(data) < first.size:
                raise self._damage("the file ends within a batch")
        start = self.position
        try:
            self._verify(data, end_offset, headers)
        except DamageFound:
            if self.position == start:
                raise
        return data[: self.position - start]

    def scan(self, end_offset: int = sys.maxsize) -> Iterator[tuple[BatchHeader, memoryview]]:
        """Every batch from here on that ends by `end_offset`."""
        while data := self.take(CHUNK_BYTES, end_offset):
            yield from batches.split(data)

    def _damage(self, problem: str) -> DamageFound:
        offset = max(self.offset, self._base_offset)
        return DamageFound(Damage(offset, file_name(self._base_offset), self.position, problem))

    def _verify(self, data: memoryview, end_offset: int, headers: list[BatchHeader] | None) -> None:
        at = 0
        epoch, epoch_end = 0, -1
        while at + HEADER_BYTES <= len(data):
            header = read_header(data, at)
            self._check_frame(header)
            size = header.length + batches.PREFIX_BYTES
            if at + size > len(data):
                return
            if crc32c(data[at + batches.CRC_START : at + size]) != header.crc:
                raise self._damage("the batch does not match its CRC")
            next_offset = header.base_offset + header.last_offset_delta + 1
            if next_offset > end_offset:
                return
            if self._epochs is not None:
                if self.offset >= epoch_end:
                    epoch, epoch_end = self._epochs.span_at(self.offset)
                if header.leader_epoch != epoch:
                    raise self._damage(f"the leader epoch is {header.leader_epoch}, not {epoch}")
            if headers is not None:
                headers.append(header)
            at += size
            self.position += size
            self.offset = next_offset

    def _header(self, data: Buffer, at: int) -> BatchHeader:
        if at + HEADER_BYTES > len(data):
            raise self._damage("the file ends within a batch")
        return read_header(data, at)

    def _check_frame(self, header: BatchHeader) -> None:
        if header.base_offset != self.offset:
            raise self._damage(f"the base offset is {header.base_offset}")
        if header.magic != batches.MAGIC:
            raise self._damage(f"the magic byte is {header.magic}")
        size = header.length + batches.PREFIX_BYTES
        if size < HEADER_BYTES or header.last_offset_delta < 0:
            raise self._damage("the batch's header is invalid")
        if size > self.file_size - self.position:
            raise self._damage("the file ends within a batch")
