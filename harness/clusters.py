"""Several brokers as child processes: Floodmark on etcd, or Apache Kafka on its own quorum.

Both give new topics a replica on every broker, and need two of them in sync for a write.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

from confluent_kafka.cimpl import NewTopic

from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataResponse,
    MetadataResponsePartition,
)
from harness.broker_process import BrokerProcess, Settings
from harness.clients import TIMEOUT_S, admin_client, end_offsets
from harness.etcd_process import EtcdProcess
from harness.floodmark_process import FloodmarkProcess
from harness.java import QUICK_START_FLAGS
from harness.kafka_process import KafkaProcess
from harness.waiting import wait_until
from harness.wire import Connection
from harness.zookeeper_process import ZooKeeperProcess

NODE_IDS = (1, 2, 3)


def metadata_from(broker: BrokerProcess) -> MetadataResponse:
    """The whole cluster, as one broker sees it."""
    with Connection(broker.bootstrap) as connection:
        response: MetadataResponse = connection.call(MetadataRequest(topics=None), 12)
    return response


def partitions_from(broker: BrokerProcess, topic: str) -> list[MetadataResponsePartition]:
    """A topic's partitions in order, as one broker sees them."""
    topics = [each for each in metadata_from(broker).topics if each.name == topic]
    return sorted((p for each in topics for p in each.partitions), key=lambda p: p.partition_index)


class Cluster(ABC):
    """Questions about roles go to a broker that is neither stopped nor paused."""

    kind: ClassVar[str]

    def __init__(self, brokers: Sequence[BrokerProcess]) -> None:
        self.brokers = list(brokers)

    @abstractmethod
    def _controller_id(self) -> int:
        """The node that elects leaders, or -1."""

    @property
    def bootstrap(self) -> str:
        return ",".join(broker.bootstrap for broker in self.brokers)

    @property
    def awake(self) -> list[BrokerProcess]:
        return [broker for broker in self.brokers if broker.running and not broker.paused]

    @property
    def pids(self) -> list[int]:
        """Every process that the cluster needs."""
        return [broker.pid for broker in self.brokers]

    def others(self, broker: BrokerProcess) -> list[BrokerProcess]:
        return [other for other in self.brokers if other is not broker]

    def output(self, characters_each: int = 6000) -> str:
        return "\n".join(
            f"Node {broker.node_id}:\n{broker.output()[-characters_each:]}"
            for broker in self.brokers
        )

    def start(self) -> Self:
        """Start the brokers that are not running, side by side, and wait until all are in sync."""
        stopped = [broker for broker in self.brokers if not broker.running]
        try:
            for broker in stopped:
                broker.launch()
            for broker in stopped:
                broker.wait_until_ready()
            self.wait_until_in_sync()
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self) -> None:
        for broker in self.brokers:
            broker.kill()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def create_topic_led_by(
        self, leader: BrokerProcess, topic: str, settings: Settings | None = None
    ) -> None:
        """Create a topic of one partition, with a replica on every broker."""
        replicas = [broker.node_id for broker in (leader, *self.others(leader))]
        config = {name: str(value) for name, value in (settings or {}).items()}
        admin = admin_client(self.bootstrap)
        wanted = NewTopic(topic, 1, replica_assignment=[replicas], config=config)
        admin.create_topics([wanted])[topic].result(TIMEOUT_S)
        end_offsets(self.bootstrap, topic)

    def controller(self) -> BrokerProcess:
        return wait_until(
            lambda: self._awake_node(self._controller_id()), TIMEOUT_S, "a controller"
        )

    def leader(self, topic: str, partition: int = 0) -> BrokerProcess:
        def ask() -> BrokerProcess | None:
            partitions = partitions_from(self.awake[0], topic)
            return self._awake_node(partitions[partition].leader_id) if partitions else None

        return wait_until(ask, TIMEOUT_S, f"a leader of {topic}-{partition}", interval=0.05)

    def coordinator(self, key: str, *, of_transactions: bool = False) -> BrokerProcess:
        request = FindCoordinatorRequest(key=key, key_type=int(of_transactions))

        def ask() -> BrokerProcess | None:
            with Connection(self.awake[0].bootstrap) as connection:
                found = connection.call(request, 3)
            return None if found.error_code else self._awake_node(found.node_id)

        return wait_until(ask, TIMEOUT_S, f"a coordinator of {key}", interval=0.05)

    def wait_until_in_sync(self) -> None:
        """Wait until every broker lists all the brokers, and every replica in its ISR."""

        def is_whole(seen: MetadataResponse) -> bool:
            return len(seen.brokers) == len(self.brokers) and all(
                partition.leader_id >= 0
                and len(partition.isr_nodes) == len(partition.replica_nodes)
                for topic in seen.topics
                for partition in topic.partitions
            )

        wait_until(
            lambda: all(is_whole(metadata_from(broker)) for broker in self.brokers),
            TIMEOUT_S,
            "all replicas to be in sync",
            interval=0.05,
        )

    def _awake_node(self, node_id: int) -> BrokerProcess | None:
        return next((broker for broker in self.awake if broker.node_id == node_id), None)


class FloodmarkCluster(Cluster):
    """Three brokers, and an etcd or a ZooKeeper of one member."""

    kind = "floodmark"

    def __init__(
        self,
        directory: Path,
        settings: Settings | None = None,
        *,
        http: bool = False,
        store: type[EtcdProcess | ZooKeeperProcess] = EtcdProcess,
    ) -> None:
        self.store = store(directory / "store")
        settings = {"metadata.store": self.store.url, **(settings or {})}
        super().__init__(
            [
                FloodmarkProcess(directory / f"node-{n}", settings, node_id=n, http=http)
                for n in NODE_IDS
            ]
        )

    @property
    def pids(self) -> list[int]:
        return [*super().pids, self.store.pid]

    def start(self) -> Self:
        if not self.store.running:
            self.store.start()
        return super().start()

    def kill(self) -> None:
        super().kill()
        self.store.kill()

    def _controller_id(self) -> int:
        # While there is no controller, each broker names itself.
        named = {metadata_from(broker).controller_id for broker in self.awake}
        return named.pop() if len(named) == 1 else -1


class KafkaCluster(Cluster):
    """Three nodes, each both a broker and a voter in the controller quorum."""

    kind = "kafka"

    def __init__(
        self,
        directory: Path,
        settings: Settings | None = None,
        *,
        jvm_flags: Sequence[str] = QUICK_START_FLAGS,
    ) -> None:
        nodes = [
            KafkaProcess(directory / f"node-{n}", node_id=n, jvm_flags=jvm_flags) for n in NODE_IDS
        ]
        voters = ",".join(f"{node.node_id}@{node.controller_address}" for node in nodes)
        for node in nodes:
            node.settings = {
                "controller.quorum.voters": voters,
                "default.replication.factor": len(nodes),
                "offsets.topic.replication.factor": len(nodes),
                "min.insync.replicas": 2,
                **(settings or {}),
            }
        super().__init__(nodes)

    def _controller_id(self) -> int:
        # Metadata names a broker at random. Each voter keeps the quorum's real leader in a file.
        paths = [node.data_dir / "__cluster_metadata-0" / "quorum-state" for node in self.awake]
        named = {int(json.loads(path.read_text())["leaderId"]) for path in paths}
        return named.pop() if len(named) == 1 else -1
