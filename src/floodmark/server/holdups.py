"""Gives the batches that were in flight behind a refused one the same refusal.

They are out of order only because of it. Told so, librdkafka takes a new epoch, and then sends
batches again whose outcome it does not know yet, on any partition, which writes them twice.
"""

from collections.abc import Hashable

from floodmark.protocol.batches import BatchHeader
from floodmark.protocol.errors import ErrorCode
from floodmark.storage.producers import BATCHES_KEPT

_HOLDUPS_MAX = 10_000
_PASSING = (
    ErrorCode.NOT_ENOUGH_REPLICAS,
    ErrorCode.NOT_LEADER_OR_FOLLOWER,
    ErrorCode.KAFKA_STORAGE_ERROR,
    ErrorCode.UNKNOWN_TOPIC_OR_PARTITION,
    ErrorCode.UNKNOWN_TOPIC_ID,
)


class Holdups:
    def __init__(self) -> None:
        #: The refused sequence, its error, and how many batches can still be behind it.
        self._refused: dict[Hashable, tuple[int, ErrorCode, int]] = {}

    def error_for(self, place: Hashable, header: BatchHeader, code: ErrorCode) -> ErrorCode:
        """What to answer instead of `code`. `place` is the connection and the partition."""
        key, sequence = (place, header.producer_id, header.producer_epoch), header.base_sequence
        first, earlier, left = self._refused.pop(key, (sequence, code, 0))
        if code in _PASSING:
            if len(self._refused) >= _HOLDUPS_MAX:
                del self._refused[next(iter(self._refused))]
            self._refused[key] = min(first, sequence), code, BATCHES_KEPT - 1
        elif code == ErrorCode.OUT_OF_ORDER_SEQUENCE_NUMBER and left and sequence > first:
            self._refused[key] = first, earlier, left - 1
            return earlier
        return code
