"""Describes a running Floodmark or Kafka cluster for the audit. It only asks, and never writes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    ResourceType,
)

from floodmark.audit import vocabulary
from floodmark.audit.brokers import SERVERS, planned_topic
from floodmark.audit.model import Broker, Cluster, Partition, Purpose, Settings, Topic, Value
from floodmark.cli.audit_lag import find_backlogs
from floodmark.cli.connection import REQUEST_TIMEOUT_S, Connection
from floodmark.cli.terminal import counted

_INTERNAL = {"__consumer_offsets": Purpose.OFFSETS, "__transaction_state": Purpose.TRANSACTIONS}
_RETENTION = ("cleanup.policy", "retention.ms", "retention.bytes")
_TOPICS_PER_REQUEST = 200
_ORIGINS = {
    ConfigSource.DYNAMIC_TOPIC_CONFIG: "set on the topic",
    ConfigSource.DYNAMIC_BROKER_CONFIG: "set on the broker at run time",
    ConfigSource.DYNAMIC_DEFAULT_BROKER_CONFIG: "set on the cluster at run time",
    ConfigSource.STATIC_BROKER_CONFIG: "set at the broker's start",
}

Entries = Mapping[str, ConfigEntry]


def read_live_cluster(connection: Connection, only: Sequence[str], notes: list[str]) -> Cluster:
    nodes = connection.ask(connection.admin.describe_cluster).nodes
    brokers = {node.id: _broker(connection, node) for node in sorted(nodes, key=lambda n: n.id)}
    if len(nodes) == 1:
        # Floodmark reports no default, which follows from its store. Alone, only 1 can work.
        name = "default.replication.factor"
        brokers[nodes[0].id].settings.setdefault(name, Value(name, "1", "the only broker"))
    listed = connection.admin.list_topics(timeout=REQUEST_TIMEOUT_S).topics
    for name in only:
        if name not in listed:
            raise connection.no_such_topic(name)
    names = [name for name in sorted(listed) if not only or name in only or name in _INTERNAL]
    topics = {
        name: _topic(name, listed[name], entries)
        for name, entries in _describe_topics(connection, names).items()
    }

    present = {topic.purpose for topic in topics.values()}
    wanted = [purpose for purpose in _INTERNAL.values() if purpose not in present]
    if not only:
        wanted.append(Purpose.NEW_TOPICS)
    # Where topics exist, they show what is used, and the defaults only what might be.
    planned = [
        planned_topic(broker, purpose, is_hypothetical=Purpose.RECORDS in present)
        for broker in brokers.values()
        for purpose in wanted
    ]
    server = _server_of(next(iter(brokers.values())).settings)
    notes.append(
        f"{connection.bootstrap}: {counted(len(brokers), 'broker')} of {server}, "
        f"and {counted(len(topics), 'topic')}."
    )
    backlogs = find_backlogs(connection, topics, notes)
    return Cluster(brokers, [*topics.values(), *planned], len(brokers), backlogs)


def _server_of(settings: Mapping[str, object]) -> str:
    return SERVERS["floodmark" if "durability" in settings else "kafka"]


def _broker(connection: Connection, node: Any) -> Broker:
    resource = ConfigResource(ResourceType.BROKER, str(node.id))
    entries = connection.ask(connection.admin.describe_configs, [resource])
    settings = _settings(entries, {name: name for name in vocabulary.BROKER})
    settings["host"] = Value("host", node.host, "the brokers' advertised addresses")
    if node.rack:
        settings["broker.rack"] = Value("broker.rack", node.rack, "the cluster's metadata")
    return Broker(f"new topics on broker {node.id}", settings)


def _describe_topics(connection: Connection, names: Sequence[str]) -> dict[str, Entries]:
    described: dict[str, Entries] = {}
    remaining = iter(names)
    while batch := list(itertools.islice(remaining, _TOPICS_PER_REQUEST)):
        resources = [ConfigResource(ResourceType.TOPIC, name) for name in batch]
        answers = connection.admin.describe_configs(resources, request_timeout=REQUEST_TIMEOUT_S)
        for resource, answer in answers.items():
            try:
                described[resource.name] = answer.result()
            except KafkaException as error:
                if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:  # Just deleted.
                    raise
    return described


def _topic(name: str, listing: Any, entries: Entries) -> Topic:
    partitions = [
        Partition(index, found.leader if found.leader >= 0 else None, found.replicas, found.isrs)
        for index, found in sorted(listing.partitions.items())
    ]
    settings = _settings(entries, {**vocabulary.TOPIC, **dict.fromkeys(_RETENTION)})
    if partitions:
        factor = str(min(len(partition.replicas) for partition in partitions))
        settings["replication.factor"] = Value("replication.factor", factor, "the topic's replicas")
    return Topic(f"topic {name}", _INTERNAL.get(name, Purpose.RECORDS), settings, partitions)


def _settings(entries: Entries, terms: Mapping[str, str | None]) -> Settings:
    """Only the named settings are taken, each read as its term, or as it is if it has none."""
    settings = Settings()
    for name, term in terms.items():
        entry = entries.get(name)
        if entry is None or not entry.value:
            continue
        try:
            text = vocabulary.BROKER[term].parse(entry.value) if term else entry.value
        except ValueError:
            text = "${unreadable}"
        origin = _ORIGINS.get(ConfigSource(entry.source), f"default of {_server_of(entries)}")
        settings[name] = Value(name, text, origin)
    return settings
