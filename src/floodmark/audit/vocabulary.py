"""The settings that the audit reads, and their values.

A value leaves here as a number, one of a fixed set of words, or a rack's name. No other text of a
file is ever shown, which is what keeps secrets out of the output.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from floodmark.audit.model import UNLIMITED, Risk

Parser = Callable[[str], str]
_UNITS_MS = {"": 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}


def squashed(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _choice(**spellings: str) -> Parser:
    table = {
        word.replace("_", ""): value
        for value, words in spellings.items()
        for word in (value, *words.split())
    }

    def parse(text: str) -> str:
        word = re.sub(r"(?<=[a-z])[-_]|(?<=\d)\.0$", "", text.lower())
        if word not in table:
            raise ValueError(f"one of {', '.join(spellings)}")
        return table[word]

    return parse


def _count(text: str) -> str:
    if text.lower() in ("inf", ".inf", "infinity", "integer.max_value"):
        return UNLIMITED
    if not re.fullmatch(r"\+?\d(_?\d){0,18}(\.0+)?", text):
        raise ValueError("a whole number from 0, in digits only")
    number = int(text.partition(".")[0])
    return UNLIMITED if number >= 2**31 - 1 else str(number)


def _duration(text: str) -> str:
    match = re.fullmatch(r"(?:pt)?([\d_.+]+?) ?(ms|s|m|h|)", text.lower())
    count = _count(match[1] if match else text)
    return count if count == UNLIMITED or not match else str(int(count) * _UNITS_MS[match[2]])


def _partitioner(text: str) -> str:
    name = text.lower().rpartition(".")[2]
    if name in ("defaultpartitioner", "murmur2", "murmur2_random", "murmur2random"):
        return "murmur2"
    if name in ("consistent", "consistent_random", "consistentrandom"):
        return "crc32"
    if name in ("fnv1a", "fnv1a_random"):
        return "fnv1a"
    if name in ("random", "roundrobinpartitioner", "uniformstickypartitioner"):
        return "keyless"
    return "custom"


def _reset(text: str) -> str:
    return (
        "by_duration" if text.startswith("by_duration:") else _choice(earliest="", latest="")(text)
    )


def _store(url: str) -> str:
    return "shared" if url.lower().startswith(("etcd", "zookeeper")) else "embedded"


def _or_custom(*known: str) -> Parser:
    return lambda text: text if text in known else "custom"


_flag = _choice(true="yes on y 1", false="no off n 0")


@dataclass(frozen=True, slots=True)
class Term:
    parse: Parser
    #: What is at stake when the value is not known.
    risk: Risk | None = None
    aliases: tuple[str, ...] = ()


# What programs call these two in their own files.
_IDEMPOTENCE = ("idempotence", "idempotent", "enable.idempotency")
_AUTO_COMMIT = ("auto.commit", "auto.commit.enable", "auto.commit.enabled")

PRODUCER = {
    "acks": Term(
        _choice(**{"0": "none", "1": "leader", "all": "-1"}),
        Risk.LOSS,
        ("request.required.acks", "required.acks"),
    ),
    "retries": Term(_count, Risk.LOSS, aliases=("message.send.max.retries",)),
    "enable.idempotence": Term(_flag, Risk.DUPLICATE, _IDEMPOTENCE),
    "max.in.flight.requests.per.connection": Term(_count, Risk.REORDER, aliases=("max.in.flight",)),
    "message.timeout.ms": Term(_duration, aliases=("delivery.timeout.ms",)),
    "transactional.id": Term(lambda text: "set", aliases=("transaction.id.prefix",)),
    "partitioner": Term(_partitioner, Risk.REORDER, aliases=("partitioner.class",)),
    "partitioner.ignore.keys": Term(_flag, Risk.REORDER),
}
CONSUMER = {
    "enable.auto.commit": Term(_flag, Risk.LOSS, _AUTO_COMMIT),
    "enable.auto.offset.store": Term(_flag, Risk.LOSS),
    "auto.offset.reset": Term(
        _choice(earliest="smallest beginning", latest="largest end", none="error", by_duration=""),
        Risk.LOSS,
    ),
    "isolation.level": Term(_choice(read_committed="", read_uncommitted=""), Risk.DUPLICATE),
    "max.poll.interval.ms": Term(_duration, Risk.DUPLICATE, aliases=("max.poll.interval",)),
    "max.poll.records": Term(_count, Risk.DUPLICATE),
    "session.timeout.ms": Term(_duration, Risk.STALL),
    "heartbeat.interval.ms": Term(_duration, Risk.STALL, aliases=("heartbeat.interval",)),
    "group.protocol": Term(_choice(classic="", consumer="", streams="")),
    "group.remote.assignor": Term(_or_custom("uniform", "range")),
    # The Java client's log lists the classes in this way, and lists its defaults too.
    "partition.assignment.strategy": Term(
        lambda text: "logged" if text.startswith("[class ") else "set"
    ),
    "share.acknowledgement.mode": Term(_choice(implicit="", explicit=""), Risk.LOSS),
    "share.acquire.mode": Term(lambda text: "set"),
    # These two are the group's, and no client takes them. People write them here all the same.
    "share.auto.offset.reset": Term(lambda text: "set"),
    "share.isolation.level": Term(lambda text: "set"),
}
#: Java's share consumer and librdkafka's both refuse these.
NOT_FOR_SHARE_CONSUMERS = frozenset(
    {"enable.auto.commit", "auto.offset.reset", "isolation.level", "session.timeout.ms"}
    | {"heartbeat.interval.ms", "group.protocol", "group.remote.assignor"}
    | {"partition.assignment.strategy"}
)
BACKOFF = "share.redelivery.backoff.ms"
LETTER_TOPIC = "errors.deadletterqueue.topic.name"
COPY_RECORD = "errors.deadletterqueue.copy.record.enable"
SHARE_GROUP = {
    "share.auto.offset.reset": Term(_reset, Risk.LOSS),
    "share.isolation.level": Term(CONSUMER["isolation.level"].parse, Risk.DUPLICATE),
    BACKOFF: Term(_count, Risk.LOSS),
    LETTER_TOPIC: Term(lambda text: "named", Risk.LOSS),
    COPY_RECORD: Term(_flag, Risk.LOSS),
}
#: At worst they keep a consumer from starting, so one that no reader takes leaves no doubt.
ASSIGNORS = frozenset({"group.remote.assignor", "partition.assignment.strategy"})
BY_ROLE = {"producer": PRODUCER, "consumer": CONSUMER}
OPPOSITE = {"producer": "consumer", "consumer": "producer"}
#: The Java client's names, where they differ.
IN_JAVA = {"message.timeout.ms": "delivery.timeout.ms", "partitioner": "partitioner.class"}
#: What a framework does around its clients, by the framework's own names.
FRAMEWORK = {
    "waitForWriteCompletion": Term(_flag, Risk.LOSS),
    "commit-strategy": Term(_or_custom("throttled", "latest", "ignore", "checkpoint"), Risk.LOSS),
    "failure-strategy": Term(
        _or_custom("fail", "ignore", "dead-letter-queue", "delayed-retry-topic"), Risk.LOSS
    ),
    "dead-letter.acks": Term(PRODUCER["acks"].parse, Risk.LOSS),
    "ack-mode": Term(
        _choice(
            record="", batch="", time="", count="", count_time="", manual="", manual_immediate=""
        )
    ),
    "share-group": Term(_flag, Risk.LOSS),
    "sync": Term(_flag, Risk.LOSS),
    "enable-dlq": Term(_flag, Risk.LOSS),
    "reset-offsets": Term(_flag, Risk.LOSS),
    "reactive-at-most-once": Term(_flag, Risk.LOSS),
    "processing.guarantee": Term(
        _choice(at_least_once="", exactly_once="exactly_once_v2 exactly_once_beta"), Risk.DUPLICATE
    ),
    "exception.handler": Term(
        lambda text: "continue" if "LogAndContinue" in text else "other", Risk.LOSS
    ),
    "replication.factor": Term(lambda text: text if text == "-1" else _count(text), Risk.LOSS),
}
#: What a framework can give the topics that it creates, besides their `replication.factor`.
TOPIC_TERMS = ("min.insync.replicas", "unclean.leader.election.enable")
BROKER = {
    "default.replication.factor": Term(_count, Risk.LOSS),
    "min.insync.replicas": Term(_count, Risk.LOSS),
    "unclean.leader.election.enable": Term(_flag, Risk.LOSS),
    "durability": Term(_choice(strict="", relaxed=""), Risk.LOSS),
    "log.flush.interval.messages": Term(_count, Risk.LOSS),
    "offsets.topic.replication.factor": Term(_count, Risk.DUPLICATE),
    "transaction.state.log.replication.factor": Term(_count, Risk.STALL),
    "transaction.state.log.min.isr": Term(_count, Risk.STALL),
    # These matter only to queues, so one that is not known is left to the rules about those.
    "share.coordinator.state.topic.replication.factor": Term(_count),
    "share.coordinator.state.topic.min.isr": Term(_count),
    "group.share.redelivery.backoff.ms": Term(_count),
    "auto.create.topics.enable": Term(_flag),
    "group.min.session.timeout.ms": Term(_duration, Risk.STALL),
    "group.max.session.timeout.ms": Term(_duration, Risk.STALL),
    "broker.rack": Term(str),
    "metadata.store": Term(_store, Risk.LOSS),
    "process.roles": Term(lambda text: "broker" if "broker" in text.lower() else "controller"),
}
TERMS = PRODUCER | CONSUMER | FRAMEWORK | BROKER

#: What a broker calls the settings that a topic knows by the key.
TOPIC = {
    "min.insync.replicas": "min.insync.replicas",
    "unclean.leader.election.enable": "unclean.leader.election.enable",
    "durability": "durability",
    "flush.messages": "log.flush.interval.messages",
}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# No rule reads these. They show that a file is about Kafka, and for whom it was written.
OTHER_PRODUCER = _names(
    """linger.ms compression.type compression.codec key.serializer value.serializer buffer.memory
    queue.buffering.max.ms queue.buffering.max.messages batch.num.messages batch.size
    max.block.ms max.request.size"""
)
OTHER_CONSUMER = _names(
    """group.id group.instance.id key.deserializer value.deserializer auto.commit.interval.ms
    fetch.min.bytes fetch.max.wait.ms fetch.wait.max.ms enable.partition.eof"""
)
_LIBRDKAFKA_OAUTH = _names(
    """sasl.oauthbearer.method sasl.oauthbearer.client.id sasl.oauthbearer.client.secret
    sasl.oauthbearer.config"""
)
OTHER_CLIENT = _names(
    """bootstrap.servers metadata.broker.list client.id security.protocol sasl.mechanism
    sasl.mechanisms sasl.username sasl.jaas.config ssl.ca.location ssl.truststore.location
    sasl.password ssl.certificate.location ssl.key.location client.rack
    sasl.oauthbearer.token.endpoint.url sasl.oauthbearer.client.credentials.client.id
    sasl.login.callback.handler.class"""
).union(_LIBRDKAFKA_OAUTH)
OTHER_BROKER = _names(
    """node.id broker.id listeners advertised.listeners zookeeper.connect controller.quorum.voters
    log.dirs log.dir num.partitions log.retention.hours log.retention.ms log.retention.bytes
    log.segment.bytes message.max.bytes num.io.threads num.network.threads delete.topic.enable
    log.flush.interval.ms replica.lag.time.max.ms http.listener journal.bytes"""
)

#: Names that other software has too, and that count only where the context says Kafka.
COMMON_WORDS = _names(
    """retries max.in.flight isolation.level session.timeout.ms heartbeat.interval
    heartbeat.interval.ms max.poll.interval partitioner batch.size compression.type group.id
    client.id security.protocol"""
).union(_IDEMPOTENCE, _AUTO_COMMIT)
#: Aliases that frameworks and programs use, and that no client takes.
NO_CLIENTS = _names("required.acks transaction.id.prefix max.poll.interval heartbeat.interval")
NO_CLIENTS |= {*_IDEMPOTENCE, *_AUTO_COMMIT}
LIBRDKAFKA_ONLY = _names(
    """request.required.acks message.send.max.retries max.in.flight enable.auto.offset.store
    partitioner compression.codec message.timeout.ms queue.buffering.max.ms batch.num.messages
    queue.buffering.max.messages fetch.wait.max.ms enable.partition.eof metadata.broker.list
    sasl.mechanisms sasl.username sasl.password ssl.ca.location ssl.certificate.location
    ssl.key.location"""
).union(_LIBRDKAFKA_OAUTH)
JAVA_ONLY = _names(
    """key.serializer value.serializer key.deserializer value.deserializer partitioner.class
    partitioner.ignore.keys sasl.jaas.config ssl.truststore.location
    sasl.login.callback.handler.class"""
)
FLOODMARK_ONLY = _names(
    "durability metadata.store http.listener journal.bytes group.share.redelivery.backoff.ms"
)
