"""The benchmarks' own judgements: when a warm-up ends, what was stored, and what meets a target."""

import pytest

from benchmarks.loads import (
    CPU,
    FLOODMARK,
    JAVA,
    KAFKA,
    LIBRDKAFKA,
    LOADS,
    MEMORY,
    P50,
    P99,
    RATE,
    SMALL_SYNC,
)
from benchmarks.report import Report, Series
from benchmarks.stored_records import offset_after
from benchmarks.warm_up import has_stopped_rising
from floodmark.protocol.records import batches


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ([10, 10], False),
        ([10, 20, 30], False),
        ([10, 30, 20], False),
        ([10, 30, 20, 29, 35], False),
        ([10, 30, 20, 30.5], True),
    ],
)
def test_a_rate_has_stopped_rising_after_two_rounds_without_a_gain(speeds, expected):
    assert has_stopped_rising(speeds) is expected


def batch_at(offset):
    batch = bytes(batches.build([batches.Record(None, b"value")] * 3))
    return offset.to_bytes(8) + batch[8:]


def test_the_read_back_counts_whole_batches_only():
    assert offset_after(memoryview(batch_at(4) + batch_at(7) + batch_at(10)[:-1]), 4) == 10


def test_the_read_back_finds_a_gap():
    with pytest.raises(ValueError, match="offset 4 instead of 3"):
        offset_after(memoryview(batch_at(0) + batch_at(4)), 0)


def test_the_read_back_finds_a_changed_byte():
    with pytest.raises(ValueError, match="checksum"):
        offset_after(memoryview(batch_at(0).replace(b"value", b"valve", 1)), 0)


def verdicts(name, client, ours, kafkas):
    load = next(load for load in LOADS if load.name == name)
    series = [Series(load, client, FLOODMARK, [ours]), Series(load, client, KAFKA, [kafkas])]
    return [(verdict["unit"], verdict["met"]) for verdict in Report("", series).verdicts()]


@pytest.mark.parametrize(("client", "is_met"), [(LIBRDKAFKA, False), (JAVA, True)])
def test_each_client_is_held_to_its_own_target(client, is_met):
    ours, kafkas = {RATE: 110, CPU: 7, MEMORY: 10}, {RATE: 100, CPU: 10, MEMORY: 100}
    expected = [(RATE, is_met), (CPU, False), (MEMORY, True)]
    assert verdicts("fan-out", client, ours, kafkas) == expected


@pytest.mark.parametrize(("median_ms", "is_met"), [(1.0, True), (1.2, False)])
def test_the_median_latency_may_exceed_kafkas_by_three_small_syncs(median_ms, is_met):
    ours, kafkas = {P99: 2, P50: median_ms}, {P99: 3, P50: 0.5, SMALL_SYNC: 0.2}
    assert verdicts("latency", LIBRDKAFKA, ours, kafkas) == [(P99, True), (P50, is_met)]
