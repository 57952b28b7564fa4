"""What the proofs about queues share. Each group is named after its topic."""

import contextlib

from confluent_kafka import AcknowledgeType, ShareConsumer

from tests.support import wait_until
from tests.support.clients import TIMEOUT_S
from tests.unit.audit.running import audit

EXPLICIT = {"share.acknowledgement.mode": "explicit"}


@contextlib.contextmanager
def member(bootstrap, topic, config=EXPLICIT):
    basics = {"bootstrap.servers": bootstrap, "group.id": topic, "log_level": 0}
    with contextlib.closing(ShareConsumer(basics | {"fetch.wait.max.ms": 20} | config)) as consumer:
        consumer.subscribe([topic])
        yield consumer


def answer(consumer, kind=AcknowledgeType.ACCEPT):
    """Gives what one poll brings this answer, and returns the values."""
    jobs = list(consumer.poll(0.05))
    for job in jobs:
        consumer.acknowledge(job, kind)
    consumer.commit_sync(TIMEOUT_S)
    return [job.value() for job in jobs]


def work(consumer, kind=AcknowledgeType.ACCEPT):
    return wait_until(lambda: answer(consumer, kind), TIMEOUT_S, "jobs")


def live_rules(bootstrap, topic):
    return audit("-b", bootstrap, "--topic", topic).rules()
