"""Load from librdkafka, which sends one partition in each produce request.

Records are handed over in arrays that are built once, so no Python runs for each.
"""

import ctypes
import itertools
import time
from contextlib import ExitStack, closing

from benchmarks import librdkafka
from benchmarks.loads import Load
from floodmark.testing.broker_process import Settings
from tests.support.clients import TIMEOUT_S

_CHUNK_RECORDS = 200

_Chunk = ctypes.Array[librdkafka.Message]


class Flood:
    """A load's producers, connected, with one record written to every partition.

    `sent` counts those first records too. A record that fails raises.
    """

    def __init__(self, bootstrap: str, topic: str, load: Load, security: Settings) -> None:
        self._load = load
        self._errors: set[int] = set()
        self._report = librdkafka.DeliveryReport(
            lambda _, record, __: self._errors.add(record.contents.error)
        )
        config = {
            "bootstrap.servers": bootstrap,
            "queue.buffering.max.messages": 0,
            "socket.nagle.disable": True,
            "delivery.report.only.error": True,
            **load.producer_config(),
            **security,
        }
        # librdkafka does not copy the values, so they must live as long as the producers.
        self._values = values = load.payloads()
        self._chunks = [
            self._chunk(range(first, first + _CHUNK_RECORDS))
            for first in range(0, len(values), _CHUNK_RECORDS)
        ]
        self._producers: list[librdkafka.Client] = []
        self.sent = 0
        with ExitStack() as cleanup:
            for _ in range(load.producers):
                producer = librdkafka.Client(librdkafka.PRODUCER, config, topic, self._report)
                self._producers.append(cleanup.enter_context(closing(producer)))
                self._send(producer, self._chunk(range(load.partitions)))
            self._flush()
            self._cleanup = cleanup.pop_all()

    def run(self, seconds: float, records_max: int) -> int:
        """Send as fast as the broker acknowledges. Returns the count once all are acknowledged."""
        room = self._load.buffer_bytes // self._load.record_bytes - _CHUNK_RECORDS
        chunks = itertools.cycle(self._chunks)
        first = self.sent
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline and self.sent - first < records_max:
            sent_before = self.sent
            for producer in self._producers:
                if librdkafka.outq_len(producer.handle) <= room:
                    self._send(producer, next(chunks))
            if self.sent == sent_before:
                time.sleep(0.001)
        self._flush()
        return self.sent - first

    def close(self) -> None:
        self._cleanup.close()

    def _chunk(self, numbers: range) -> _Chunk:
        chunk = (librdkafka.Message * len(numbers))()
        for record, number in zip(chunk, numbers, strict=True):
            record.partition = number % self._load.partitions
            record.value = self._values[number % len(self._values)]
            record.value_bytes = self._load.record_bytes
        return chunk

    def _send(self, producer: librdkafka.Client, chunk: _Chunk) -> None:
        routing = librdkafka.PARTITION_UA, librdkafka.MSG_F_PARTITION
        if librdkafka.produce_batch(producer.topic, *routing, chunk, len(chunk)) < len(chunk):
            librdkafka.check(next(record.error for record in chunk if record.error))
        self.sent += len(chunk)

    def _flush(self) -> None:
        deadline = time.perf_counter() + TIMEOUT_S
        for producer in self._producers:
            while unanswered := librdkafka.outq_len(producer.handle):
                if time.perf_counter() > deadline:
                    raise TimeoutError(f"{unanswered} records got no answer")
                librdkafka.poll(producer.handle, 1)
        for code in self._errors:
            librdkafka.check(code)
