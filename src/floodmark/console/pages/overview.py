"""The first page: whether the data is safe, and what to look at if it is not."""

import heapq

from floodmark.admin import health
from floodmark.admin.health import Condition
from floodmark.cluster.stores.space import CONSEQUENCE
from floodmark.console.pages import queues
from floodmark.console.pages.brokers import disks
from floodmark.console.pages.groups import visible_lag, worst_first
from floodmark.console.pages.request import Content, PageRequest
from floodmark.runtime.tasks import paced

_LISTED = 5
_FINDINGS_MAX = 30


async def overview(request: PageRequest) -> Content:
    viewer, audit = request.viewer, request.audit()
    await audit.examine_brokers()
    await audit.examine_topics()
    audit.examine_defaults()
    await audit.examine_storage()
    audit.examine_data_directory(request.node_id, request.data_dir)
    await audit.examine_backlogs(request.history.behind)

    image = request.view.image
    verdict = health.verdict(
        audit.topics,
        is_stale=request.history.is_stale,
        silent=len(audit.silent),
        findings=[finding for finding, _ in audit.findings],
        is_synced=audit.is_synced,
    )
    if remedy := request.store_space.remedy:
        headline = "The metadata store is out of space"
        verdict = health.Verdict("bad", headline, f"{CONSEQUENCE}. {remedy}.")
    unhealthy = [topic for topic in audit.topics if topic.condition is not Condition.IN_SYNC]
    unhealthy.sort(key=lambda each: (each.condition, each.is_internal, each.name))
    names = [each.name for each in audit.topics if not each.is_internal]
    down = [node for node in image.members if node not in image.brokers]
    content: Content = {
        "verdict": verdict,
        "conditions": sorted(health.count_conditions(audit.topics).items()),
        "topic_count": len(names),
        "internal_count": len(audit.topics) - len(names),
        "unhealthy": unhealthy[:_LISTED],
        "unhealthy_count": len(unhealthy),
        "findings": audit.findings[:_FINDINGS_MAX],
        "finding_count": len(audit.findings),
        "is_partly_audited": audit.is_synced is None or not viewer.sees_cluster_settings(),
        "rate": request.rate(names),
        "traffic": request.traffic(names),
        "members": None,
        "misses_brokers": bool(down or audit.silent),
        **await _lagging(request),
        **await _queues(request),
    }
    if viewer.sees_cluster():
        full = [
            node for node, disk in (await disks(request)).items() if disk and disk.is_nearly_full
        ]
        content |= {"members": image.members, "down": down, "silent": audit.silent, "full": full}
    return content


async def _queues(request: PageRequest) -> Content:
    history, viewer = request.history, request.viewer
    still_since = {
        name: min(each.since for each in standstills.values())
        async for name, standstills in paced(history.standstills.items(), request.clock)
        if standstills
    }
    longest_first = sorted(still_since, key=still_since.__getitem__)
    rows = await queues.examine(request, longest_first, viewer.sees_topic)
    troubled = [row for row in rows if row.troubles]
    letters = [
        (topic, count)
        async for topic, count in paced(history.unread_letters.items(), request.clock)
        if count and request.visible_topic(topic)
    ]
    return {
        "troubled": troubled[:_LISTED],
        "letters": heapq.nlargest(_LISTED, letters, key=lambda each: each[1]),
        "queue_trouble_count": len(troubled) + len(letters),
    }


async def _lagging(request: PageRequest) -> Content:
    samples = request.history.samples
    lags = {}
    async for group_id, each in paced((samples[-1].lags if samples else {}).items(), request.clock):
        if request.viewer.sees_group(group_id):
            lags[group_id] = visible_lag(request.viewer, each)
    worst = heapq.nsmallest(_LISTED, lags.items(), key=lambda each: worst_first(each[1]))
    return {"lagging": worst, "misses_groups": request.history.misses_groups}
