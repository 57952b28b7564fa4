"""docs/reference/formats.md is enough to read what Floodmark stores and logs."""

import json
import subprocess
import sys

import pytest

from floodmark.client import Outbox
from floodmark.client.records import dead_letters
from floodmark.cluster import committer, records
from floodmark.config import StaticSettings
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.records.batches import crc32c, read_header
from tests.compatibility.kept import releases
from tests.integration.wire.members import WireGroup
from tests.support.java import require_kafka, run_java_tool
from tests.support.manual import names_in, rows

pytestmark = pytest.mark.floodmark_only

PAGE = "docs/reference/formats.md"
KEPT = releases()[-1]


def decode(heading, data):
    """The fields of one of the page's tables, and the bytes after them."""
    fields = {}
    for name, size, _ in rows(PAGE, heading):
        fields[name.strip("`")], data = int.from_bytes(data[: int(size)]), data[int(size) :]
    return fields, data


def test_the_page_names_each_file_of_a_data_directory(tmp_path):
    KEPT.unpack("broker", tmp_path)
    named = {name for row in rows(PAGE, "File") for name in names_in(row[0])}
    found = {
        f"OFFSET{path.suffix}" if len(path.stem) == 20 and path.stem.isdigit() else path.name
        for path in tmp_path.rglob("*")
        if path.is_file()
    }
    assert found and found <= named


def test_the_layouts_are_enough_to_read_the_journal(tmp_path):
    KEPT.unpack("broker", tmp_path)
    checkpoint = (tmp_path / "checkpoint").read_bytes()
    content = checkpoint[8 : len(checkpoint) // 2]
    assert checkpoint == 2 * (len(content).to_bytes(4) + crc32c(content).to_bytes(4) + content)
    ledger = json.loads(content)
    salt, capacity, position = ledger["journal"]
    journal = (tmp_path / "journal").read_bytes()
    assert len(journal) == capacity

    appends = []
    while True:
        data = journal[position % capacity :]
        header, rest = decode("Header field", data)
        if header["tag"] != position ^ salt:
            break
        assert header["header_crc"] == crc32c(data[: len(data) - len(rest) - 4])
        again, rest = decode("Header field", rest)
        table, batches = rest[: header["table_size"]], rest[2 * header["table_size"] :]
        assert again == header and rest.startswith(2 * table)
        assert header["table_crc"] == crc32c(table)
        size = len(data) - len(batches) + header["batches_size"]
        position += size + -size % 4096
        while table:
            entry, table = decode("Entry field", table)
            length = entry["payload_size"]
            if entry["kind"] == 1:
                payload, batches = batches[:length], batches[length:]
                appends.append((entry, payload))
            else:
                payload, table = table[:length], table[length:]
            assert entry["payload_crc"] == crc32c(payload)

    value = KEPT.expected("broker")["only_in_journal"][0].encode()
    ((entry, batch),) = [append for append in appends if value in append[1]]
    (log,) = [log for log in ledger["logs"] if log["number"] == entry["log"]]
    segment = tmp_path / log["directory_name"] / f"{entry['segment']:020d}.log"
    assert entry["position"] == segment.stat().st_size
    assert entry["offset"] == read_header(batch).base_offset + 1


def test_kafkas_tool_reads_a_group_and_an_offset_with_a_retention_time(broker, topic_name):
    require_kafka()
    with WireGroup(broker.bootstrap, topic_name) as group:
        topic = group.create_topic(topic_name)
        assert group.commit(topic, {0: 17}, 4, retention_time_ms=600_000) == [ErrorCode.NONE]
        (member,) = group.settle(group.member())
    logs = broker.data_dir.rglob("__consumer_offsets-*/*.log")
    (log,) = (path for path in logs if topic.encode() in path.read_bytes())
    dump = run_java_tool("DumpLogSegments", "--offsets-decoder", "--files", log)
    lines = [line for line in dump.stdout.decode().splitlines() if topic in line]
    offset, *_, generation = (json.loads(line.partition("payload: ")[2]) for line in lines)
    assert offset["data"]["offset"] == 17
    assert [each["memberId"] for each in generation["data"]["members"]] == [member.member_id]


def test_what_a_later_release_adds_to_the_metadata_is_passed_over():
    assert records.parse("quotas/alice", b"{}", 1) is None
    node = records.Node(1, "directory", 3)
    later = json.loads(node.put().value) | {"colour": "red"}
    parsed = records.parse(node.key, json.dumps(later).encode(), 1)
    assert (parsed, json.loads(parsed.put().value)) == (node, later)
    assert StaticSettings().topic({"colour": "red", "retention.ms": "5"}).retention_ms == 5


def test_an_unknown_header_is_passed_on():
    assert ("floodmark-later", b"1") in dead_letters.replay_headers([("floodmark-later", b"1")])


def test_the_outboxs_columns_are_as_listed():
    listed = [name for row in rows(PAGE, "`floodmark_outbox`") for name in names_in(row[0])]
    assert listed == Outbox().metadata.tables["floodmark_outbox"].columns.keys()


def test_an_events_fields_are_listed():
    listed = [name for cell, _ in rows(PAGE, "Field", "Value") for name in names_in(cell)]
    assert listed == [*committer._Event._fields, "partitions"]


def test_an_error_in_the_settings_is_plain_text_under_json(tmp_path):
    command = [sys.executable, "-m", "floodmark", "serve", "--set", "log.format=json"]
    command += ["--set", "num.partitions=many"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (2, "")
    assert "num.partitions" in result.stderr and not result.stderr.startswith("{")
