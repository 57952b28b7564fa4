"""Acquired offsets become records or gaps, and nothing unseen is taken for a gap."""

import random

import pytest

from floodmark.client.share.records import Unpacker
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages.share_fetch import AcquiredRecords
from floodmark.protocol.records import batches
from floodmark.protocol.records.compression import Compression

PARTITION = PartitionId(bytes(16), 0)


def batch_at(offset, count, headers=(), **options):
    records = [batches.Record(None, b"%d" % (offset + n), 5, headers) for n in range(count)]
    batches.place(batch := batches.build(records, **options), offset, 0)
    return batch


def unpack(data, *runs, fail=pytest.fail):
    return Unpacker().unpack("t", PARTITION, data, [AcquiredRecords(*run) for run in runs], fail)


@pytest.mark.parametrize("seed", range(20))
def test_each_acquired_offset_of_a_whole_batch_is_one_record_or_in_one_gap(seed):
    choose, data, present, end = random.Random(seed), bytearray(), set(), 0
    for _ in range(8):
        start, count = end + choose.choice([0, 0, 3]), choose.randint(1, 5)
        is_marker, end = choose.random() < 0.2, start + count
        codec = choose.choice(list(Compression))
        data += batch_at(start, count, codec=codec, attributes=batches.CONTROL * is_marker)
        present |= set() if is_marker else set(range(start, end))
    data += batch_at(end, 4)[: choose.randrange(70)]
    edges = sorted(choose.sample(range(end + 4), 6))
    runs = [(edges[n], edges[n + 1], n + 1) for n in (0, 2, 4)]
    counts = {at: n for first, last, n in runs for at in range(first, last + 1) if at < end}

    records, gaps = unpack(data, *runs)

    found = [(each.offset, int(each.message.value()), each.delivery_count) for each in records]
    assert found == [(at, at, count) for at, count in counts.items() if at in present]
    assert [at for gap in gaps for at in gap] == [at for at in counts if at not in present]


def test_a_damaged_batch_is_an_error_and_no_gap_and_its_neighbours_are_delivered():
    batch = batch_at(3, 2)
    batch[-2] ^= 1
    errors = []
    records, gaps = unpack(batch_at(2, 1) + batch + batch_at(5, 1), (2, 5, 1), fail=errors.append)
    assert ([each.offset for each in records], gaps) == ([2, 5], [])
    assert ["offset 3" in str(each) for each in errors] == [True]


def test_a_header_name_that_is_not_utf8_reads_as_it_does_in_a_group():
    [record], _ = unpack(batch_at(0, 1, [(b"a\xff", None), (b"b", b"")]), (0, 0, 1))
    assert record.message.headers() == [("\ufffd", None), ("b", b"")]
