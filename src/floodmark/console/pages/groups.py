"""The list of groups, furthest behind first, and one group or queue with its members and lag."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from floodmark.admin.jobs import Jobs
from floodmark.admin.lag import GroupOffsets, Lag, Logs, total
from floodmark.admin.offsets import Partition
from floodmark.cluster.records import OFFSETS_TOPIC
from floodmark.config.group import dead_letter_topic
from floodmark.console import charts
from floodmark.console.access import Viewer
from floodmark.console.history import Lags
from floodmark.console.lookups import DescribedQueue, Description
from floodmark.console.pages.queues import queue_rows
from floodmark.console.pages.request import Content, PageRequest, Refusal, no_such
from floodmark.coordinator.group.groups import CONSUMER
from floodmark.protocol import codec
from floodmark.protocol.consumer_protocol import ConsumerAssignment, read_embedded
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import consumer_group_describe, share_group_describe
from floodmark.protocol.messages.describe_groups import DescribedGroup
from floodmark.runtime.tasks import paced

#: Members write their assignments themselves. This much holds some 16,000 partitions.
_ASSIGNMENT_BYTES_MAX = 64 << 10
_ASSIGNED_MAX = 50_000
_CLASSIC_MEMBER = 0
_LETTER_TOPICS_MAX = 20


class GroupRow(NamedTuple):
    name: str
    state: str
    type: str
    topics: list[str]
    lag: Lag | None


class MemberRow(NamedTuple):
    id: str
    client_id: str
    host: str
    instance_id: str | None
    #: These two have only the partitions that the viewer may see.
    assignment: list[Partition]
    #: The rest is known only in a group of the consumer protocol.
    target: Sequence[Partition] = ()
    epoch: int | None = None
    is_classic: bool = False


class OffsetRow(NamedTuple):
    topic: str
    partition: int
    committed: int | None
    high_watermark: int | None
    lag: Lag | None
    reader: MemberRow | None
    #: The member that it is on its way to, if that is another.
    next_reader: MemberRow | None


class JobRow(NamedTuple):
    topic: str
    partition: int
    start_offset: int | None
    high_watermark: int | None
    jobs: Jobs


def visible_lag(viewer: Viewer, lags: Lags | None) -> Lag | None:
    """The sum over the topics that the viewer may see, if every part of it is known."""
    return None if lags is None else total(lag for topic, lag in lags if viewer.sees_topic(topic))


def worst_first(lag: Lag | None) -> tuple[bool, int, int]:
    """A key to sort by. What is unknown may be anything, so it does not sink to the bottom."""
    return (False, 0, 0) if lag is None else (True, -lag.deleted, -lag.waiting)


async def groups(request: PageRequest) -> Content:
    viewer, lookups = request.viewer, request.lookups
    listing = await lookups.list_groups()
    listed = paced(listing.groups, request.clock)
    names = [name async for name in listed if request.matches(name) and viewer.sees_group(name)]
    offsets = await lookups.group_offsets(names, listing.idle)
    logs = await lookups.logs(offsets.values())
    rows = []
    async for name in paced(names, request.clock):
        lags = tuple(logs.by_topic(offsets[name]).items()) if name in offsets else None
        topics = sorted(topic for topic, _ in lags or () if viewer.sees_topic(topic))
        state, kind = listing.groups[name].group_state, listing.groups[name].group_type
        rows.append(GroupRow(name, state, kind, topics, visible_lag(viewer, lags)))
    rows.sort(key=lambda row: (worst_first(row.lag), row.name))
    paging = request.page_of(rows)
    trends = [await _lag_chart(request, row.name, charts.SPARK_POINTS) for row in paging.rows]
    shown = {row.name: offsets[row.name] for row in paging.rows if row.name in offsets}
    return {
        "paging": paging,
        "queues": await queue_rows(request, shown, logs, viewer.sees_topic),
        "trends": trends,
        "search": request.search,
        "is_complete": listing.is_complete,
    }


async def group(request: PageRequest) -> Content:
    name, viewer, lookups = request.query.get("name", ""), request.viewer, request.lookups
    described = await _describe(request, name)
    offsets = (await lookups.group_offsets([name])).get(name)
    if offsets is None:
        raise _no_coordinator()
    members = await _members(request, described)
    logs = await lookups.logs([offsets])
    content: Content = {
        "group": described,
        "coordinator": lookups.coordinator(name),
        "trend": await _lag_chart(request, name, charts.CHART_POINTS),
        "members": request.page_of(members, "members"),
    }
    if isinstance(described, DescribedQueue):
        return content | await _queue(request, name, offsets, logs)
    readers: dict[Partition, MemberRow] = {}
    targets: dict[Partition, MemberRow] = {}
    async for member in paced(members, request.clock):
        readers.update(dict.fromkeys(member.assignment, member))
        targets.update(dict.fromkeys(member.target, member))
    visible, rows = logs.partitions(filter(viewer.sees_topic, offsets.topics)), []
    async for at in paced(visible, request.clock):
        offset, end = offsets.committed.get(at), logs.ends.get(at)
        reader, target = readers.get(at), targets.get(at)
        next_reader = None if target is reader else target
        rows.append(OffsetRow(*at, offset, end, logs.lag(at, offset), reader, next_reader))
    rows.sort(key=lambda row: worst_first(row.lag))
    return content | {
        "is_classic": isinstance(described, DescribedGroup),
        "lag": visible_lag(viewer, tuple(logs.by_topic(offsets).items())),
        "lag_max": max((row.lag.waiting for row in rows if row.lag), default=0),
        "offsets": request.page_of(rows),
    }


async def _queue(request: PageRequest, name: str, offsets: GroupOffsets, logs: Logs) -> Content:
    viewer, unread = request.viewer, request.history.unread_letters
    queue = (await queue_rows(request, {name: offsets}, logs, viewer.sees_topic)).get(name)
    if queue is None:  # It was deleted since it was described.
        raise no_such("group")
    rows = [
        JobRow(*at, offsets.committed.get(at), logs.ends.get(at), jobs)
        async for at, jobs in paced(queue.by_partition.items(), request.clock)
    ]
    rows.sort(key=lambda row: worst_first(row.jobs.lag))
    named = request.view.group_settings(name).errors_deadletterqueue_topic_name
    takers = {dead_letter_topic(named, t) for t in filter(viewer.sees_topic, offsets.topics)}
    letters = [
        (topic, unread.get(topic)) for topic in sorted(filter(request.visible_topic, takers))
    ]
    return {
        "template": "queue",
        "queue": queue,
        "partitions": request.page_of(rows),
        "letters": letters[:_LETTER_TOPICS_MAX],
    }


async def _describe(request: PageRequest, name: str) -> Description:
    is_possible = OFFSETS_TOPIC in request.view.image.topics and len(name.encode()) < 2**15
    if not is_possible or not request.viewer.sees_group(name):
        raise no_such("group")
    lookups = request.lookups
    described = (await lookups.describe_groups(lookups.coordinator(name), [name])).get(name)
    if described and described.error_code == ErrorCode.GROUP_ID_NOT_FOUND:
        raise no_such("group")
    if described is None or described.error_code:
        raise _no_coordinator()
    return described


def _no_coordinator() -> Refusal:
    detail = "Its coordinator is down or is taking over. Try again in a moment."
    return Refusal(503, "The group cannot be looked up", detail)


async def _members(request: PageRequest, described: Description) -> list[MemberRow]:
    if isinstance(described, DescribedQueue):
        sharers = paced(described.members, request.clock)
        return [_share_member(request, member) async for member in sharers]
    if not isinstance(described, DescribedGroup):
        members = paced(described.members, request.clock)
        return [_consumer_member(request, member) async for member in members]
    rows, assigned = [], 0
    async for each in paced(described.members, request.clock):
        is_legible = described.protocol_type == CONSUMER and assigned < _ASSIGNED_MAX
        own = _assigned(request, each.member_assignment) if is_legible else []
        assigned += len(own)
        names = each.member_id, each.client_id, each.client_host, each.group_instance_id
        rows.append(MemberRow(*names, own))
    return rows


def _consumer_member(request: PageRequest, member: consumer_group_describe.Member) -> MemberRow:
    return MemberRow(
        *(member.member_id, member.client_id, member.client_host, member.instance_id),
        assignment=_visible(request, member.assignment),
        target=_visible(request, member.target_assignment),
        epoch=member.member_epoch,
        is_classic=member.member_type == _CLASSIC_MEMBER,
    )


def _share_member(request: PageRequest, member: share_group_describe.Member) -> MemberRow:
    names = member.member_id, member.client_id, member.client_host, None
    return MemberRow(*names, _visible(request, member.assignment), epoch=member.member_epoch)


def _visible(
    request: PageRequest,
    assignment: consumer_group_describe.Assignment | share_group_describe.Assignment | None,
) -> list[Partition]:
    return [
        (topic.topic_name, index)
        for topic in (assignment.topic_partitions if assignment else ())
        if request.visible_topic(topic.topic_name)
        for index in topic.partitions
    ]


def _assigned(request: PageRequest, assignment: bytes) -> list[Partition]:
    try:
        topics = read_embedded(ConsumerAssignment, assignment[:_ASSIGNMENT_BYTES_MAX]).topics
    except codec.MalformedMessage:
        return []
    return [(t.name, i) for t in topics if request.visible_topic(t.name) for i in t.partitions]


async def _lag_chart(request: PageRequest, name: str, points_max: int) -> charts.Chart | None:
    points: list[charts.Point] = []
    last, lag = None, None
    async for sample in paced(list(request.history.samples), request.clock):
        if (lags := sample.lags.get(name)) is not last:
            last, lag = lags, visible_lag(request.viewer, lags)
        points.append((sample.time_ms, lag.waiting if lag else None))
    await asyncio.sleep(0)  # A page draws one for each row.
    return charts.chart(points, points_max)
