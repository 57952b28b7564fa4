"""What a busy broker has acknowledged may be in its journal and its memory, and in no segment."""

from floodmark.protocol.messages.produce import (
    PartitionProduceData,
    ProduceRequest,
    TopicProduceData,
)
from floodmark.storage.log.tails import BUSY_APPENDS
from tests.integration.wire.driver import Driver, batch_of
from tests.support.clients import read_all


def test_tails_outlive_the_process(start_broker):
    broker = start_broker()
    values = [b"%d" % number for number in range(3 * BUSY_APPENDS)]
    data = [PartitionProduceData(0, batch_of(value)) for value in values]
    with Driver(broker.bootstrap) as wire:
        wire.create("orders")
        request = ProduceRequest(
            None, -1, 30_000, [TopicProduceData("orders", partition_data=data)]
        )
        answers = wire.call(request, 11).responses[0].partition_responses
        broker.kill()
    assert [answer.base_offset for answer in answers] == list(range(len(values)))
    broker.start()
    assert [message.value() for message in read_all(broker.bootstrap, "orders")] == values
