"""The rules about queues: share groups, and their consumers.

What decides a job's fate is set on the group, so only a live cluster shows it. Where files show a
share consumer, its brokers' defaults are judged. Where nothing shows a queue, no rule here applies.
"""

from collections.abc import Iterator

from floodmark.audit.brokers import planned_share_group, planned_topic
from floodmark.audit.clients import spell
from floodmark.audit.model import Broker, Purpose, Risk, Setup, ShareGroup, Topic
from floodmark.audit.rules.declaration import Fault, having, rule
from floodmark.audit.vocabulary import BACKOFF, COPY_RECORD, LETTER_TOPIC, NOT_FOR_SHARE_CONSUMERS

_WAIT_IN_THE_CODE = (
    "Kafka has no setting for this. Have your code wait before it releases a job, or stop polling "
    "while what it needs is down."
)


def _brokers(setup: Setup) -> list[Broker]:
    return [broker for cluster in setup.clusters for broker in cluster.brokers.values()]


def _groups(setup: Setup) -> list[ShareGroup]:
    groups = [group for cluster in setup.clusters for group in cluster.share_groups or ()]
    if setup.share_consumers:
        # A live cluster shows the groups that are used, and its defaults only what might be.
        is_live = any(cluster.share_groups is not None for cluster in setup.clusters)
        groups += [planned_share_group(broker, is_live) for broker in _brokers(setup)] or [
            planned_share_group(None, is_hypothetical=True)
        ]
    return groups


def _with(setup: Setup, name: str, text: str) -> Iterator[ShareGroup]:
    return (group for group in _groups(setup) if group.settings.text(name) == text)


def _fault(group: ShareGroup, name: str, why: str, fix: str, is_error: bool = False) -> Fault:
    if not group.is_seen:
        why += " Files do not show a group's own settings: once it has run, audit it with -b."
    is_error = is_error and not group.is_hypothetical
    return Fault(group.label, group.settings[name], why, fix, is_error)


def _alter(name: str, text: str) -> str:
    return f"`floodmark groups alter GROUP --set {name}={text}`"


@rule(Risk.LOSS)
def queue_offset_reset(setup: Setup) -> Iterator[Fault]:
    """A share group has `share.auto.offset.reset=latest`, as on Kafka by default. An error."""
    name = "share.auto.offset.reset"
    why = "The group skips the jobs that a topic or a new partition got before its first fetch."
    for group in _with(setup, name, "latest"):
        yield _fault(group, name, why, f"Run {_alter(name, 'earliest')}.", is_error=True)


@rule(Risk.DUPLICATE)
def queue_read_uncommitted(setup: Setup) -> Iterator[Fault]:
    """A share group has `share.isolation.level=read_uncommitted`, as on Kafka by default. A
    warning, and an error beside a transactional producer."""
    name = "share.isolation.level"
    is_certain = any("transactional.id" in producer.settings for producer in setup.producers)
    why = "The group gets aborted jobs, and then gets them again when they are retried."
    if not is_certain:
        why += " That matters only if the code of some producer uses transactions."
    for group in _with(setup, name, "read_uncommitted"):
        yield _fault(group, name, why, f"Run {_alter(name, 'read_committed')}.", is_certain)


@rule(Risk.LOSS)
def no_dead_letters(setup: Setup) -> Iterator[Fault]:
    """A share group on Kafka has no dead-letter topic, as by default, or one that cannot be
    written. An error."""
    why = "A job that is rejected, or reaches the delivery limit, is dropped and kept nowhere."
    fix = (
        "On Kafka 4.4 or later, create dlq.NAME with errors.deadletterqueue.group.enable=true, and "
        f"run {_alter(LETTER_TOPIC, 'dlq.NAME')}."
    )
    for group in _groups(setup):
        if group.settings.text(LETTER_TOPIC) == "none":
            yield _fault(group, LETTER_TOPIC, why, fix, is_error=True)
        elif group.letter_obstacle and not group.is_on_floodmark:
            yield _fault(group, LETTER_TOPIC, why, group.letter_obstacle, is_error=True)


