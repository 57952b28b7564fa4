"""The C library inside confluent-kafka, called directly.

The Python binding costs more for each record than a broker does, and on a shared machine that would
hide the difference between brokers. Functions have their names in rdkafka.h, less `rd_kafka_`.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from confluent_kafka import KafkaError, KafkaException, cimpl

from floodmark.testing.broker_process import Settings, as_texts
from tests.support.clients import TIMEOUT_S

PRODUCER, CONSUMER = 0, 1
PARTITION_UA = -1
MSG_F_PARTITION = 0x8


class Message(ctypes.Structure):
    _fields_ = (
        ("error", c_int),
        ("topic", c_void_p),
        ("partition", c_int32),
        ("value", c_char_p),
        ("value_bytes", c_size_t),
        ("key", c_char_p),
        ("key_bytes", c_size_t),
        ("offset", c_int64),
        ("private", c_void_p),
    )


class TopicPartition(ctypes.Structure):
    """Only its first fields, since the library allocates it."""

    _fields_ = (("topic", c_char_p), ("partition", c_int32), ("offset", c_int64))


DeliveryReport = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Message), c_void_p)
# Symbols are looked up in the libraries that the extension module loaded, too.
_LIBRARY = ctypes.CDLL(cimpl.__file__)


def _function(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(result, *arguments)((f"rd_kafka_{name}", _LIBRARY))


_conf_new = _function("conf_new", c_void_p)
_conf_set = _function("conf_set", c_int, c_void_p, c_char_p, c_char_p, c_char_p, c_size_t)
_conf_set_dr_msg_cb = _function("conf_set_dr_msg_cb", None, c_void_p, DeliveryReport)
_new = _function("new", c_void_p, c_int, c_void_p, c_char_p, c_size_t)
_topic_new = _function("topic_new", c_void_p, c_void_p, c_char_p, c_void_p)
_metadata = _function("metadata", c_int, c_void_p, c_int, c_void_p, POINTER(c_void_p), c_int)
_metadata_destroy = _function("metadata_destroy", None, c_void_p)
_topic_destroy = _function("topic_destroy", None, c_void_p)
_destroy = _function("destroy", None, c_void_p)

produce_batch = _function("produce_batch", c_int, c_void_p, c_int32, c_int, c_void_p, c_int)
outq_len = _function("outq_len", c_int, c_void_p)
poll = _function("poll", c_int, c_void_p, c_int)

topic_partition_list_new = _function("topic_partition_list_new", POINTER(c_int), c_int)
topic_partition_list_add = _function(
    "topic_partition_list_add", POINTER(TopicPartition), c_void_p, c_char_p, c_int32
)
topic_partition_list_destroy = _function("topic_partition_list_destroy", None, c_void_p)
assign = _function("assign", c_int, c_void_p, c_void_p)
assignment = _function("assignment", c_int, c_void_p, POINTER(POINTER(c_int)))
subscribe = _function("subscribe", c_int, c_void_p, c_void_p)
position = _function("position", c_int, c_void_p, c_void_p)
queue_get_consumer = _function("queue_get_consumer", c_void_p, c_void_p)
queue_destroy = _function("queue_destroy", None, c_void_p)
consume_callback_queue = _function(
    "consume_callback_queue", c_int, c_void_p, c_int, c_void_p, c_void_p
)
message_errstr = _function("message_errstr", c_char_p, c_void_p)


def check(code: int) -> None:
    if code:
        raise KafkaException(KafkaError(code))


class Client:
    """A producer or a consumer that is connected, and knows one topic's leaders."""

    def __init__(self, kind: int, config: Settings, topic: str, report: object = None) -> None:
        conf, reason = _conf_new(), ctypes.create_string_buffer(512)
        for name, text in as_texts({"log_level": 4, **config}).items():
            if _conf_set(conf, name.encode(), text.encode(), reason, len(reason)):
                raise ValueError(reason.value.decode())
        if report:
            _conf_set_dr_msg_cb(conf, report)
        self.handle = _new(kind, conf, reason, len(reason))
        if not self.handle:
            raise ValueError(reason.value.decode())
        self.topic, metadata = _topic_new(self.handle, topic.encode(), None), c_void_p()
        if code := _metadata(self.handle, False, self.topic, metadata, TIMEOUT_S * 1000):
            self.close()
            check(code)
        _metadata_destroy(metadata)

    def close(self) -> None:
        _topic_destroy(self.topic)
        _destroy(self.handle)
