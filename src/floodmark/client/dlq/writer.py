"""Writes dead letters and replays: records that were read, with exactly the headers given.

A topic's limit applies after compression, and a consumer is not told how a record was compressed.
So a record that is refused as too large is tried alone, and then with each codec.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException

from floodmark.client.config import Bootstrap, Config, producer_config
from floodmark.client.dlq.topics import REQUEST_BYTES_MAX
from floodmark.client.errors import ClientError, DeliveryFailed
from floodmark.client.producer import Producer, Receipt
from floodmark.client.records.outgoing import Outgoing
from floodmark.provenance.origins import Headers

#: Above this, a record is compressed at the first try.
_SMALL_BYTES = 1_000_000
_AS_CONFIGURED = "as configured"
#: Every client reads gzip, so zstd is only for what gzip does not make small enough.
_CODECS: dict[str, Config] = {
    _AS_CONFIGURED: {},
    "gzip": {"compression.type": "gzip", "compression.level": -1},
    "zstd": {"compression.type": "zstd", "compression.level": 12},
}
_SETTINGS = {
    "message.max.bytes": 1_000_000_000,  # The topic's own limit decides.
    "allow.auto.create.topics": False,
}


class ProducerRecord(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers
    #: None to go by the key.
    partition: int | None = None
    #: None for the present time.
    timestamp: int | None = None

    def parts(self) -> list[bytes]:
        headers = [name.encode() + (value or b"") for name, value in self.headers]
        return [self.key or b"", self.value or b"", *headers]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts()))


def failed_with(error: ClientError | None, *codes: int) -> bool:
    cause = None if error is None else error.__cause__
    return isinstance(cause, KafkaException) and cause.args[0].code() in codes


def is_too_large(error: ClientError | None) -> bool:
    return failed_with(error, KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


class RecordWriter:
    """One thread writes, and any may close."""

    def __init__(self, bootstrap: Bootstrap, config: Config, timeout_s: int) -> None:
        self._bootstrap = bootstrap
        defaults = {"message.timeout.ms": timeout_s * 1000, "linger.ms": 1}
        self._settings = defaults | producer_config(bootstrap, config) | _SETTINGS
        self._producers = {_AS_CONFIGURED: Producer(bootstrap, config=self._settings)}
        self._lock = threading.Lock()
        self._closed = False

    def write(self, records: Sequence[ProducerRecord]) -> list[ClientError | None]:
        """Waits for each record's outcome: None once it is stored. Their order is not kept."""
        sent = [
            self._send(record, _AS_CONFIGURED) if record.size <= _SMALL_BYTES else None
            for record in records
        ]
        outcomes = [each.exception() if isinstance(each, Receipt) else each for each in sent]
        for index, record in enumerate(records):
            if sent[index] is None or is_too_large(outcomes[index]):
                outcomes[index] = self._write_alone(record)
        if any(outcomes):
            self._disconnect()  # A new producer has no fatal error, and no memory of a topic.
        return outcomes

    def close(self) -> None:
        """Gives up on what is unanswered."""
        self._closed = True
        self._disconnect()

    def _write_alone(self, record: ProducerRecord) -> ClientError | None:
        codecs = list(_CODECS)
        if record.size > _SMALL_BYTES:
            codecs.append(codecs.pop(0))
        if record.size > REQUEST_BYTES_MAX:  # A broker would hang up, and give no reason.
            codecs.pop()
        for codec in codecs:
            sent = self._send(record, codec)
            error = sent.exception() if isinstance(sent, Receipt) else sent
            if not is_too_large(error):
                break
        return error

    def _send(self, record: ProducerRecord, codec: str) -> Receipt | ClientError:
        message = Outgoing(**record._asdict(), id="", size=record.size)
        try:
            with self._lock:
                if self._closed:
                    return DeliveryFailed("The producer is closed.")
                if codec not in self._producers:
                    config = self._settings | dict(_CODECS[codec])
                    self._producers[codec] = Producer(self._bootstrap, config=config)
                producer = self._producers[codec]
            return producer._send(message)
        except ClientError as error:
            return error

    def _disconnect(self) -> None:
        with self._lock:
            producers, self._producers = self._producers, {}
        for producer in producers.values():
            with suppress(ClientError):  # `write` reports each failure.
                producer.close(timeout=0)
