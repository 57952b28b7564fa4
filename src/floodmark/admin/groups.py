"""Consumer groups and queues: where they stand, their settings, moving them, and deleting them.

Kafka's counterparts are `kafka-consumer-groups.sh`, `kafka-share-groups.sh` and `kafka-configs.sh`.
A group with running members is never moved.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ConfigResource,
    ConfigSource,
    ResourceType,
)

from floodmark.admin import jobs
from floodmark.admin.errors import BadInput, Failure
from floodmark.admin.kafka import direct, share_groups
from floodmark.admin.kafka.connection import Connection, settings_change
from floodmark.admin.kafka.errors import explain
from floodmark.admin.kafka.first_records import first_timestamps
from floodmark.admin.kafka.retries import (
    REQUEST_TIMEOUT_S,
    attempts,
    checked,
    code_of,
    ignoring,
    retried,
)
from floodmark.admin.lag import GroupOffsets, Lag, Logs, Queue
from floodmark.admin.membership import SHARE, Membership, find_membership
from floodmark.admin.offsets import Offsets, Partition, by_topic
from floodmark.admin.positions import Position
from floodmark.admin.wording import counted
from floodmark.protocol.messages.offset_fetch import OffsetFetchRequest

QUEUE_START = "share.auto.offset.reset"

_OFFSET_FETCH_VERSION = 5
#: How long a change of settings is waited for.
_SHOWN_TIMEOUT_S = 4


class Setting(NamedTuple):
    value: str | None
    #: Whether it was given to the group, and is not the brokers' value.
    is_override: bool


class Group(NamedTuple):
    membership: Membership
    offsets: GroupOffsets
    #: A queue's, if the user may see them.
    settings: dict[str, Setting] | None = None


class Reset(NamedTuple):
    """A move of a group's offsets that has been checked, and is yet to be made."""

    name: str
    #: None for a group that the reset creates.
    old: Offsets | None
    new: Offsets
    is_queue: bool = False


def find_group(connection: Connection, name: str) -> Group | None:
    if (membership := find_membership(connection, name)) is None:
        return None
    if membership.type == SHARE:
        return _queue(connection, name, membership)
    # librdkafka's admin call for offsets crashes the process when the coordinator has just moved.
    found = _ask_coordinator(connection, name, membership.coordinator)
    if found is None:
        found = _ask_as_consumer(connection, name)
    committed = {partition: offset for partition, offset in found.items() if offset >= 0}
    return Group(membership, GroupOffsets(committed, membership.topics))


def describe_group(connection: Connection, name: str) -> Group:
    if (group := find_group(connection, name)) is None:
        raise _no_such_group(connection, name)
    return group


def offsets_of(connection: Connection, name: str) -> GroupOffsets:
    group = find_group(connection, name)
    return group.offsets if group else GroupOffsets({})


def offsets_of_every_group(connection: Connection, unknowns: list[str]) -> dict[str, GroupOffsets]:
    """The consumer groups that could be asked about. Each failure is added to `unknowns`."""
    listing = connection.ask(connection.admin.list_consumer_groups)
    if listing.errors:
        unknowns.append("Some brokers did not list their groups, whose lag is unknown.")
    return offsets_of_each(connection, (group.group_id for group in listing.valid), unknowns)


def offsets_of_every_queue(connection: Connection, unknowns: list[str]) -> dict[str, GroupOffsets]:
    """As `offsets_of_every_group`."""
    try:
        names = share_groups.list_states(connection)
    except Failure as error:
        unknowns.append(f"The queues could not be listed: {error.args[0]}")
        return {}
    return offsets_of_each(connection, names, unknowns)


def offsets_of_each(
    connection: Connection, names: Iterable[str], unknowns: list[str]
) -> dict[str, GroupOffsets]:
    found = {}
    for name in sorted(names):
        try:
            found[name] = offsets_of(connection, name)
        except KafkaException as error:
            unknowns.append(f"The lag of group {name} is unknown: {explain(error.args[0])}")
    return found


def count_jobs(
    connection: Connection, offsets: GroupOffsets, logs: Logs
) -> dict[Partition, jobs.Jobs]:
    """In each partition of a queue. The ages are known only to a user who may read the topic."""
    assert offsets.queue is not None
    partitions = logs.partitions(offsets.topics)
    heads = [head for at in partitions if (head := jobs.head_of(offsets, logs, at))]
    starts = {head.partition: head.offset for head in heads}
    found = first_timestamps(connection, starts, read_committed=offsets.queue.is_read_committed)
    firsts = {head: found[head.partition] for head in heads if head.partition in found}
    now_ms = time.time_ns() // 1_000_000
    return {at: jobs.jobs_in(offsets, logs, at, firsts, now_ms) for at in partitions}


