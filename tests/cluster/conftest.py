"""Fixtures for tests on three real Floodmark brokers and a real etcd."""

import shutil

import pytest

from harness.clusters import FloodmarkCluster

QUICK_AND_SMALL = {
    "broker.session.timeout.ms": 2000,
    "replica.lag.time.max.ms": 4000,
    "group.min.session.timeout.ms": 500,
    "offsets.topic.num.partitions": 3,
    "journal.bytes": 16 * 1024 * 1024,
}


@pytest.fixture
def cluster(tmp_path_factory):
    """A running cluster of the test's own."""
    directory = tmp_path_factory.mktemp("cluster")
    cluster = FloodmarkCluster(directory, QUICK_AND_SMALL)
    try:
        yield cluster.start()
    finally:
        cluster.kill()
        print(cluster.output())  # Shown if the test failed.
        shutil.rmtree(directory)
