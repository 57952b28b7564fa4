"""Validation takes just the batches that a plain, strict reader takes. Consumers can read them."""

import io
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record.default_records import DefaultRecordBatch

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records import batches, compression, validation
from floodmark.protocol.records.batches import HEADER_BYTES, Record
from floodmark.protocol.records.compression import Compression
from floodmark.protocol.records.validation import BatchRules
from floodmark.protocol.varints import write_signed

NOW = 1_700_000_000_000
LONG_MAX = 2**63 - 1
#: With the broker's time, no timestamp is a reason to refuse.
ANY_TIME = BatchRules(2**24, True, LONG_MAX, LONG_MAX)
CREATE_TIME = BatchRules(2**24, False, 1000, 100)


def plain_varint(stream, bytes_max=5):
    value = 0
    for index in range(bytes_max):
        (byte,) = stream.read(1)
        value |= (byte & 127) << 7 * index
        if byte < 128 and value < 2**64:
            return -(value + 1) // 2 if value % 2 else value // 2
        if byte < 128:
            break
    raise ValueError("too long")


def plain_field(stream, nullable=True):
    size = plain_varint(stream)
    if size == -1 and nullable:
        return None
    if not 0 <= size <= len(stream.getbuffer()) - stream.tell():
        raise ValueError("bad size")
    return stream.read(size)


def is_sound(body, count):
    """The reference: slow, and with no special cases."""
    stream = io.BytesIO(body)
    try:
        for offset in range(count):
            record = io.BytesIO(plain_field(stream, nullable=False))
            (attributes,) = record.read(1)
            plain_varint(record, bytes_max=10)
            offset_delta = plain_varint(record)
            plain_field(record), plain_field(record)
            for _ in range(header_count := plain_varint(record)):
                plain_field(record, nullable=False).decode(), plain_field(record)
            if attributes > 127 or offset_delta != offset or header_count < 0 or record.read():
                return False
    except ValueError:
        return False
    return not stream.read()


def batch_with(body, count, codec=Compression.NONE):
    empty = batches.build([Record(None, None, NOW)] * count, codec=codec)
    batch = empty[:HEADER_BYTES] + compression.compress(codec, body)
    batches.rewrite_header(batch, replace(batches.read_header(batch), length=len(batch) - 12))
    return batch


def verdict(batch, rules=ANY_TIME):
    try:
        validation.validate_batch(batch, rules, NOW)
    except KafkaError as error:
        return error.code
    return ErrorCode.NONE


def check_against_readers(body, count):
    batch = batch_with(body, count)
    admitted = verdict(batch) == ErrorCode.NONE
    assert admitted == is_sound(body, count), body
    if admitted:
        peer = DefaultRecordBatch(bytes(batch))
        assert peer.validate_crc()
        assert [(r.offset, r.key, r.value) for r in peer] == [
            (r.offset, r.key, r.value) for r in batches.read_records(batch)
        ]
    return admitted


def padded(value, size):
    """A varint that takes at least `size` bytes."""
    encoded = write_signed(value).ljust(size, b"\0")
    return bytes(byte | 128 for byte in encoded[:-1]) + encoded[-1:]


@st.composite
def odd_records(draw):
    """Records whose lengths add up, but whose fields are encoded in unusual ways."""

    def number(value):
        return padded(value, draw(st.sampled_from([1] * 20 + [2, 2, 3, 5, 6, 10])))

    def field():
        size = draw(st.sampled_from([-1, 0, 1, 1, 63, 64, 8191, 8192] * 3 + [-2, -65]))
        return number(size) + draw(st.sampled_from([b"a"] * 5 + [b"\xff"])) * size

    records = []
    for offset in range(draw(st.integers(1, 2))):
        header_count = draw(st.sampled_from([0, 0, 0, 1, 1, 2, -1]))
        parts = [
            draw(st.sampled_from([b"\0"] * 8 + [b"\x7f", b"\x80"])),
            number(draw(st.integers(-LONG_MAX - 1, LONG_MAX))),
            *(number(offset), field(), field(), number(header_count)),
            *(field() for _ in range(2 * header_count)),
        ]
        records.append(number(sum(map(len, parts))) + b"".join(parts))
    return records


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(odd_records())
def test_unusual_encodings_are_judged_as_by_the_reference(records):
    check_against_readers(b"".join(records), len(records))


