"""`floodmark log`, on the files of real brokers."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from kafka import KafkaConsumer, TopicPartition

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import fetch
from floodmark.protocol.records import batches
from floodmark.testing.wire import Connection
from tests.integration.server.records import create, read, write
from tests.support import require_kafka, run_java_tool, wait_until
from tests.support.clients import produce, read_all

pytestmark = pytest.mark.floodmark_only

FIRST = f"{0:020d}.log"
SMALL = {"journal.bytes": 4 << 20}


def fetch_error(broker, topic):
    wanted = fetch.FetchTopic(topic, partitions=[fetch.FetchPartition(0, -1, 0, -1, -1, 1 << 20)])
    with Connection(broker.bootstrap) as connection:
        response = connection.call(fetch.FetchRequest(topics=[wanted]), 12)
    return response.responses[0].partitions[0].error_code


def offsets_by_kafka_python(broker, topic, count):
    consumer = KafkaConsumer(bootstrap_servers=broker.bootstrap, consumer_timeout_ms=20_000)
    try:
        consumer.assign([TopicPartition(topic, 0)])
        consumer.seek(TopicPartition(topic, 0), 0)
        return [record.offset for _, record in zip(range(count), consumer, strict=False)]
    finally:
        consumer.close()


def test_a_corrupt_partition_is_offline_until_it_is_repaired(start_broker, floodmark):
    broker = start_broker(SMALL)
    create(broker, "orders", *[bytes(250_000)] * 10, settings={"segment.bytes": str(1 << 20)})
    create(broker, "other", b"fine")
    broker.stop()
    logs = sorted((broker.data_dir / "orders-0").glob("*.log"))
    size = batches.read_header(logs[0].read_bytes()).size
    # The first batch, the last of a segment, a leader epoch, and the last batch of all.
    for path, at in ((logs[0], 99), (logs[0], 3 * size + 99), (logs[1], 14), (logs[2], size + 99)):
        data = bytearray(path.read_bytes())
        data[at] ^= 1
        path.write_bytes(data)

    broker.start()
    assert fetch_error(broker, "orders") != ErrorCode.NONE
    wait_until(lambda: f"{logs[0]} at position 0" in broker.output())
    assert read(broker, "other") == [b"fine"]
    refused = floodmark("log", "repair", broker.data_dir)
    assert (refused.returncode, "in use" in refused.stderr) == (1, True)
    broker.stop()

    checked = floodmark("log", "check", broker.data_dir)
    assert checked.returncode == 1
    assert f"{logs[0]} at position {3 * size} (offset 3)" in checked.stdout
    planned = floodmark("log", "repair", logs[0].parent, "--dry-run", "--json")
    assert json.loads(planned.stdout)["logs"][0]["lost"] == [[0, 0], [3, 3], [9, 9]]
    repaired = floodmark("log", "repair", broker.data_dir)
    assert repaired.returncode == 0
    assert "lost offset 0, offset 3, offset 9." in repaired.stdout
    assert floodmark("log", "check", broker.data_dir).returncode == 0

    broker.start()
    kept = [1, 2, 4, 5, 6, 7, 8]
    assert [message.offset() for message in read_all(broker.bootstrap, "orders")] == kept
    assert write(broker, "orders", b"new") == [10]
    assert [message.offset() for message in read_all(broker.bootstrap, "orders")] == [*kept, 10]
    assert offsets_by_kafka_python(broker, "orders", 8) == [*kept, 10]
    broker.stop()

    require_kafka()
    files = sorted(p for p in logs[0].parent.iterdir() if p.name.endswith((".log", "index")))
    # With --deep-iteration it would remark on the gaps, as it does for a compacted log.
    arguments = "--files", ",".join(map(str, files))
    dumped = run_java_tool("DumpLogSegments", *arguments)
    assert dumped.stderr == b""
    assert re.findall(rb"isvalid: (\w+)", dumped.stdout) == [b"true"] * 11


@pytest.mark.parametrize("lost", ["checkpoint", "journal"])
def test_a_broker_that_lost_its_ledger_starts_after_a_repair(start_broker, floodmark, lost):
    broker = start_broker(SMALL)
    create(broker, "orders", b"a", b"b")
    broker.kill()
    (broker.data_dir / lost).unlink()
    with pytest.raises(RuntimeError, match=f"floodmark log repair {broker.data_dir}"):
        broker.start()
    assert f"{lost} is missing" in floodmark("log", "repair", broker.data_dir).stdout
    broker.start()
    write(broker, "orders", b"c")
    assert read(broker) == [b"a", b"b", b"c"]


def test_dump_and_check_see_the_journal_and_change_nothing(
    start_broker, floodmark, files_in, tmp_path
):
    broker = start_broker(SMALL)
    create(broker, "orders")
    values = ["\x1b[2J\x9b\u202eé".encode(), b"\xff"]
    produce(broker.bootstrap, "orders", values, {"compression.type": "gzip"})
    broker.kill()
    partition = broker.data_dir / "orders-0"
    shutil.move(partition / FIRST, tmp_path / FIRST)
    before = files_in(broker.data_dir)

    command = sys.executable, "-X", "importtime", "-m", "floodmark", "log", "check", broker.data_dir
    checked = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (checked.returncode, "from the journal" in checked.stdout) == (0, True)
    assert "confluent_kafka" not in checked.stderr
    text = floodmark("log", "dump", partition, "--records").stdout
    assert r'value="\u001b[2J\x9b\u202eé"' in text
    lines = floodmark("log", "dump", tmp_path / FIRST, "--records", "--json").stdout.splitlines()
    records = [record for line in lines for record in json.loads(line)["records"]]
    assert [record["value"] for record in records] == [values[0].decode(), {"base64": "/w=="}]
    assert files_in(broker.data_dir) == before

    (tmp_path / FIRST).write_bytes((tmp_path / FIRST).read_bytes()[:-1])
    assert floodmark("log", "check", tmp_path / FIRST).returncode == 1


@pytest.mark.parametrize(
    ("command", "name"), [("check", "absent"), ("dump", "notes"), ("check", "."), ("repair", ".")]
)
def test_a_path_that_holds_no_log_is_wrong_usage(floodmark, tmp_path, command, name):
    (tmp_path / "notes").write_text("hello")
    result = floodmark("log", command, name)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
