"""A partition remembers a bounded number of producers."""

from dataclasses import replace

from floodmark.protocol.records import batches
from floodmark.storage.log.producers import PRODUCERS_MAX, ProducerStateManager


def test_partition_forgets_the_producer_that_has_been_silent_for_longest():
    states = ProducerStateManager()
    batch = batches.build([batches.Record(None, b"paid")], producer_epoch=0, base_sequence=0)
    header = batches.read_header(batch)
    for producer_id in (*range(PRODUCERS_MAX), 0, PRODUCERS_MAX):
        states.apply_data(replace(header, producer_id=producer_id), now_ms=0)
    assert (len(states), 0 in states, 1 in states) == (PRODUCERS_MAX, True, False)
