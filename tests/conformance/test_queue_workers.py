"""Workers of a queue in processes that die, on Floodmark and on Apache Kafka."""

import random
import time
from contextlib import closing

import pytest

from floodmark.client.records.dead_letters import read_origin
from tests.conftest import BRISK_GROUPS, new_broker
from tests.integration.client.bank import Bank
from tests.integration.client.queue_rig import QueueRig, outlive_a_killing_job
from tests.support import wait_until
from tests.support.clusters import FloodmarkCluster

PAYER = """
from sqlalchemy import text
def handle(job, connection):
    connection.execute(text("INSERT INTO payments VALUES (:n)"), {"n": int(job.value)})
    time.sleep(0.01)
"""


@pytest.mark.parametrize("kind", ["floodmark", "kafka"])
def test_a_job_that_kills_its_worker_gets_one_letter_and_its_neighbours_none(kind, tmp_path):
    settings = BRISK_GROUPS | {"share.coordinator.state.topic.num.partitions": 1}
    with (
        new_broker(
            kind, tmp_path / "broker", settings if kind == "kafka" else BRISK_GROUPS
        ) as broker,
        closing(QueueRig(broker.bootstrap, "jobs", kind)) as rig,
    ):
        rig.with_short_locks().configure({"share.delivery.count.limit": 5})
        assert outlive_a_killing_job(rig, tmp_path) == {"floodmark": 5, "kafka": 3}[kind]
        assert [read_origin(each.headers()).offset for each in rig.default_letters()] == [7]


def test_each_job_is_applied_once_while_workers_and_brokers_are_killed(tmp_path):
    bank, choose, count = Bank(f"sqlite:///{tmp_path / 'bank.db'}"), random.Random(1), 600
    with (
        FloodmarkCluster(tmp_path / "cluster", settings=BRISK_GROUPS) as cluster,
        closing(QueueRig(cluster.bootstrap, "jobs", "floodmark")) as rig,
    ):
        rig.configure({"share.delivery.count.limit": 10}).create(3).send_numbers(range(count))

        def launch():
            return rig.launch(
                tmp_path, PAYER, "--queue", options=f"inbox=SqlInbox({bank.url!r}), concurrency=2"
            )

        workers = [launch() for _ in range(3)]
        for step in range(1, 4):
            wait_until(lambda step=step: len(bank.paid()) > step * count / 5, 90)
            if step == 2:
                (broker := choose.choice(cluster.brokers)).kill()
                time.sleep(1)
                broker.start()
            else:
                workers.pop(0).kill()
                workers.append(launch())
        rig.wait_until_finished(90)
        assert bank.paid() == list(range(count))
        assert [each.poll() for each in workers] == [None] * 3
    bank.engine.dispose()
