"""The defaults of Floodmark and of Apache Kafka, and the topics that a broker would create."""

from floodmark.audit.model import UNLIMITED, Broker, Purpose, Settings, ShareGroup, Topic
from floodmark.audit.vocabulary import BACKOFF, COPY_RECORD, LETTER_TOPIC, TOPIC

SERVERS = {"floodmark": "Floodmark", "kafka": "Apache Kafka"}

_SHARED = {
    "unclean.leader.election.enable": "false",
    "log.flush.interval.messages": UNLIMITED,
    "auto.create.topics.enable": "true",
    "group.min.session.timeout.ms": "6000",
    "group.max.session.timeout.ms": "1800000",
}
DEFAULTS = {
    "floodmark": _SHARED | {"durability": "strict", "min.insync.replicas": "2"},
    "kafka": _SHARED
    | {
        "default.replication.factor": "1",
        "min.insync.replicas": "1",
        "offsets.topic.replication.factor": "3",
        "transaction.state.log.replication.factor": "3",
        "transaction.state.log.min.isr": "2",
        "share.coordinator.state.topic.replication.factor": "3",
        "share.coordinator.state.topic.min.isr": "2",
    },
}
SHARE_GROUP_DEFAULTS = {
    "floodmark": {
        "share.auto.offset.reset": "earliest",
        "share.isolation.level": "read_committed",
        BACKOFF: "1000",
        LETTER_TOPIC: "default",
        COPY_RECORD: "true",
    },
    "kafka": {
        "share.auto.offset.reset": "latest",
        "share.isolation.level": "read_uncommitted",
        BACKOFF: "0",
        LETTER_TOPIC: "none",
        COPY_RECORD: "false",
    },
}
_FACTORS = {
    Purpose.NEW_TOPICS: "default.replication.factor",
    Purpose.OFFSETS: "offsets.topic.replication.factor",
    Purpose.TRANSACTIONS: "transaction.state.log.replication.factor",
    Purpose.SHARE_STATE: "share.coordinator.state.topic.replication.factor",
}
_MINIMUMS = {
    Purpose.TRANSACTIONS: "transaction.state.log.min.isr",
    Purpose.SHARE_STATE: "share.coordinator.state.topic.min.isr",
}


def with_defaults(server: str, written: Settings) -> Settings:
    defaults = DEFAULTS[server]
    if server == "floodmark":
        store = written.text("metadata.store") if "metadata.store" in written else "embedded"
        # A store that is left to a variable is hardly the embedded one.
        defaults = defaults | {"default.replication.factor": "1" if store == "embedded" else "3"}
    return written.over_defaults(defaults, SERVERS[server])


def planned_topic(broker: Broker, purpose: Purpose, is_hypothetical: bool = False) -> Topic:
    """What this broker gives a topic that it creates."""
    own = broker.settings
    settings = Settings({name: own[source] for name, source in TOPIC.items() if source in own})
    if factor := own.get(_FACTORS[purpose]) or own.get("default.replication.factor"):
        settings["replication.factor"] = factor
    if minimum := own.get(_MINIMUMS.get(purpose, "")):
        settings["min.insync.replicas"] = minimum
    if "auto.create.topics.enable" in own:
        settings["auto.create.topics.enable"] = own["auto.create.topics.enable"]
    return Topic(broker.label, purpose, settings, is_hypothetical=is_hypothetical)


def planned_share_group(broker: Broker | None, is_hypothetical: bool) -> ShareGroup:
    """What this broker gives a group with no settings of its own. Without one, what Kafka does."""
    own = broker.settings if broker else Settings()
    server = "floodmark" if "durability" in own else "kafka"
    settings = Settings().over_defaults(SHARE_GROUP_DEFAULTS[server], SERVERS[server])
    if backoff := own.get(f"group.{BACKOFF}"):
        settings[BACKOFF] = backoff
    label = "share groups with no settings of their own"
    return ShareGroup(label, settings, server == "floodmark", False, is_hypothetical)
