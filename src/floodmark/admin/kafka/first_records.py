"""Looks at the first record from an offset on, in each of some partitions."""

import time
from contextlib import closing

from confluent_kafka import Consumer, KafkaError, TopicPartition

from floodmark.admin.kafka.connection import Connection
from floodmark.admin.offsets import Offsets, Partition

_TIMEOUT_S = 5
_TUNING = {"fetch.wait.max.ms": 10, "queued.max.messages.kbytes": 4096}
_FIXED_SETTINGS = {
    # The client wants a name even when it joins no group.
    "group.id": "floodmark-audit",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
}


def first_timestamps(
    connection: Connection, offsets: Offsets, *, read_committed: bool = True
) -> dict[Partition, int | None]:
    """None where there is no record. A partition that could not be read is left out.

    A record of an open transaction counts, or those that it holds back would seem not to be there.
    """
    if not offsets:
        return {}
    isolation = {"isolation.level": "read_committed" if read_committed else "read_uncommitted"}
    found: dict[Partition, int | None] = {}
    held_back: dict[Partition, int] = {}
    waiting, deadline = set(offsets), time.monotonic() + _TIMEOUT_S
    with closing(connection.client(Consumer, _TUNING, _FIXED_SETTINGS | isolation)) as consumer:
        consumer.assign([TopicPartition(*at, offset) for at, offset in offsets.items()])
        while waiting and time.monotonic() < deadline:
            message = consumer.poll(0.1)
            if message is None:
                continue
            partition = (message.topic() or "", message.partition() or 0)
            if partition in waiting:
                waiting.remove(partition)
                consumer.pause([TopicPartition(*partition)])
                if (error := message.error()) is None:
                    found[partition] = message.timestamp()[1]
                elif error.code() == KafkaError._PARTITION_EOF:
                    stopped_at = message.offset() or 0
                    _, end = consumer.get_watermark_offsets(TopicPartition(*partition), cached=True)
                    if read_committed and stopped_at < end:
                        held_back[partition] = stopped_at
                    else:
                        found[partition] = None
    return found | first_timestamps(connection, held_back, read_committed=False)
