"""Describing, listing and changing settings."""

from floodmark.config.group import BOUNDED, bound_names
from floodmark.protocol.messages import alter_configs, describe_configs
from floodmark.protocol.messages import incremental_alter_configs as incremental
from floodmark.protocol.messages.list_config_resources import ListConfigResourcesRequest
from tests.conformance.answers.comparison import story
from tests.integration.wire.driver import APPEND, BROKER, DELETE, GROUP, SET, SUBTRACT, TOPIC

LOGGER, CLIENT_METRICS = 8, 16
THROTTLED = "leader.replication.throttled.replicas"
WATCHED = ["retention.ms", "max.message.bytes", THROTTLED]
SESSION, HEARTBEAT = "consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"
INTERVAL = "consumer.assignment.interval.ms"
#: For each, values on both sides of where Kafka draws the line.
TOPIC_VALUES = {
    "compression.type": ("uncompressed", "none"),
    "compression.gzip.level": (-2, -1, 0, 1, 9, 10),
    "compression.lz4.level": (0, 1, 17, 18),
    "compression.zstd.level": (-131_073, -131_072, 0, 22, 23),
    "max.decompressed.message.bytes": (0, 1, 2**31 - 9, 2**31 - 8),
    "segment.jitter.ms": (-1, 0, 2**40),
    "segment.index.bytes": (3, 4, 2**31),
    "file.delete.delay.ms": (-1, 0),
    "preallocate": ("TRUE", "yes"),
    "remote.storage.enable": ("false", "true"),
    "local.retention.ms": (-3, -2, 2**40),
    "local.retention.bytes": (-3, -1, 2**40),
    "remote.copy.lag.ms": (-2, -1, 2**40),
    "remote.copy.lag.bytes": (-2, 0, 2**40),
    "remote.log.copy.disable": ("true", "1"),
    "remote.log.delete.on.disable": ("true", ""),
    "errors.deadletterqueue.group.enable": ("false", "true"),
    "internal.segment.bytes": (2000,),
}
_DURATIONS = (
    "",
    "PT0S",
    "p2dt3h4m5,25s",
    "PT1H-30M",
    "-PT-1S",
    "-PT1S",
    "P",
    "P1DT",
    "P1W",
    "PT.5S",
)
SHARE_VALUES = {
    "share.session.timeout.ms": (44_999, 45_000, 60_000, 60_001),
    "share.heartbeat.interval.ms": (4999, 5000, 15_000, 15_001),
    "share.assignment.interval.ms": (-1, 0, 15_000, 15_001),
    "share.record.lock.duration.ms": (14_999, 15_000, 60_000, 60_001),
    "share.delivery.count.limit": (1, 2, 10, 11),
    "share.partition.max.record.locks": (99, 100, 4000, 4001),
    "share.renew.acknowledge.enable": ("false", "no"),
    "share.isolation.level": ("read_committed", "read_uncommitted", ""),
    "share.auto.offset.reset": (
        *("earliest", "latest", "none", "EARLIEST", "by_duration"),
        *(f"by_duration:{duration}" for duration in _DURATIONS),
    ),
    "share.redelivery.backoff.ms": (0,),
    "share.assignor.offload.enable": ("true",),
    "errors.deadletterqueue.topic.name": ("", "dlq.jobs", "jobs.failed", "__jobs", "not a name"),
    "errors.deadletterqueue.copy.record.enable": ("true", "false", "1"),
}


def description(kind, name, keys=None, times=1, **fields):
    resource = describe_configs.DescribeConfigsResource(kind, name, keys)
    return describe_configs.DescribeConfigsRequest([resource] * times, **fields)


@story(describe_configs.DescribeConfigsRequest)
def descriptions(talk):
    topic = talk.topic(settings={"max.message.bytes": "5000"})
    talk.ask("all of a topic's settings", description(TOPIC, topic))
    talk.ask("an empty list of names", description(TOPIC, topic, []))
    talk.ask("some settings", description(TOPIC, topic, [*WATCHED, "no.such.setting"]))
    talk.ask("synonyms", description(TOPIC, topic, WATCHED, include_synonyms=True))
    talk.ask("documentation", description(TOPIC, topic, WATCHED, include_documentation=True))
    talk.ask("a resource twice", description(TOPIC, topic, WATCHED, times=2))
    talk.ask("an unknown topic", description(TOPIC, talk.name("missing")))
    talk.ask("an illegal topic name", description(TOPIC, "not a name"))
    keys = ["num.partitions", "message.max.bytes", "offsets.topic.num.partitions", "broker.rack"]
    talk.ask("a broker's settings", description(BROKER, "1", keys, include_synonyms=True))
    talk.ask("another broker", description(BROKER, "7"))
    talk.ask("a broker by a word", description(BROKER, "one"))
    talk.ask("all of a group's settings", description(GROUP, talk.name("group")))
    talk.ask("a group without a name", description(GROUP, ""))
    talk.ask("an unknown kind of resource", description(99, "name"))


