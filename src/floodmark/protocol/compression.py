"""The four codecs of record batches. Decompression never passes a fixed size."""

import enum
import struct

import cramjam

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.schema import Buffer

DECOMPRESSED_BYTES_MAX = 64 << 20

_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16
_BLOCK_LENGTH = struct.Struct(">I")

_LZ4_START = struct.Struct("<IB")
_LZ4_BLOCK_LENGTH = struct.Struct("<I")
_LZ4_MAGIC = 0x184D2204
_LZ4_INDEPENDENT_BLOCKS = 0x20
_LZ4_BLOCK_CHECKSUMS = 0x10
_LZ4_CONTENT_SIZE = 0x08
_LZ4_CONTENT_CHECKSUM = 0x04
_LZ4_DICTIONARY = 0x01


class ExpandsTooFar(KafkaError):
    """A batch that holds more than the broker will look at."""


class Compression(enum.IntEnum):
    NONE = 0
    GZIP = 1
    SNAPPY = 2
    LZ4 = 3
    ZSTD = 4


_STREAMS = {
    Compression.GZIP: cramjam.gzip,
    Compression.LZ4: cramjam.lz4,
    Compression.ZSTD: cramjam.zstd,
}


def compress(codec: Compression, data: bytes) -> bytes:
    if codec is Compression.NONE:
        return data
    if codec is Compression.SNAPPY:
        return bytes(cramjam.snappy.compress_raw(data))
    if codec is Compression.LZ4:
        compressor = cramjam.lz4.Compressor(block_linked=False)
        compressor.compress(data)
        return bytes(compressor.finish())
    return bytes(_STREAMS[codec].compress(data))


def decompress(codec: int, data: Buffer) -> bytearray:
    if codec > Compression.ZSTD:
        raise KafkaError(ErrorCode.INVALID_RECORD, f"Compression type {codec} is unknown.")
    try:
        if codec == Compression.SNAPPY:
            return _decompress_snappy(data)
        if codec == Compression.LZ4:
            _check_lz4_frame(data)
        return _decompress_stream(Compression(codec), data)
    except (cramjam.DecompressionError, struct.error) as error:
        reason = f"The batch is not valid {Compression(codec).name.lower()}: {error}."
        raise KafkaError(ErrorCode.INVALID_RECORD, reason) from None


def _decompress_stream(codec: Compression, data: Buffer) -> bytearray:
    # These streams need not state their size, so try ever larger buffers.
    capacity = 4 * len(data) + 32_768
    while True:
        output = bytearray(min(capacity, DECOMPRESSED_BYTES_MAX))
        try:
            del output[_STREAMS[codec].decompress_into(data, output) :]
        except cramjam.DecompressionError as error:
            if "whole buffer" not in str(error):
                raise
            if capacity >= DECOMPRESSED_BYTES_MAX:
                raise _too_large() from None
            capacity *= 4
        else:
            return output


def _check_lz4_frame(data: Buffer) -> None:
    """Java's consumers read less than the format allows: one frame, of independent blocks."""
    magic, flags = _LZ4_START.unpack_from(data)
    if magic != _LZ4_MAGIC or flags & _LZ4_DICTIONARY or not flags & _LZ4_INDEPENDENT_BLOCKS:
        raise cramjam.DecompressionError("it must be a frame of independent blocks")
    position = 15 if flags & _LZ4_CONTENT_SIZE else 7
    block_overhead = 8 if flags & _LZ4_BLOCK_CHECKSUMS else 4
    while length := _LZ4_BLOCK_LENGTH.unpack_from(data, position)[0]:
        position += block_overhead + (length & 0x7FFFFFFF)
    if position + (8 if flags & _LZ4_CONTENT_CHECKSUM else 4) != len(data):
        raise cramjam.DecompressionError("it must be exactly one frame")


def _decompress_snappy(data: Buffer) -> bytearray:
    """Java frames snappy in blocks (the xerial format), and librdkafka sends one raw block."""
    output = bytearray()
    framed = data[: len(_XERIAL_MAGIC)] == _XERIAL_MAGIC
    position = _XERIAL_HEADER_BYTES if framed else 0
    while position < len(data):
        size = len(data)
        if framed:
            (size,) = _BLOCK_LENGTH.unpack_from(data, position)
            position += _BLOCK_LENGTH.size
        block = data[position : position + size]
        if len(block) < size:
            raise cramjam.DecompressionError("a block is cut short")
        if len(output) + cramjam.snappy.decompress_raw_len(block) > DECOMPRESSED_BYTES_MAX:
            raise _too_large()
        output += cramjam.snappy.decompress_raw(block)
        position += size
    return output


def _too_large() -> KafkaError:
    reason = f"The batch decompresses to more than {DECOMPRESSED_BYTES_MAX} bytes."
    return ExpandsTooFar(ErrorCode.MESSAGE_TOO_LARGE, reason)
