"""Each client library's defaults, and what it makes of the settings that it is given."""

import re

from floodmark.audit.model import UNLIMITED, Client, Library, Settings, Value
from floodmark.audit.vocabulary import NOT_FOR_SHARE_CONSUMERS

LIBRARIES = ("java", "spring", "quarkus", "librdkafka", "kafka-python", "aiokafka")
IN_FLIGHT = "max.in.flight.requests.per.connection"

#: Spring Boot's own properties, by the settings that they stand for.
SPRING_PROPERTIES = {
    "acks": "acks",
    "retries": "retries",
    "enable.auto.commit": "enable-auto-commit",
    "auto.offset.reset": "auto-offset-reset",
    "isolation.level": "isolation-level",
    "max.poll.records": "max-poll-records",
    "max.poll.interval.ms": "max-poll-interval",
    "heartbeat.interval.ms": "heartbeat-interval",
}
_STREAM_PROPERTIES = {
    "auto.offset.reset": "start-offset",
    "sync": "sync",
    "enable-dlq": "enable-dlq",
    "dead-letter.acks": "dlq-producer-properties.configuration.acks",
}
# The first Spring Boot that brings each Java client, wherever a default or a setting changes.
_JAVA_BY_SPRING_BOOT = (
    ((4,), (4, 1)),
    ((3, 3), (3, 7)),
    ((2, 6, 5), (3, 0, 1)),
    ((2, 6), (3, 0, 0)),
    ((2, 4), (2, 6)),
    ((2, 2), (2, 3)),
    ((0,), (2, 0)),
)


def parse_library(text: str) -> Library | None:
    match = re.fullmatch(r"([\w-]+)(?:@v?(\d{1,3}(?:\.\d{1,3}){0,3})(?:\.x)?)?", text.lower())
    if match is None:
        return None
    name = "librdkafka" if match[1] == "confluent-kafka" else match[1]
    version = tuple(map(int, match[2].split("."))) if match[2] else ()
    if name == "quarkus" and version:
        return None  # Its Java client's version is the one that counts.
    return Library(name, version) if name in LIBRARIES else None


def java_under(named: Library | None) -> Library:
    """The Java client of a framework, for all that the user has said."""
    return _core(named) if named and is_on_java(named) else Library("java")


def is_on_java(library: Library) -> bool:
    return _core(library).name == "java"


def knows_consumer_protocol(library: Library, *, strictly: bool = False) -> bool:
    """Whether it takes `group.protocol`, or `strictly` also refuses classic settings beside it."""
    core = _core(library)
    since = {"java": ((3, 7), (4,)), "librdkafka": ((2, 4), (2, 10))}.get(core.name)
    return since is not None and not core.is_before(*since[strictly])


def has_setting(library: Library, name: str) -> bool:
    if name in ("group.protocol", "group.remote.assignor"):
        return knows_consumer_protocol(library)
    if name == "enable.auto.offset.store":
        return library.name == "librdkafka"
    if name.startswith("share."):
        return _core(library).name in ("java", "librdkafka")
    if name == "max.poll.records":
        return library.name != "librdkafka"
    if name == "partitioner.ignore.keys":
        return is_on_java(library)
    if library.name == "kafka-python" and library.is_before(2, 2):
        return name not in ("enable.idempotence", "transactional.id", "isolation.level")
    return not (library.name == "aiokafka" and name in ("retries", IN_FLIGHT))


def spell(client: Client, name: str, value: str) -> str:
    """An assignment as the users of this client's library write it."""
    library, role = client.library, client.role
    if library.name == "spring":
        return f"spring.kafka.{role}.{SPRING_PROPERTIES.get(name, f'properties.{name}')}={value}"
    if library.name == "spring-cloud-stream":
        key = _STREAM_PROPERTIES.get(name, f"configuration.{name}")
        return f"spring.cloud.stream.kafka.bindings.BINDING.{role}.{key}={value}"
    if library.name == "quarkus":
        direction = "outgoing" if role == "producer" else "incoming"
        key = name.replace("dead-letter", "dead-letter-queue")
        return f"mp.messaging.{direction}.CHANNEL.{key}={value}"
    if library.name == "kafka-streams":
        return f"{role}.{name}={value} among the settings of Kafka Streams"
    if library.name in ("kafka-python", "aiokafka"):
        literal = {"true": "True", "false": "False"}.get(value, repr(value))
        upgrade = "" if has_setting(library, name) else ", after an upgrade to 2.2 or later"
        return f"{name.replace('.', '_')}={value if value.isdigit() else literal}{upgrade}"
    return f"{name}={value}"


