"""What clients are told about a cluster in which brokers are down, which one broker cannot show."""

import pytest

from floodmark.cluster.records import ControllerLease, Node, PartitionState, Registration, Topic
from floodmark.cluster.stores.interface import KeyValue, Update
from floodmark.cluster.view import ClusterView
from floodmark.config import StaticSettings
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.describe_cluster import DescribeClusterRequest
from floodmark.protocol.messages.describe_topic_partitions import DescribeTopicPartitionsRequest
from floodmark.protocol.messages.metadata import MetadataRequest
from floodmark.runtime.system import system_environment
from floodmark.server.auth.authorizer import Authorizer
from floodmark.server.network.long_work import LongWork
from floodmark.server.registry import APIS
from floodmark.server.requests.call import Call, Session

TOPIC_ID = b"orders-topic-id!"
BROKER_3_IS_DOWN = [
    *(Node(node_id, "directory", 1) for node_id in (1, 2, 3)),
    *(Registration(node_id, "directory", 1, "localhost", 9090 + node_id) for node_id in (2, 1)),
    Topic("orders", TOPIC_ID, ((1, 3), (3, 2), (2, 1))),
    PartitionState(TOPIC_ID, 0, (1, 3), 2, leader=1, leader_epoch=4, isr=(1,), eligible=(3,)),
    PartitionState(TOPIC_ID, 1, (3, 2), 2, leader=3, leader_epoch=0, isr=(3, 2)),
]


def ask(request, version, *more_records):
    view = ClusterView(None, StaticSettings())
    records = [*BROKER_3_IS_DOWN, *more_records]
    view.image.apply(Update(1, [KeyValue(record.key, record.put().value, 1) for record in records]))
    api = object.__new__(APIS[request.API_KEY])
    api.view, api.listeners = view, None
    api.long_work = LongWork(system_environment().clock, None)
    call = Call(Authorizer(system_environment(), view), version, "", Session("PLAINTEXT", ""))
    return api.handle(call, request)


def test_partition_whose_leader_is_down_or_not_yet_elected_has_none():
    response = ask(MetadataRequest(None), 13)
    assert [broker.node_id for broker in response.brokers] == [1, 2]
    assert [
        (p.error_code, p.leader_id, p.offline_replicas) for p in response.topics[0].partitions
    ] == [
        (ErrorCode.NONE, 1, [3]),
        (ErrorCode.LEADER_NOT_AVAILABLE, -1, [3]),
        (ErrorCode.LEADER_NOT_AVAILABLE, -1, []),
    ]


def test_metadata_v0_names_only_replicas_that_have_an_address():
    partition = ask(MetadataRequest([]), 0).topics[0].partitions[0]
    assert (partition.error_code, partition.replica_nodes) == (
        ErrorCode.REPLICA_NOT_AVAILABLE,
        (1,),
    )


@pytest.mark.parametrize(("holder", "named"), [(2, 2), (3, 1)])
def test_this_broker_stands_in_for_a_controller_that_is_down(holder, named):
    response = ask(MetadataRequest([]), 13, ControllerLease(holder, 1))
    assert response.controller_id == named


def test_eligible_replicas_are_described():
    response = ask(DescribeTopicPartitionsRequest(), 0)
    partition = response.topics[0].partitions[0]
    assert (partition.isr_nodes, partition.eligible_leader_replicas) == ((1,), (3,))


def test_broker_that_is_down_is_listed_as_fenced_on_request():
    response = ask(DescribeClusterRequest(include_fenced_brokers=True), 2)
    assert [(b.broker_id, b.is_fenced) for b in response.brokers if b.port < 0] == [(3, True)]
    assert len(ask(DescribeClusterRequest(), 2).brokers) == 2
