"""Describes a running Floodmark or Kafka cluster for the audit. It only asks, and never writes."""

import time
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ConfigResource,
    ResourceType,
)

from floodmark.admin import backlogs
from floodmark.admin.groups import offsets_of, offsets_of_each, offsets_of_every_group
from floodmark.admin.kafka import direct
from floodmark.admin.kafka.connection import Connection, results_by_name
from floodmark.admin.kafka.errors import explain
from floodmark.admin.kafka.first_records import first_timestamps
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S
from floodmark.admin.live_queues import described, entries_of, queue_names, read_share_groups
from floodmark.admin.offsets import Partition, list_offsets_request, listed_offsets
from floodmark.admin.wording import counted, some_partitions
from floodmark.audit import live, model
from floodmark.audit.model import Backlog, Cluster, Notes, NotJudged, Topic
from floodmark.protocol.identifiers import BY_RETENTION_AGE

_TOPICS_PER_REQUEST = 200
_LIST_OFFSETS_VERSION = 5


def read_live_cluster(connection: Connection, only: Sequence[str], notes: Notes) -> Cluster:
    nodes = connection.brokers()
    settings = {node.id: described(connection, ResourceType.BROKER, str(node.id)) for node in nodes}
    brokers = {
        node.id: live.live_broker(
            node.id, node.host, node.rack, settings[node.id], is_alone=len(nodes) == 1
        )
        for node in sorted(nodes, key=lambda n: n.id)
    }
    listed = connection.topics()
    for name in only:
        if name not in listed:
            raise connection.no_such_topic(name)
    names = [name for name in sorted(listed) if not only or name in only or name in live.INTERNAL]
    topics = {
        name: _topic(name, listed[name], entries)
        for name, entries in _describe_topics(connection, names).items()
    }

    present = {topic.purpose for topic in topics.values()}
    planned = live.future_topics(brokers.values(), present, with_new=not only)
    server = live.server_of(next(iter(brokers.values())).settings)
    notes.append(
        f"{connection.bootstrap}: {counted(len(brokers), 'broker')} of {server}, "
        f"and {counted(len(topics), 'topic')}."
    )
    first = nodes[0]
    queue_ids = queue_names(connection, settings[first.id], listed, notes)
    unknowns: list[str] = []
    expiring = {name: topic for name, topic in topics.items() if backlogs.expires(topic)}
    try:
        behind = list(_backlogs(connection, expiring, queue_ids, unknowns)) if expiring else []
    except KafkaException as error:  # A cluster in trouble is when the other findings matter most.
        behind = []
        unknowns.append(f"The lag of groups was not checked: {explain(error.args[0])}")
    fix = "Audit again once the cluster answers, as a user who may describe all of it."
    notes.extend(NotJudged(connection.bootstrap, "lag", why, fix) for why in unknowns)
    for topic in (*topics.values(), *planned):
        for name in sorted(live.REPORTED - topic.settings.keys()):
            notes.append(NotJudged(connection.bootstrap, name, "It was not reported.", fix))
    broker = settings[first.id]
    queues = list(read_share_groups(connection, queue_ids, first, broker, listed, only, notes))
    return Cluster(brokers, [*topics.values(), *planned], len(brokers), behind, share_groups=queues)


def _describe_topics(connection: Connection, names: Sequence[str]) -> dict[str, live.Entries]:
    entries: dict[str, live.Entries] = {}
    for start in range(0, len(names), _TOPICS_PER_REQUEST):
        batch = names[start : start + _TOPICS_PER_REQUEST]
        resources = [ConfigResource(ResourceType.TOPIC, name) for name in batch]
        answers = connection.admin.describe_configs(resources, request_timeout=REQUEST_TIMEOUT_S)
        entries |= {name: entries_of(found) for name, found in results_by_name(answers).items()}
    return entries


def _topic(name: str, listing: Any, entries: live.Entries) -> Topic:
    partitions = [
        model.Partition(index, p.leader if p.leader >= 0 else None, p.replicas, p.isrs)
        for index, p in sorted(listing.partitions.items())
    ]
    return live.live_topic(name, partitions, entries)


def _backlogs(
    connection: Connection, topics: Mapping[str, Topic], queues: list[str], unknowns: list[str]
) -> Iterator[Backlog]:
    """A sentence on whatever could not be judged is added to `unknowns`."""
    groups = offsets_of_every_group(connection, unknowns)
    groups |= offsets_of_each(connection, queues, unknowns)
    read = sorted({topic for offsets in groups.values() for topic in offsets.topics} & set(topics))
    logs = connection.logs(read)
    young = _first_young_offsets(connection, topics, list(logs.ends), unknowns)
    for group, offsets in groups.items():
        unknown: list[Partition] = []
        near: dict[Partition, Backlog] = {}
        lost: dict[Partition, Backlog] = {}
        for at in logs.partitions(topic for topic in offsets.topics if topic in topics):
            if logs.lag_in(offsets, at) is None:
                unknown.append(at)
            elif found := backlogs.backlog(group, at, offsets, topics[at[0]], logs, young):
                (lost if found.deleted else near)[at] = found
        if unknown:
            unknowns.append(
                f"The lag of group {group} is unknown in {some_partitions(unknown)}. "
                "See `floodmark groups describe`."
            )
        if lost:  # Or the group read on, and then they were deleted.
            latest = offsets_of(connection, group).committed
            yield from (b for at, b in lost.items() if latest.get(at, 0) < logs.starts[at])
        positions = {at: offsets.committed.get(at, logs.starts[at]) for at in near}
        # A transaction's marker looks like lag.
        firsts = first_timestamps(connection, positions)
        caught_up = {at for at, timestamp in firsts.items() if timestamp is None}
        yield from (backlog for at, backlog in near.items() if at not in caught_up)


def _first_young_offsets(
    connection: Connection,
    topics: Mapping[str, Topic],
    partitions: Sequence[Partition],
    unknowns: list[str],
) -> dict[Partition, int]:
    """Below them, records have used up most of their time."""
    by_moment = backlogs.old_before_ms(partitions, topics, int(time.time() * 1000))
    found: dict[Partition, int] = {}
    for moment, limited in by_moment.items():
        if backlogs.ages_from_append(topics[limited[0][0]]):
            found |= _ask_leaders(connection, topics, limited, moment)
        else:
            found |= connection.offsets_at(limited, moment)
    if silent := [at for limited in by_moment.values() for at in limited if at not in found]:
        unknowns.append(
            f"The age of the records is unknown in {some_partitions(silent)}, "
            "whose leader could not be asked."
        )
    return found


def _ask_leaders(
    connection: Connection,
    topics: Mapping[str, Topic],
    partitions: Sequence[Partition],
    moment: int,
) -> dict[Partition, int]:
    """Only a leader knows when it appended a record, and librdkafka has no call to ask that."""
    names = {name for name, _ in partitions}
    leaders = {(name, p.index): p.leader for name in names for p in topics[name].partitions}
    asked = [
        (node, list_offsets_request(led, moment, BY_RETENTION_AGE))
        for node in connection.brokers()
        if (led := [partition for partition in partitions if leaders.get(partition) == node.id])
    ]
    answers = direct.ask_if_able(
        connection.settings, asked, _LIST_OFFSETS_VERSION, REQUEST_TIMEOUT_S
    )
    return dict(ChainMap(*map(listed_offsets, answers.values())))
