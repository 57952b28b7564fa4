"""Times the gap in a partition's writes when its leader is killed.

Much of it is the client's own waiting. So a second writer, which never backs off, shows when the
cluster was ready.
"""

import random
import time
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from benchmarks.loads import SECONDS, WRITABLE, Load, Sample
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import produce
from floodmark.protocol.records import batches
from floodmark.testing.broker_set import ask
from tests.support import BrokerProcess
from tests.support.clients import TIMEOUT_S
from tests.support.clusters import Cluster, partitions_from

_SEND_INTERVAL_S = 0.01
# The range spans a heartbeat of either system, so that a kill falls anywhere between two.
_STEADY_S = (1.0, 3.0)
# After these, nothing was appended.
_NOT_YET = ErrorCode.NOT_LEADER_OR_FOLLOWER, ErrorCode.NOT_ENOUGH_REPLICAS


class Failover:
    """One producer that writes at a steady pace, with the client's default time-outs."""

    def __init__(self, cluster: Cluster, topic: str, load: Load) -> None:
        self._cluster = cluster
        self._topic = topic
        self._load = load
        self._payload = load.payloads()[0]
        config = {"bootstrap.servers": cluster.bootstrap, "log_level": 0}
        self._producer = Producer({**config, **load.producer_config()})
        self._acknowledged_at: dict[int, float] = {}
        self.sent = 0

    def measure(self, leader: BrokerProcess) -> Sample:
        """From the kill to the first acknowledgement of a record that was sent after it."""
        cluster = self._cluster
        self._send()
        self._flush()
        steady_until = time.perf_counter() + random.uniform(*_STEADY_S)
        while time.perf_counter() < steady_until:
            self._send()
        is_controller = cluster.controller() is leader
        if (
            cluster.leader(self._topic) is not leader
            or is_controller != self._load.kills_controller
        ):
            raise RuntimeError(f"the roles in {cluster.kind} moved before the kill")

        killed_at = time.perf_counter()
        leader.kill()
        first = self.sent
        writable_at = None
        while first not in self._acknowledged_at or writable_at is None:
            self._send()
            if time.perf_counter() > killed_at + TIMEOUT_S:
                raise TimeoutError(f"{cluster.kind} did not resume within {TIMEOUT_S} s")
            if writable_at is None and self._write_to_new_leader():
                writable_at = time.perf_counter()
        self._flush()
        resumed_at = self._acknowledged_at[first]
        return {SECONDS: resumed_at - killed_at, WRITABLE: writable_at - killed_at}

    def close(self) -> None:
        del self._producer

    def _write_to_new_leader(self) -> bool:
        """Returns whether there is one, and it acknowledged."""
        awake = {broker.node_id: broker for broker in self._cluster.awake}
        (partition,) = partitions_from(self._cluster.awake[0], self._topic)
        if partition.leader_id not in awake:
            return False
        batch = batches.build([batches.Record(None, self._payload, time.time_ns() // 1_000_000)])
        data = [produce.PartitionProduceData(0, batch)]
        topics = [produce.TopicProduceData(name=self._topic, partition_data=data)]
        request = produce.ProduceRequest(acks=-1, timeout_ms=20_000, topic_data=topics)
        (answer,) = ask(awake[partition.leader_id], request, 9).responses[0].partition_responses
        if answer.error_code in _NOT_YET:
            return False
        if answer.error_code:
            raise RuntimeError(f"the new leader refused a write with code {answer.error_code}")
        self.sent += 1
        return True

    def _send(self) -> None:
        self._producer.produce(
            self._topic, self._payload, on_delivery=partial(self._note, self.sent)
        )
        self.sent += 1
        next_send = time.perf_counter() + _SEND_INTERVAL_S
        while (left_s := next_send - time.perf_counter()) > 0:
            self._producer.poll(max(left_s, 0.001))

    def _note(self, number: int, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            raise KafkaException(error)
        self._acknowledged_at[number] = time.perf_counter()

    def _flush(self) -> None:
        if unanswered := self._producer.flush(TIMEOUT_S):
            raise TimeoutError(f"{unanswered} records got no answer")
