"""The set-ups of docs/cluster.md, with each machine's ports mapped to free ones on loopback."""

import re
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

import pytest

from harness import free_port, require
from harness.clients import produce, read_all
from harness.manual import RunningExample, example
from harness.zookeeper_process import ZooKeeperProcess

pytestmark = pytest.mark.floodmark_only


class Machines(ExitStack):
    """The manual's `a`, `b` and `c`. What they run ends with the `with` block."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.addresses = defaultdict(lambda: f"127.0.0.1:{free_port()}")

    def on(self, machine, block):
        """An example as it would run there."""
        text = block.text.replace("0.0.0.0:", f"{machine}:")
        text = re.sub(r"\b[abc]:\d{4}\b", lambda found: self.addresses[found[0]], text)
        return replace(block, text=text.replace("/var/lib", str(self.directory / machine)))

    def run(self, block):
        return self.on("a", block).run(self.directory)

    def launch(self, machine, block, ready_text):
        program = replace(block, text=f"exec {block.text}")
        directory = self.directory / machine / block.text.split()[0]
        process = RunningExample(self.on(machine, program), directory, ready_text)
        self.callback(process.kill)
        process.launch()
        return process

    def launch_broker(self, machine, block):
        """`block` is written for `a`."""
        node_id = "abc".index(machine) + 1
        changes = {"--node-id 1": f"--node-id {node_id}", "a:9092": f"{machine}:9092"}
        return self.launch(machine, block.replacing(changes), "is ready")

    def start_etcd(self):
        require("etcd")
        block = example("docs/cluster.md", "etcd --name")
        members = [
            self.launch(
                name,
                block.replacing(
                    {"--name a": f"--name {name}", "-urls http://a": f"-urls http://{name}"}
                ),
                "ready to serve client requests",
            )
            for name in "abc"
        ]
        wait_for_all(members)


def wait_for_all(processes):
    for process in processes:
        process.wait_until_ready()


@pytest.fixture
def machines(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOODMARK_HTTP_LISTENER", "off")
    monkeypatch.setenv("FLOODMARK_JOURNAL_BYTES", str(16 << 20))
    with Machines(tmp_path) as machines:
        yield machines


def test_a_cluster_on_one_machine(machines):
    port = free_port(3)
    block = example("docs/cluster.md", "floodmark cluster")
    block = block.replacing({"floodmark cluster": f"floodmark cluster --port {port}"})
    cluster = machines.launch("a", block, "cluster is ready")
    cluster.wait_until_ready()
    produce(f"localhost:{port + 2}", "orders", [b"paid"])
    assert cluster.stop() == 0


def test_three_machines_serve_on_when_one_dies(machines):
    machines.start_etcd()
    serve = example("docs/cluster.md", "--metadata etcd://")
    brokers = [machines.launch_broker(machine, serve) for machine in "abc"]
    wait_for_all(brokers)

    printed = machines.run(example("docs/cluster.md", "floodmark brokers list"))
    assert all(machines.addresses[f"{machine}:9092"] in printed for machine in "abc")
    assert len(re.findall(r"^\d +[123] +[123],[123],[123] ", printed, re.MULTILINE)) == 6

    records = [{"value": b"%d" % n, "partition": n} for n in range(6)]
    survivor = machines.addresses["b:9092"]
    produce(survivor, "orders", records)
    brokers[0].kill()
    produce(survivor, "orders", records, {"enable.idempotence": True})
    assert len(list(read_all(survivor, "orders", 6))) == 12


def test_a_broker_joins_zookeeper(machines, tmp_path):
    with ZooKeeperProcess(tmp_path / "zookeeper") as zookeeper:
        serve = example("docs/cluster.md", "--metadata zookeeper://")
        serve = serve.replacing({"a:2181,b:2181,c:2181": zookeeper.address})
        broker = machines.launch_broker("a", serve)
        broker.wait_until_ready()
        assert broker.stop() == 0