def producer(label: str, library: Library, written: Settings) -> Client:
    core = _core(library)
    settings = written.over_defaults(_producer_defaults(core), library)
    conflicts = [value for value in written.values() if _rules_out_idempotence(value)]
    if "transactional.id" in written:
        if written.text("enable.idempotence") == "false" and core.name != "aiokafka":
            conflicts.append(written["enable.idempotence"])
        origin = f"implied by the transactional id in {written['transactional.id'].origin}"
        settings["enable.idempotence"] = Value("enable.idempotence", "true", origin)
    idempotence = settings["enable.idempotence"]
    implied = {"acks": "all", "retries": UNLIMITED, IN_FLIGHT: "5"}
    if idempotence.text == "false":
        conflicts = []
    elif not idempotence.is_known:
        conflicts = []
        for name in implied.keys() - written.keys():
            del settings[name]
    elif not idempotence.is_default:
        origin = f"implied by idempotence in {idempotence.origin}"
        for name in implied.keys() - written.keys():
            settings[name] = Value(name, implied[name], origin, is_default=True)
    elif conflicts:
        # Java 4 still gives way to acks and retries, but no longer to requests in flight.
        refuses = core.name == "java" and not core.is_before(4)
        if not refuses or any(value.name != IN_FLIGHT for value in conflicts):
            cause, conflicts = conflicts[0], []
            source = f"by {cause.origin}" if cause.is_default else f"in {cause.origin}"
            origin = f"dropped by {core} for {cause.name}={cause.text} {source}"
            settings["enable.idempotence"] = Value("enable.idempotence", "false", origin)
    return Client(label, "producer", library, settings, conflicts)


def consumer(label: str, library: Library, written: Settings) -> Client:
    core = _core(library)
    short_sessions = {
        "java": core.is_before(3),
        "librdkafka": core.is_before(1, 7),
        "kafka-python": core.is_before(3),
        "aiokafka": True,
    }
    commits_itself = library.name == "spring" and not library.is_before(2, 2)
    defaults = {
        "enable.auto.commit": "false" if commits_itself else "true",
        "auto.offset.reset": "latest",
        "isolation.level": "read_uncommitted",
        "max.poll.interval.ms": "300000",
        "session.timeout.ms": "10000" if short_sessions[core.name] else "45000",
        "heartbeat.interval.ms": "3000",
    }
    if core.name == "librdkafka":
        defaults |= {"enable.auto.offset.store": "true", "isolation.level": "read_committed"}
    elif core.name != "aiokafka":
        defaults["max.poll.records"] = "500"
    return Client(label, "consumer", library, written.over_defaults(defaults, library))


def consumers(label: str, library: Library, written: Settings) -> list[Client]:
    """A member of a consumer group, one of a share group, or both if the settings may serve two.

    `share-group` is what a reader has seen beside the client's settings: `true` for a consumer that
    is certainly a share group's, and `code` for an application that makes one.
    """
    mode, seen = "share.acknowledgement.mode", written.text("share-group")
    own = Settings({name: value for name, value in written.items() if name.startswith("share.")})
    if library.name == "quarkus":
        # SmallRye acknowledges each job itself, and keeps the other settings from the client.
        is_share = seen == "true"
        own = Settings({name: value for name, value in own.items() if name != mode})
        share = Client(label, "consumer", library, own, is_share=True)
        return [share if is_share else consumer(label, library, written)]
    share = Client(
        label, "consumer", library, own.over_defaults({mode: "implicit"}, library), (), True
    )
    if seen == "true":
        return [share]
    # Java logs every setting that either kind of consumer has.
    is_logged = written.text("partition.assignment.strategy") == "logged"
    is_shown = written.text(mode) == "explicit" if is_logged else bool(own)
    if library.name in ("kafka-streams", "spring-cloud-stream") or not (is_shown or seen):
        return [consumer(label, library, written)]
    if is_logged:
        return [share]
    if seen:
        return [consumer(label, library, written), share]
    refused = {
        n: v for n, v in written.items() if n in NOT_FOR_SHARE_CONSUMERS and not v.is_default
    }
    share.settings.update(refused)
    return [consumer(label, library, written), share] if refused else [share]


def _core(library: Library) -> Library:
    """The client that does the work. Spring's version is Spring Boot's."""
    if library.core or library.name != "spring":
        return library.core or (Library("java") if library.name == "quarkus" else library)
    versions = (java for boot, java in _JAVA_BY_SPRING_BOOT if not library.is_before(*boot))
    return Library("java", next(versions))


def _producer_defaults(core: Library) -> dict[str, str]:
    acks, retries, idempotent, in_flight, partitioner = "all", UNLIMITED, True, "5", "murmur2"
    if core.name == "librdkafka":
        idempotent, in_flight, partitioner = False, "1000000", "crc32"
    elif core.name == "aiokafka":
        # It has no such setting, and sends one batch of a partition at a time.
        acks, idempotent, in_flight = "1", False, "1"
    elif core.is_before(3):
        acks, idempotent = "1", False
        if core.is_before(2, 1 if core.name == "java" else 2):
            retries = "0"
    elif core.name == "java" and (*core.version, 0, 0)[:3] in ((3, 0, 0), (3, 1, 0)):
        idempotent = False  # KAFKA-13598: the new default did not take effect.
    timeout = {"message.timeout.ms": "300000"} if core.name == "librdkafka" else {}
    return timeout | {
        "acks": acks,
        "retries": retries,
        "enable.idempotence": str(idempotent).lower(),
        IN_FLIGHT: in_flight,
        "partitioner": partitioner,
    }


def _rules_out_idempotence(value: Value) -> bool:
    if not value.is_known:
        return False
    if value.name == IN_FLIGHT:
        return value.text == UNLIMITED or int(value.text) > 5
    return (value.name, value.text) in (("acks", "0"), ("acks", "1"), ("retries", "0"))
