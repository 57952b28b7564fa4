"""Cuts a stream of bytes into lines, in bounded memory, however the stream is cut into chunks."""

import codecs
import re
from collections.abc import Iterator

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_WIDE_ENCODINGS = (
    (rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-32"),
    (rb"\xff\xfe|\xfe\xff", "utf-16"),
    (rb"(?:[\t-~]\0){2}", "utf-16-le"),
    (rb"(?:\0[\t-~]){2}", "utf-16-be"),
)
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd")
_SNIFFED_BYTES = 4


class UnreadableLine(ValueError):
    """The line after the last one yielded cannot be read. The message continues "Line N"."""


class LineSplitter:
    """Unless `raw`, drops a byte order mark and the CR of CRLF, and recodes UTF-16 to UTF-8."""

    def __init__(self, line_bytes_max: int, raw: bool) -> None:
        self._line_bytes_max = line_bytes_max
        self._raw = raw
        self._sniffed = raw
        self._decoder: codecs.IncrementalDecoder | None = None
        self._rest = b""
        self._seen_newline = False

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The lines that `chunk` completes. An empty chunk ends the stream."""
        final = not chunk
        if not self._sniffed:
            chunk, self._rest = self._rest + chunk, b""
            if len(chunk) < _SNIFFED_BYTES and not final and not chunk.endswith(b"\n"):
                self._rest = chunk
                return
            chunk = self._sniff(chunk)
        chunk, intact = self._recode(chunk, final)
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        self._seen_newline |= bool(lines)
        for line in lines:
            yield self._checked(line)
        if not intact:
            raise UnreadableLine("is not valid UTF-16 or UTF-32. Save it as UTF-8, or use --raw")
        if self._rest and (final or len(self._rest) > self._line_bytes_max + 1):
            if not self._raw and not self._seen_newline and b"\r" in self._rest[:-1]:
                raise UnreadableLine("ends in CR alone. Convert with tr '\\r' '\\n', or use --raw")
            yield self._checked(self._rest)

    def _sniff(self, start: bytes) -> bytes:
        self._sniffed = True
        if start.startswith(_ARCHIVES):
            raise UnreadableLine("is the start of a compressed file. Unpack it, or use --raw")
        for pattern, encoding in _WIDE_ENCODINGS:
            if re.match(pattern, start):
                self._decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
                break
        return start.removeprefix(codecs.BOM_UTF8)

    def _recode(self, chunk: bytes, final: bool) -> tuple[bytes, bool]:
        """The chunk in UTF-8 as far as it is valid, and whether that is all of it."""
        if self._decoder is None:
            return chunk, True
        try:
            text = self._decoder.decode(chunk)
            return text.encode(), not (final and self._decoder.getstate()[0])
        except UnicodeEncodeError as error:
            return error.object[: error.start].encode(), False
        except UnicodeDecodeError:
            return b"", False

    def _checked(self, line: bytes) -> bytes:
        if not self._raw:
            line = line.removesuffix(b"\r")
        if len(line) > self._line_bytes_max:
            raise UnreadableLine(too_long(self._line_bytes_max))
        return line


def too_long(bytes_max: int) -> str:
    return (
        f"makes a record of more than {bytes_max:,} bytes. "
        "Raise -X message.max.bytes and the topic's max.message.bytes"
    )
