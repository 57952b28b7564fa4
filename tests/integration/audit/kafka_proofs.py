"""Proofs of the harms that only Kafka can do. They are slow: `make audit-proofs` runs them."""

import shutil
import time

from confluent_kafka import AcknowledgeType
from confluent_kafka.admin import ResourceType

from floodmark.admin.kafka.connection import settings_change
from floodmark.testing.broker_set import partitions_from
from tests.integration.audit.proving import allow, proves
from tests.integration.audit.queue_proving import answer, live_rules, member, work
from tests.support import KafkaProcess, require_kafka
from tests.support.clients import admin_client, create_topic, produce, read_all
from tests.support.clusters import KafkaCluster

TOPIC, STATE = "jobs", "__share_group_state"
SMALL = {
    "offsets.topic.num.partitions": 1,
    "share.coordinator.state.topic.num.partitions": 1,
    "group.share.heartbeat.interval.ms": 500,
    "group.share.min.heartbeat.interval.ms": 500,
}


def prepare(bootstrap, settings):
    settings = {"share.auto.offset.reset": "earliest", **settings}
    change = settings_change(ResourceType.GROUP, TOPIC, settings)
    admin = admin_client(bootstrap)
    admin.incremental_alter_configs([change])[change].result(30)
    create_topic(bootstrap, TOPIC)
    produce(bootstrap, TOPIC, [b"paid"])


@proves("no-dead-letters")
def test_a_rejected_job_is_kept_nowhere(tmp_path, rule, flagged):
    require_kafka()
    fix = {
        "errors.deadletterqueue.topic.name": "dlq.jobs",
        "errors.deadletterqueue.copy.record.enable": "true",
    }
    with KafkaProcess(tmp_path, SMALL) as kafka:
        bootstrap = kafka.bootstrap
        create_topic(
            bootstrap, "dlq.jobs", settings={"errors.deadletterqueue.group.enable": "true"}
        )
        prepare(bootstrap, {} if flagged else fix)
        with member(bootstrap, TOPIC) as consumer:
            assert work(consumer, AcknowledgeType.REJECT) == [b"paid"]
            produce(bootstrap, TOPIC, [b"later"])
            assert work(consumer) == [b"later"]
        allow(lambda: read_all(bootstrap, "dlq.jobs"), not flagged)
        letters = [letter.value() for letter in read_all(bootstrap, "dlq.jobs")]
        assert letters == ([] if flagged else [b"paid"])
        found = live_rules(bootstrap, TOPIC)
    assert (rule in found) is flagged
    assert {"no-backoff", "queue-read-uncommitted", "share-state-topic"} <= found


@proves("share-state-topic")
def test_a_queue_forgets_what_it_has_finished_with_one_disk(tmp_path, rule, flagged):
    require_kafka()
    copies = {
        "share.coordinator.state.topic.replication.factor": 1 if flagged else 3,
        "share.coordinator.state.topic.min.isr": 1 if flagged else 2,
    }
    with KafkaCluster(tmp_path, SMALL | copies) as cluster:
        bootstrap = cluster.bootstrap
        prepare(bootstrap, {})
        with member(bootstrap, TOPIC) as consumer:
            assert work(consumer) == [b"paid"]
        assert (rule in live_rules(bootstrap, TOPIC)) is flagged
        holder, leader = cluster.leader(STATE), cluster.leader(TOPIC)
        holder.stop()
        shutil.rmtree(holder.data_dir / f"{STATE}-0")
        holder.start()
        cluster.wait_until_in_sync()
        if partitions_from(holder, TOPIC)[0].leader_id == leader.node_id:
            leader.stop()  # It has the state in its memory.
            leader.start()
            cluster.wait_until_in_sync()
        produce(bootstrap, TOPIC, [b"later"])
        got, give_up_at = [], time.monotonic() + 20
        with member(bootstrap, TOPIC) as consumer:
            while not got and time.monotonic() < give_up_at:
                got = answer(consumer)
    assert (got != [b"later"]) is flagged, got
