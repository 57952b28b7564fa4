"""Topics: creating, describing, changing and deleting them, and what a change would cost.

Kafka's counterparts are `kafka-topics.sh` and `kafka-configs.sh`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ConfigEntry,
    ConfigSource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ResourceType,
)

from floodmark.admin import offsets
from floodmark.admin.errors import Failure
from floodmark.admin.groups import offsets_of_every_group, offsets_of_every_queue
from floodmark.admin.kafka import direct
from floodmark.admin.kafka.connection import Connection, settings_change
from floodmark.admin.kafka.errors import explain
from floodmark.admin.kafka.retries import attempts
from floodmark.admin.offsets import Offsets, Partition
from floodmark.admin.wording import counted
from floodmark.protocol.messages.metadata import MetadataRequest, MetadataRequestTopic

_METADATA_VERSION = 7
_LIST_OFFSETS_VERSION = 2
#: How long a change waits for the last broker to show it.
_LAG_TIMEOUT_S = 4
_GROUPS_NAMED_MAX = 10
_LIMITS = ("retention.ms", "retention.bytes")
_POLICY = "cleanup.policy"


class TopicSize(NamedTuple):
    partitions: int
    replicas: int


class PartitionStatus(NamedTuple):
    """An offset is None where the broker that knows it did not answer."""

    partition: int
    leader: int | None
    replicas: list[int]
    isr: list[int]
    out_of_sync: list[int]
    start_offset: int | None
    high_watermark: int | None
    log_end_offset: int | None
    replica_log_end_offsets: list[int | None]


class Alteration(NamedTuple):
    """A change to a topic that has been checked, and is yet to be made."""

    name: str
    old_partitions: int
    new_partitions: int
    #: None returns a setting to its default.
    settings: Mapping[str, str | None]


def list_topics(connection: Connection) -> dict[str, TopicSize]:
    sizes = {}
    for name, topic in connection.topics().items():
        replicas = [len(partition.replicas) for partition in topic.partitions.values()]
        sizes[name] = TopicSize(len(replicas), max(replicas, default=0))
    return sizes


def create_topic(
    connection: Connection,
    name: str,
    partitions: int | None,
    replicas: int | None,
    settings: dict[str, str],
) -> TopicSize:
    topic = NewTopic(name, partitions or -1, replicas or -1, config=settings)
    connection.ask(connection.admin.create_topics, [topic])
    return _wait_until_listed(connection, name, partitions or 1)


def describe_partitions(connection: Connection, topic: str) -> Iterator[PartitionStatus]:
    """It is asked for when things are wrong, so a broker that does not answer is no error."""
    partitions = sorted(connection.topic(topic).partitions, key=lambda partition: partition.id)
    leaders = {p.id: p.leader.id for p in partitions if p.leader and p.leader.id >= 0}
    starts, high_watermarks = _ask_leaders(connection, topic, leaders)
    log_ends = _ask_replicas(connection, topic, partitions)
    for partition in partitions:
        index, leader = partition.id, leaders.get(partition.id)
        replicas = [node.id for node in partition.replicas]
        isr = [node.id for node in partition.isr]
        ends = {node: log_ends.get(node, {}).get((topic, index)) for node in replicas}
        yield (
            PartitionStatus(
                index,
                leader,
                replicas,
                isr,
                out_of_sync=[node for node in replicas if node not in isr],
                start_offset=starts.get(index),
                high_watermark=high_watermarks.get(index),
                log_end_offset=ends.get(leader),
                replica_log_end_offsets=list(ends.values()),
            )
        )


def is_override(setting: ConfigEntry) -> bool:
    """Whether it was given to the topic, and is not the brokers' value."""
    return ConfigSource(setting.source) is ConfigSource.DYNAMIC_TOPIC_CONFIG


def plan_alteration(
    connection: Connection, name: str, partitions: int | None, settings: Mapping[str, str | None]
) -> Alteration:
    current = len(connection.topic(name).partitions)
    if partitions is not None and partitions < current:
        raise Failure(f"'{name}' has {current} partitions and cannot shrink. Make a new topic.")
    # A broker reports success for the removal of a name that it has never heard of.
    unset = {key for key, value in settings.items() if value is None}
    if unset and (unknown := unset - connection.topic_settings(name).keys()):
        raise Failure(f"'{name}' has no setting {min(unknown)}. See `floodmark topics describe`.")
    return Alteration(name, current, partitions or current, settings)


def cost_of_alteration(connection: Connection, alteration: Alteration) -> list[str]:
    """Empty unless the broker may afterwards delete records that it keeps now."""
    current, found = connection.topic_settings(alteration.name), []
    for name in filter(alteration.settings.__contains__, (*_LIMITS, _POLICY)):
        old, new = current[name].value or "", alteration.settings[name]
        if new is None:
            if is_override(current[name]):
                found.append(f"{name} goes from {old} to the brokers' value.")
        elif _keeps_less(name, old, new):
            found.append(f"{name} goes from {old} to {new}.")
        elif _ends_wait_for_groups(current, name, new):
            found.append(f"With {name} set, unread records are no longer kept for groups.")
    return found and [*cost_of_deletion(connection, alteration.name), *found]


