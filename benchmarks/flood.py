"""Load from librdkafka, which sends one partition in each produce request.

It calls the C library inside confluent-kafka directly, with arrays of records that are built once.
A call from Python for each record would cost more than a broker spends on it.
"""

import ctypes
import itertools
import time
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_size_t, c_void_p

from confluent_kafka import KafkaError, KafkaException, cimpl

from benchmarks.loads import Load
from floodmark.testing.broker_process import Settings, as_texts
from tests.support.clients import TIMEOUT_S

_CHUNK_RECORDS = 200
_PRODUCER, _NO_PARTITION, _RECORD_NAMES_PARTITION = 0, -1, 0x8


class _Record(ctypes.Structure):
    """`rd_kafka_message_t`."""

    _fields_ = (
        ("error", c_int),
        ("topic", c_void_p),
        ("partition", c_int32),
        ("value", c_char_p),
        ("value_bytes", c_size_t),
        ("key", c_char_p),
        ("key_bytes", c_size_t),
        ("offset", ctypes.c_int64),
        ("private", c_void_p),
    )


_Report = ctypes.CFUNCTYPE(None, c_void_p, POINTER(_Record), c_void_p)
# Symbols are looked up in the libraries that the extension module loaded, too.
_LIBRARY = ctypes.CDLL(cimpl.__file__)


def _function(name: str, result: type | None, *arguments: type) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(result, *arguments)((f"rd_kafka_{name}", _LIBRARY))


_conf_new = _function("conf_new", c_void_p)
_conf_set = _function("conf_set", c_int, c_void_p, c_char_p, c_char_p, c_char_p, c_size_t)
_conf_set_report = _function("conf_set_dr_msg_cb", None, c_void_p, _Report)
_new = _function("new", c_void_p, c_int, c_void_p, c_char_p, c_size_t)
_topic_new = _function("topic_new", c_void_p, c_void_p, c_char_p, c_void_p)
_metadata = _function("metadata", c_int, c_void_p, c_int, c_void_p, POINTER(c_void_p), c_int)
_metadata_destroy = _function("metadata_destroy", None, c_void_p)
_produce_batch = _function("produce_batch", c_int, c_void_p, c_int32, c_int, c_void_p, c_int)
_unanswered = _function("outq_len", c_int, c_void_p)
_poll = _function("poll", c_int, c_void_p, c_int)
_topic_destroy = _function("topic_destroy", None, c_void_p)
_destroy = _function("destroy", None, c_void_p)

_Chunk = ctypes.Array[_Record]


class Flood:
    """A load's producers, connected, with one record written to every partition.

    `sent` counts those first records too. A record that fails raises.
    """

    def __init__(self, bootstrap: str, topic: str, load: Load, security: Settings) -> None:
        self._load = load
        self._errors: set[int] = set()
        self._report = _Report(lambda _, record, __: self._errors.add(record.contents.error))
        config = {
            "bootstrap.servers": bootstrap,
            "queue.buffering.max.messages": 0,
            "socket.nagle.disable": True,
            "delivery.report.only.error": True,
            "log_level": 4,
            **load.producer_config(),
            **security,
        }
        # librdkafka does not copy the values, so they must live as long as the producers.
        self._values = values = load.payloads()
        self._chunks = [
            self._chunk(range(first, first + _CHUNK_RECORDS))
            for first in range(0, len(values), _CHUNK_RECORDS)
        ]
        self._producers = [self._connect(config, topic) for _ in range(load.producers)]
        self.sent = 0
        for _, handle in self._producers:
            self._send(handle, self._chunk(range(load.partitions)))
        self._flush()

    def run(self, seconds: float, records_max: int) -> int:
        """Send as fast as the broker acknowledges. Returns the count once all are acknowledged."""
        room = self._load.buffer_bytes // self._load.record_bytes - _CHUNK_RECORDS
        chunks = itertools.cycle(self._chunks)
        first = self.sent
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline and self.sent - first < records_max:
            sent_before = self.sent
            for producer, handle in self._producers:
                if _unanswered(producer) <= room:
                    self._send(handle, next(chunks))
            if self.sent == sent_before:
                time.sleep(0.001)
        self._flush()
        return self.sent - first

    def close(self) -> None:
        while self._producers:
            producer, handle = self._producers.pop()
            _topic_destroy(handle)
            _destroy(producer)

    def _chunk(self, numbers: range) -> _Chunk:
        chunk = (_Record * len(numbers))()
        for record, number in zip(chunk, numbers, strict=True):
            record.partition = number % self._load.partitions
            record.value = self._values[number % len(self._values)]
            record.value_bytes = self._load.record_bytes
        return chunk

    def _connect(self, config: Settings, topic: str) -> tuple[int, int]:
        """Returns a producer, and its handle of the topic."""
        conf, reason = _conf_new(), ctypes.create_string_buffer(512)
        for name, text in as_texts(config).items():
            if _conf_set(conf, name.encode(), text.encode(), reason, len(reason)):
                raise ValueError(reason.value.decode())
        _conf_set_report(conf, self._report)
        if not (producer := _new(_PRODUCER, conf, reason, len(reason))):
            raise ValueError(reason.value.decode())
        handle, metadata = _topic_new(producer, topic.encode(), None), c_void_p()
        if code := _metadata(producer, False, handle, ctypes.byref(metadata), TIMEOUT_S * 1000):
            raise KafkaException(KafkaError(code))
        _metadata_destroy(metadata)
        return producer, handle

    def _send(self, handle: int, chunk: _Chunk) -> None:
        count = len(chunk)
        if _produce_batch(handle, _NO_PARTITION, _RECORD_NAMES_PARTITION, chunk, count) < count:
            raise KafkaException(KafkaError(next(each.error for each in chunk if each.error)))
        self.sent += count

    def _flush(self) -> None:
        """`rd_kafka_flush` would sleep out its time-out, since no report of success wakes it."""
        deadline = time.perf_counter() + TIMEOUT_S
        for producer, _ in self._producers:
            while unanswered := _unanswered(producer):
                if time.perf_counter() > deadline:
                    raise TimeoutError(f"{unanswered} records got no answer")
                _poll(producer, 1)
        if self._errors:
            raise KafkaException(KafkaError(self._errors.pop()))
