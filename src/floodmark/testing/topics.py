"""Creating a topic, and waiting until a client's first request to it would succeed."""

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.create_topics import (
    CreatableTopic,
    CreatableTopicConfig,
    CreateTopicsRequest,
)
from floodmark.protocol.messages.list_offsets import (
    ListOffsetsPartition,
    ListOffsetsRequest,
    ListOffsetsTopic,
)
from floodmark.testing.broker_set import TIMEOUT_S, BrokerSet, ask, partitions_from
from floodmark.testing.node import Node
from floodmark.testing.waiting import wait_until

_LATEST = -1
_CONSUMER = -1


def create_topic(
    nodes: BrokerSet[Node], name: str, partitions: int, replicas: int, settings: dict[str, str]
) -> None:
    configs = [CreatableTopicConfig(*setting) for setting in settings.items()]
    request = CreateTopicsRequest([CreatableTopic(name, partitions, replicas, (), configs)], 0)
    (result,) = ask(nodes.witnesses()[0], request, 7).topics
    if result.error_code:
        error = ErrorCode(result.error_code)
        kind = TimeoutError if error is ErrorCode.REQUEST_TIMED_OUT else ValueError
        raise kind(f"Cannot create topic {name!r}: {result.error_message or error.name}")
    wait_until(lambda: _is_served(nodes, name, partitions), TIMEOUT_S, f"{name} to be served")


def _is_served(nodes: BrokerSet[Node], name: str, partitions: int) -> bool:
    wanted = [ListOffsetsPartition(index, timestamp=_LATEST) for index in range(partitions)]
    request = ListOffsetsRequest(_CONSUMER, topics=[ListOffsetsTopic(name, wanted)])
    served: set[int] = set()
    for node in nodes.witnesses():
        seen = partitions_from(node, name)
        if not seen or any(partition.leader_id < 0 for partition in seen):
            return False
        (topic,) = ask(node, request, 7).topics
        served.update(p.partition_index for p in topic.partitions if not p.error_code)
    return len(served) == partitions
