"""The members of share groups, their start offsets, and their ids among other groups'."""

from dataclasses import replace

from floodmark.protocol.messages import offset_delete
from floodmark.protocol.messages.alter_share_group_offsets import AlterShareGroupOffsetsRequest
from floodmark.protocol.messages.consumer_group_describe import ConsumerGroupDescribeRequest
from floodmark.protocol.messages.delete_groups import DeleteGroupsRequest
from floodmark.protocol.messages.delete_share_group_offsets import DeleteShareGroupOffsetsRequest
from floodmark.protocol.messages.describe_groups import DescribeGroupsRequest
from floodmark.protocol.messages.describe_share_group_offsets import (
    DescribeShareGroupOffsetsRequest,
)
from floodmark.protocol.messages.list_groups import ListGroupsRequest
from floodmark.protocol.messages.offset_commit import OffsetCommitRequest
from floodmark.protocol.messages.share_group_describe import ShareGroupDescribeRequest
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from tests.conformance.answers.comparison import story
from tests.conformance.answers.stories.consumer_groups import Consumer, topic_of
from tests.conformance.answers.stories.groups import Member, commit_request, committed_request
from tests.conformance.answers.stories.transactions import Producer
from tests.support.share_offsets import alter_request, delete_request, describe_request


class Worker:
    """Builds one member's requests. Keywords replace fields."""

    def __init__(self, talk, member_id, *topics):
        self.talk, self.group, self.id, self.topics = talk, talk.name("group"), member_id, topics
        self.epoch = 0

    def bare(self, **fields):
        return replace(ShareGroupHeartbeatRequest(self.group, self.id, self.epoch), **fields)

    def full(self, **fields):
        return self.bare(**{"subscribed_topic_names": self.topics} | fields)

    def beat(self, case=None, request=None):
        """Act on the answer. Without a case it is not compared."""
        request = request or self.full()
        response = self.talk.ask(case, request) if case else self.talk.call(request, 1)
        self.epoch = response.member_epoch
        return self


def describe(talk, case):
    talk.ask(case, ShareGroupDescribeRequest([talk.name("group")], True))


def start_at_zero(talk, topic, partitions):
    """Kafka assigns no partition before it has made its state, which this does in advance."""
    request = alter_request(talk.name("group"), topic, dict.fromkeys(range(partitions), 0))
    assert not talk.call(request, 0).error_code


@story(ShareGroupHeartbeatRequest, ShareGroupDescribeRequest)
def members_share_a_partition(talk):
    topic = topic_of(talk, partitions=1)
    first, second = Worker(talk, "a", topic), Worker(talk, "b", topic)
    describe(talk, "an unknown group")
    talk.ask("no group id", ShareGroupDescribeRequest([""]))
    talk.ask("an unknown group", first.bare(member_epoch=1))
    talk.ask("leaving an unknown group", first.bare(member_epoch=-1))
    start_at_zero(talk, topic, 1)
    describe(talk, "a group that has had no member")
    talk.ask("the first member", first.full(rack_id="east"))
    first.beat("a repeated join")
    first.beat("nothing new", first.bare())
    first.beat("the same topics again")
    second.beat("a second member")
    describe(talk, "a member that is behind")
    talk.ask("a new epoch", first.bare())
    first.beat("the last epoch, after a lost reply")
    talk.ask("share groups", ListGroupsRequest(["stable"], ["Share"]))
    talk.ask("consumer groups", ListGroupsRequest([], ["consumer", "classic"]))
    talk.ask("a later epoch", first.bare(member_epoch=9))
    talk.ask("a much older epoch", first.bare(member_epoch=1))
    talk.ask("an unknown member", first.bare(member_id="c"))
    talk.ask("an unknown member leaves", first.bare(member_id="c", member_epoch=-1))
    talk.ask_later("a newer connection", first.bare())()
    talk.ask("an older connection", first.bare())
    first.beat("a fenced member rejoins", first.full(member_epoch=0))
    talk.ask("a share group with members", DeleteGroupsRequest([first.group]))
    talk.ask("a member leaves", second.bare(member_epoch=-1))
    describe(talk, "before the next assignment")
    first.beat("after another has left", first.bare())
    first.beat("an empty subscription", first.bare(subscribed_topic_names=[]))
    talk.ask("the last member leaves", first.bare(member_epoch=-1))
    describe(talk, "an empty group")
    talk.ask("an empty share group", DeleteGroupsRequest([first.group]))
    describe(talk, "a deleted group")
    talk.ask("a deleted group", describe_request(first.group, topic, [0]))


