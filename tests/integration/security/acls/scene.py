"""Data for a request to be aimed at: each part is made on first use, by a super user."""

import contextlib
import hashlib
import itertools
from functools import cached_property

from floodmark.protocol.messages import alter_user_scram_credentials as scram
from floodmark.protocol.messages import join_group, offset_commit, offset_fetch, sync_group
from floodmark.protocol.messages.add_offsets_to_txn import AddOffsetsToTxnRequest
from floodmark.protocol.messages.add_partitions_to_txn import (
    AddPartitionsToTxnRequest,
    AddPartitionsToTxnTopic,
)
from floodmark.protocol.messages.consumer_group_describe import ConsumerGroupDescribeRequest
from floodmark.protocol.messages.consumer_group_heartbeat import ConsumerGroupHeartbeatRequest
from floodmark.protocol.messages.create_acls import AclCreation, CreateAclsRequest
from floodmark.protocol.messages.delete_acls import DeleteAclsFilter, DeleteAclsRequest
from floodmark.protocol.messages.describe_acls import DescribeAclsRequest
from floodmark.protocol.messages.describe_groups import DescribeGroupsRequest
from floodmark.protocol.messages.describe_transactions import DescribeTransactionsRequest
from floodmark.protocol.messages.describe_user_scram_credentials import (
    DescribeUserScramCredentialsRequest,
    UserName,
)
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.init_producer_id import InitProducerIdRequest
from floodmark.protocol.messages.list_groups import ListGroupsRequest
from floodmark.protocol.messages.list_transactions import ListTransactionsRequest
from floodmark.protocol.messages.share_group_describe import ShareGroupDescribeRequest
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from floodmark.protocol.records import batches
from floodmark.server.auth.acls import Operation, PatternType, Permission, ResourceType
from tests.integration.wire.driver import BROKER, GROUP, LATEST, SESSION_TIMEOUT, TOPIC, batch_of
from tests.integration.wire.transactor import settled
from tests.support import quotas, share_offsets, wait_until

SECRET = b"secret"
LONG_MS = 600_000
UNKNOWN_ID = b"no such topic id"

_numbers = itertools.count()


def acl(operation, kind, name, user="alice", host="*", pattern=PatternType.LITERAL, allow=True):
    permission = Permission.ALLOW if allow else Permission.DENY
    return kind, name, pattern, f"User:{user}", host, operation, permission


def create_acls(admin, acls):
    results = admin.call(CreateAclsRequest([AclCreation(*each) for each in acls]), 3).results
    assert [result.error_code for result in results] == [0] * len(acls)


def delete_acls(admin, acls):
    admin.call(DeleteAclsRequest([DeleteAclsFilter(*each) for each in acls]), 3)


@contextlib.contextmanager
def granted(admin, acls):
    create_acls(admin, acls)
    try:
        yield
    finally:
        delete_acls(admin, acls)


def credential(user, password=b"password"):
    salted = hashlib.pbkdf2_hmac("sha256", password, b"salt", 4096)
    return scram.ScramCredentialUpsertion(user, 1, 4096, b"salt", salted)


class Absent:
    """The names of a scene, with nothing behind them."""

    topic_id, member, consumer, producer = UNKNOWN_ID, "member", "consumer", (7_000_000, 0)
    worker = "worker"

    def __init__(self, admin, prefix):
        self.admin = admin
        self.prefix = prefix
        self.new = f"{prefix}new"
        self.names = {
            ResourceType.TOPIC: f"{prefix}topic",
            ResourceType.GROUP: f"{prefix}group",
            ResourceType.TRANSACTIONAL_ID: f"{prefix}transaction",
            ResourceType.CLUSTER: "kafka-cluster",
        }

    @property
    def topic(self):
        return self.names[ResourceType.TOPIC]

    @property
    def group(self):
        return self.names[ResourceType.GROUP]

    @property
    def queue(self):
        return self.names[ResourceType.GROUP]

    @property
    def transaction(self):
        return self.names[ResourceType.TRANSACTIONAL_ID]

    @property
    def user(self):
        return f"{self.prefix}user"

    @property
    def acl(self):
        return acl(Operation.READ, ResourceType.TOPIC, f"{self.prefix}other", "bystander")

    def transactional_batch(self, sequence):
        producer_id, epoch = self.producer
        header = {"producer_id": producer_id, "producer_epoch": epoch, "base_sequence": sequence}
        return batch_of(SECRET, attributes=batches.TRANSACTIONAL, **header)

    def commit_request(self, offset, member="", generation=-1):
        partitions = [offset_commit.OffsetCommitRequestPartition(0, offset, -1, SECRET.decode())]
        topics = [offset_commit.OffsetCommitRequestTopic(self.topic, self.topic_id, partitions)]
        return offset_commit.OffsetCommitRequest(self.group, generation, member, topics=topics)

    def join_request(self, member=""):
        protocols = [join_group.JoinGroupRequestProtocol("range", SECRET)]
        return join_group.JoinGroupRequest(
            self.group, LONG_MS, 1000, member, None, "own", protocols
        )

    def heartbeat_request(self, member):
        request = ConsumerGroupHeartbeatRequest(self.group, member, 0, None, None, LONG_MS)
        request.subscribed_topic_names, request.topic_partitions = [self.topic], []
        return request

    def share_heartbeat_request(self, member):
        return ShareGroupHeartbeatRequest(self.queue, member, 0, None, [self.topic])

    def add_request(self, partition):
        topics = [AddPartitionsToTxnTopic(self.topic, [partition])]
        return AddPartitionsToTxnRequest((), self.transaction, *self.producer, topics)


