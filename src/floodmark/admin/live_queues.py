"""Describes a running cluster's share groups for the audit. It only asks, and never writes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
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
from floodmark.config.group import DEAD_LETTER_SUFFIX, dead_letter_topic, default_dead_letter_topic
from floodmark.config.topic import TAKES_DEAD_LETTERS
from floodmark.protocol.messages.api_versions import ApiVersionsRequest

_API_VERSIONS_VERSION = 3
_FIX = "Audit again once the cluster answers, as a user who may describe its groups' settings."


def described(connection: Connection, kind: ResourceType, name: str) -> live.Entries:
    return entries_of(
        connection.ask(connection.admin.describe_configs, [ConfigResource(kind, name)])
    )


def entries_of(found: Mapping[str, ConfigEntry]) -> live.Entries:
    return {name: (e.value, ConfigSource(e.source).value) for name, e in found.items()}


def queue_names(
    connection: Connection, broker: live.Entries, topics: Collection[str], notes: Notes
) -> list[str]:
    """`broker` has one broker's settings."""
    if "group.share.record.lock.duration.ms" not in broker:
        return []
    try:
        return sorted(share_groups.list_states(connection))
    except (Failure, KafkaException) as error:
        why = f"The share groups could not be listed: {_cause(error)}"
        # Without a sign of queues, a login that only librdkafka has must not spoil the verdict.
        is_used = any(
            name == "__share_group_state" or name.endswith(DEAD_LETTER_SUFFIX) for name in topics
        )
        notes.append(NotJudged(connection.bootstrap, "queues", why, _FIX) if is_used else why)
        return []


def read_share_groups(
    connection: Connection,
    names: Iterable[str],
    node: Any,
    broker: live.Entries,
    topics: Collection[str],
    only: Collection[str],
    notes: Notes,
) -> Iterator[ShareGroup]:
    """`broker` has the settings of `node`. With `only`, a group must read one of those topics."""
    for name in names:
        try:
            read = [t.topic_name for t in share_groups.describe_offsets(connection, name).topics]
            if only and not (read := [topic for topic in read if topic in only]):
                continue
            entries = described(connection, ResourceType.GROUP, name)
            named = _text(entries, LETTER_TOPIC)
            if "durability" in broker:
                takers = {dead_letter_topic(named, each): each for each in read}
                found = (
                    _on_floodmark(connection, broker, topics, *each) for each in takers.items()
                )
                obstacle = next(filter(None, found), "")
            else:
                obstacle = named and _on_kafka(connection, node, broker, topics, named)
        except (Failure, KafkaException) as error:
            why = f"The settings of group {name} are unknown: {_cause(error)}"
            notes.append(NotJudged(connection.bootstrap, "queues", why, _FIX))
        else:
            yield live.live_share_group(name, entries, obstacle)


def _cause(error: Exception) -> str:
    return explain(error.args[0]) if isinstance(error, KafkaException) else str(error.args[0])


def _text(entries: live.Entries, name: str) -> str:
    return entries.get(name, ("", 0))[0] or ""


def _on_floodmark(
    connection: Connection, broker: live.Entries, topics: Collection[str], name: str, source: str
) -> str:
    """What must be done before the letters of `source` can be written to `name`."""
    if name == default_dead_letter_topic(source):
        if name not in topics:
            return ""
    elif not name.startswith(prefix := _text(broker, f"{LETTER_TOPIC}.prefix")):
        return f"Name a topic that begins with {prefix}, or change {LETTER_TOPIC}.prefix."
    return _in_topic(connection, broker, topics, name)


def _on_kafka(
    connection: Connection, node: Any, broker: live.Entries, topics: Collection[str], name: str
) -> str:
    asked = [(node, ApiVersionsRequest("floodmark", "audit"))]
    for answer in direct.ask_if_able(connection.settings, asked, _API_VERSIONS_VERSION).values():
        levels = {each.name: each.max_version_level for each in answer.finalized_features}
        if levels.get("share.version") == 1:
            return "Raise the feature share.version to 2, below which Kafka writes no letters."
    return _in_topic(connection, broker, topics, name)


def _in_topic(
    connection: Connection, broker: live.Entries, topics: Collection[str], name: str
) -> str:
    consent = f"{TAKES_DEAD_LETTERS}=true"
    if name not in topics:
        creates = _text(broker, "errors.deadletterqueue.auto.create.topics.enable")
        return "" if creates == "true" else f"Create topic {name}, with {consent}."
    entries = described(connection, ResourceType.TOPIC, name)
    wanted = [] if _text(entries, TAKES_DEAD_LETTERS) == "true" else [consent]
    if "durability" in broker and "compact" in _text(entries, "cleanup.policy"):
        wanted.append("cleanup.policy=delete")
    flags = " ".join(f"--set {each}" for each in wanted)
    return flags and f"Run `floodmark topics alter {name} {flags}`."
