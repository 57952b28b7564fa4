"""`verify --queue` on real brokers: each anomaly is caught, and the defaults have none."""

import json

import pytest

from floodmark.testing import Cluster
from floodmark.verify import Plan, QueueRun, report
from tests.integration.verify.test_command import verify
from tests.soak.queue.trial import run_trial
from tests.support import wait_until

pytestmark = pytest.mark.floodmark_only

#: Nothing here takes from safety. The group's members join, and its jobs come again, sooner.
BRISK = {
    "group.share.heartbeat.interval.ms": 100,
    "group.share.assignment.interval.ms": 0,
    "group.share.record.lock.duration.ms": 1000,
    "group.share.redelivery.backoff.ms": 10,
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(settings=BRISK) as cluster:
        yield cluster


def run_on(cluster, **options):
    return QueueRun(Plan(cluster.bootstrap_servers, rate=300, partitions=1, **options))


def wait_for_deliveries(run, count):
    wanted = run.progress().read + count
    wait_until(lambda: run.progress().read >= wanted, 60, "more deliveries")


def test_sixteen_consumers_share_a_partition_through_a_power_cut_of_every_broker():
    result, logs = run_trial(
        jobs=600, consumers=16, rate=200, seed=44, settings=BRISK, faults_min=1
    )

    facts = result.as_json()
    assert result.findings.verdict == "pass", f"{facts}\n{logs}"
    # On a busy machine, some of the consumers may come too late for so few jobs.
    assert all("got no job" in doubt for doubt in result.doubts)
    assert facts["faults"][0]["text"] == "Cut the power of every broker"
    jobs = result.findings.jobs
    assert jobs.accepted + jobs.unconfirmed + jobs.dead_lettered == facts["acknowledged"] >= 600
    assert jobs.dead_lettered and jobs.redeliveries
    assert "dead-lettered" in report.render(result)


def test_the_command_passes_and_leaves_no_topic(cluster):
    done = verify(
        *("-b", cluster.bootstrap_servers, "--queue", "--consumers", 2, "--transactions"),
        *("--duration", 1, "--rate", 300, "--partitions", 2, "--json"),
    )

    result = json.loads(done.stdout)
    assert (done.exit_code, result["topic_kept"]) == (0, False), done.stdout
    assert result["aborted"] and result["jobs"]["accepted"]
    assert result["group_settings"]["share.auto.offset.reset"] == "earliest"


def test_kafkas_settings_skip_the_backlog_and_deliver_aborted_jobs(cluster):
    settings = {"share.auto.offset.reset": "latest", "share.isolation.level": "read_uncommitted"}
    with run_on(cluster, transactions=True, consumers=1, group_settings=settings) as run:
        wait_for_deliveries(run, 200)
        result = run.finish().as_json()

    assert (result["verdict"], result["lost"], result["resurrected"]) == ("fail", 0, 0)
    assert result["skipped"] and result["aborted_read"]


def test_jobs_whose_letters_are_gone_are_lost_and_an_unfinished_queue_is_inconclusive(cluster):
    with run_on(cluster, consumers=1) as run:
        wait_for_deliveries(run, 200)
        run._letters.topic = "no-such-topic"
        losing = run.finish().as_json()
    nowhere = {"errors.deadletterqueue.topic.name": "nowhere", "share.delivery.count.limit": "2"}
    with run_on(cluster, consumers=1, group_settings=nowhere, timeout_s=1) as run:
        wait_for_deliveries(run, 200)
        stuck = run.finish().as_json()

    assert losing["verdict"] == "fail" and "no letter" in losing["anomalies"][0]["detail"]
    assert (stuck["verdict"], stuck["lost"]) == ("inconclusive", 0)


def test_a_power_cut_resurrects_jobs_whose_acceptance_was_not_synced():
    relaxed = BRISK | {"durability": "relaxed"}
    with (
        Cluster(settings=relaxed) as cluster,
        run_on(cluster, consumers=1, topic_settings={"durability": "strict"}) as run,
    ):
        wait_for_deliveries(run, 150)
        cluster.power_cut()
        cluster.restart()
        result = run.finish().as_json()

    assert result["verdict"] == "fail" and result["resurrected"], result


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        (["--consumers", "2"], 2, "for --queue"),
        (["--queue", "-X", "isolation.level=read_committed"], 2, "not applicable"),
        (["--queue", "-X", "share.acknowledgement.mode=implicit"], 2, "each acknowledgement"),
        (["--queue", "--group-set", "share.isolation.level=some"], 1, "share.isolation.level"),
    ],
)
def test_a_run_that_cannot_work_says_why(cluster, arguments, code, complaint):
    done = verify("-b", cluster.bootstrap_servers, *arguments)
    assert (done.exit_code, done.stdout) == (code, "")
    assert complaint in done.stderr
