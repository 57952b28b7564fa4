"""Long requests share one slice in each round of the loop, and only a few are under way."""

import asyncio
import itertools
from collections import Counter
from types import SimpleNamespace

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.describe_groups import DescribeGroupsRequest
from floodmark.protocol.messages.list_groups import ListedGroup, ListGroupsResponse
from floodmark.protocol.messages.list_offsets import (
    ListOffsetsPartition,
    ListOffsetsRequest,
    ListOffsetsTopic,
)
from floodmark.server.auth.acls import ResourceType
from floodmark.server.network import long_work
from floodmark.server.network.long_work import LongWork
from floodmark.server.requests.rules import Each, Listed, Whole
from tests.unit.storage.rig import simulated

ITEMS = 5000


def new_long_work(wait_for_room=lambda _: asyncio.sleep(0)):
    """By its clock, a slice is over when it is next looked at."""
    clock = SimpleNamespace(monotonic=itertools.count(step=long_work.SLICE_S * 2).__next__)
    return LongWork(clock, SimpleNamespace(wait_for_room=wait_for_room))


def count_rounds():
    rounds, loop = SimpleNamespace(count=0), asyncio.get_running_loop()

    def tick():
        rounds.count += 1
        if rounds.count < 20_000:
            loop.call_soon(tick)

    loop.call_soon(tick)
    return rounds


@simulated
async def test_many_long_requests_take_turns_and_few_are_under_way():
    work, rounds, seen = new_long_work(), count_rounds(), []

    async def serve(name):
        async for item in work.each(range(1000)):
            seen.append((rounds.count, name, item))

    await asyncio.gather(*map(serve, range(20)))
    later = [entry for entry in seen if entry[2] >= 64]
    assert max(Counter(at for at, _, _ in later).values()) <= 2 * 64
    under_way = itertools.accumulate((item == 64) - (item == 999) for _, _, item in later)
    assert 1 < max(under_way) <= long_work.UNDER_WAY_MAX + 1


@simulated
async def test_no_long_reply_is_begun_while_the_budget_is_full():
    has_room, seen = asyncio.Event(), []
    work = new_long_work(lambda _: has_room.wait())

    async def serve():
        async for item in work.each(range(ITEMS)):
            seen.append(item)

    serving = asyncio.create_task(serve())
    await asyncio.sleep(1)
    assert len(seen) <= 64
    has_room.set()
    await serving
    assert len(seen) == ITEMS


@simulated
async def test_request_whose_client_has_gone_gives_up_its_place():
    work = new_long_work()
    steps = [itertools.repeat(None)] * 9 + [itertools.repeat(None, ITEMS)]
    *endless, last = (asyncio.create_task(work.run(each)) for each in steps)
    for _ in range(30):
        await asyncio.sleep(0)
    for task in endless:
        task.cancel()
    await asyncio.sleep(1)
    assert last.done() and all(task.cancelled() for task in endless)


@simulated
async def test_short_work_is_answered_at_once_and_long_work_later():
    def steps(count):
        yield from itertools.repeat(None, count)
        return "done"

    work = new_long_work()
    assert work.reply(steps(100)) == "done"
    assert await work.reply(steps(ITEMS)) == "done"


@simulated
async def test_long_list_is_judged_in_slices_and_nothing_denied_gets_through():
    rounds, judged_in = count_rounds(), Counter()

    def judge(call, request, name):
        judged_in[rounds.count] += 1
        return ErrorCode.GROUP_AUTHORIZATION_FAILED if int(name) % 2 else ErrorCode.NONE

    async def handle(call, request):
        assert request.groups == names[::2]
        return request.RESPONSE()

    names, call = list(map(str, range(ITEMS))), SimpleNamespace(version=5)
    rule = Each("groups", judge, "groups")
    response = await rule.enforce(handle, call, DescribeGroupsRequest(names))
    assert [group.group_id for group in response.groups] == names[1::2]
    assert max(judged_in.values()) <= 500


@simulated
async def test_long_listing_is_redacted_in_slices():
    rounds, judged_in = count_rounds(), Counter()

    def may(operation, kind, name):
        judged_in[rounds.count] += 1
        return name == "7"

    async def handle(call, request):
        return ListGroupsResponse(groups=[ListedGroup(str(n)) for n in range(ITEMS)])

    rule = Listed("groups", ResourceType.GROUP, "group_id")
    response = await rule.enforce(handle, SimpleNamespace(may=may), None)
    assert response.groups == [ListedGroup("7")]
    assert max(judged_in.values()) <= 500


@simulated
async def test_long_refusal_is_made_in_slices():
    denied, rounds = ErrorCode.TOPIC_AUTHORIZATION_FAILED, count_rounds()
    topic = ListOffsetsTopic("t", [ListOffsetsPartition(n) for n in range(ITEMS)])
    for rule in Whole(lambda *_: denied), Each("topics", lambda *_: denied, "topics"):
        before, request = rounds.count, ListOffsetsRequest(topics=[topic])
        response = await rule.enforce(None, SimpleNamespace(version=5), request)
        assert [p.error_code for p in response.topics[0].partitions] == [denied] * ITEMS
        assert rounds.count - before >= ITEMS // 500 - 1
