"""Each command's JSON has the keys that docs/reference/commands.md gives it."""

import json
import re

import pytest
from click.testing import CliRunner

from floodmark.cli.main import main
from floodmark.client.records.dead_letters import Origin
from floodmark.protocol.messages.metadata import MetadataRequest
from floodmark.testing import Cluster
from tests.integration.wire.driver import Driver
from tests.support import wait_until
from tests.support.clients import produce
from tests.support.manual import Example, names_in, rows
from tests.support.security import ACLS, SecuredFloodmark

pytestmark = pytest.mark.floodmark_only

PAGE = "docs/reference/commands.md"


def documented_keys(command):
    """Each key of a command's JSON, with those within it."""
    [cell] = [keys for names, keys in rows(PAGE, "Command", "Keys") if command in names_in(names)]
    return {key: names_in(inner) for key, inner in re.findall(r"`(\w+)`(?: \[(.*?)\])?", cell)}


def check_keys(command, result):
    documented = documented_keys(command)
    assert result.keys() == documented.keys()
    for key, inner in documented.items():
        if inner:
            for each in result[key] if isinstance(result[key], list) else [result[key]]:
                assert each.keys() == set(inner)


def runner(options=""):
    """Runs commands that all get `options`, and checks the keys of what they print."""

    def run(command, arguments="", input=None):
        line = (
            f"{command.removesuffix(' FILE').removesuffix(' QUEUE')} {arguments} {options} --json"
        )
        done = CliRunner().invoke(main, line.split(), input, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        result, _ = json.JSONDecoder().raw_decode(done.stdout)
        check_keys(command, result)
        return result

    return run


def test_records_on_one_broker_and_then_its_files(start_broker, tmp_path):
    broker = start_broker()
    run = runner(f"-b {broker.bootstrap}")
    assert run("topics create", "spare")["partitions"] == 1
    assert run("topics alter", "spare --set retention.ms=1")["set"]
    assert run("topics describe", "spare")["partitions"]
    assert run("topics list")["topics"]
    assert run("topics delete", "spare") == {"deleted": "spare"}

    (lines := tmp_path / "orders.txt").write_text("order-17:paid\n")
    assert run("produce", f"orders {lines} --key-separator : --header source=shop")["records"] == 1
    consume = Example("sh", "floodmark consume orders --until-end --json")  # It needs a real pipe.
    record = json.loads(consume.against(broker.bootstrap).run(tmp_path))
    check_keys("consume", record)
    assert (record["key"], record["headers"]) == ("order-17", [["source", "shop"]])

    assert run("groups reset", "billing --topic orders --to end")["partitions"]
    assert run("groups list")["groups"] == [
        {"name": "billing", "state": "empty", "type": "classic"}
    ]
    assert run("groups describe", "billing")["partitions"]
    assert run("groups delete", "billing") == {"deleted": "billing"}
    assert run("groups alter", "mailers --set share.delivery.count.limit=7")["set"]
    assert run("groups settings", "mailers")["overrides"]
    run("groups reset", "mailers --queue --topic orders --to start")
    assert run("groups describe QUEUE", "mailers")["waiting"] == 1

    headers = [*Origin("orders", 0, 0).headers(), ("kafka_dlt-exception-message", b"Timeout")]
    produce(broker.bootstrap, "orders.dlq", [{"value": b"again", "headers": headers}])
    assert run("dlq list", "orders.dlq")["value"] == "again"
    assert run("dlq replay", "orders.dlq --origin orders")["replayed"] == 1
    assert broker.stop() == 0

    run, data = runner(), broker.data_dir
    assert run("log dump", f"{data}/orders-0 --records")["records"]
    assert run("log check", data)["sound"]
    assert run("metadata copy", f"sqlite://{data}/metadata.db sqlite://{tmp_path}/copy.db")[
        "topics"
    ]
    with next((data / "orders-0").glob("*.log")).open("r+b") as segment:
        segment.seek(30)
        segment.write(b"rot")
    assert run("log repair", data)["logs"][0]["lost"]


def test_replicas_move_and_a_broker_is_removed(tmp_path):
    move = {"topic": "orders", "partition": 0, "replicas": [2, 3]}
    (plan := tmp_path / "plan.json").write_text(json.dumps({"version": 1, "partitions": [move]}))
    with Cluster(3) as cluster:
        run = runner(f"-b {cluster.address_of(1)}")
        assert run("topics create", "orders --partitions 3")["replicas"] == 3
        assert run("partitions balance", "--replicas 2 --dry-run")["partitions"]
        assert run("partitions reassign FILE", f"{plan} --wait")["finished"]
        assert run("partitions reassign --list")["partitions"] == []
        assert run("partitions reassign --wait")["moved"] == []
        assert run("partitions reassign --cancel")["cancelled"] == []
        assert run("partitions elect")["failed"] == []
        run("partitions balance", "--replicas 2")
        assert run("brokers drain", "3")["partitions"]
        cluster.kill(3)
        for node in 1, 2:  # The command may ask either.
            with Driver(cluster.address_of(node)) as wire:
                wait_until(lambda: len(wire.call(MetadataRequest([]), 12).brokers) == 2, 60)
        assert len(run("brokers list")["brokers"]) == 2
        assert run("brokers remove", "3") == {"removed": 3}


def test_users_and_acls(tmp_path):
    settings = ACLS | {"journal.bytes": 4 << 20}
    with SecuredFloodmark(tmp_path, settings, protocols=["SASL_PLAINTEXT"]) as broker:
        admin = broker.client_settings()
        (tmp_path / "admin.conf").write_text("".join(f"{k}={v}\n" for k, v in admin.items()))
        run = runner(f"--client-config {tmp_path}/admin.conf")
        assert run("users add", "carol", input="hush\n")["created"]
        assert run("users list")["users"]
        assert run("users remove", "carol") == {"removed": "carol"}
        rights = "--user bob --producer --topic orders"
        assert run("acls add", rights) == run("acls list", "--user bob")
        assert run("acls remove", rights)["acls"][0]["operation"] == "write"