@story(ShareGroupHeartbeatRequest)
def odd_share_heartbeats(talk):
    member = Worker(talk, "a", talk.name("absent"))
    for case, fields in {
        "no group id": {"group_id": " "},
        "no member id": {"member_id": ""},
        "a long member id": {"member_id": "m" * 37},
        "an empty rack": {"rack_id": ""},
        "no subscription": {"subscribed_topic_names": None},
        "joining with no topics": {"subscribed_topic_names": []},
        "an epoch below -1": {"member_epoch": -2},
    }.items():
        talk.ask(case, member.full(**fields))
    describe(talk, "after refusals only")
    talk.ask("a topic that does not exist", member.full())
    topic = topic_of(talk, partitions=1)
    talk.ask("a topic that is new to the group", Worker(talk, "b", topic).full())


@story(
    DescribeShareGroupOffsetsRequest, AlterShareGroupOffsetsRequest, DeleteShareGroupOffsetsRequest
)
def start_offsets(talk):
    group, topic, other = talk.name("group"), topic_of(talk), topic_of(talk, "other", 1)
    absent = talk.name("absent")
    talk.write(topic, b"a", b"b", b"c")
    talk.ask("an unknown group", describe_request(group))
    talk.ask("a partition of an unknown group", describe_request(group, topic, [0]))
    talk.ask("an unknown group", delete_request(group, topic))
    talk.ask("no group id", alter_request("", topic, {0: 0}))
    talk.ask("no group id", delete_request("", topic))
    talk.ask("no group id", describe_request(""))
    talk.ask("a new group", alter_request(group, topic, {0: 1, 1: 0, 9: 0}))
    talk.ask("an unknown topic", alter_request(group, absent, {0: 0}))
    talk.ask("all partitions", describe_request(group))
    talk.ask("some partitions", describe_request(group, topic, [0, 2]))
    talk.ask("an unknown topic", describe_request(group, absent, [0]))
    talk.ask("no start offset", alter_request(group, topic, {0: -1}))
    talk.ask("no start offset", describe_request(group, topic, [0]))
    talk.ask("a start offset below -1", alter_request(group, topic, {2: -5}))
    talk.ask("a start beyond the end", alter_request(group, topic, {0: 7}))
    talk.ask("a start beyond the end", describe_request(group, topic, [0]))
    member = Worker(talk, "a", absent).beat()
    talk.ask("a group with members", alter_request(group, topic, {0: 0}))
    talk.ask("a group with members", delete_request(group, topic))
    member.beat(None, member.bare(member_epoch=-1))
    talk.ask("no topics", delete_request(group))
    talk.ask("topics with and without offsets", delete_request(group, topic, other, absent))
    talk.ask("after a deletion", describe_request(group))
    talk.ask("a deleted partition", describe_request(group, topic, [0]))


@story()
def other_protocols_meet_a_share_group(talk):
    group, topic = talk.name("group"), topic_of(talk, partitions=1)
    start_at_zero(talk, topic, 1)
    case, classic = "an empty share group", Member(talk, group)
    talk.ask(case, classic.join())
    classic.id, classic.generation = "a", 1
    for request in classic.join(), classic.sync(), classic.heartbeat(), classic.leave():
        talk.ask("a classic member of a share group", request)
    talk.ask(case, Consumer(talk, "a", topic).full())
    talk.ask(case, ConsumerGroupDescribeRequest([group]))
    talk.ask(case, DescribeGroupsRequest([group]))
    talk.ask(case, commit_request(talk, group, topic, 1))
    talk.limit(OffsetCommitRequest, 8)
    talk.ask(case, commit_request(talk, group, topic, 1))
    talk.ask(case, committed_request(talk, group, topic))
    talk.ask("all of a share group's", committed_request(talk, group))
    partitions = [offset_delete.OffsetDeleteRequestPartition(0)]
    topics = [offset_delete.OffsetDeleteRequestTopic(topic, partitions)]
    talk.ask(case, offset_delete.OffsetDeleteRequest(group, topics))
    producer = Producer(talk).start()
    talk.ask(case, producer.add_group(group))
    talk.ask(case, producer.commit_offset(group, topic, 1, [0]))
    producer.finish()
    talk.ask("after other protocols", describe_request(group))


@story()
def the_share_protocol_meets_another_group(talk):
    group, topic = talk.name("group"), topic_of(talk, partitions=1)
    talk.ask("a new group", commit_request(talk, group, topic, 1))
    case = "an empty classic group"
    talk.ask(case, Worker(talk, "a", topic).full())
    describe(talk, case)
    talk.ask(case, alter_request(group, topic, {0: 0}))
    talk.ask(case, delete_request(group, topic))
    talk.ask(case, describe_request(group))
    talk.ask("after the share protocol", committed_request(talk, group, topic))
