"""The defaults of Floodmark and of Apache Kafka, and the topics that a broker would create."""

from floodmark.audit.model import UNLIMITED, Broker, Purpose, Settings, Topic
from floodmark.audit.vocabulary import TOPIC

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
    },
}
_FACTORS = {
    Purpose.NEW_TOPICS: "default.replication.factor",
    Purpose.OFFSETS: "offsets.topic.replication.factor",
    Purpose.TRANSACTIONS: "transaction.state.log.replication.factor",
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
    if purpose is Purpose.TRANSACTIONS and "transaction.state.log.min.isr" in own:
        settings["min.insync.replicas"] = own["transaction.state.log.min.isr"]
    if "auto.create.topics.enable" in own:
        settings["auto.create.topics.enable"] = own["auto.create.topics.enable"]
    return Topic(broker.label, purpose, settings, is_hypothetical=is_hypothetical)