def _group_alterations(talk, request):
    group = talk.name("group")
    watched = description(GROUP, group, [SESSION, HEARTBEAT, INTERVAL], include_synonyms=True)
    talk.ask("a group's setting", request(GROUP, group, (SESSION, "50000")))
    talk.ask("another of a group's", request(GROUP, group, (HEARTBEAT, "6000")))
    talk.ask("a dry run for a group", request(GROUP, group, (INTERVAL, "1"), validate_only=True))
    talk.ask("a group without a name", request(GROUP, "", (SESSION, "50000")))
    for name, values in {
        SESSION: (44_999, 45_000, 60_000, 60_001, "soon", None),
        HEARTBEAT: (4999, 5000, 15_000, 15_001),
        INTERVAL: (-1, 0, 15_000, 15_001),
        "retention.ms": (1,),
        "streams.session.timeout.ms": (50_000,),
        "consumer.assignor.offload.enable": ("true",),
    }.items():
        for value in values:
            change = name, value if value is None else str(value)
            talk.ask(f"{name}={value}", request(GROUP, group, change, validate_only=True))
    for name, value in [(SESSION, "50000"), (INTERVAL, "15000"), (INTERVAL, "15001")]:
        change = f"group.{name}", value
        talk.ask(f"group.{name}={value}", request(BROKER, "1", change, validate_only=True))
    talk.settle()
    talk.ask("a group after changes", watched)


def _alterations(talk, request):
    """What the two APIs that change settings have in common. Returns the topic."""
    topic = talk.topic(settings={"max.message.bytes": "5000"})
    day = ("retention.ms", "86400000")
    talk.ask("a topic's setting", request(TOPIC, topic, day))
    talk.ask("a dry run", request(TOPIC, topic, ("retention.ms", "1"), validate_only=True))
    talk.ask("an unknown setting", request(TOPIC, topic, ("no.such.setting", "1")))
    talk.ask("a value that is no number", request(TOPIC, topic, ("retention.ms", "soon")))
    talk.ask("a value out of range", request(TOPIC, topic, ("min.insync.replicas", "0")))
    talk.ask("a malformed list", request(TOPIC, topic, (THROTTLED, "all")))
    talk.ask("no value", request(TOPIC, topic, ("retention.ms", None)))
    talk.ask("a setting twice", request(TOPIC, topic, day, day))
    talk.ask("an unknown topic", request(TOPIC, talk.name("missing"), day))
    talk.ask("an illegal topic name", request(TOPIC, "not a name", day))
    talk.ask("an empty topic name", request(TOPIC, "", day))
    talk.ask("an unknown kind of resource", request(99, "name", day))
    dry_runs = {
        "a setting that needs a restart": (BROKER, "1", ("node.id", "5")),
        "a broker's value that is no number": (BROKER, "1", ("message.max.bytes", "big")),
        "an unknown setting of a broker": (BROKER, "1", ("no.such.setting", "1")),
        "another broker": (BROKER, "7", ("message.max.bytes", "9000")),
        "a broker by a word": (BROKER, "one", ("message.max.bytes", "9000")),
        "a small segment": (TOPIC, topic, ("segment.bytes", "2000")),
    }
    for case, change in dry_runs.items():
        talk.ask(case, request(*change, validate_only=True))
    talk.settle()
    talk.ask("a topic after changes", description(TOPIC, topic, WATCHED))

    _group_alterations(talk, request)

    key, bare = "message.max.bytes", talk.topic("bare")
    minimum = "min.insync.replicas"  # Kafka has it stored for all brokers, and will not let it go.
    talk.ask("all brokers' settings", request(BROKER, "", (key, "2000000"), (minimum, "1")))
    talk.ask("one broker's setting", request(BROKER, "1", (key, "3000000")))
    talk.settle()
    talk.ask("what all brokers were given", description(BROKER, "", [key]))
    talk.ask("a broker after changes", description(BROKER, "1", [key], include_synonyms=True))
    inherited = description(TOPIC, bare, ["max.message.bytes"], include_synonyms=True)
    talk.ask("what a topic inherits", inherited)
    for name, setting in [("", key), ("1", key), ("", minimum)]:
        talk.alter(BROKER, name, (setting, DELETE, None))
    talk.settle()
    return topic


