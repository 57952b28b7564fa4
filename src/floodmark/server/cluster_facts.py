"""What several APIs tell clients about the cluster, worked out in one way for all of them."""

from floodmark.controller.administration import topic_name_problem
from floodmark.metadata.image import Image
from floodmark.metadata.model import NO_LEADER, PartitionState, Registration
from floodmark.metadata.view import ClusterView
from floodmark.protocol.errors import ErrorCode

#: Bit sets of Kafka's ACL operations. With no access control, a client may do all that applies.
TOPIC_OPERATIONS = 0b0_1101_1111_1000
CLUSTER_OPERATIONS = 0b1_1111_1010_0000


def live_brokers(image: Image) -> list[Registration]:
    return [image.brokers[node_id] for node_id in sorted(image.brokers)]


def controller_id(view: ClusterView) -> int:
    """Clients send admin requests here. Any broker takes them, so there is always an answer."""
    controller = view.image.controller
    if controller is not None and controller.node_id in view.image.brokers:
        return controller.node_id
    return view.node_id


def reachable_leader(image: Image, state: PartitionState) -> int:
    """A leader whose session has ended has no address, so it is not named."""
    return state.leader if state.leader in image.brokers else NO_LEADER


def offline_replicas(image: Image, state: PartitionState) -> list[int]:
    return [node_id for node_id in state.replicas if node_id not in image.brokers]


def missing_topic_error(name: str) -> ErrorCode:
    if topic_name_problem(name):
        return ErrorCode.INVALID_TOPIC_EXCEPTION
    return ErrorCode.UNKNOWN_TOPIC_OR_PARTITION
