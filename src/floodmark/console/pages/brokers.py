"""The brokers, up or down, with the work and the disk of each."""

import asyncio
from collections import Counter
from typing import NamedTuple

from floodmark.console.pages.visit import Content, Visit, forbidden
from floodmark.metadata.model import Registration
from floodmark.protocol.messages.describe_log_dirs import DescribeLogDirsRequest
from floodmark.runtime.tasks import Pacer

_NEARLY_FULL = 0.9


class Row(NamedTuple):
    node_id: int
    registration: Registration | None
    level: str
    status: str
    leads: int
    replicas: int
    out_of_sync: int
    #: Total and free bytes, if it told.
    disk: tuple[int, int] | None


async def brokers(visit: Visit) -> Content:
    if not visit.viewer.sees_cluster():
        raise forbidden("Describe on the cluster")
    image, peers = visit.broker.view.image, visit.lookups.peers
    members, request = image.members, DescribeLogDirsRequest(topics=[])
    answers = await asyncio.gather(*(peers.ask(node, request, 4) for node in members))

    leads: Counter[int] = Counter()
    replicas: Counter[int] = Counter()
    in_sync: Counter[int] = Counter()
    pacer = Pacer(visit.broker.environment.clock)
    for topic in list(image.topics.values()):
        if pacer.is_due():
            await pacer.rest()
        for state in image.states(topic) if visit.viewer.sees_topic(topic.name) else ():
            leads[state.leader] += 1
            replicas.update(state.replicas)
            in_sync.update(node for node in state.isr if node in image.brokers)

    rows = []
    for node, answer in zip(members, answers, strict=True):
        registration, behind = image.brokers.get(node), replicas[node] - in_sync[node]
        found = [r for r in (answer.results if answer else ()) if r.total_bytes > 0]
        disk = (found[0].total_bytes, found[0].usable_bytes) if found else None
        if registration is None:
            status = "bad", "Down"
        elif answer is None:
            status = "unknown", "Not answering"
        elif registration.stopping:
            status = "warn", "Stopping"
        elif disk and disk[1] < (1 - _NEARLY_FULL) * disk[0]:
            status = "warn", "Disk nearly full"
        else:
            status = ("warn", "Behind") if behind else ("good", "Up")
        rows.append(Row(node, registration, *status, leads[node], replicas[node], behind, disk))
    return {
        "rows": rows,
        "controller": image.controller and image.controller.node_id,
        "cluster_id": image.cluster and image.cluster.cluster_id,
    }
