"""The manual's pytest examples pass in a project of their own."""

import subprocess
import sys

import pytest

from floodmark.testing import Cluster
from tests.support.manual import example

pytestmark = pytest.mark.floodmark_only

PAGE = "docs/guides/testing.md"


def test_the_examples_pass_and_the_first_fails_without_idempotence(tmp_path):
    retry = example(PAGE, "drop_next_ack")
    files = {
        "retry": retry,
        "careless": retry.replacing({'"enable.idempotence": True': ""}),
        "marker": example(PAGE, "pytest.mark.floodmark"),
        "shared": example(PAGE, 'scope="session"'),
        "worker": example(PAGE, "Worker("),
        "queue": example(PAGE, "configure_group"),
        "power_cut": example("docs/guarantees.md", "power_cut"),
    }
    for name, block in files.items():
        (tmp_path / f"test_{name}.py").write_text(block.text)
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'base'}"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 6 passed" in output, output
    assert "FAILED test_careless.py" in output and "(0, 2) == (0, 1)" in output


def test_variables_are_ignored_and_only_so_many_faults_can_wait(monkeypatch):
    monkeypatch.setenv("FLOODMARK_NUM_PARTITIONS", "enough to stop a broker that reads it")
    with Cluster() as cluster:
        for _ in range(64):
            cluster.fail_next("Produce", "NOT_ENOUGH_REPLICAS")
        with pytest.raises(RuntimeError, match="64"):
            cluster.fail_next("Produce", "NOT_ENOUGH_REPLICAS")
