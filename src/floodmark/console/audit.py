"""The health of every topic that a viewer may see, and what the audit's rules find in them.

Topics with the same settings on the same brokers are judged once, and a fault that many of them
share is one finding.
"""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from floodmark.admin import backlogs
from floodmark.admin.health import TopicHealth, health_of
from floodmark.admin.lag import GroupOffsets
from floodmark.admin.offsets import Partition
from floodmark.audit import live, model, vocabulary
from floodmark.audit.model import Finding, Purpose, Risk, Severity
from floodmark.audit.rules import clusters
from floodmark.audit.rules.declaration import Rule
from floodmark.cluster.controller.config_edits import ResourceType
from floodmark.cluster.records import PartitionState, Registration, Topic
from floodmark.cluster.view import ClusterView
from floodmark.console.access import Viewer
from floodmark.console.lookups import Lookups
from floodmark.partition.maintenance.reports import Hold, Inquiry, Rot
from floodmark.partition.maintenance.retention import REMEDIES
from floodmark.protocol.messages.describe_configs import (
    DescribeConfigsRequest,
    DescribeConfigsResource,
)
from floodmark.runtime.environment import Clock
from floodmark.runtime.os_filesystem import is_cleared
from floodmark.runtime.tasks import Pacer, paced
from floodmark.server.reporting import LIST_GROUPS_VERSION, report_in, request_for
from floodmark.storage.space import CROWDED_PERCENT

#: Replicas that are out of sync are shown as health, and not a second time as a finding.
_RULES = [
    rule
    for rule in vars(clusters).values()
    if isinstance(rule, Rule) and rule is not clusters.under_replicated
]


@dataclass(slots=True)
class Subjects:
    """What one finding applies to."""

    topics: dict[str, None] = field(default_factory=dict)
    groups: dict[str, None] = field(default_factory=dict)
    #: Brokers whose defaults would give the fault to a topic that is yet to be made.
    brokers: dict[int, None] = field(default_factory=dict)
    origins: dict[str, None] = field(default_factory=dict)


