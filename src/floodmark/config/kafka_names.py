"""The names of Apache Kafka's settings that Floodmark does not have.

They are those of Kafka 4.4's KafkaConfig and LogConfig, and a few from the ZooKeeper years that
linger in people's files. When Floodmark gains a setting, its name leaves this file.
"""

import re

_BROKER = """
add.partitions.to.txn.retry.backoff.max.ms add.partitions.to.txn.retry.backoff.ms
alter.log.dirs.replication.quota.window.num alter.log.dirs.replication.quota.window.size.seconds
auto.include.jmx.reporter background.threads broker.heartbeat.interval.ms
broker.id.generation.enable client.quota.callback.class
config.providers controlled.shutdown.enable controlled.shutdown.max.retries
controlled.shutdown.retry.backoff.ms controller.listener.names
controller.performance.always.log.threshold.ms controller.performance.sample.period.ms
controller.quorum.append.linger.ms controller.quorum.auto.join.enable
controller.quorum.bootstrap.servers controller.quorum.election.backoff.max.ms
controller.quorum.election.timeout.ms controller.quorum.fetch.max.bytes
controller.quorum.fetch.snapshot.max.bytes controller.quorum.fetch.timeout.ms
controller.quorum.request.timeout.ms controller.quorum.retry.backoff.ms controller.quorum.voters
controller.socket.timeout.ms
cordoned.log.dirs delete.records.purgatory.purge.interval.requests early.start.listeners
fetch.purgatory.purge.interval.requests follower.fetch.last.tiered.offset.enable
group.consumer.assignor.offload.enable
group.consumer.regex.refresh.interval.ms
group.coordinator.append.linger.ms
group.coordinator.background.threads group.coordinator.cached.buffer.max.bytes
group.coordinator.new.enable group.coordinator.rebalance.protocols group.coordinator.threads
group.share.assignor.offload.enable group.share.assignors group.share.dlq.manager.class.name
group.share.enable group.share.initialize.retry.interval.ms group.share.max.groups
group.share.persister.class.name
group.streams.acceptable.recovery.lag group.streams.assignment.interval.ms
group.streams.assignor.offload.enable group.streams.assignors group.streams.heartbeat.interval.ms
group.streams.initial.rebalance.delay.ms group.streams.max.assignment.interval.ms
group.streams.max.heartbeat.interval.ms group.streams.max.session.timeout.ms group.streams.max.size
group.streams.max.standby.replicas group.streams.max.warmup.replicas
group.streams.min.assignment.interval.ms group.streams.min.heartbeat.interval.ms
group.streams.min.session.timeout.ms group.streams.min.task.offset.interval.ms
group.streams.num.standby.replicas group.streams.num.warmup.replicas
group.streams.rack.aware.assignment.tags group.streams.session.timeout.ms
group.streams.task.offset.interval.ms group.streams.topology.description.plugin.class
initial.broker.registration.timeout.ms inter.broker.protocol.version
internal.metadata.delete.delay.millis internal.metadata.log.segment.bytes
internal.metadata.max.batch.size.in.bytes internal.metadata.max.fetch.size.in.bytes
kafka.metrics.polling.interval.secs kafka.metrics.reporters leader.imbalance.per.broker.percentage
log.cleaner.enable log.cleaner.io.buffer.load.factor log.cleaner.io.buffer.size
log.cleaner.io.max.bytes.per.second log.cleaner.threads log.dir.failure.timeout.ms
log.flush.scheduler.interval.ms log.flush.start.offset.checkpoint.interval.ms
log.initial.task.delay.ms
log.message.downconversion.enable log.message.format.version
max.incremental.fetch.session.cache.slots metadata.log.dir
metadata.log.max.record.bytes.between.snapshots metadata.log.max.snapshot.interval.ms
metadata.log.segment.bytes metadata.log.segment.ms metadata.max.idle.interval.ms
metadata.max.retention.bytes metadata.max.retention.ms metric.reporters metrics.num.samples
metrics.recording.level metrics.sample.window.ms num.io.threads num.network.threads
num.recovery.threads.per.data.dir num.replica.alter.log.dirs.threads num.replica.fetchers
offsets.commit.required.acks offsets.load.buffer.size offsets.topic.compression.codec process.roles
producer.id.expiration.check.interval.ms producer.purgatory.purge.interval.requests
queued.max.requests remote.fetch.max.wait.ms
remote.list.offsets.request.timeout.ms remote.log.index.file.cache.total.size.bytes
remote.log.index.file.cache.ttl.ms remote.log.manager.copier.thread.pool.size
remote.log.manager.copy.max.bytes.per.second remote.log.manager.copy.quota.window.num
remote.log.manager.copy.quota.window.size.seconds remote.log.manager.expiration.thread.pool.size
remote.log.manager.fetch.max.bytes.per.second remote.log.manager.fetch.quota.window.num
remote.log.manager.fetch.quota.window.size.seconds remote.log.manager.follower.thread.pool.size
remote.log.manager.task.interval.ms remote.log.manager.task.retry.backoff.max.ms
remote.log.manager.task.retry.backoff.ms remote.log.manager.task.retry.jitter
remote.log.manager.thread.pool.size remote.log.metadata.custom.metadata.max.bytes
remote.log.metadata.manager.class.name remote.log.metadata.manager.class.path
remote.log.metadata.manager.impl.prefix remote.log.metadata.manager.listener.name
remote.log.reader.max.pending.tasks remote.log.reader.threads remote.log.storage.manager.class.name
remote.log.storage.manager.class.path remote.log.storage.manager.impl.prefix
remote.log.storage.system.enable replica.fetch.backoff.ms replica.fetch.max.bytes
replica.fetch.min.bytes replica.fetch.response.max.bytes replica.fetch.wait.max.ms
replica.high.watermark.checkpoint.interval.ms
replica.socket.receive.buffer.bytes replica.socket.timeout.ms replication.quota.window.num
replication.quota.window.size.seconds request.timeout.ms reserved.broker.max.id
server.max.startup.time.ms share.coordinator.append.linger.ms
share.coordinator.cached.buffer.max.bytes share.coordinator.cold.partition.snapshot.interval.ms
share.coordinator.load.buffer.size share.coordinator.snapshot.update.records.per.snapshot
share.coordinator.state.topic.compression.codec share.coordinator.state.topic.min.isr
share.coordinator.state.topic.num.partitions share.coordinator.state.topic.prune.interval.ms
share.coordinator.state.topic.replication.factor share.coordinator.state.topic.segment.bytes
share.coordinator.threads share.coordinator.write.timeout.ms
share.fetch.purgatory.purge.interval.requests socket.connection.setup.timeout.max.ms
socket.connection.setup.timeout.ms socket.listen.backlog.size socket.receive.buffer.bytes
socket.send.buffer.bytes telemetry.max.bytes
transaction.abort.timed.out.transaction.cleanup.interval.ms
transaction.partition.verification.enable transaction.state.log.load.buffer.size
transaction.two.phase.commit.enable unclean.leader.election.interval.ms unstable.api.versions.enable
unstable.feature.versions.enable zookeeper.clientcnxnsocket zookeeper.connect
zookeeper.connection.timeout.ms zookeeper.max.in.flight.requests zookeeper.metadata.migration.enable
zookeeper.metadata.migration.min.batch.size zookeeper.session.timeout.ms zookeeper.sync.time.ms
"""