@rule(Risk.STALL)
def blocked_dead_letters(setup: Setup) -> Iterator[Fault]:
    """A share group on Floodmark has a dead-letter topic, named or default, that cannot be written.
    An error. Live only."""
    why = "Each job that is given up waits for its letter, and enough of them stop the queue."
    for group in _groups(setup):
        if group.letter_obstacle and group.is_on_floodmark:
            yield _fault(group, LETTER_TOPIC, why, group.letter_obstacle, is_error=True)


@rule(Risk.LOSS)
def bare_dead_letters(setup: Setup) -> Iterator[Fault]:
    """A share group has `errors.deadletterqueue.copy.record.enable=false`, as on Kafka by default.
    A warning."""
    why = "A dead letter only says where its job was, so the job is gone once retention deletes it."
    for group in _with(setup, COPY_RECORD, "false"):
        yield _fault(group, COPY_RECORD, why, f"Run {_alter(COPY_RECORD, 'true')}.")


@rule(Risk.LOSS)
def no_backoff(setup: Setup) -> Iterator[Fault]:
    """A share group is on Kafka, or has `share.redelivery.backoff.ms=0`. A warning, since the code
    may wait."""
    why = (
        "A released job comes again at once, so a moment's outage of your database uses up the "
        "deliveries of jobs that have nothing wrong with them."
    )
    for group in _with(setup, BACKOFF, "0"):
        fix = f"Run {_alter(BACKOFF, '1000')}." if group.is_on_floodmark else _WAIT_IN_THE_CODE
        yield _fault(group, BACKOFF, why, fix)


def _state_topics(setup: Setup) -> list[Topic]:
    topics = [topic for topic in setup.topics if topic.purpose is Purpose.SHARE_STATE]
    if topics or not setup.share_consumers:
        return topics
    kafkas = (broker for broker in _brokers(setup) if "durability" not in broker.settings)
    return [planned_topic(broker, Purpose.SHARE_STATE) for broker in kafkas]


@rule(Risk.LOSS)
def share_state_topic(setup: Setup) -> Iterator[Fault]:
    """Kafka's `__share_group_state` has one replica, or a minimum ISR of 1. An error."""
    why = (
        "What the queues have finished can go with one broker's disk. They then stop, skip jobs "
        "or repeat them."
    )
    for topic in _state_topics(setup):
        for name, enough in (("replication.factor", 3), ("min.insync.replicas", 2)):
            value = topic.settings.get(name)
            if value and (value.text == "1" or not value.is_known):
                fix = f"Run three or more brokers, and set {value.name}={enough}."
                if topic.partitions and name == "replication.factor":
                    fix = "Raise it to 3 with `floodmark partitions reassign`."
                yield Fault(topic.label, value, why, fix, is_error=True)
                break


@rule(Risk.LOSS)
def implicit_acknowledgement(setup: Setup) -> Iterator[Fault]:
    """A share consumer without `share.acknowledgement.mode=explicit`. A warning, since a plain
    loop is safe."""
    name = "share.acknowledgement.mode"
    why = (
        "Each poll accepts all that the last one brought. That is safe in a loop that finishes its "
        "batch first, but work that was handed to a pool or a queue is lost in a crash."
    )
    for consumer, value in having(setup.share_consumers, name, "implicit"):
        fix = f"Set {spell(consumer, name, 'explicit')}, and acknowledge each job after its work."
        yield Fault(consumer.label, value, why, fix)


@rule(Risk.STALL)
def share_consumer_setting(setup: Setup) -> Iterator[Fault]:
    """A share consumer has a setting that only a consumer group's member takes, such as
    `auto.offset.reset`. A warning, since the code may leave it out. A group's setting in
    librdkafka, which is an error."""
    for consumer in setup.share_consumers:
        for name, value in consumer.settings.items():
            if name in NOT_FOR_SHARE_CONSUMERS:
                why = "A share consumer refuses to start with this setting."
                yield Fault(consumer.label, value, why, "Keep it from the share consumer.")
            elif name.removeprefix("share.") in NOT_FOR_SHARE_CONSUMERS:
                why = "This is a setting of the group, and librdkafka refuses to start with it."
                fix = f"Remove it, and run {_alter(name, 'VALUE')}."
                if consumer.library.name == "librdkafka":
                    yield Fault(consumer.label, value, why, fix, is_error=True)
