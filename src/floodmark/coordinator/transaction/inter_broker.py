"""The two requests that brokers send each other about transactions.

Kafka's versions name a topic, which is not enough between brokers whose metadata is of different
ages, so these add tagged fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from floodmark.coordinator.runtime.records import PRIVATE_TAG
from floodmark.protocol.messages import add_partitions_to_txn, write_txn_markers
from floodmark.protocol.schema import wire


@dataclass(slots=True)
class AddPartitionsTopic(add_partitions_to_txn.AddPartitionsToTxnTopic):
    topic_id: bytes = wire("uuid", since=4, tag=PRIVATE_TAG)


@dataclass(slots=True)
class AddPartitionsTransaction(add_partitions_to_txn.AddPartitionsToTxnTransaction):
    topics: Sequence[AddPartitionsTopic] = wire([AddPartitionsTopic])
    #: The sender takes the answer to be from this epoch, so an earlier one must not give it.
    coordinator_epoch: int = wire("int32", since=4, tag=PRIVATE_TAG, default=-1)

    @property
    def is_from_leader(self) -> bool:
        return self.coordinator_epoch >= 0


@dataclass(slots=True)
class AddPartitionsRequest(add_partitions_to_txn.AddPartitionsToTxnRequest):
    transactions: Sequence[AddPartitionsTransaction] = wire([AddPartitionsTransaction], since=4)


@dataclass(slots=True)
class TxnMarkerTopic(write_txn_markers.WritableTxnMarkerTopic):
    topic_id: bytes = wire("uuid", tag=PRIVATE_TAG)


@dataclass(slots=True)
class TxnMarkerEntry(write_txn_markers.WritableTxnMarker):
    topics: Sequence[TxnMarkerTopic] = wire([TxnMarkerTopic])


@dataclass(slots=True)
class TxnMarkersRequest(write_txn_markers.WriteTxnMarkersRequest):
    markers: Sequence[TxnMarkerEntry] = wire([TxnMarkerEntry])
