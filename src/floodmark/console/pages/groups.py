"""The list of groups, furthest behind first, and one group with its members and its lag."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from floodmark.console import charts
from floodmark.console.history import Lags, lags_of
from floodmark.console.lookups import Offsets, TopicPartition
from floodmark.console.pages.visit import Content, Refusal, Visit, no_such
from floodmark.console.viewer import Viewer
from floodmark.coordinators.groups.retention import CONSUMER
from floodmark.metadata.model import OFFSETS_TOPIC
from floodmark.protocol import codec
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.describe_groups import (
    DescribedGroup,
    DescribedGroupMember,
    DescribeGroupsRequest,
)
from floodmark.protocol.schema import Message, wire
from floodmark.runtime.tasks import Pacer

#: Members write their assignments themselves. This much holds some 16,000 partitions.
_ASSIGNMENT_BYTES_MAX = 64 << 10
_ASSIGNED_MAX = 50_000


@dataclass(slots=True)
class AssignedTopic:
    name: str = wire("string")
    partitions: Sequence[int] = wire(["int32"])


@dataclass(slots=True)
class Assignment(Message):
    """How every version of a consumer's assignment begins."""

    VERSIONS = range(0, 1)

    version: int = wire("int16")
    topics: Sequence[AssignedTopic] = wire([AssignedTopic])


class GroupRow(NamedTuple):
    name: str
    state: str
    topics: list[str]
    lag: int | None


class OffsetRow(NamedTuple):
    topic: str
    partition: int
    committed: int | None
    high_watermark: int | None
    lag: int | None
    reader: DescribedGroupMember | None


def visible_lag(viewer: Viewer, lags: Lags | None) -> int | None:
    """The sum over the topics that the viewer may see, if every part of it is known."""
    parts = [lag for topic, lag in lags or () if viewer.sees_topic(topic)]
    return None if lags is None or None in parts else sum(filter(None, parts))


async def groups(visit: Visit) -> Content:
    viewer, lookups = visit.viewer, visit.lookups
    listing, pacer = await lookups.list_groups(), Pacer(visit.broker.environment.clock)
    names = []
    for name in listing.groups:
        if pacer.is_due():
            await pacer.rest()
        if visit.matches(name) and viewer.sees_group(name):
            names.append(name)
    committed = await lookups.committed_offsets(names)
    read: Offsets = {}
    for offsets in committed.values():
        if pacer.is_due():
            await pacer.rest()
        read.update(offsets)
    ends = await lookups.high_watermarks(read)
    rows = []
    for name in names:
        if pacer.is_due():
            await pacer.rest()
        lags = lags_of(committed[name], ends) if name in committed else None
        topics = sorted(topic for topic, _ in lags or () if viewer.sees_topic(topic))
        rows.append(
            GroupRow(name, listing.groups[name].group_state, topics, visible_lag(viewer, lags))
        )
    rows.sort(key=lambda row: (row.lag is not None, -(row.lag or 0), row.name))
    paging, trends = visit.page_of(rows), []
    for row in paging.rows:
        trends.append(await _lag_chart(visit, row.name, charts.SPARK_POINTS))
    return {
        "paging": paging,
        "trends": trends,
        "search": visit.search,
        "is_complete": listing.is_complete,
    }


async def group(visit: Visit) -> Content:
    name, viewer, lookups = visit.query.get("name", ""), visit.viewer, visit.lookups
    described = await _describe(visit, name)
    everything = (await lookups.committed_offsets([name])).get(name)
    if everything is None:
        raise _no_coordinator()
    committed: Offsets = {
        at: n for at, n in everything.items() if n >= 0 and viewer.sees_topic(at[0])
    }
    readers, shares = await _readers(visit, described)
    partitions = sorted({**committed, **readers})
    ends = await lookups.high_watermarks(partitions)

    def row(at: TopicPartition) -> OffsetRow:
        offset, end = committed.get(at), ends.get(at)
        lag = None if offset is None or end is None else max(end - offset, 0)
        return OffsetRow(*at, offset, end, lag, readers.get(at))

    rows = sorted(map(row, partitions), key=lambda each: -(each.lag or 0))
    return {
        "group": described,
        "coordinator": lookups.coordinator(name),
        "lag": visible_lag(viewer, lags_of(committed, ends)),
        "lag_max": max((each.lag or 0 for each in rows), default=0),
        "trend": await _lag_chart(visit, name, charts.CHART_POINTS),
        "offsets": visit.page_of(rows),
        "members": visit.page_of(list(zip(described.members, shares, strict=True)), "members"),
    }


async def _describe(visit: Visit, name: str) -> DescribedGroup:
    is_possible = OFFSETS_TOPIC in visit.broker.view.image.topics and len(name.encode()) < 2**15
    if not is_possible or not visit.viewer.sees_group(name):
        raise no_such("group")
    request = DescribeGroupsRequest([name])
    response = await visit.lookups.peers.ask(visit.lookups.coordinator(name), request, 6)
    described: DescribedGroup | None = response.groups[0] if response else None
    if described and described.error_code == ErrorCode.GROUP_ID_NOT_FOUND:
        raise no_such("group")
    if described is None or described.error_code:
        raise _no_coordinator()
    return described


def _no_coordinator() -> Refusal:
    detail = "Its coordinator is down or is taking over. Try again in a moment."
    return Refusal(503, "The group cannot be looked up", detail)


async def _readers(
    visit: Visit, described: DescribedGroup
) -> tuple[dict[TopicPartition, DescribedGroupMember], list[int]]:
    """Who reads each partition, and how many each member has."""
    readers: dict[TopicPartition, DescribedGroupMember] = {}
    shares, pacer = [], Pacer(visit.broker.environment.clock)
    for member in described.members:
        if pacer.is_due():
            await pacer.rest()
        is_legible = described.protocol_type == CONSUMER and len(readers) < _ASSIGNED_MAX
        own = _assigned(visit.viewer, member.member_assignment) if is_legible else []
        readers.update(dict.fromkeys(own, member))
        shares.append(len(own))
    return readers, shares


def _assigned(viewer: Viewer, assignment: bytes) -> list[TopicPartition]:
    try:
        topics = codec.decode(Assignment, 0, assignment[:_ASSIGNMENT_BYTES_MAX]).topics
    except codec.MalformedMessage:
        return []
    return [(t.name, index) for t in topics if viewer.topic(t.name) for index in t.partitions]


async def _lag_chart(visit: Visit, name: str, points_max: int) -> charts.Chart | None:
    points: list[charts.Point] = []
    last, lag, pacer = None, None, Pacer(visit.broker.environment.clock)
    for sample in list(visit.history.samples):
        if (lags := sample.lags.get(name)) is not last:
            last, lag = lags, visible_lag(visit.viewer, lags)
        points.append((sample.time_ms, lag))
        if pacer.is_due():
            await pacer.rest()
    await pacer.rest()
    return charts.chart(points, points_max)
