"""What a restored store must be told of all that came after its backup. Pure decisions.

The changes may be committed piece by piece. Planning again after any piece gives the rest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import (
    INTERNAL_TOPICS,
    Features,
    MetadataRecord,
    PartitionState,
    Topic,
    TopicReport,
    parse,
)
from floodmark.cluster.restore.copy import skipped_epoch
from floodmark.cluster.restore.histories import Histories
from floodmark.cluster.stores.interface import Change
from floodmark.protocol.identifiers import PartitionId

#: For a topic whose settings no directory knows. They remove nothing that could have been wanted.
_CAUTIOUS = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_INTERNAL = {"cleanup.policy": "compact", "unclean.leader.election.enable": "false"}


def plan_restore(
    image: MetadataImage, protect: Callable[[str], Sequence[MetadataRecord]]
) -> Iterator[Change]:
    """`protect` gives the records that must be in place before a topic of that name comes back."""
    histories = Histories(image)
    yield from _broker_changes(image, histories)
    yield from _feature_changes(image, histories)
    by_name: dict[str, dict[bytes, list[TopicReport]]] = {
        topic.name: {topic.topic_id: []} for topic in image.topics.values()
    }
    for report in histories.topic_reports:
        by_name.setdefault(report.name, {}).setdefault(report.topic_id, []).append(report)
    for name, by_id in by_name.items():
        old = image.topics.get(name)
        topic_id = max(
            by_id, key=lambda key: (_last_use(histories, by_id[key]), key in image.topics_by_id)
        )
        if old is None or old.topic_id != topic_id:
            yield from (record.put() for record in protect(name))
            yield from (state.delete() for state in (image.states(old) if old else ()))
            old = Topic(name, topic_id, (), _INTERNAL if name in INTERNAL_TOPICS else _CAUTIOUS)
        yield from _topic_changes(image, histories, old, by_id[topic_id])


def _broker_changes(image: MetadataImage, histories: Histories) -> Iterator[Change]:
    for node_id in image.members:
        if node_id not in histories.reports:
            yield replace(image.nodes[node_id], removed=True).put()
    witnesses = [(None, histories.latest), *histories.reports.items()]
    for subject, report in witnesses:
        old = image.overrides(subject)
        settings = report.overrides.get(old.key, old.settings)
        if settings != old.settings and histories.knows_better(report.node_id):
            yield replace(old, settings=settings).put()


def _feature_changes(image: MetadataImage, histories: Histories) -> Iterator[Change]:
    """The levels come back before any broker serves, since clients take their absence as final."""
    report, key = histories.latest, Features().key
    known = parse(key, report.features.encode(), 0) if report.features else None
    if isinstance(known, Features) and known.epoch > (image.features or Features(-1)).epoch:
        yield known.put()


def _last_use(histories: Histories, reports: Sequence[TopicReport]) -> tuple[int, int]:
    """Of two topics with one name, this is higher for the one made after the other was deleted."""
    uses = (
        (histories.recency(report.node_id), log.in_sync_at)
        for report in reports
        for log in report.logs
        if histories.was_in_sync_since(report.node_id, log)
    )
    return max(uses, default=(0, 0))


def _topic_changes(
    image: MetadataImage, histories: Histories, topic: Topic, reports: Sequence[TopicReport]
) -> Iterator[Change]:
    assignment = list(topic.assignment)
    held = (log.partition + 1 for report in reports for log in report.logs)
    for partition in range(max((len(assignment), *held))):
        key = PartitionId(topic.topic_id, partition)
        if partition == len(assignment):
            # One that nobody holds was never written to, and gets its neighbour's brokers.
            neighbour = assignment[-1] if assignment else (reports[0].node_id,)
            assignment.append(tuple(histories.holders.get(key) or neighbour))
        old = image.partitions.get(key)
        state = old or PartitionState(*key, assignment[partition], min_isr=1)
        if (new := _placed(image, histories, state)) != old:
            yield new.put()
    settings = _settings(histories, topic, reports)
    if (grown := replace(topic, assignment=tuple(assignment), settings=settings)) != topic:
        yield grown.put()


def _settings(
    histories: Histories, topic: Topic, reports: Sequence[TopicReport]
) -> Mapping[str, str]:
    """The latest that a directory knows. The backup's may have a shorter retention."""
    known = [
        ((report.node_id in histories.original, histories.recency(report.node_id)), report.settings)
        for report in reports
        if report.settings is not None
        and (not topic.assignment or histories.knows_better(report.node_id))
    ]
    return max(known, key=lambda pair: pair[0])[1] if known else topic.settings


def _placed(image: MetadataImage, histories: Histories, state: PartitionState) -> PartitionState:
    """The state with its replicas where the logs are, waiting to hear which log is the longest."""
    assert image.restore is not None
    holders = histories.holders.get(state.partition_id, {})
    present = [node for node in state.replicas if node in histories.reports]
    if len(present) < len(state.replicas) or any(node not in present for node in holders):
        # It has moved. Those that have deleted their logs stay only to keep up the number.
        keeping = [*(n for n in present if n in holders), *(n for n in holders if n not in present)]
        spare = [node for node in (*present, *histories.reports) if node not in keeping]
        count = max(len(state.target or state.replicas), len(keeping))
        replicas = tuple(dict.fromkeys((*keeping, *spare)))[:count]
        state = replace(state, replicas=replicas, target=(), origin=())
    last_epoch = max((0, *(log.last_epoch for log in holders.values())))
    if last_epoch >= state.leader_epoch:
        state = replace(state, leader_epoch=skipped_epoch(last_epoch, image.restore.clock_epoch))
    min_isr = min(state.min_isr, len(state.replicas))
    return replace(state, min_isr=min_isr, last_known=state.replicas)
