"""The refusals of a batch that say more than their error code."""

from collections.abc import Sequence

from floodmark.protocol.errors import ErrorCode, KafkaError

_RECORDS_NAMED_MAX = 1000


class ExpandsTooFar(KafkaError):
    """A batch that holds more than the broker will look at."""


class NotOneBatch(KafkaError):
    """Kafka finds this before it looks at the partition, and so tells nothing of the log."""


class BadRecords(KafkaError):
    def __init__(self, code: ErrorCode, message: str, indexes: Sequence[int]) -> None:
        super().__init__(code, message)
        #: Their places in the batch.
        self.indexes = list(indexes[:_RECORDS_NAMED_MAX])
