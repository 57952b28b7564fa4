"""The list of topics, worst first, and one topic with its replicas and traffic."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from floodmark.admin.health import Condition, TopicHealth, condition_of
from floodmark.admin.offsets import Offsets, Partition
from floodmark.audit.model import Severity
from floodmark.cluster.records import PartitionState, Topic
from floodmark.config import ConfigSource
from floodmark.console import charts
from floodmark.console.pages import queues
from floodmark.console.pages.request import ROWS_PER_PAGE, Content, PageRequest, no_such
from floodmark.runtime.tasks import paced

_SKEW_SPAN_S = 300
_ALWAYS_SHOWN = ("durability", "min.insync.replicas", "cleanup.policy", "retention.ms")


class TopicRow(NamedTuple):
    health: TopicHealth
    is_at_risk: bool
    is_skewed: bool
    rate: float | None
    traffic: charts.Chart | None


class ReplicaRow(NamedTuple):
    node_id: int
    #: "leader", "in sync", "joining", "out of sync" or "down".
    role: str
    end_offset: int | None
    #: Past the high watermark, if both are known, and where that is drawn.
    distance: int | None
    x: float | None


class PartitionRow(NamedTuple):
    partition: int
    condition: Condition
    start_offset: int | None
    high_watermark: int | None
    replicas: list[ReplicaRow]
    records: int
    is_hot: bool


async def topics(request: PageRequest) -> Content:
    audit = request.audit()
    await audit.examine_topics()
    rule = request.query.get("finding")

    def is_at_risk(name: str) -> bool:
        return any(finding.severity is Severity.ERROR for finding in audit.by_topic.get(name, ()))

    def is_wanted(name: str) -> bool:
        found = audit.by_topic.get(name, ())
        return request.matches(name) and (not rule or any(each.rule == rule for each in found))

    def rank(health: TopicHealth) -> tuple[int, bool, bool, bool, str]:
        name, is_internal = health.name, health.is_internal
        return health.condition, not is_at_risk(name), name not in skewed, is_internal, name.lower()

    wanted = [health for health in audit.topics if is_wanted(health.name)]
    skewed = await _skewed(request, [health.name for health in wanted])
    paging = request.page_of(sorted(wanted, key=rank))
    rows = []
    async for health in paced(paging.rows, request.clock):
        name = health.name
        rate, traffic = request.rate([name]), request.traffic([name], charts.SPARK_POINTS)
        rows.append(TopicRow(health, is_at_risk(name), name in skewed, rate, traffic))
    return {"paging": paging, "rows": rows, "search": request.search, "rule": rule}


async def topic(request: PageRequest) -> Content:
    found = request.visible_topic(request.topic_name)
    if found is None:
        raise no_such("topic")
    view, lookups, audit = request.view, request.lookups, request.audit()
    await audit.examine_topics([found])
    if not audit.topics:
        raise no_such("topic")
    records = _recent_records(request, found)
    hot = _hot(found, records)
    states = list(view.image.states(found))
    conditions = [condition_of(state, view.image.brokers) for state in states]
    # What needs a look must not be on a later page.
    pulled = hot if len(states) > ROWS_PER_PAGE else set()
    states.sort(key=lambda state: (conditions[state.partition], state.partition not in pulled))
    paging = request.page_of(states)

    # High watermarks come first, so that a replica which is in sync is never drawn short of one.
    everywhere = [(found.name, state.partition) for state in states]
    starts = await lookups.start_offsets(everywhere)
    high_watermarks = await lookups.high_watermarks(everywhere)
    replicas = await _replicas(request, found, paging.rows, high_watermarks)
    rows = [
        PartitionRow(
            index,
            conditions[index],
            starts.get((found.name, index)),
            high_watermarks.get((found.name, index)),
            replicas[index],
            records[index],
            index in hot,
        )
        for index in (state.partition for state in paging.rows)
    ]
    is_counted = len(starts) == len(high_watermarks) == len(everywhere)
    settings = None
    if request.viewer.sees_topic_settings(found.name):
        described = view.static.describe_topic(found.settings, *view.overrides())
        settings = [
            s for s in described if s.name in _ALWAYS_SHOWN or s.source is ConfigSource.TOPIC
        ]
    return {
        "health": audit.topics[0],
        "findings": audit.findings,
        "paging": paging,
        "rows": rows,
        "stored": sum(high_watermarks.values()) - sum(starts.values()) if is_counted else None,
        "rate": request.rate([found.name]),
        "traffic": request.traffic([found.name]),
        "hot": sorted(hot),
        "hot_records": sum(records[index] for index in hot),
        "records": records.total(),
        "records_max": max(records.values(), default=0),
        "seconds": sum(sample.seconds for sample in request.history.recent(_SKEW_SPAN_S)),
        "settings": settings,
        "queues": await _queues_of(request, found.name),
        "unread_letters": request.history.unread_letters.get(found.name),
        "may_read": request.viewer.reads_topic(found.name),
        "watermark_x": charts.WATERMARK_X,
    }


async def _queues_of(request: PageRequest, name: str) -> list[queues.QueueRow]:
    """Those that read the topic at the last sample."""
    history = request.history
    lags = history.samples[-1].lags if history.samples else {}
    readers = [
        queue
        async for queue in paced(history.standstills, request.clock)
        if any(topic == name for topic, _ in lags.get(queue, ()))
    ]
    return await queues.examine(request, readers, name.__eq__)


async def _skewed(request: PageRequest, names: Sequence[str]) -> set[str]:
    busy = set[bytes]().union(*(sample.records for sample in request.history.recent(_SKEW_SPAN_S)))
    skewed = set()
    async for topic in paced(map(request.view.image.topics.get, names), request.clock):
        if topic and topic.topic_id in busy and _hot(topic, _recent_records(request, topic)):
            skewed.add(topic.name)
    return skewed


def _recent_records(request: PageRequest, topic: Topic) -> Counter[int]:
    records: Counter[int] = Counter()
    for sample in request.history.recent(_SKEW_SPAN_S):
        records.update(sample.records.get(topic.topic_id))
    return records


def _hot(topic: Topic, records: Counter[int]) -> set[int]:
    """The internal topics are keyed by group or producer, so skew is their nature."""
    return set() if topic.is_internal else charts.hot_partitions(records, len(topic.assignment))


async def _replicas(
    request: PageRequest, topic: Topic, states: Sequence[PartitionState], high_watermarks: Offsets
) -> dict[int, list[ReplicaRow]]:
    held: dict[int, list[Partition]] = {}
    for state in states:
        for node in state.replicas:
            held.setdefault(node, []).append((topic.name, state.partition))
    answers = await asyncio.gather(*(request.lookups.end_offsets(*each) for each in held.items()))
    ends = {(n, at): end for n, got in zip(held, answers, strict=True) for at, end in got.items()}
    distances = {
        key: end - high_watermarks[key[1]] for key, end in ends.items() if key[1] in high_watermarks
    }
    reach = -min(distances.values(), default=0), max(distances.values(), default=0)

    def row(state: PartitionState, node: int) -> ReplicaRow:
        if node not in request.view.image.brokers:
            role = "down"
        elif node in state.isr:
            role = "leader" if node == state.leader else "in sync"
        else:
            role = "joining" if node in state.adding else "out of sync"
        key = node, (topic.name, state.partition)
        distance = distances.get(key)
        x = None if distance is None else charts.replica_x(distance, *reach)
        return ReplicaRow(node, role, ends.get(key), distance, x)

    return {state.partition: [row(state, n) for n in sorted(state.replicas)] for state in states}
