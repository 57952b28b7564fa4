"""Describes a running cluster's share groups for the audit. It only asks, and never writes."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    ResourceType,
)

from floodmark.admin.errors import Failure
from floodmark.admin.kafka import direct, share_groups
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.errors import explain
from floodmark.audit import live
from floodmark.audit.model import Notes, NotJudged, ShareGroup
from floodmark.audit.vocabulary import LETTER_TOPIC
from floodmark.config.group import DEAD_LETTER_SUFFIX
from floodmark.protocol.messages.api_versions import ApiVersionsRequest

_API_VERSIONS_VERSION = 3
_TAKES_LETTERS = "errors.deadletterqueue.group.enable"
_FIX = "Audit again once the cluster answers, as a user who may describe its groups' settings."


def described(connection: Connection, kind: ResourceType, name: str) -> live.Entries:
    return entries_of(
        connection.ask(connection.admin.describe_configs, [ConfigResource(kind, name)])
    )


def entries_of(found: Mapping[str, ConfigEntry]) -> live.Entries:
    return {name: (e.value, ConfigSource(e.source).value) for name, e in found.items()}


def read_share_groups(
    connection: Connection,
    node: Any,
    broker: live.Entries,
    topics: Collection[str],
    only: Collection[str],
    notes: Notes,
) -> Iterator[ShareGroup]:
    """`broker` has one broker's settings. With `only`, a group must read one of those topics."""
    if "group.share.record.lock.duration.ms" not in broker:
        return
    try:
        names = sorted(share_groups.list_states(connection))
    except (Failure, KafkaException) as error:
        why = f"The share groups could not be listed: {_cause(error)}"
        # Without a sign of queues, a login that only librdkafka has must not spoil the verdict.
        is_used = any(
            name == "__share_group_state" or name.endswith(DEAD_LETTER_SUFFIX) for name in topics
        )
        notes.append(NotJudged(connection.bootstrap, "queues", why, _FIX) if is_used else why)
        return
    for name in names:
        try:
            if only and not any(
                topic.topic_name in only
                for topic in share_groups.describe_offsets(connection, name).topics
            ):
                continue
            entries = described(connection, ResourceType.GROUP, name)
            letters = entries.get(LETTER_TOPIC, ("", 0))[0]
            obstacle = _obstacle(connection, node, broker, topics, letters) if letters else ""
        except (Failure, KafkaException) as error:
            why = f"The settings of group {name} are unknown: {_cause(error)}"
            notes.append(NotJudged(connection.bootstrap, "queues", why, _FIX))
        else:
            yield live.live_share_group(name, entries, obstacle)


def _cause(error: Exception) -> str:
    return explain(error.args[0]) if isinstance(error, KafkaException) else str(error.args[0])


def _obstacle(
    connection: Connection, node: Any, broker: live.Entries, topics: Collection[str], name: str
) -> str:
    """What must be done before letters can be written to a topic that a group names."""
    if "durability" not in broker:
        asked = [(node, ApiVersionsRequest("floodmark", "audit"))]
        for answer in direct.ask_if_able(
            connection.settings, asked, _API_VERSIONS_VERSION
        ).values():
            levels = {each.name: each.max_version_level for each in answer.finalized_features}
            if levels.get("share.version") == 1:
                return "Raise the feature share.version to 2, below which Kafka writes no letters."
    if name not in topics:
        creates = broker.get("errors.deadletterqueue.auto.create.topics.enable", ("", 0))[0]
        return "" if creates == "true" else f"Create topic {name}, with {_TAKES_LETTERS}=true."
    takes = described(connection, ResourceType.TOPIC, name).get(_TAKES_LETTERS, ("", 0))[0]
    return "" if takes == "true" else f"Set {_TAKES_LETTERS}=true on topic {name}."
