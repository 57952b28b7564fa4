"""Checks a produced batch, so that nothing is stored that a consumer could not read."""

from typing import NamedTuple

from floodmark.protocol import batches, compression
from floodmark.protocol.batches import HEADER_BYTES, NO_TIMESTAMP, BatchHeader
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.varints import read_signed, read_unsigned

_INT64_MAX = 2**63 - 1
_MAGIC_POSITION = 16


class BatchRules(NamedTuple):
    """What a topic asks of its batches."""

    bytes_max: int
    log_append_time: bool
    before_max_ms: int
    after_max_ms: int


def admit(batch: memoryview, rules: BatchRules, now_ms: int) -> BatchHeader:
    """Check that `batch` is one sound batch, and settle its timestamps in place."""
    header = _check_envelope(batch, rules.bytes_max)
    attributes = header.attributes
    if codec := attributes & batches.COMPRESSION_MASK:
        records: bytes | bytearray = compression.decompress(codec, batch[HEADER_BYTES:])
    else:
        # Indexing bytes is so much quicker than indexing a view that the copy pays for itself.
        records = batch[HEADER_BYTES:].tobytes()
    try:
        delta_min, delta_max = _check_records(records, header.record_count)
    except (IndexError, ValueError) as error:
        reason = "they end too early" if isinstance(error, IndexError) else error
        raise _invalid(f"The batch's records are malformed: {reason}.") from None

    if rules.log_append_time:
        attributes |= batches.LOG_APPEND_TIME
        max_timestamp = now_ms
    else:
        max_timestamp = header.base_timestamp + delta_max
        if attributes & batches.LOG_APPEND_TIME:
            raise KafkaError(ErrorCode.INVALID_TIMESTAMP, "Only a broker may set LogAppendTime.")
        _check_timestamps(header.base_timestamp + delta_min, max_timestamp, rules, now_ms)
    if max_timestamp != header.max_timestamp or attributes != header.attributes:
        mended = header._replace(max_timestamp=max_timestamp, attributes=attributes)
        return batches.rewrite_header(batch, mended)
    return header


def _check_envelope(batch: memoryview, bytes_max: int) -> BatchHeader:
    size = len(batch)
    if size > _MAGIC_POSITION and batch[_MAGIC_POSITION] != batches.MAGIC:
        known = batch[_MAGIC_POSITION] < batches.MAGIC
        code = ErrorCode.INVALID_RECORD if known else ErrorCode.CORRUPT_MESSAGE
        raise KafkaError(code, "Only record batches of format 2 are accepted.")
    if size < HEADER_BYTES:
        raise _invalid("The request holds no whole record batch.")
    header = batches.read_header(batch)
    stated_size = header.length + batches.PREFIX_BYTES
    if stated_size < HEADER_BYTES:
        raise KafkaError(ErrorCode.CORRUPT_MESSAGE, "The batch is shorter than its header.")
    if stated_size != size:
        raise _invalid("A produce request must hold exactly one whole batch for a partition.")
    if size > bytes_max:
        reason = f"The batch has {size} bytes, and max.message.bytes is {bytes_max}."
        raise KafkaError(ErrorCode.MESSAGE_TOO_LARGE, reason)
    if batches.crc32c(batch[batches.CRC_START :]) != header.crc:
        raise KafkaError(ErrorCode.CORRUPT_MESSAGE, "The batch does not match its CRC.")
    if header.record_count <= 0 or header.record_count != header.last_offset_delta + 1:
        raise _invalid("The batch's record count does not match its range of offsets.")
    if header.attributes & batches.CONTROL:
        raise _invalid("Clients may not write control batches.")
    if header.producer_id >= 0 and (header.base_sequence < 0 or header.producer_epoch < 0):
        raise _invalid("The batch has a producer id but no sequence number or epoch.")
    return header


def _check_records(data: bytes | bytearray, count: int) -> tuple[int, int]:
    """Walk every record, and return the least and greatest timestamp delta.

    This is the broker's hottest loop, so varints of one and two bytes are read inline, and values
    stay zigzag-encoded: twice the number, or odd if it is negative.
    """
    at = 0
    previous_delta = -1
    delta_min, delta_max = _INT64_MAX, -_INT64_MAX
    for expected_offset in range(0, 2 * count, 2):
        value = data[at]
        if value < 128:
            at += 1
        elif (high := data[at + 1]) < 128:
            value += (high << 7) - 128
            at += 2
        else:
            value, at = read_unsigned(data, at)
        if value & 1:
            raise ValueError("one has a negative length")
        end = at + (value >> 1)

        value = data[at + 1]  # The timestamp delta, after an unused byte of attributes.
        if value < 128:
            at += 2
        elif (high := data[at + 2]) < 128:
            value += (high << 7) - 128
            at += 3
        else:
            value, at = read_unsigned(data, at + 1)
        if value != previous_delta:
            previous_delta = value
            delta = (value >> 1) ^ -(value & 1)
            if delta < delta_min:
                delta_min = delta
            if delta > delta_max:
                delta_max = delta

        value = data[at]  # The offset delta.
        if value < 128:
            at += 1
        elif (high := data[at + 1]) < 128:
            value += (high << 7) - 128
            at += 2
        else:
            value, at = read_unsigned(data, at)
        if value != expected_offset:
            raise ValueError("their offsets are not consecutive")

        value = data[at]  # The key.
        if value < 128:
            at += 1 if value & 1 else 1 + (value >> 1)
        else:
            at = _skip_bytes(data, at)

        value = data[at]  # The value.
        if value < 128:
            at += 1 if value & 1 else 1 + (value >> 1)
        elif (high := data[at + 1]) < 128 and not value & 1:
            at += (high << 6) + (value >> 1) - 62
        else:
            at = _skip_bytes(data, at)

        at = _skip_headers(data, at) if data[at] else at + 1
        if at != end:
            raise ValueError("one's fields do not add up to its length")
    if at != len(data):
        raise ValueError("their lengths do not add up to the batch")
    return delta_min, delta_max


def _skip_bytes(data: bytes | bytearray, at: int) -> int:
    length, at = read_signed(data, at)
    return at + max(length, 0)


def _skip_headers(data: bytes | bytearray, at: int) -> int:
    count, at = read_signed(data, at)
    if count < 0:
        raise ValueError("one has a negative number of headers")
    for _ in range(count):
        if data[at] & 1:
            raise ValueError("a header has no name")
        at = _skip_bytes(data, _skip_bytes(data, at))
    return at


def _check_timestamps(earliest: int, latest: int, rules: BatchRules, now_ms: int) -> None:
    if earliest == NO_TIMESTAMP:
        earliest = latest
    if earliest == NO_TIMESTAMP:
        return
    if now_ms - earliest > rules.before_max_ms:
        reason = f"Timestamp {earliest} is older than message.timestamp.before.max.ms allows."
    elif latest - now_ms > rules.after_max_ms or latest > _INT64_MAX:
        reason = f"Timestamp {latest} is later than message.timestamp.after.max.ms allows."
    else:
        return
    raise KafkaError(ErrorCode.INVALID_TIMESTAMP, reason)


def _invalid(reason: str) -> KafkaError:
    return KafkaError(ErrorCode.INVALID_RECORD, reason)
