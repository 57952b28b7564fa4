"""The plugin in a user's own pytest run, what is left afterwards, and what `serve` lacks."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support import wait_until

USERS_TESTS = """
import sys
import pytest

pytestmark = pytest.mark.floodmark(settings={"num.partitions": 4, "compression.type": "bad"})
usable = pytest.mark.floodmark(brokers=1, settings={"compression.type": "producer"})
left = []

def test_nothing_is_imported_until_a_fixture_is_used():
    loaded = {name for name in sys.modules if name.startswith(("floodmark", "confluent"))}
    finder = {"floodmark.compiled", "floodmark.compiled.modules"}
    assert loaded == {"floodmark", "floodmark.testing", "floodmark.testing.plugin", *finder}

@usable
def test_fails(floodmark_broker):
    floodmark_broker.create_topic("orders")
    floodmark_broker.fail_next("Metadata", "POLICY_VIOLATION")
    left.append((floodmark_broker, floodmark_broker.data_dir(1)))
    assert False

@usable
def test_nothing_leaks(floodmark_cluster):
    from confluent_kafka import Producer

    earlier, data_dir = left[0]
    assert not data_dir.exists() and "is ready" in earlier.logs()
    with pytest.raises(RuntimeError, match="is closed"):
        earlier.kill(1)
    client = Producer({"bootstrap.servers": floodmark_cluster.bootstrap_servers})
    assert len(client.list_topics("orders", timeout=30).topics["orders"].partitions) == 4
    assert floodmark_cluster.node_ids == [1] and "Fault" not in floodmark_cluster.logs()

@pytest.mark.floodmark(nodes=2)
def test_wrong_marker(floodmark_cluster):
    pass
"""

ABANDONER = """
import os, sys, threading
from floodmark.testing import Cluster

cluster = Cluster(2)
starter = threading.Thread(target=cluster.start)
starter.start()
starter.join()
cluster.wait_until_in_sync()  # The brokers have outlived the thread.
cluster.pause(1)
if os.fork():
    print("ready", flush=True)
sys.stdin.read()  # The fork lives on, with a copy of every descriptor.
os._exit(0)
"""


def test_the_fixtures_in_a_users_project(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-p", "no:hypothesispytest"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed, 1 error" in output, output
    assert "node 1 is ready" in output.partition("Log of Floodmark broker 1")[2]
    assert "Write the marker as" in output


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_brokers_die_with_a_killed_test_process_even_if_paused(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", ABANDONER],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as owner:
        assert owner.stdout.readline() == b"ready\n"
        started = [p for p in psutil.Process(owner.pid).children() if ABANDONER not in p.cmdline()]
        assert len(started) == 3  # With the leader of their process group.
        wait_until(lambda: psutil.STATUS_STOPPED in [process.status() for process in started])
        owner.kill()
        wait_until(lambda: all(map(has_ended, started)), what="the brokers to end")


@pytest.mark.floodmark_only
def test_serve_loads_no_fault_control_and_listens_only_for_clients(start_broker):
    broker = start_broker(program=[sys.executable, "-v", "-m", "floodmark"])
    assert "import 'floodmark.server.broker'" in broker.output()
    assert "floodmark.testing" not in broker.output()
    sockets = psutil.Process(broker.pid).net_connections("all")
    assert {each.laddr for each in sockets if each.laddr} == {(broker.host, broker.port)}


def test_every_thread_has_stopped_when_pause_returns(start_broker):
    broker = start_broker()
    for _ in range(50):
        broker.pause()
        broker.pause()
        threads = psutil.Process(broker.pid).threads()
        assert {psutil.Process(thread.id).status() for thread in threads} == {"stopped"}
        broker.resume()
