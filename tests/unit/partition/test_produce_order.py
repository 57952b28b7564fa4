"""What connections remember of refused batches is bounded, and never lost while it counts."""

from types import SimpleNamespace

import pytest

from floodmark.partition import produce_order
from floodmark.partition.produce_order import (
    OWN_MAX,
    ProduceOrder,
    ProduceOrderBudget,
    TooManyRefusals,
)
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.produce import PartitionProduceData
from floodmark.protocol.records import batches

pytestmark = pytest.mark.interpreted


def batch(index=0, epoch=0, sequence=0):
    records = [batches.Record(b"", b"")]
    built = batches.build(records, producer_id=7, producer_epoch=epoch, base_sequence=sequence)
    return PartitionProduceData(index, built)


def refuse(order, indexes):
    for index in indexes:
        order.note_refused("orders", batch(index), ErrorCode.NOT_LEADER_OR_FOLLOWER, 0.0)


def test_connection_beyond_the_bound_must_close_and_others_keep_their_share(monkeypatch):
    monkeypatch.setattr(produce_order, "SHARED_MAX", 100)
    budget = ProduceOrderBudget()
    greedy, modest = ProduceOrder(budget, 0.0), ProduceOrder(budget, 0.0)
    refuse(greedy, range(100))
    with pytest.raises(TooManyRefusals):
        refuse(greedy, [100])
    refuse(modest, range(OWN_MAX))

    greedy.close()
    refuse(greedy, [101])
    assert budget.used == OWN_MAX


def test_refusal_follows_sequences_round_the_wrap_and_ends_with_the_epoch():
    order = ProduceOrder(ProduceOrderBudget(), 0.0)
    late_requests = SimpleNamespace(sent_before=lambda *_: 0.0)
    partition = SimpleNamespace(partition_id=None, late_requests=late_requests)
    order.note_refused("orders", batch(sequence=2**31 - 1), ErrorCode.NOT_ENOUGH_REPLICAS, 0.0)
    with pytest.raises(KafkaError) as refusal:
        order.resend_reason("orders", batch(), partition)
    assert refusal.value.code == ErrorCode.NOT_ENOUGH_REPLICAS
    assert order.resend_reason("orders", batch(index=1), partition) is None
    assert order.resend_reason("orders", batch(epoch=1), partition) is None
