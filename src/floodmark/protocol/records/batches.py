"""Kafka's v2 record batches, which stay bytes all the way from the socket to the file.

The CRC covers everything from `attributes` on. It leaves out the base offset, the length, the
leader epoch and the magic byte, so those can be patched in place, and need checks of their own.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from fastcrc import crc32

from floodmark.protocol import varints
from floodmark.protocol.records import compression
from floodmark.protocol.records.compression import Compression
from floodmark.protocol.schema import Buffer
from floodmark.protocol.wire import Reader

crc32c: Final = crc32.iscsi

HEADER: Final = struct.Struct(">qiibIhiqqqhii")
HEADER_BYTES: Final = 61
#: The base offset and the length, which the length does not count.
PREFIX_BYTES: Final = 12
CRC_START: Final = 21
#: The low byte of `attributes`, which has all its flags.
FLAGS_POSITION: Final = 22
MAGIC: Final = 2
NO_TIMESTAMP: Final = -1

COMPRESSION_MASK: Final = 0x07
LOG_APPEND_TIME: Final = 0x08
TRANSACTIONAL: Final = 0x10
CONTROL: Final = 0x20

#: Up to this size, a copy costs less than a view.
_COPIED_BYTES_MAX: Final = 8 << 10


@dataclass(slots=True, init=False)
class BatchHeader:
    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    crc: int
    attributes: int
    last_offset_delta: int
    base_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    record_count: int

    def __init__(
        self,
        base_offset: int,
        length: int,
        leader_epoch: int,
        magic: int,
        crc: int,
        attributes: int,
        last_offset_delta: int,
        base_timestamp: int,
        max_timestamp: int,
        producer_id: int,
        producer_epoch: int,
        base_sequence: int,
        record_count: int,
    ) -> None:
        self.base_offset = base_offset
        self.length = length
        self.leader_epoch = leader_epoch
        self.magic = magic
        self.crc = crc
        self.attributes = attributes
        self.last_offset_delta = last_offset_delta
        self.base_timestamp = base_timestamp
        self.max_timestamp = max_timestamp
        self.producer_id = producer_id
        self.producer_epoch = producer_epoch
        self.base_sequence = base_sequence
        self.record_count = record_count

    @property
    def size(self) -> int:
        return PREFIX_BYTES + self.length

    @property
    def end_offset(self) -> int:
        return self.base_offset + self.last_offset_delta + 1

    def pack(self) -> bytes:
        return HEADER.pack(
            self.base_offset,
            self.length,
            self.leader_epoch,
            self.magic,
            self.crc,
            self.attributes,
            self.last_offset_delta,
            self.base_timestamp,
            self.max_timestamp,
            self.producer_id,
            self.producer_epoch,
            self.base_sequence,
            self.record_count,
        )


def sequences_apart(earlier: int, later: int) -> int:
    """Negative if `later` comes first. Sequences wrap, so this goes the shorter way round."""
    return (later - earlier + 2**30) % 2**31 - 2**30


class Record(NamedTuple):
    key: bytes | None
    value: bytes | None
    timestamp: int = NO_TIMESTAMP
    headers: Sequence[tuple[bytes, bytes | None]] = ()
    offset: int = -1


def read_header(data: Buffer, position: int = 0) -> BatchHeader:
    """Raises `IndexError` if the data ends within it. Compiled, this is quicker than `HEADER`."""
    if not isinstance(data, bytearray):
        data, position = bytearray(data[position : position + HEADER_BYTES]), 0
    reader = Reader(data, position, False, 0)
    return BatchHeader(
        base_offset=reader.int64(),
        length=reader.int32(),
        leader_epoch=reader.int32(),
        magic=reader.int8(),
        crc=reader.uint32(),
        attributes=reader.int16(),
        last_offset_delta=reader.int32(),
        base_timestamp=reader.int64(),
        max_timestamp=reader.int64(),
        producer_id=reader.int64(),
        producer_epoch=reader.int16(),
        base_sequence=reader.int32(),
        record_count=reader.int32(),
    )


def checksum(batch: Buffer) -> int:
    """The CRC that a whole batch should have in its header."""
    if isinstance(batch, bytearray) and len(batch) <= _COPIED_BYTES_MAX:
        return crc32c(batch[CRC_START:])
    return crc32c(memoryview(batch)[CRC_START:])


def place(
    batch: bytearray, base_offset: int, leader_epoch: int, header: BatchHeader | None = None
) -> BatchHeader:
    """Give a batch its place in a log. Its `header`, if that is at hand, is changed too."""
    header = header or read_header(batch)
    _overwrite(batch, 0, 8, base_offset)
    _overwrite(batch, PREFIX_BYTES, 4, leader_epoch)
    header.base_offset, header.leader_epoch = base_offset, leader_epoch
    return header


def rewrite_header(batch: bytearray, header: BatchHeader) -> None:
    """Store `header` in the batch, and give both the new CRC."""
    batch[:HEADER_BYTES] = header.pack()
    header.crc = checksum(batch)
    _overwrite(batch, CRC_START - 4, 4, header.crc)


def assemble(header: BatchHeader, payload: Buffer) -> tuple[BatchHeader, bytearray]:
    """The batch of these two parts, and a copy of the header with its length and CRC."""
    batch = bytearray(HEADER_BYTES)
    batch.extend(payload)
    header = replace(header, length=len(batch) - PREFIX_BYTES)
    rewrite_header(batch, header)
    return header, batch


def _overwrite(batch: bytearray, position: int, size: int, number: int) -> None:
    for at in range(position + size - 1, position - 1, -1):
        batch[at] = number & 0xFF
        number >>= 8


def split(data: Buffer) -> Iterator[tuple[BatchHeader, memoryview]]:
    """The batches in bytes that are known to hold whole, valid ones."""
    view = memoryview(data)
    position = 0
    while position < len(view):
        header = read_header(view, position)
        yield header, view[position : position + header.size]
        position += header.size


def read_records(
    batch: Buffer, bytes_max: int = compression.DECOMPRESSED_BYTES_MAX
) -> Iterator[Record]:
    """The records of a valid batch, with their offsets and timestamps in full."""
    header = read_header(batch)
    data: Buffer = batch[HEADER_BYTES:]
    if codec := header.attributes & COMPRESSION_MASK:
        data = compression.decompress(codec, data, bytes_max, is_stored=True)
    position = 0
    for _ in range(header.record_count):
        _, position = varints.read_signed(data, position)
        timestamp_delta, position = varints.read_signed(data, position + 1)
        offset_delta, position = varints.read_signed(data, position)
        key, position = _read_bytes(data, position)
        value, position = _read_bytes(data, position)
        header_count, position = varints.read_signed(data, position)
        headers = []
        for _ in range(header_count):
            name, position = _read_bytes(data, position)
            content, position = _read_bytes(data, position)
            headers.append((name or b"", content))
        timestamp = header.base_timestamp + timestamp_delta
        if header.attributes & LOG_APPEND_TIME:
            timestamp = header.max_timestamp
        yield Record(key, value, timestamp, tuple(headers), header.base_offset + offset_delta)


def build(
    records: Sequence[Record],
    *,
    codec: Compression = Compression.NONE,
    attributes: int = 0,
    producer_id: int = -1,
    producer_epoch: int = -1,
    base_sequence: int = -1,
) -> bytearray:
    """A batch with base offset 0. The records' own offsets are not used."""
    base_timestamp = records[0].timestamp if records else NO_TIMESTAMP
    encoded = b"".join(
        [
            _write_record(record, record.timestamp - base_timestamp, offset_delta)
            for offset_delta, record in enumerate(records)
        ]
    )
    batch = bytearray(HEADER_BYTES) + compression.compress(codec, encoded)
    header = BatchHeader(
        base_offset=0,
        length=len(batch) - PREFIX_BYTES,
        leader_epoch=-1,
        magic=MAGIC,
        crc=0,
        attributes=attributes | codec,
        last_offset_delta=len(records) - 1,
        base_timestamp=base_timestamp,
        max_timestamp=max([record.timestamp for record in records], default=NO_TIMESTAMP),
        producer_id=producer_id,
        producer_epoch=producer_epoch,
        base_sequence=base_sequence,
        record_count=len(records),
    )
    rewrite_header(batch, header)
    return batch


def build_empty(
    offset: int, end_offset: int, leader_epoch: int, base_timestamp: int = NO_TIMESTAMP
) -> bytearray:
    """A batch of no records that takes up a range of offsets. Clients step over it."""
    batch = build([])
    header = place(batch, offset, leader_epoch)
    delta = end_offset - offset - 1
    rewrite_header(batch, replace(header, last_offset_delta=delta, base_timestamp=base_timestamp))
    return batch


def _write_record(record: Record, timestamp_delta: int, offset_delta: int) -> bytes:
    parts = [
        b"\0",
        varints.write_signed(timestamp_delta),
        varints.write_signed(offset_delta),
        _write_bytes(record.key),
        _write_bytes(record.value),
        varints.write_signed(len(record.headers)),
    ]
    parts += [_write_bytes(name) + _write_bytes(content) for name, content in record.headers]
    return _write_bytes(b"".join(parts))


def _write_bytes(content: bytes | None) -> bytes:
    return b"\x01" if content is None else varints.write_signed(len(content)) + content


def _read_bytes(data: Buffer, position: int) -> tuple[bytes | None, int]:
    length, position = varints.read_signed(data, position)
    if length < 0:
        return None, position
    return bytes(data[position : position + length]), position + length