def group_settings(connection: Connection, name: str) -> dict[str, Setting]:
    """A group has settings whether or not it exists."""
    resource = ConfigResource(ResourceType.GROUP, name)
    entries = connection.ask(connection.admin.describe_configs, [resource])
    return {
        key: Setting(entry.value, ConfigSource(entry.source) is ConfigSource.GROUP_CONFIG)
        for key, entry in sorted(entries.items())
    }


def visible_settings(connection: Connection, name: str) -> dict[str, Setting] | None:
    """None if the user may not see them, or the brokers are too old to have any."""
    with ignoring(KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.INVALID_REQUEST):
        return group_settings(connection, name)
    return None


def alter_settings(connection: Connection, name: str, settings: Mapping[str, str | None]) -> None:
    """None returns a setting to its default."""
    # A broker reports success for the removal of a name that it has never heard of.
    unset = {key for key, value in settings.items() if value is None}
    if unset and (unknown := unset - group_settings(connection, name).keys()):
        raise Failure(f"A group has no setting {min(unknown)}. See `floodmark groups settings`.")
    change = settings_change(ResourceType.GROUP, name, settings)
    connection.ask(connection.admin.incremental_alter_configs, [change])
    # Brokers hear of it after the reply, and a consumer that starts next should find it.
    with ignoring(KafkaError.GROUP_AUTHORIZATION_FAILED):
        for _ in attempts(_SHOWN_TIMEOUT_S):
            own = overrides_in(group_settings(connection, name))
            if all(own.get(key) == value for key, value in settings.items()):
                return


def overrides_in(settings: Mapping[str, Setting]) -> dict[str, str | None]:
    return {key: setting.value for key, setting in settings.items() if setting.is_override}


def lag_in_words(lag: Lag | None) -> str:
    if lag is None:
        return "lag unknown"
    return f"lag {lag.waiting}" + (f", and {lag.deleted} deleted unread" if lag.deleted else "")


def plan_reset(
    connection: Connection,
    name: str,
    position: Position,
    topics: Sequence[str] = (),
    indexes: Sequence[int] = (),
    *,
    is_queue: bool = False,
) -> Reset:
    """Without `topics`, it covers those that the group has offsets in. `indexes` narrow that.

    `is_queue` gives the type of a group that the reset creates.
    """
    group = find_group(connection, name) if topics else describe_group(connection, name)
    if group and group.membership.members:
        raise _in_use(name)
    if group and is_queue and group.offsets.queue is None:
        raise BadInput(f"'{name}' is a consumer group. Drop --queue, or use another name.")
    old = group.offsets.committed if group else None
    if group:
        is_queue = group.offsets.queue is not None
        topics = topics or list(filter(connection.find_topic, group.offsets.topics))
    if not topics:
        raise Failure(f"The group '{name}' has no offsets. Name a topic with --topic.")
    partitions = [p for topic in sorted(set(topics)) for p in connection.partitions(topic)]
    if indexes:
        chosen = sorted({(topic, index) for topic in topics for index in indexes})
        if missing := set(chosen).difference(partitions):
            raise Failure(
                "'{}' has no partition {}. See `floodmark topics describe`.".format(*min(missing))
            )
        partitions = chosen
    return Reset(name, old, position.offsets(connection, partitions), is_queue)


def cost_of_reset(connection: Connection, reset: Reset) -> list[str]:
    """How many records it takes from the group, and how many it gives it again."""
    if reset.old is None:
        return []
    starts = connection.start_offsets(reset.new)
    steps = [offset - max(reset.old.get(p, 0), starts[p]) for p, offset in reset.new.items()]
    skipped, repeated = sum(max(step, 0) for step in steps), sum(max(-step, 0) for step in steps)
    if reset.is_queue:  # It may have finished records beyond its start offset.
        repeated += _finished_from(connection, reset)
    outcomes = ("skip", skipped, "that it has not read"), ("get", repeated, "again")
    return [
        f"The group would {verb} up to {counted(count, 'record')} {rest}."
        for verb, count, rest in outcomes
        if count
    ]


