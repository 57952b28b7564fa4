"""Turns what a running cluster says of itself into what the rules judge, whoever did the asking."""

from collections.abc import Iterable, Mapping, Sequence

from floodmark.audit import vocabulary
from floodmark.audit.brokers import SERVERS, SHARE_GROUP_DEFAULTS, planned_topic
from floodmark.audit.model import Broker, Partition, Purpose, Settings, ShareGroup, Topic, Value
from floodmark.audit.vocabulary import Term

INTERNAL = {
    "__consumer_offsets": Purpose.OFFSETS,
    "__transaction_state": Purpose.TRANSACTIONS,
    "__share_group_state": Purpose.SHARE_STATE,
}
#: What the brokers must say of each topic for it to be judged.
REPORTED = frozenset({"min.insync.replicas", "unclean.leader.election.enable"})

_RETENTION = ("cleanup.policy", "retention.ms", "retention.bytes")
#: By Kafka's codes for the source of a value.
_ORIGINS = {
    1: "set on the topic",
    2: "set on the broker at run time",
    3: "set on the cluster at run time",
    4: "set at the broker's start",
    8: "set on the group",
}

#: Each setting's value and the code of its source, as DescribeConfigs gives them.
Entries = Mapping[str, tuple[str | None, int]]


def server_of(settings: Mapping[str, object]) -> str:
    return SERVERS["floodmark" if "durability" in settings else "kafka"]


def live_broker(
    node_id: int, host: str, rack: str | None, entries: Entries, *, is_alone: bool
) -> Broker:
    settings = _settings(entries, vocabulary.BROKER, server_of(entries))
    settings["host"] = Value("host", host, "the brokers' advertised addresses")
    if rack:
        settings["broker.rack"] = Value("broker.rack", rack, "the cluster's metadata")
    if is_alone:
        # Floodmark reports no default, which follows from its store. Alone, only 1 can work.
        name = "default.replication.factor"
        settings.setdefault(name, Value(name, "1", "the only broker"))
    return Broker(f"new topics on broker {node_id}", settings)


def live_topic(name: str, partitions: Sequence[Partition], entries: Entries) -> Topic:
    terms = {name: vocabulary.BROKER[term] for name, term in vocabulary.TOPIC.items()}
    settings = _settings(entries, terms | dict.fromkeys(_RETENTION, Term(str)), server_of(entries))
    if partitions:
        factor = str(min(len(partition.replicas) for partition in partitions))
        settings["replication.factor"] = Value("replication.factor", factor, "the topic's replicas")
    return Topic(f"topic {name}", INTERNAL.get(name, Purpose.RECORDS), settings, partitions)


def live_share_group(name: str, entries: Entries, letter_obstacle: str) -> ShareGroup:
    """A Kafka that does not report one of the settings behaves as with its default."""
    server = "floodmark" if vocabulary.BACKOFF in entries else "kafka"
    settings = _settings(entries, vocabulary.SHARE_GROUP, SERVERS[server])
    settings = settings.over_defaults(SHARE_GROUP_DEFAULTS[server], SERVERS[server])
    is_on_floodmark = server == "floodmark"
    return ShareGroup(f"group {name}", settings, is_on_floodmark, letter_obstacle=letter_obstacle)


def future_topics(
    brokers: Iterable[Broker], present: set[Purpose], *, with_new: bool = True
) -> list[Topic]:
    """Where topics exist, they show what is used, and the defaults only what might be."""
    wanted = [
        purpose for purpose in (Purpose.OFFSETS, Purpose.TRANSACTIONS) if purpose not in present
    ]
    if with_new:
        wanted.append(Purpose.NEW_TOPICS)
    return [
        planned_topic(broker, purpose, is_hypothetical=Purpose.RECORDS in present)
        for broker in brokers
        for purpose in wanted
    ]


def _settings(entries: Entries, terms: Mapping[str, Term], server: str) -> Settings:
    """Only the named settings are taken, each read as its term."""
    settings = Settings()
    for name, term in terms.items():
        value, source = entries.get(name, (None, 0))
        if not value:
            continue
        try:
            text = term.parse(value)
        except ValueError:
            text = "${unreadable}"
        settings[name] = Value(name, text, _ORIGINS.get(source, f"default of {server}"))
    return settings
