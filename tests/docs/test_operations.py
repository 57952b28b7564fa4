"""The examples of docs/operations.md. Its other runbooks are followed in tests/cluster."""

import re

import pytest

from harness.clients import produce, read_all
from harness.manual import CHECKOUT, Example, example
from tests.docs.test_cluster import machines, wait_for_all  # noqa: F401

pytestmark = pytest.mark.floodmark_only


def quoted(command):
    """A command that the page gives within a sentence."""
    assert f"`{command}`" in (CHECKOUT / "docs/operations.md").read_text()
    return Example("sh", f"{command} -b a:9092")


def test_one_broker_becomes_three_and_keeps_its_records_and_offsets(machines):  # noqa: F811
    serve = example("docs/operations.md", "floodmark serve")
    alone = serve.replacing({"--metadata etcd://a:2379,b:2379,c:2379": ""})
    broker = machines.launch_broker("a", alone)
    machines.start_etcd()
    broker.wait_until_ready()
    address = machines.addresses["a:9092"]
    consume = Example("sh", "floodmark consume orders --group billing --until-end -b a:9092")
    produce(address, "orders", [b"before"])
    assert machines.run(consume) == "before\n"

    assert broker.stop() == 0
    machines.run(example("docs/operations.md", "floodmark metadata copy"))
    wait_for_all([machines.launch_broker(machine, serve) for machine in "abc"])
    machines.run(example("docs/operations.md", "--replicas 3"))

    topics = machines.run(Example("sh", "floodmark topics list -b a:9092"))
    assert re.findall(r"^(\S+) +\d+ +3$", topics, re.MULTILINE) == ["__consumer_offsets", "orders"]
    produce(address, "orders", [b"after"])
    assert [message.value() for message in read_all(address, "orders")] == [b"before", b"after"]
    assert machines.run(consume) == "after\n"

    assert "OUT_OF_SYNC" in machines.run(quoted("floodmark brokers list"))
    machines.run(quoted("floodmark partitions elect"))
    machines.run(quoted("floodmark partitions reassign --wait"))
    drain = machines.on("a", quoted("floodmark brokers drain 1 --throttle 20000000"))
    drain.run(machines.directory, exit_code=1)  # Two brokers cannot hold three replicas.