def test_damaged_records_are_judged_as_by_the_reference():
    random, verdicts = Random(1), []
    choices = [None, b"", b"k", b"v" * 70]
    for _ in range(4000):
        records = [
            Record(
                *random.choices(choices, k=2),
                NOW + random.choice([0, -1, 70, 10**6]),
                [(b"h", random.choice(choices))] * random.randrange(3),
            )
            for _ in range(random.randint(1, 3))
        ]
        body = bytearray(batches.build(records)[HEADER_BYTES:])
        at = random.randrange(len(body))
        body[at : at + random.choice([0, 1, 1, 1])] = random.randbytes(random.choice([0, 1, 1, 1]))
        verdicts.append(check_against_readers(bytes(body), len(records)))
    assert 500 < sum(verdicts) < 3500


@pytest.mark.parametrize("codec", Compression)
def test_sound_batch_is_left_as_it_is(codec):
    batch = batches.build([Record(b"k", b"v", NOW - n % 50) for n in range(9000)], codec=codec)
    before = bytes(batch)
    assert validation.validate_batch(batch, CREATE_TIME, NOW) == batches.read_header(before)
    assert batch == before


@pytest.mark.parametrize("codec", Compression)
def test_records_are_checked_inside_every_codec(codec):
    assert verdict(batch_with(b"not records", 1, codec)) == ErrorCode.INVALID_RECORD


def test_any_cut_and_any_flip_under_the_crc_is_refused():
    good = batches.build([Record(b"k", b"v", NOW)] * 2)
    for size in range(len(good)):
        assert verdict(good[:size]) != ErrorCode.NONE
    for bit in [*range(8 * 8, 12 * 8), *range(16 * 8, len(good) * 8)]:
        damaged = bytearray(good)
        damaged[bit // 8] ^= 1 << bit % 8
        assert verdict(damaged) != ErrorCode.NONE


def test_size_limit_is_inclusive():
    batch = batches.build([Record(None, b"v", NOW)])
    assert verdict(batch, ANY_TIME._replace(bytes_max=len(batch))) == ErrorCode.NONE
    too_small = ANY_TIME._replace(bytes_max=len(batch) - 1)
    assert verdict(batch, too_small) == ErrorCode.MESSAGE_TOO_LARGE


@pytest.mark.parametrize(
    ("timestamps", "accepted"),
    [
        ([NOW - 1000, NOW + 100], True),
        ([-1], True),
        ([NOW, -1], True),
        ([NOW, NOW - 1001, NOW], False),
        ([NOW, NOW + 101, NOW], False),
    ],
)
def test_every_timestamp_must_lie_within_the_limits(timestamps, accepted):
    batch = batches.build([Record(None, None, timestamp) for timestamp in timestamps])
    assert verdict(batch, CREATE_TIME) == (0 if accepted else ErrorCode.INVALID_TIMESTAMP)


@pytest.mark.parametrize("delta", [LONG_MAX, -LONG_MAX - 1])
def test_timestamp_that_would_overflow_is_refused(delta):
    record = b"\0" + write_signed(delta) + b"\0\x01\x01\0"
    batch = batch_with(write_signed(len(record)) + record, 1)
    batches.rewrite_header(batch, replace(batches.read_header(batch), base_timestamp=delta))
    unlimited = ANY_TIME._replace(log_append_time=False)
    assert verdict(batch, unlimited) == ErrorCode.INVALID_TIMESTAMP


@pytest.mark.parametrize("stated", [-1, NOW - 5, NOW + 10**9])
def test_wrong_maximum_timestamp_is_mended_under_a_new_crc(stated):
    batch = batches.build([Record(None, None, NOW - 5), Record(None, None, NOW + 5)])
    batches.rewrite_header(batch, replace(batches.read_header(batch), max_timestamp=stated))
    assert validation.validate_batch(batch, CREATE_TIME, NOW).max_timestamp == NOW + 5
    assert DefaultRecordBatch(bytes(batch)).validate_crc()


def test_log_append_time_is_what_consumers_see():
    batch = batches.build([Record(None, None, 5), Record(None, None, 6)])
    validation.validate_batch(batch, ANY_TIME, NOW)
    assert [record.timestamp for record in DefaultRecordBatch(bytes(batch))] == [NOW, NOW]
    assert [record.timestamp for record in batches.read_records(batch)] == [NOW, NOW]