#: Each with the reason why it is refused.
TOPIC = {"internal.segment.bytes": "it is for Kafka's own tests; use segment.bytes, from 1024"}
BROKER = frozenset(_BROKER.split())

#: Settings that Kafka has dropped, and that would not be safe to pass over.
SUCCESSORS = {
    "port": "listeners",
    "host.name": "listeners",
    "advertised.port": "advertised.listeners",
    "advertised.host.name": "advertised.listeners",
    "control.plane.listener.name": "inter.broker.listener.name",
    "log.message.timestamp.difference.max.ms": "log.message.timestamp.before.max.ms and"
    " log.message.timestamp.after.max.ms",
}

#: The options of plug-ins, which have no fixed names.
_PLUG_INS = re.compile(
    r"(config\.providers|rsm\.config|rlmm\.config|cruise\.control\.metrics"
    r"|confluent\.(support|metrics))\..+"
)

NO_CONTROLLERS = "the metadata store does the work of Kafka's controllers and ZooKeeper"
_REASONS = {
    r"controller\.|zookeeper\.|metadata\.|internal\.metadata|process\.roles": NO_CONTROLLERS,
    r"broker\.id\.gen|reserved\.broker": "each broker is given its node.id",
    r"remote\.|log\.local\.|log\.remote\.|rsm\.|rlmm\.|.*\.tiered\.": "there is no tiered storage",
    r"cordoned\.": "a broker has one data directory, and always uses it",
    r"share\.coordinator\.": "share groups keep their state in __consumer_offsets",
    r"group\.share\.enable": "the feature share.version says whether share groups are on",
    r"group\.share\.assignors": "share groups have one assignor",
    r"group\.streams\.": "there are no streams groups",
    r"group\.consumer\.": "a group follows its topics and rights at its next heartbeat, and long"
    " assignments are always computed in the background",
    r"group\.coordinator\.(rebalance|new)": "the feature group.version says which protocols are on",
    r".*metric|.*jmx|confluent\.|telemetry": "metrics are at /metrics",
    r".*\.class(\.|$)|config\.providers": "there are no Java plug-ins",
    r"log\.cleaner\.enable": "compaction is always on",
    r"controlled\.shutdown": "a broker that stops always hands over",
    r".*\.version$|.*downconversion": "there is one format of records and one between brokers",
}
_GROUP_REASONS = {
    "streams.": "there are no streams groups",
    "consumer.assignor.offload.": "it is internal to Kafka",
    "share.assignor.offload.": "it is internal to Kafka",
}

_SECURITY = re.compile(
    r"(ssl|sasl|security|authorizer|principal|delegation\.token|listener\.name|zookeeper\.ssl)\..+"
    r"|(create\.topic|alter\.config)\.policy\.class\.name|zookeeper\.set\.acl"
)
_SWITCHED_OFF = {
    "principal.builder.class": "org.apache.kafka.common.security.authenticator."
    "defaultkafkaprincipalbuilder",
    "zookeeper.set.acl": "false",
    "zookeeper.ssl.client.enable": "false",
}


def is_broker_setting(name: str) -> bool:
    return name in BROKER or _PLUG_INS.fullmatch(name) is not None


def why_unused(name: str) -> str:
    reasons = (reason for start, reason in _REASONS.items() if re.match(start, name))
    return next(reasons, "they tune Kafka's own threads, buffers, timers and files")


def why_no_group_setting(name: str) -> str | None:
    """None unless the name is, by its look, one of Kafka's."""
    reasons = (reason for start, reason in _GROUP_REASONS.items() if name.startswith(start))
    return next(reasons, None)


def is_security_setting(name: str) -> bool:
    return _SECURITY.fullmatch(name) is not None


def asks_for_security(name: str, text: str) -> bool:
    """Whether to pass over this setting would leave the broker more open than was meant."""
    if name == "sasl.mechanism.controller.protocol":
        return False
    return is_security_setting(name) and _SWITCHED_OFF.get(name) != text.strip().lower()
