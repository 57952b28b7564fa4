"""A queue whose records are rejected, and the letters that come of that."""

from floodmark.protocol.messages import describe_share_group_offsets as offsets
from tests.integration.wire.driver import records_in
from tests.integration.wire.share_consumer import NO_BACKOFF, REJECT, configure_group
from tests.support import wait_until

FLAG = "errors.deadletterqueue.group.enable"
NAME = "errors.deadletterqueue.topic.name"
COPY = "errors.deadletterqueue.copy.record.enable"


def reject_all(consumer, settings=None):
    """Join, and reject the records of one fetch."""
    configure_group(consumer, consumer.group, NO_BACKOFF | (settings or {}))
    taken = consumer.join().take()
    assert not consumer.acknowledge((min(taken), max(taken), REJECT))


def letters_in(wire, topic, count=1):
    wait_until(lambda: wire.end_offset(topic) >= count, what=f"{count} letters in {topic}")
    return records_in(wire.fetch(topic, limit=64 << 20))


def start_offset(wire, group, topic):
    topics = [offsets.DescribeShareGroupOffsetsRequestTopic(topic, [0])]
    groups = [offsets.DescribeShareGroupOffsetsRequestGroup(group, topics)]
    response = wire.call(offsets.DescribeShareGroupOffsetsRequest(groups), 0)
    return response.groups[0].topics[0].partitions[0].start_offset


def wait_until_held_up(broker, wire, group, topic, cause):
    """The record waits, and the log says why."""

    def is_logged():
        return any(group in line and cause in line for line in broker.output().splitlines())

    wait_until(is_logged, what=cause)
    assert start_offset(wire, group, topic) == 0
