"""Where a share group stands decides what retention keeps, and what lag its coordinator reports."""

import asyncio

import pytest

from floodmark.coordinator.group.share.heartbeat import ShareHeartbeat
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import create_topics, delete_topics, share_acknowledge, share_fetch
from floodmark.protocol.messages.delete_groups import DeleteGroupsRequest
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from floodmark.server.apis import share_offsets
from tests.simulation.clients import Client
from tests.simulation.stories.driver import LONG_LEASES, TOPIC, A, B, C, story
from tests.simulation.stories.test_retention import (
    PROMPT,
    coordinate_on,
    pass_days,
    starts,
    write_segments,
)
from tests.support.share_offsets import alter_request, describe_request

GROUP, ACCEPT = "packing", 1


def fetch_request(topic_id):
    topics = [share_fetch.FetchTopic(topic_id, [share_fetch.FetchPartition(0)])]
    return share_fetch.ShareFetchRequest(GROUP, "w", 0, 500, 1, 1 << 20, 10, 10, topics=topics)


def stored_states(play):
    return play.machines[B].broker.groups.shard(GROUP).share_states.by_group


async def work(play, *accepted):
    """A member comes, takes what there is, accepts some of it, and goes."""
    client, topic_id = Client(play.cluster, "worker"), play.cluster.partition_id(TOPIC).topic_id
    joined = await client.call(B, ShareGroupHeartbeatRequest(GROUP, "w", 0, None, [TOPIC]), 1)
    assert joined.assignment.topic_partitions
    assert not (await client.call(A, fetch_request(topic_id), 2)).error_code
    batches = [share_acknowledge.AcknowledgementBatch(at, at, [ACCEPT]) for at in accepted]
    partitions = [share_acknowledge.AcknowledgePartition(0, batches)]
    topics = [share_acknowledge.AcknowledgeTopic(topic_id, partitions)]
    closing = share_acknowledge.ShareAcknowledgeRequest(GROUP, "w", -1, topics=topics)
    closed = await client.call(A, closing, 2)
    assert not any(p.error_code for topic in closed.responses for p in topic.partitions)
    await client.call(B, ShareGroupHeartbeatRequest(GROUP, "w", -1), 1)


async def described(play):
    (group,) = (await play.ask(B, describe_request(GROUP), 1)).groups
    return [(p.start_offset, p.lag) for topic in group.topics for p in topic.partitions]


@story("retention passes over queues", "retention takes unfinished jobs", settings=PROMPT)
async def test_queue_that_is_away_for_nine_days_keeps_its_unfinished_and_undelivered_jobs(play):
    await coordinate_on(play, B)
    await write_segments(play, 3)
    await work(play, 0, 2)
    await write_segments(play, 1)
    await pass_days(play, 9)
    assert starts(play) == [1, 1, 1]
    assert await described(play) == [(1, 2)]

    await work(play, 1)
    await play.until(lambda: starts(play) == [3, 3, 3])
    await play.ask(B, DeleteGroupsRequest([GROUP]), 2)
    await play.until(lambda: starts(play) == [4, 4, 4])


@story("retention passes over queues", settings=PROMPT)
async def test_queue_whose_members_left_before_the_first_job_keeps_that_too(play):
    await coordinate_on(play, B)
    await work(play)
    await write_segments(play, 2)
    await pass_days(play, 9)
    assert starts(play) == [0, 0, 0]


@story(settings=LONG_LEASES, replicas=(A, C))
async def test_start_offset_is_described_without_lag_while_the_leader_is_out_of_reach(play):
    await coordinate_on(play, B)
    await play.write("m1", "m2", "m3")
    await play.ask(B, alter_request(GROUP, TOPIC, {0: 1}), 0)
    assert await asyncio.gather(described(play), described(play)) == [[(1, 2)]] * 2
    play.cut(B, A)
    assert await described(play) == [(1, -1)]
    play.heal()
    assert await described(play) == [(1, 2)]


@story()
async def test_delivery_state_goes_with_its_topic(play):
    await coordinate_on(play, B)
    await play.ask(B, alter_request(GROUP, TOPIC, {0: 0}), 0)
    assert list(stored_states(play)) == [GROUP]
    await play.ask(A, delete_topics.DeleteTopicsRequest(topic_names=[TOPIC], timeout_ms=5000), 5)
    await play.until(lambda: not stored_states(play))


@story("state kept for an unknown topic", settings=LONG_LEASES)
async def test_coordinator_stores_no_state_that_it_would_take_for_a_deleted_topics(play):
    await coordinate_on(play, B)
    await play.ask(B, ShareGroupHeartbeatRequest(GROUP, "w", 0, None, ["new"]), 1)
    play.cut_from_store(B)
    topic = create_topics.CreatableTopic(
        "new", -1, -1, [create_topics.CreatableReplicaAssignment(0, [A])]
    )
    created = await play.ask(A, create_topics.CreateTopicsRequest([topic], 1000), 7)
    await play.elapse(1)
    await play.ask(A, fetch_request(created.topics[0].topic_id), 2)
    assert not stored_states(play)
    play.heal()
    await play.settle()
    await play.ask(A, fetch_request(created.topics[0].topic_id), 2)
    await play.until(lambda: stored_states(play))


@story()
async def test_long_alteration_that_a_member_interrupts_says_which_partitions_it_changed(play):
    await coordinate_on(play, B)
    await play.create_topic("wide", [(A,)] * 3)
    await play.settle()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(share_offsets, "_ALTERED_AT_ONCE", 1)
        shard = play.machines[B].broker.groups.shard(GROUP)

        def alter_and_admit(*arguments, alter=shard.share_offsets.alter):
            alter(*arguments)
            if len(stored_states(play)[GROUP]) == 2:
                join = ShareGroupHeartbeatRequest(GROUP, "w", 0, None, ["absent"])
                shard.share.heartbeat(ShareHeartbeat(join, "client", "host", "User:w"))

        patch.setattr(shard.share_offsets, "alter", alter_and_admit)
        altered = await play.ask(B, alter_request(GROUP, "wide", {0: 5, 1: 6, 2: 7}), 0)
    errors = [partition.error_code for partition in altered.responses[0].partitions]
    assert errors == [ErrorCode.NONE, ErrorCode.NONE, ErrorCode.NON_EMPTY_GROUP]
    assert await described(play) == [(5, 0), (6, 0)]