def apply_reset(connection: Connection, reset: Reset) -> None:
    partitions = [TopicPartition(*partition, offset) for partition, offset in reset.new.items()]
    request = [ConsumerGroupTopicPartitions(reset.name, partitions)]
    alter = connection.admin.alter_consumer_group_offsets
    try:
        if reset.is_queue:
            share_groups.alter_offsets(connection, reset.name, reset.new)
        else:
            retried(lambda: checked(connection.ask(alter, request).topic_partitions))
    except KafkaException as error:
        # A member has joined since the plan.
        if code_of(error) in (KafkaError.UNKNOWN_MEMBER_ID, KafkaError.NON_EMPTY_GROUP):
            raise _in_use(reset.name) from None
        raise


def cost_of_deletion(connection: Connection, name: str) -> list[str]:
    group = find_group(connection, name)
    if group is None or group.membership.members:
        return []  # The broker will refuse.
    lags = connection.logs(group.offsets.topics).by_topic(group.offsets)
    lines = [f"Group {name} has offsets in {t}, with {lag_in_words(n)}." for t, n in lags.items()]
    return lines and [*lines, "Without them, its consumers start over or skip to the end."]


def delete_group(connection: Connection, name: str) -> None:
    try:
        connection.ask(connection.admin.delete_consumer_groups, [name])
    except KafkaException as error:
        if code_of(error) == KafkaError.GROUP_ID_NOT_FOUND:
            raise _no_such_group(connection, name) from None
        if code_of(error) == KafkaError.NON_EMPTY_GROUP:
            raise _in_use(name) from None
        raise


def _queue(connection: Connection, name: str, membership: Membership) -> Group:
    settings = visible_settings(connection, name)
    values = {key: setting.value for key, setting in (settings or {}).items()}
    answer = share_groups.describe_offsets(connection, name)
    counts = (each.in_flight for topic in answer.topics for each in topic.partitions)
    queue = Queue(
        {},
        len(membership.members),
        skips_backlog=values.get(QUEUE_START) == "latest",
        is_read_committed=values.get("share.isolation.level") != "read_uncommitted",
        is_exact="share.redelivery.backoff.ms" in values or any(count >= 0 for count in counts),
    )
    return Group(membership, jobs.offsets_in(answer, membership.topics, queue), settings)


def _finished_from(connection: Connection, reset: Reset) -> int:
    """At most how many records a queue has finished beyond both its start offsets and the new."""
    offsets = offsets_of(connection, reset.name)
    logs, count = connection.logs(by_topic(reset.new)), 0
    for at in reset.new.keys() & offsets.committed.keys():
        behind, left = logs.lag(at, offsets.committed[at]), logs.lag_in(offsets, at)
        if behind and left:
            count += max(min(behind.waiting - left.waiting, logs.ends[at] - reset.new[at]), 0)
    return count


def _ask_coordinator(connection: Connection, name: str, node: Any) -> dict[Partition, int] | None:
    """The quick way. None if it gave no answer, or the login is one that only librdkafka has."""
    asked = [(node, OffsetFetchRequest(name, topics=None))]
    response = direct.ask_if_able(connection.settings, asked, _OFFSET_FETCH_VERSION).get(node.id)
    if response is None or response.error_code:
        return None
    answers = {(t.name, p.partition_index): p for t in response.topics for p in t.partitions}
    if any(answer.error_code for answer in answers.values()):
        return None
    return {partition: answer.committed_offset for partition, answer in answers.items()}


def _ask_as_consumer(connection: Connection, name: str) -> dict[Partition, int]:
    """One that never joins. It follows the coordinator, but has to name every partition."""
    topics = connection.topics()
    wanted = [TopicPartition(t, index) for t, topic in topics.items() for index in topic.partitions]
    fixed = {"group.id": name, "enable.auto.commit": False, "isolation.level": "read_uncommitted"}
    with closing(connection.client(Consumer, {}, fixed)) as consumer:
        found = retried(lambda: consumer.committed(wanted, REQUEST_TIMEOUT_S)) if wanted else []
    return {(each.topic, each.partition): each.offset for each in checked(found)}


def _no_such_group(connection: Connection, name: str) -> Failure:
    remedy = "See `floodmark groups list`."
    return Failure(f"There is no group '{name}' at {connection.bootstrap}. {remedy}")


def _in_use(name: str) -> Failure:
    return Failure(
        f"The group '{name}' has running members. Stop them first; "
        "one that was killed counts until its session times out."
    )