class Scene(Absent):
    @classmethod
    def fresh(cls, admin):
        return cls(admin, f"scene{next(_numbers)}-")

    @staticmethod
    def wake_coordinators(admin):
        for key_type in 0, 1:
            request = FindCoordinatorRequest("key", key_type)
            wait_until(lambda request=request: not admin.call(request, 3).error_code)
        for listing in ListGroupsRequest(), ListTransactionsRequest():
            wait_until(lambda listing=listing: not admin.call(listing, 0).error_code)

    @property
    def known_id(self):
        """The topic's id, without making the topic."""
        return self.admin.topic_ids.get(super().topic, UNKNOWN_ID)

    @cached_property
    def topic(self):
        """It has two partitions, and a record in the first."""
        name = self.admin.create(super().topic, 2)
        self.admin.write(name, SECRET)
        return name

    @property
    def topic_id(self):
        return self.admin.topic_ids[self.topic]

    @cached_property
    def group(self):
        """It has an offset in the topic."""
        self.group = super().group
        request = self.commit_request(1)
        assert not settled(lambda: self.admin.call(request, 8).topics[0].partitions[0].error_code)
        return self.group

    @cached_property
    def member(self):
        """The one member of the group, which is stable in generation 1."""
        member = self.admin.call(self.join_request(), 3).member_id
        shares = [sync_group.SyncGroupRequestAssignment(member, SECRET)]
        request = sync_group.SyncGroupRequest(self.group, 1, member, assignments=shares)
        assert not self.admin.call(request, 3).error_code
        return member

    @cached_property
    def consumer(self):
        """The one member of the group under the consumer protocol. It has the topic."""
        assert self.admin.call(self.heartbeat_request("consumer"), 1).assignment.topic_partitions
        return "consumer"

    @cached_property
    def queue(self):
        """A share group under the group's name, with a start offset in both partitions."""
        request = share_offsets.alter_request(super().queue, self.topic, {0: 0, 1: 0})
        assert not settled(lambda: self.admin.call(request, 0).error_code)
        return super().queue

    @cached_property
    def worker(self):
        """The one member of the share group. It has the topic."""
        request = self.share_heartbeat_request("worker")
        assert self.admin.call(request, 1).assignment.topic_partitions
        return "worker"

    @property
    def transaction(self):
        assert self.producer
        return super().transaction

    @cached_property
    def producer(self):
        """Its transaction is open, and has a record in the topic and room for the group."""
        admin, name = self.admin, super().transaction
        answers = []

        def init():
            answers.append(admin.call(InitProducerIdRequest(name, LONG_MS), 4))
            return answers[-1].error_code

        assert not settled(init)
        self.producer = answers[-1].producer_id, answers[-1].producer_epoch
        admin.call(self.add_request(0), 3)
        assert not admin.call(
            AddOffsetsToTxnRequest(name, *self.producer, self.group), 3
        ).error_code
        request = admin.produce_request(self.topic, self.transactional_batch(0))
        request.transactional_id = name
        assert not admin.call(request, 11).responses[0].partition_responses[0].error_code
        return self.producer

    @cached_property
    def user(self):
        request = scram.AlterUserScramCredentialsRequest([], [credential(super().user)])
        assert not self.admin.call(request, 0).results[0].error_code
        return super().user

    @cached_property
    def acl(self):
        create_acls(self.admin, [super().acl])
        return super().acl

    def state(self):
        """All that a request about this scene could change."""
        admin, plain = self.admin, Absent(self.admin, self.prefix)
        anything = None, None, Operation.ANY, Permission.ANY
        wanted = [offset_fetch.OffsetFetchRequestTopic(plain.topic, [0])]
        acls = admin.call(
            DescribeAclsRequest(ResourceType.ANY, None, PatternType.ANY, *anything), 3
        )
        return [
            admin.metadata([plain.topic, self.new]).topics,
            [admin.list_offset(plain.topic, moment) for moment in (LATEST, -2)],
            admin.describe_configs(TOPIC, plain.topic, ["retention.ms"]),
            [admin.describe_configs(BROKER, node, ["log.retention.ms"]) for node in ("", "1")],
            admin.describe_configs(GROUP, plain.group, [SESSION_TIMEOUT]),
            admin.call(DescribeGroupsRequest([plain.group]), 5),
            admin.call(ConsumerGroupDescribeRequest([plain.group]), 1),
            admin.call(ShareGroupDescribeRequest([plain.group]), 1),
            admin.call(share_offsets.describe_request(plain.group), 1),
            admin.call(offset_fetch.OffsetFetchRequest(plain.group, wanted, (), True), 7),
            admin.call(DescribeTransactionsRequest([plain.transaction]), 0),
            admin.call(DescribeUserScramCredentialsRequest([UserName(plain.user)]), 0),
            admin.call(quotas.question(("client-id", quotas.EXACT, self.prefix)), 1),
            [each for each in acls.resources if each.resource_name == plain.acl[1]],
        ]
