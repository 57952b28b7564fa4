"""A run's names, payloads and librdkafka clients. The user's settings go over its defaults."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaException, Producer, ShareConsumer
from confluent_kafka.admin import AdminClient

from floodmark.client.config import uses_consumer_protocol
from floodmark.client.producer.outcomes import error_text
from floodmark.verify.history import FOREIGN, MESSAGES_MAX, PRODUCERS_MAX, identity
from floodmark.verify.plan import BadPlan, Plan

#: The key and value of the record at which the final read of a partition stops.
END = b"end"

_KEY = re.compile(rb"(\d{1,2})-(\d{1,8})")

T = TypeVar("T")

SOCKET_TIMEOUT_MS = 10_000
# Quick to notice a change, so that an outage is the cluster's and not the client's.
_COMMON = {
    "client.id": "floodmark-verify",
    "reconnect.backoff.max.ms": 500,
    "retry.backoff.max.ms": 500,
    "topic.metadata.refresh.interval.ms": 2000,
    "socket.connection.setup.timeout.ms": 5000,
}
# Sends never time out. When one does, librdkafka takes a new epoch and sends those behind it
# again under new sequence numbers, which makes duplicates that no broker can recognise.
_PRODUCER = {"acks": "all", "message.timeout.ms": 0, "socket.timeout.ms": SOCKET_TIMEOUT_MS}
# librdkafka fits the other time-outs to this one.
_TRANSACTIONAL = {"transaction.timeout.ms": 20_000}
_CONSUMER = {
    "enable.auto.commit": False,
    "auto.offset.reset": "earliest",
    "isolation.level": "read_committed",
    "check.crcs": True,
    "socket.timeout.ms": SOCKET_TIMEOUT_MS,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 20,
    "queued.max.messages.kbytes": 16 * 1024,
}
_SHARE_CONSUMER = {
    "check.crcs": True,
    "socket.timeout.ms": SOCKET_TIMEOUT_MS,
    "fetch.wait.max.ms": 250,
    "max.poll.records": 100,
}
# Under the consumer protocol the brokers set the session.
_CLASSIC = {"group.protocol": "classic", "session.timeout.ms": 10_000}
# Without idempotence, no loss in the cluster is fatal to it. Its duplicates do no harm.
_END_WRITER = {
    "acks": "all",
    "enable.idempotence": False,
    "enable.gapless.guarantee": False,
    "message.timeout.ms": 5000,
    "linger.ms": 0,
}
_RESERVED = {
    "group.id": "the run has a group of its own, which --name-prefix names",
    "transactional.id": "--transactions gives each producer its own, which --name-prefix names",
    "enable.auto.commit": "the run must know each commit that it makes",
    "share.acknowledgement.mode": "the run must know each acknowledgement that it makes",
    "delivery.report.only.error": "the run must hear of each acknowledgement",
}


class Payloads:
    """A message's bytes follow from its name alone, so a read can check every one of them."""

    def __init__(self, topic: str, size: int) -> None:
        self._topic = topic.encode()
        self._size = size

    def key(self, producer: int, sequence: int) -> bytes:
        """Unique in its partition, so that compaction removes nothing."""
        return b"%d-%d" % (producer, sequence)

    def value(self, partition: int, key: bytes) -> bytes:
        digest = hashlib.shake_128(b"%s %d %s" % (self._topic, partition, key))
        return digest.hexdigest((self._size + 1) // 2)[: self._size].encode()

    def identify(self, partition: int, key: bytes | None, value: bytes | None) -> int:
        match = _KEY.fullmatch(key or b"")
        if match is None or value != self.value(partition, match[0]):
            return FOREIGN
        producer, sequence = int(match[1]), int(match[2])
        if producer >= PRODUCERS_MAX or sequence > 2 * MESSAGES_MAX:
            return FOREIGN
        return identity(producer, sequence)


class Clients:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        #: Of the topic, and of the group.
        self.name = f"{plan.prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        self.payloads = Payloads(self.name, plan.message_bytes)
        self.settings = plan.client_settings
        for name, reason in _RESERVED.items():
            if name in self.settings:
                raise BadPlan(f"Cannot use -X {name}: {reason}.")
        self.idempotence_dropped = False

    def admin(self) -> AdminClient:
        return self._make(AdminClient, {})

    def producer(self, number: int) -> Producer:
        if self.plan.transactions:
            own = {"transactional.id": f"{self.name}-{number}"}
            return self._make(Producer, _TRANSACTIONAL, own)
        try:
            return self._make(Producer, {**_PRODUCER, "enable.idempotence": True})
        except BadPlan:
            # As in Java's client, the default gives way to a setting such as acks=1.
            producer = self._make(Producer, _PRODUCER)
            self.idempotence_dropped = True
            return producer

    def end_writer(self) -> Producer:
        return self._make(Producer, {}, _END_WRITER)

    def consumer(self, own: Mapping[str, Any]) -> Consumer:
        defaults = _CONSUMER if uses_consumer_protocol(self.settings) else _CONSUMER | _CLASSIC
        return self._make(Consumer, defaults, {"group.id": self.name, **own})

    def share_consumer(self) -> ShareConsumer:
        own = {"group.id": self.name, "share.acknowledgement.mode": "explicit"}
        return self._make(ShareConsumer, _SHARE_CONSUMER, own)

    def _make(
        self,
        kind: Callable[[dict[str, Any]], T],
        defaults: Mapping[str, Any],
        own: Mapping[str, Any] | None = None,
    ) -> T:
        config = {"bootstrap.servers": self.plan.bootstrap, **_COMMON}
        if kind is not ShareConsumer:  # It creates none, and refuses the setting.
            config["allow.auto.create.topics"] = False
        if "debug" not in self.settings:
            config["log_level"] = 0
        try:
            return kind({**config, **defaults, **self.settings, **(own or {})})
        except KafkaException as error:
            raise BadPlan(f"Cannot use the -X settings: {error_text(error.args[0])}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise BadPlan(f"Cannot use the -X settings: {error}.") from None
