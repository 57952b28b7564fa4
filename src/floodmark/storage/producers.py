"""What a partition remembers of its idempotent producers, so that a retry is written once."""

import struct
from typing import NamedTuple

from floodmark.protocol.batches import BatchHeader
from floodmark.protocol.errors import ErrorCode, KafkaError

#: Clients keep at most this many requests in flight.
BATCHES_KEPT = 5
#: Beyond this, the producer that has been silent for longest is forgotten.
PRODUCERS_MAX = 100_000

_SEQUENCE_MASK = 2**31 - 1
_PRODUCER = struct.Struct(">qhqB")
_BATCH = struct.Struct(">iiqq")


class WrittenBatch(NamedTuple):
    base_sequence: int
    last_offset_delta: int
    base_offset: int
    max_timestamp: int


class _Producer:
    __slots__ = ("batches", "epoch", "seen_ms")

    def __init__(self, epoch: int, seen_ms: int) -> None:
        self.epoch = epoch
        #: By the broker's clock, since clients may send any timestamp, or none.
        self.seen_ms = seen_ms
        #: The fields of `WrittenBatch`, oldest first.
        self.batches: list[tuple[int, int, int, int]] = []


class ProducerStates:
    __slots__ = ("_producers",)

    def __init__(self) -> None:
        #: Least recently seen first.
        self._producers: dict[int, _Producer] = {}

    def __len__(self) -> int:
        return len(self._producers)

    def check(self, header: BatchHeader, *, ever_written: bool) -> WrittenBatch | None:
        """Return the original if this batch is a retry, and raise if it is out of turn."""
        sequence = header.base_sequence
        producer = self._producers.get(header.producer_id)
        if producer is None:
            # Its state may have expired (KIP-360), but not if nothing was ever written here.
            # Then an earlier batch was refused, and this one must not overtake it.
            expected = sequence if ever_written else 0
        elif header.producer_epoch == producer.epoch:
            last_sequence, last_delta, _, _ = producer.batches[-1]
            expected = (last_sequence + last_delta + 1) & _SEQUENCE_MASK
            if sequence != expected:
                for written in producer.batches:
                    if written[:2] == (sequence, header.last_offset_delta):
                        return WrittenBatch(*written)
        elif header.producer_epoch > producer.epoch:
            expected = 0
        else:
            reason = f"Producer {header.producer_id} has moved on to epoch {producer.epoch}."
            raise KafkaError(ErrorCode.INVALID_PRODUCER_EPOCH, reason)
        if sequence != expected:
            reason = f"Producer {header.producer_id} sent sequence {sequence}, not {expected}."
            raise KafkaError(ErrorCode.OUT_OF_ORDER_SEQUENCE_NUMBER, reason)
        return None

    def record(self, header: BatchHeader, now_ms: int) -> None:
        producers = self._producers
        producer = producers.pop(header.producer_id, None)
        if producer is None or producer.epoch != header.producer_epoch:
            producer = _Producer(header.producer_epoch, now_ms)
            if len(producers) >= PRODUCERS_MAX:
                del producers[next(iter(producers))]
        producers[header.producer_id] = producer
        producer.seen_ms = now_ms
        written = producer.batches
        written.append(
            (
                header.base_sequence,
                header.last_offset_delta,
                header.base_offset,
                header.max_timestamp,
            )
        )
        if len(written) > BATCHES_KEPT:
            del written[0]

    def expire(self, seen_before_ms: int) -> None:
        for producer_id, producer in list(self._producers.items()):
            if producer.seen_ms < seen_before_ms:
                del self._producers[producer_id]

    def encode(self) -> bytes:
        parts = []
        for producer_id, producer in self._producers.items():
            count = len(producer.batches)
            parts.append(_PRODUCER.pack(producer_id, producer.epoch, producer.seen_ms, count))
            parts += (_BATCH.pack(*written) for written in producer.batches)
        return b"".join(parts)

    @classmethod
    def decode(cls, data: bytes) -> "ProducerStates":
        states = cls()
        position = 0
        while position < len(data):
            producer_id, epoch, seen_ms, count = _PRODUCER.unpack_from(data, position)
            start = position + _PRODUCER.size
            position = start + count * _BATCH.size
            producer = states._producers[producer_id] = _Producer(epoch, seen_ms)
            producer.batches = list(_BATCH.iter_unpack(data[start:position]))
        return states