def apply_alteration(connection: Connection, alteration: Alteration) -> int:
    """Gives the number of partitions that the topic ends with."""
    name, old_partitions, new_partitions, settings = alteration
    # Settings go first: they are the likelier to be refused, and growth cannot be undone.
    if settings:
        change = settings_change(ResourceType.TOPIC, name, settings)
        connection.ask(connection.admin.incremental_alter_configs, [change])
    if new_partitions == old_partitions:
        return old_partitions
    connection.ask(connection.admin.create_partitions, [NewPartitions(name, new_partitions)])
    return _wait_until_listed(connection, name, new_partitions).partitions


def cost_of_deletion(connection: Connection, topic: str) -> list[str]:
    """What the topic holds, and who reads it. A cluster in trouble is no reason not to ask."""
    unknowns: list[str] = []
    try:
        groups = offsets_of_every_group(connection, unknowns)
        groups |= offsets_of_every_queue(connection, unknowns)
        logs = connection.logs([topic])
    except KafkaException as error:
        return [f"What topic {topic} holds is unknown: {explain(error.args[0])}"]
    held, partitions = logs.unread(topic), counted(len(logs.partitions([topic])), "partition")
    records = "an unknown number of records"
    if held is not None:  # Compaction and transactions leave offsets that have no record.
        records = f"up to {counted(held.waiting, 'record')}" if held.waiting else "no records"
    lags = {n: logs.by_topic(g).get(topic) for n, g in groups.items() if topic in g.topics}
    lines = [
        f"{'Queue' if groups[name].queue else 'Group'} {name} reads it, "
        f"and its lag is {f'{lag.waiting:,}' if lag else 'unknown'}."
        for name, lag in sorted(lags.items(), key=lambda each: each[1] or (), reverse=True)
    ] + unknowns
    if len(lines) > _GROUPS_NAMED_MAX:
        lines[_GROUPS_NAMED_MAX:] = [f"And {len(lines) - _GROUPS_NAMED_MAX:,} more groups."]
    return [f"Topic {topic} holds {records} in {partitions}.", *lines]


def delete_topic(connection: Connection, name: str) -> None:
    connection.ask(connection.admin.delete_topics, [name])


def _ends_wait_for_groups(current: Mapping[str, ConfigEntry], name: str, new: str) -> bool:
    """Floodmark, which has `durability`, keeps unread records only where no time is set."""
    is_unset = ConfigSource(current[name].source) is ConfigSource.DEFAULT_CONFIG
    is_waiting = name == "retention.ms" and is_unset and "durability" in current
    return is_waiting and _keeps_less(name, "-1", new)


def _keeps_less(name: str, old: str, new: str) -> bool:
    if name == _POLICY:
        return not {policy.strip() for policy in new.split(",")} <= set(old.split(","))
    try:
        return int(new) >= 0 and not 0 <= int(old) <= int(new)
    except ValueError:
        return False  # The broker will refuse it.


def _wait_until_listed(connection: Connection, name: str, partitions: int) -> TopicSize:
    """Brokers hear of new partitions one by one, and the next command may ask any of them."""
    for _ in attempts():
        topic = connection.find_topic(name)
        if topic is not None and len(topic.partitions) >= partitions:
            _wait_for_the_others(connection, name, len(topic.partitions))
            return TopicSize(len(topic.partitions), len(topic.partitions[0].replicas))
    raise Failure(f"The change to '{name}' was accepted but does not show yet. Check the brokers.")


def _wait_for_the_others(connection: Connection, name: str, partitions: int) -> None:
    """The change is made, so a broker that cannot be asked, or stays behind, is no error."""
    request = MetadataRequest([MetadataRequestTopic(name=name)], allow_auto_topic_creation=False)
    behind = connection.brokers()
    for left_s in attempts(_LAG_TIMEOUT_S):
        asked = [(node, request) for node in behind]
        answers = direct.ask_if_able(connection.settings, asked, _METADATA_VERSION, left_s)
        counts = {node: len(answer.topics[0].partitions) for node, answer in answers.items()}
        if not (behind := [n for n in behind if counts.get(n.id, partitions) < partitions]):
            return


def _ask_leaders(
    connection: Connection, topic: str, indexes: Collection[int]
) -> list[dict[int, int]]:
    """The start offsets, and the high watermarks."""
    if not indexes:
        return [{}, {}]
    asked = [
        connection.admin.list_offsets(
            {TopicPartition(topic, index): spec for index in indexes},
            request_timeout=direct.READ_TIMEOUT_S,
        )
        for spec in (OffsetSpec.earliest(), OffsetSpec.latest())  # type: ignore[no-untyped-call]
    ]
    return [
        {p.partition: each.result().offset for p, each in answers.items() if not each.exception()}
        for answers in asked
    ]


def _ask_replicas(
    connection: Connection, topic: str, partitions: Sequence[Any]
) -> dict[int, Offsets]:
    """By broker, where its own logs end."""
    up = {node.id: node for partition in partitions for node in partition.replicas if node.host}
    held: defaultdict[int, list[Partition]] = defaultdict(list)
    for partition in partitions:
        for node in partition.replicas:
            held[node.id].append((topic, partition.id))
    question = offsets.LATEST, offsets.DEBUGGING_REPLICA_ID
    asked = [(node, offsets.list_offsets_request(held[node.id], *question)) for node in up.values()]
    answers = direct.ask_if_able(connection.settings, asked, _LIST_OFFSETS_VERSION)
    return {node: offsets.listed_offsets(answer) for node, answer in answers.items()}
