"""A group's committed offset outlives its coordinator, and is never reported as missing."""

from floodmark.metadata.model import OFFSETS_TOPIC
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import offset_commit, offset_fetch
from tests.simulation.driver import NO_LAG_LIMIT, TOPIC, A, B, C, story

GROUP = "billing"


async def commit(play, node, offset):
    partitions = [offset_commit.OffsetCommitRequestPartition(0, offset)]
    topics = [offset_commit.OffsetCommitRequestTopic(TOPIC, partitions=partitions)]
    response = await play.ask(node, offset_commit.OffsetCommitRequest(GROUP, topics=topics), 8)
    return ErrorCode(response.topics[0].partitions[0].error_code).name


async def committed(play, node):
    topics = [offset_fetch.OffsetFetchRequestTopic(TOPIC, [0])]
    request = offset_fetch.OffsetFetchRequest(group_id=GROUP, topics=topics)
    response = await play.ask(node, request, 7)
    if response.error_code:
        return ErrorCode(response.error_code).name
    return response.topics[0].partitions[0].committed_offset


async def commit_5_on_a(play):
    await play.create_topic(OFFSETS_TOPIC, [(A, B, C)])
    await play.settle()
    assert await commit(play, A, 5) == "NONE"


@story("coordinator replies from memory", settings=NO_LAG_LIMIT)
async def test_coordinator_confirms_only_what_its_successor_will_have(play):
    await commit_5_on_a(play)
    play.cut(A, B, C)
    assert await commit(play, A, 6) == "COORDINATOR_NOT_AVAILABLE"
    play.kill(A)
    await play.until_leads(B)
    await play.elapse(0.5)
    assert await committed(play, B) == 5


@story(
    "coordinator serves while loading",
    "coordinator serves before its log commits",
    settings=NO_LAG_LIMIT,
)
async def test_new_coordinator_is_loading_until_its_whole_log_is_committed(play):
    await commit_5_on_a(play)
    play.cut(C, A, B)
    assert await commit(play, A, 6) == "COORDINATOR_NOT_AVAILABLE"
    play.kill(A)
    await play.until_leads(B)
    await play.elapse(1)
    assert await committed(play, B) == "COORDINATOR_LOAD_IN_PROGRESS"
    play.heal()
    await play.elapse(1)
    assert await committed(play, B) == 6