class ClusterAudit:
    """Each `examine_` method adds to `findings`, as far as the viewer may see."""

    def __init__(self, view: ClusterView, clock: Clock, lookups: Lookups, viewer: Viewer) -> None:
        self.topics: list[TopicHealth] = []
        self.by_topic: dict[str, list[Finding]] = {}
        #: Brokers that are registered and did not answer.
        self.silent: list[int] = []
        self._view = view
        self._clock = clock
        self._lookups = lookups
        self._viewer = viewer
        self._found: defaultdict[Finding, Subjects] = defaultdict(Subjects)
        self._brokers: dict[int, model.Broker] = {}
        self._judged: dict[Hashable, tuple[model.Topic, list[Finding]]] = {}
        self._described: dict[Hashable, live.Entries] = {}
        self._audited: dict[str, model.Topic] = {}

    @property
    def findings(self) -> list[tuple[Finding, Subjects]]:
        """Errors first, and then what applies to most topics."""
        return sorted(self._found.items(), key=lambda f: (f[0].severity, -len(f[1].topics)))

    @property
    def is_synced(self) -> bool | None:
        """Whether every topic syncs before it acknowledges, or None if the viewer cannot know."""
        found = (finding for name in self._audited for finding in self.by_topic[name])
        if any(finding.rule == clusters.no_sync.name for finding in found):
            return False
        return all(h.name in self._audited or h.is_internal for h in self.topics) or None

    async def examine_brokers(self) -> None:
        registered = list(self._view.image.brokers.values())
        await asyncio.gather(*map(self._examine_broker, registered))
        self.silent.sort()

    async def examine_storage(self) -> None:
        """Find data that is kept for a group, or has rotted."""
        client, viewer, request = self._lookups.client, self._viewer, request_for(Inquiry())
        nodes = list(self._view.image.brokers)
        answers = await asyncio.gather(
            *(client.ask(n, request, LIST_GROUPS_VERSION) for n in nodes)
        )
        for node_id, report in zip(nodes, map(report_in, answers), strict=True):
            for hold in report.holds if report else ():
                is_hidden = hold.group_id is not None and not viewer.sees_group(hold.group_id)
                if viewer.sees_topic(hold.topic_name) and not is_hidden:
                    subjects = self._subjects(_hold_finding(hold))
                    subjects.topics[hold.topic_name] = None
                    if hold.group_id is not None:
                        subjects.groups[hold.group_id] = None
            for rot in report.rot if report else ():
                if viewer.sees_topic(rot.topic_name):
                    self._subjects(_rot_finding(rot, node_id)).topics[rot.topic_name] = None

    async def examine_topics(self, topics: Sequence[Topic] | None = None) -> None:
        image, viewer = self._view.image, self._viewer
        for node_id, registration in image.brokers.items():
            self._brokers.setdefault(node_id, self._audited_broker(registration, {}))
        async for topic in paced(topics or list(image.topics.values()), self._clock):
            if not viewer.sees_topic(topic.name):
                continue
            states = list(image.states(topic))
            self.topics.append(health_of(topic.name, topic.is_internal, states, image.brokers))
            if viewer.sees_topic_settings(topic.name):
                self._audited[topic.name], self.by_topic[topic.name] = self._judge(topic, states)
                for finding in self.by_topic[topic.name]:
                    self._subjects(finding).topics[topic.name] = None

    def examine_defaults(self) -> None:
        """Judge the topics that the brokers would create. Examine brokers and topics first."""
        if not self._viewer.sees_cluster_settings():
            return
        present = {live.INTERNAL.get(health.name, Purpose.RECORDS) for health in self.topics}
        present |= {p for name, p in live.INTERNAL.items() if name in self._view.image.topics}
        for node_id, broker in sorted(self._brokers.items()):
            for finding in self._findings(live.future_topics([broker], present)):
                self._subjects(finding).brokers[node_id] = None

    def examine_data_directory(self, node_id: int, data_dir: str) -> None:
        """This broker's own."""
        origin = self._view.static.place_in_file("log.dirs")
        if origin and self._viewer.sees_cluster_settings() and is_cleared(data_dir):
            why = f"Broker {node_id} keeps its data in a place that the system clears."
            fix = "Stop it, move the directory to a lasting place, and change `log.dirs`."
            facts = "log.dirs", data_dir, origin
            self._subjects(Finding("temporary-data", Risk.LOSS, Severity.ERROR, *facts, why, fix))

    async def examine_backlogs(self, behind: Sequence[tuple[str, str]]) -> None:
        """See whether retention is overtaking these groups in these topics."""
        lookups, audited, clock = self._lookups, self._audited, self._clock
        behind = [
            (group, topic)
            for group, topic in behind
            if topic in audited and backlogs.expires(audited[topic])
            if self._viewer.sees_group(group)
        ]
        logs = await lookups.logs([GroupOffsets({}, {topic for _, topic in behind})])
        young: dict[Partition, int] = {}
        for moment, limited in backlogs.old_before_ms(logs.ends, audited, clock.wall_ms()).items():
            young |= await lookups.first_younger(limited, moment)
        # Last, so that a group which has moved on meanwhile is not blamed.
        groups = await lookups.group_offsets(dict.fromkeys(group for group, _ in behind))
        reading = {(name, topic) for name, group in groups.items() for topic in group.topics}
        pacer = Pacer(clock)
        for group, topic in filter(reading.__contains__, behind):
            found: dict[tuple[str, bool], model.Backlog] = {}
            for at in logs.partitions([topic]):
                if pacer.is_due():
                    await pacer.rest()
                offsets = groups[group]
                offset = logs.position(offsets, at)
                # A lag of one may be a transaction's marker, which no consumer is given.
                if offset is not None and logs.lag(at, offset) == (1, 0):
                    continue
                if backlog := backlogs.backlog(group, at, offsets, audited[topic], logs, young):
                    found[backlog.limit.name, backlog.deleted > 0] = backlog
            for finding in self._findings([], list(found.values())):
                subjects = self._subjects(finding)
                subjects.groups[group] = subjects.topics[topic] = None

    async def _examine_broker(self, registration: Registration) -> None:
        node_id = registration.node_id
        asked = DescribeConfigsResource(ResourceType.BROKER, str(node_id), list(vocabulary.BROKER))
        response = await self._lookups.client.ask(node_id, DescribeConfigsRequest([asked]), 4)
        if response is None:
            self.silent.append(node_id)
        else:
            entries = {
                c.name: (c.value, c.config_source) for r in response.results for c in r.configs
            }
            self._brokers[node_id] = self._audited_broker(registration, entries)

    def _audited_broker(self, known: Registration, entries: live.Entries) -> model.Broker:
        is_alone = len(self._view.image.members) == 1
        return live.live_broker(known.node_id, known.host, known.rack, entries, is_alone=is_alone)

    def _judge(
        self, topic: Topic, states: Sequence[PartitionState]
    ) -> tuple[model.Topic, list[Finding]]:
        view, settings = self._view, tuple(sorted(topic.settings.items()))
        placements = tuple(sorted({tuple(sorted(state.replicas)) for state in states}))
        kind = live.INTERNAL.get(topic.name), settings, placements
        if kind not in self._judged:
            if settings not in self._described:
                described = view.static.describe_topic(topic.settings, *view.overrides())
                self._described[settings] = {d.name: (d.value, d.source) for d in described}
            partitions = [model.Partition(0, nodes[0], nodes, nodes) for nodes in placements]
            audited = live.live_topic(topic.name, partitions, self._described[settings])
            self._judged[kind] = audited, list(dict.fromkeys(self._findings([audited])))
        return self._judged[kind]

    def _findings(
        self, topics: Sequence[model.Topic], behind: Sequence[model.Backlog] = ()
    ) -> Iterator[Finding]:
        size = len(self._view.image.members)
        setup = model.Setup(clusters=[model.Cluster(self._brokers, topics, size, behind)])
        return (rule.finding(fault) for rule in _RULES for fault in rule.check(setup))

    def _subjects(self, finding: Finding) -> Subjects:
        subjects = self._found[replace(finding, origin="")]
        subjects.origins[finding.origin] = None
        return subjects


def _hold_finding(hold: Hold) -> Finding:
    why, fix = "A group has not read messages that are over seven days old.", f"{REMEDIES}."
    if hold.group_id is None:
        why = "Messages are over seven days old, and a coordinator cannot say if they were read."
        fix = "Bring back the brokers that hold `__consumer_offsets`, or finish their upgrade."
    why += f" They are kept until a disk is {CROWDED_PERCENT}% full, and then deleted."
    return Finding(
        "unread-kept", Risk.LOSS, Severity.WARNING, "retention.ms", "unset", "", why, fix
    )


def _rot_finding(rot: Rot, node_id: int) -> Finding:
    why = (
        f"The only copy of partition {rot.partition} has rotted, on broker {node_id}. The partition"
        " goes offline when a reader gets to that place."
    )
    fix = "Restore a backup, or stop the broker and run `floodmark log repair`."
    return Finding("rot", Risk.LOSS, Severity.ERROR, "offset", str(rot.offset), "", why, fix)
