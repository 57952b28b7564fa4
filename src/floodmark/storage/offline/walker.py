"""Walks a segment file from end to end, and finds its way back to the batches after damage.

No batch is believed unless its CRC matches. A record may itself hold the bytes of a batch, so the
walk steps over a damaged batch by its length where it can, and searches only where it cannot.
"""

import errno
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import HEADER_BYTES, MAGIC, BatchHeader, crc32c, read_header
from floodmark.runtime.disk import File
from floodmark.storage.errors import DamageFound
from floodmark.storage.log.cursor import CHUNK_BYTES, BatchCursor
from floodmark.storage.log.segment import RELATIVE_MAX

_MAGIC_AT = 16
_PAGE_BYTES = 4096
#: A longer guess at a batch's size is tried only if the next batch begins there.
_BLIND_GUESS_BYTES_MAX = 8 << 20


class Batch(NamedTuple):
    position: int
    #: As it was written, which differs from the file if there is a `problem`.
    header: BatchHeader
    problem: str = ""


class Unreadable(NamedTuple):
    """Bytes that hold no batch."""

    position: int
    size: int
    offset: int
    problem: str
    #: Where the batch that was here ended, if its header is credible. Otherwise `offset`.
    end_offset: int


def read_around_errors(file: File, position: int, size: int) -> bytes:
    """A page that the disk cannot give back reads as zeros, and so as damage."""
    try:
        return file.read(position, size)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
    end = min(position + size, file.size())
    starts = [position, *range(position - position % _PAGE_BYTES + _PAGE_BYTES, end, _PAGE_BYTES)]
    if len(starts) == 1:
        return bytes(max(end - position, 0))
    pieces = zip(starts, [*starts[1:], end], strict=True)
    return b"".join(read_around_errors(file, start, stop - start) for start, stop in pieces)


class SegmentWalker:
    """After damage, a batch counts only if it begins by `resume_by`."""

    def __init__(self, file: File, base_offset: int, resume_by: int = sys.maxsize) -> None:
        self._file = file
        self._size = file.size()
        self._base_offset = base_offset
        self._resume_by = min(resume_by, base_offset + RELATIVE_MAX)

    def read(self, position: int, size: int) -> bytes:
        return read_around_errors(self._file, position, size)

    def __iter__(self) -> Iterator[Batch | Unreadable]:
        cursor = BatchCursor(self.read, self._base_offset, self._size, None)
        while cursor.position < self._size:
            position, offset = cursor.position, cursor.offset
            headers: list[BatchHeader] = []
            try:
                cursor.take(CHUNK_BYTES, headers=headers)
            except DamageFound as found:
                step, cursor.position, cursor.offset = self._step_over(position, offset, found)
                yield step
            for header in headers:
                yield Batch(position, header)
                position += header.size

    def _step_over(
        self, position: int, offset: int, found: DamageFound
    ) -> tuple[Batch | Unreadable, int, int]:
        """What is at `position`, and the position and offset at which the walk goes on."""
        problem = found.damage.problem
        header = self._header(position)
        if header is None:
            rest = self._size - position
            return Unreadable(position, rest, offset, problem, offset), self._size, offset
        end = position + header.size
        claimed = replace(header, base_offset=offset, magic=MAGIC)
        if self._matches(position, header):
            if offset < header.base_offset <= self._resume_by and self._begins(end, header):
                # Its neighbour confirms its offset, so whole batches are missing before it.
                missing = Unreadable(position, 0, offset, problem, offset)
                return missing, position, header.base_offset
            if header.base_offset >= offset or not self._begins(end, header):
                return Batch(position, claimed, problem), end, claimed.end_offset

        flips = ((header.length & 0xFFFFFFFF) ^ 1 << bit for bit in range(32))
        if mended := self._with_length(position, claimed, sorted(flips)):
            step = Batch(position, mended, f"the length is {header.length}")
            return step, position + mended.size, mended.end_offset

        has_every_offset = 0 < header.record_count == header.last_offset_delta + 1
        is_credible = header.base_offset == offset and has_every_offset
        end_offset = header.end_offset if is_credible else offset
        following = self._header(end) if header.size >= HEADER_BYTES else None
        if (
            is_credible
            and following
            and end_offset <= self._resume_by
            and (following.base_offset == end_offset or self._matches(end, following))
        ):
            resumed = end, end_offset
        elif following and self._may_resume(end, following, offset + 1):
            resumed = end, following.base_offset
        else:
            later = self._search(position + 1, max(end_offset, offset + 1))
            resumed = later or (self._size, offset)
        size = resumed[0] - position
        if mended := self._with_length(position, claimed, [size - batches.PREFIX_BYTES]):
            step = Batch(position, mended, f"the length is {header.length}")
            return step, position + size, mended.end_offset
        return Unreadable(position, size, offset, problem, end_offset), *resumed

    def _with_length(
        self, position: int, header: BatchHeader, lengths: list[int]
    ) -> BatchHeader | None:
        for length in lengths:
            guess = replace(header, length=length)
            end = position + guess.size
            is_likely = end == self._size or self._begins(end, guess)
            if (is_likely or length <= _BLIND_GUESS_BYTES_MAX) and self._matches(position, guess):
                return guess
        return None

    def _search(self, start: int, offset_min: int) -> tuple[int, int] | None:
        for chunk_start in range(start, self._size, CHUNK_BYTES):
            chunk = self.read(chunk_start, CHUNK_BYTES + HEADER_BYTES)
            stop = min(CHUNK_BYTES, len(chunk) - HEADER_BYTES + 1) + _MAGIC_AT
            at = _MAGIC_AT - 1
            while (at := chunk.find(MAGIC, at + 1, max(stop, 0))) >= 0:
                header = read_header(chunk, at - _MAGIC_AT)
                if self._may_resume(chunk_start + at - _MAGIC_AT, header, offset_min):
                    return chunk_start + at - _MAGIC_AT, header.base_offset
        return None

    def _may_resume(self, position: int, header: BatchHeader, offset_min: int) -> bool:
        in_range = offset_min <= header.base_offset <= self._resume_by
        return in_range and self._matches(position, header)

    def _begins(self, position: int, previous: BatchHeader) -> bool:
        """Whether the batch after `previous` seems to begin at `position`."""
        header = self._header(position)
        return header is not None and header.base_offset == previous.end_offset

    def _header(self, position: int) -> BatchHeader | None:
        if 0 <= position <= self._size - HEADER_BYTES:
            return read_header(self.read(position, HEADER_BYTES))
        return None

    def _matches(self, position: int, header: BatchHeader) -> bool:
        end = position + header.size
        if header.size < HEADER_BYTES or end > self._size or header.last_offset_delta < 0:
            return False
        crc = 0
        for at in range(position + batches.CRC_START, end, CHUNK_BYTES):
            crc = crc32c(self.read(at, min(CHUNK_BYTES, end - at)), crc)
        return crc == header.crc
