"""Describes a running cluster's share groups for the audit. It only asks, and never writes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    ResourceType,
)

from floodmark.admin.kafka import direct
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.errors import explain
from floodmark.audit import live
from floodmark.audit.model import Notes, NotJudged, ShareGroup
from floodmark.audit.vocabulary import LETTER_TOPIC
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.describe_share_group_offsets import (
    DescribeShareGroupOffsetsRequest,
    DescribeShareGroupOffsetsRequestGroup,
)
from floodmark.protocol.messages.list_groups import ListGroupsRequest

_LIST_GROUPS_VERSION = 5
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
    nodes: Sequence[Any],
    broker: live.Entries,
    topics: Collection[str],
    only: Collection[str],
    notes: Notes,
) -> Iterator[ShareGroup]:
    """`broker` has one broker's settings. With `only`, a group must read one of those topics."""
    if "group.share.record.lock.duration.ms" not in broker:
        return
    asked = [(node, ListGroupsRequest(types_filter=["share"])) for node in nodes]
    answers = direct.ask_if_able(connection.settings, asked, _LIST_GROUPS_VERSION)
    names = {n: [g.group_id for g in a.groups] for n, a in answers.items() if not a.error_code}
    if len(names) < len(nodes):
        why = "Not every broker listed its share groups."
        is_used = "__share_group_state" in topics or any(names.values())
        notes.append(NotJudged(connection.bootstrap, "queues", why, _FIX) if is_used else why)
    others = set(_reading_none_of(connection, nodes, names, only)) if only else set()
    for name in sorted({name for listed in names.values() for name in listed} - others):
        try:
            entries = described(connection, ResourceType.GROUP, name)
            letters = entries.get(LETTER_TOPIC, ("", 0))[0]
            obstacle = _obstacle(connection, nodes[0], broker, topics, letters) if letters else ""
        except KafkaException as error:
            why = f"The settings of group {name} are unknown: {explain(error.args[0])}"
            notes.append(NotJudged(connection.bootstrap, "queues", why, _FIX))
        else:
            yield live.live_share_group(name, entries, obstacle)


def _reading_none_of(
    connection: Connection,
    nodes: Sequence[Any],
    names: Mapping[int, Sequence[str]],
    topics: Collection[str],
) -> Iterator[str]:
    def request(groups: Sequence[str]) -> DescribeShareGroupOffsetsRequest:
        wanted = [DescribeShareGroupOffsetsRequestGroup(group, None) for group in groups]
        return DescribeShareGroupOffsetsRequest(wanted)

    asked = [(node, request(names[node.id])) for node in nodes if names.get(node.id)]
    for answer in direct.ask_if_able(connection.settings, asked, 0).values():
        for group in answer.groups:
            if not group.error_code and not any(t.topic_name in topics for t in group.topics):
                yield group.group_id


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
