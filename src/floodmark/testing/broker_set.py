"""Several broker processes, and what they say over the Kafka protocol about roles and replicas."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.create_topics import (
    CreatableTopic,
    CreatableTopicConfig,
    CreateTopicsRequest,
)
from floodmark.protocol.messages.describe_configs import (
    DescribeConfigsRequest,
    DescribeConfigsResource,
)
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.incremental_alter_configs import (
    AlterableConfig,
    AlterConfigsResource,
    IncrementalAlterConfigsRequest,
)
from floodmark.protocol.messages.list_offsets import (
    ListOffsetsPartition,
    ListOffsetsRequest,
    ListOffsetsTopic,
)
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataResponse,
    MetadataResponsePartition,
)
from floodmark.protocol.schema import Request
from floodmark.testing.broker_process import BrokerProcess
from floodmark.testing.control import OWN_CLIENT_ID
from floodmark.testing.waiting import wait_until

B = TypeVar("B", bound=BrokerProcess)

TIMEOUT_S = 60
POLL_INTERVAL_S = 0.05

_LATEST = _CONSUMER = -1
_GROUP, _SET = 32, 0


def ask(broker: BrokerProcess, request: Request, version: int) -> Any:
    with broker.connect(OWN_CLIENT_ID) as connection:
        return connection.call(request, version)


def metadata_from(broker: BrokerProcess) -> MetadataResponse:
    """The whole cluster, as one broker sees it."""
    response: MetadataResponse = ask(broker, MetadataRequest(topics=None), 12)
    return response


def partitions_from(broker: BrokerProcess, topic: str) -> list[MetadataResponsePartition]:
    """A topic's partitions in order, as one broker sees them."""
    topics = [each for each in metadata_from(broker).topics if each.name == topic]
    return sorted((p for each in topics for p in each.partitions), key=lambda p: p.partition_index)


def start_together(brokers: Sequence[BrokerProcess]) -> None:
    for broker in brokers:
        broker.launch()
    for broker in brokers:
        broker.wait_until_ready()


def kill_together(brokers: Sequence[BrokerProcess]) -> None:
    """All are stopped first, so that none lives to see another go."""
    for broker in brokers:
        if broker.running:
            broker.pause()
    for broker in brokers:
        broker.kill()


class BrokerSet(Generic[B]):
    """A role counts once the brokers agree on it, and its holder is neither down nor paused."""

    def __init__(self, brokers: Sequence[B]) -> None:
        self.brokers = list(brokers)

    @property
    def bootstrap(self) -> str:
        return ",".join(broker.bootstrap for broker in self.brokers)

    @property
    def awake(self) -> list[B]:
        return [broker for broker in self.brokers if broker.running and not broker.paused]

    def witnesses(self) -> list[B]:
        """The brokers that questions go to."""
        if not (awake := self.awake):
            raise RuntimeError("Every broker is down or paused. Restart or resume one first.")
        return awake

    def output(self, characters_each: int = 6000) -> str:
        """The end of what each has printed, or with 0 all of it."""
        return "\n".join(
            f"Node {broker.node_id}:\n{broker.output()[-characters_each:]}"
            for broker in self.brokers
        )

    def start(self) -> Self:
        """Start the brokers that are not running, side by side, and wait until all are in sync."""
        try:
            start_together([broker for broker in self.brokers if not broker.running])
            self.wait_until_in_sync()
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self) -> None:
        kill_together(self.brokers)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def create_topic(
        self, name: str, partitions: int, replicas: int, settings: dict[str, str]
    ) -> None:
        """Return once a client's first request to it would succeed."""
        configs = [CreatableTopicConfig(*setting) for setting in settings.items()]
        request = CreateTopicsRequest([CreatableTopic(name, partitions, replicas, (), configs)], 0)
        (result,) = ask(self.witnesses()[0], request, 7).topics
        if result.error_code:
            error = ErrorCode(result.error_code)
            kind = TimeoutError if error is ErrorCode.REQUEST_TIMED_OUT else ValueError
            raise kind(f"Cannot create topic {name!r}: {result.error_message or error.name}")
        wait_until(lambda: self._is_served(name, partitions), TIMEOUT_S, f"{name} to be served")

    def configure_group(self, name: str, settings: dict[str, str]) -> None:
        """Return once every broker that is awake has the settings."""
        configs = [AlterableConfig(key, _SET, text) for key, text in settings.items()]
        request = IncrementalAlterConfigsRequest([AlterConfigsResource(_GROUP, name, configs)])
        first, *others = self.witnesses()
        (result,) = ask(first, request, 1).responses
        if result.error_code:
            reason = result.error_message or ErrorCode(result.error_code).name
            raise ValueError(f"Cannot configure group {name!r}: {reason}")
        question = DescribeConfigsRequest([DescribeConfigsResource(_GROUP, name, None)])
        wanted = ask(first, question, 4).results
        wait_until(
            lambda: all(ask(broker, question, 4).results == wanted for broker in others),
            TIMEOUT_S,
            f"the brokers to hear of the settings of {name}",
        )

    def leader(self, topic: str, partition: int = 0) -> B:
        def named_by(broker: B) -> int:
            partitions = partitions_from(broker, topic)
            return partitions[partition].leader_id if partition < len(partitions) else -1

        return self._wait_for_agreement(named_by, f"a leader of {topic}-{partition}")

    def coordinator(self, key: str, *, of_transactions: bool = False) -> B:
        def named_by(broker: B) -> int:
            found = ask(broker, FindCoordinatorRequest(key=key, key_type=int(of_transactions)), 3)
            return -1 if found.error_code else int(found.node_id)

        return self._wait_for_agreement(named_by, f"a coordinator of {key}")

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
            POLL_INTERVAL_S,
        )

    def _is_served(self, name: str, partitions: int) -> bool:
        wanted = [ListOffsetsPartition(index, timestamp=_LATEST) for index in range(partitions)]
        request = ListOffsetsRequest(_CONSUMER, topics=[ListOffsetsTopic(name, wanted)])
        leaders: set[int] = set()
        for broker in self.witnesses():
            seen = partitions_from(broker, name)
            if not seen or any(partition.leader_id < 0 for partition in seen):
                return False
            leaders.update(partition.leader_id for partition in seen)
        served: set[int] = set()
        for broker in self.awake:
            if broker.node_id in leaders:
                (topic,) = ask(broker, request, 7).topics
                served.update(p.partition_index for p in topic.partitions if not p.error_code)
        return len(served) == partitions

    def _wait_for_agreement(self, named_by: Callable[[B], int], what: str) -> B:
        return wait_until(
            lambda: self._agreed(map(named_by, self.witnesses())), TIMEOUT_S, what, POLL_INTERVAL_S
        )

    def _agreed(self, node_ids: Iterable[int]) -> B | None:
        named = set(node_ids)
        return next((broker for broker in self.awake if {broker.node_id} == named), None)