@story(alter_configs.AlterConfigsRequest)
def replacements(talk):
    def request(kind, name, *changes, **fields):
        configs = [alter_configs.AlterableConfig(*change) for change in changes]
        resource = alter_configs.AlterConfigsResource(kind, name, configs)
        return alter_configs.AlterConfigsRequest([resource], **fields)

    topic = _alterations(talk, request)
    talk.ask("no settings", request(TOPIC, topic))
    talk.settle()
    talk.ask("a topic after changes", description(TOPIC, topic, WATCHED))


@story(incremental.IncrementalAlterConfigsRequest)
def amendments(talk):
    def request(kind, name, *changes, operation=SET, **fields):
        configs = [incremental.AlterableConfig(key, operation, value) for key, value in changes]
        resource = incremental.AlterConfigsResource(kind, name, configs)
        return incremental.IncrementalAlterConfigsRequest([resource], **fields)

    topic = _alterations(talk, request)
    for case, operation, key, value in [
        ("appending", APPEND, THROTTLED, "0:1,0:2"),
        ("appending what is there", APPEND, THROTTLED, "0:2,0:3"),
        ("subtracting", SUBTRACT, THROTTLED, "0:1,0:9"),
        ("appending to a number", APPEND, "retention.ms", "1"),
        ("deleting", DELETE, "retention.ms", None),
        ("deleting an unknown setting", DELETE, "no.such.setting", None),
        ("an unknown operation", 9, "retention.ms", "1"),
    ]:
        talk.ask(case, request(TOPIC, topic, (key, value), operation=operation))
    talk.settle()
    talk.ask("a topic after changes", description(TOPIC, topic, WATCHED))


@story()
def values_of_topic_settings(talk):
    topic = talk.topic()
    for name, values in TOPIC_VALUES.items():
        for value in values:
            configs = [incremental.AlterableConfig(name, SET, str(value))]
            resources = [incremental.AlterConfigsResource(TOPIC, topic, configs)]
            is_dry = name.startswith(("internal.", "errors."))
            request = incremental.IncrementalAlterConfigsRequest(resources, validate_only=is_dry)
            talk.ask(f"{name}={value}", request)
    talk.settle()
    talk.ask("a topic with rare settings", description(TOPIC, topic))


@story()
def values_of_share_settings(talk):
    def alteration(kind, resource, name, value):
        configs = [incremental.AlterableConfig(name, SET, str(value))]
        resources = [incremental.AlterConfigsResource(kind, resource, configs)]
        return incremental.IncrementalAlterConfigsRequest(resources, validate_only=True)

    for name, values in SHARE_VALUES.items():
        for value in values:
            talk.ask(f"{name}={value}", alteration(GROUP, talk.name("group"), name, value))
    at_run_time = {
        "group.share.assignment.interval.ms": 500,
        "group.share.delivery.count.limit": 3,
        "errors.deadletterqueue.auto.create.topics.enable": "true",
        "errors.deadletterqueue.topic.name.prefix": "failed.",
    }
    for name, value in at_run_time.items():
        talk.ask(f"the brokers' {name}", alteration(BROKER, "", name, value))
    keys = [*at_run_time, "group.share.max.size", "group.share.max.share.sessions"]
    keys += [bound for name in BOUNDED if name in SHARE_VALUES for bound in bound_names(name)]
    talk.ask("a broker's settings for share groups", description(BROKER, "1", keys))
    topic = talk.topic(settings={"errors.deadletterqueue.group.enable": "true"})
    talk.ask("a topic for dead letters", description(TOPIC, topic))


@story()
def repeated_resources(talk):
    topic = talk.topic()
    twice = [alter_configs.AlterConfigsResource(TOPIC, topic)] * 2
    talk.ask_in_vain("a resource twice", alter_configs.AlterConfigsRequest(twice))
    twice = [incremental.AlterConfigsResource(TOPIC, topic)] * 2
    talk.ask("a resource twice", incremental.IncrementalAlterConfigsRequest(twice))


@story(ListConfigResourcesRequest)
def resources(talk):
    talk.topic()
    for name in ("group", "cleared"):
        talk.alter(GROUP, talk.name(name), (SESSION, SET, "50000"))
    talk.alter(GROUP, talk.name("cleared"), (SESSION, DELETE, None))
    talk.settle()
    talk.ask("groups", ListConfigResourcesRequest([GROUP]))
    talk.ask("topics and brokers", ListConfigResourcesRequest([TOPIC, BROKER]))
    talk.ask("client metrics", ListConfigResourcesRequest([CLIENT_METRICS]))
    talk.ask("loggers", ListConfigResourcesRequest([LOGGER]))
    talk.ask("all kinds", ListConfigResourcesRequest([]))
    talk.ask("an unknown kind of resource", ListConfigResourcesRequest([99]))
