"""Kafka's own DumpLogSegments reads the broker's segments and indexes as valid."""

import random
import re
import time

from tests.support import require_kafka, run_java_tool
from tests.support.clients import create_topic, produce

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
RECORDS_PER_CODEC = 400


def dump(files, *options):
    """The tool reports faults in what it prints, and exits with 0 all the same."""
    paths = ",".join(map(str, files))
    result = run_java_tool("DumpLogSegments", *options, "--files", paths)
    # Kafka 4.4's tool expects every segment to start at offset 0, its own too.
    false_alarm = r"Non-consecutive offsets in .*/0*(\d+)\.log\n  -1 is followed by \1\n"
    assert re.sub(false_alarm, "", result.stderr.decode()) == ""
    return result.stdout.decode()


def test_dump_log_segments_finds_no_fault(start_broker):
    require_kafka()
    broker = start_broker()
    create_topic(broker.bootstrap, "dumped", settings={"segment.bytes": 1024 * 1024})
    times = iter(range(time.time_ns() // 1_000_000 - 60_000, 2**63))
    noise = random.Random(1)
    for codec in CODECS:
        records = [
            {"key": b"k", "value": noise.randbytes(600).hex().encode(), "timestamp": next(times)}
            for _ in range(RECORDS_PER_CODEC)
        ]
        config = {"compression.type": codec, "batch.num.messages": 20, "enable.idempotence": True}
        produce(broker.bootstrap, "dumped", records, config)
    broker.stop()
    directory = broker.data_dir / "dumped-0"
    logs = sorted(directory.glob("*.log"))
    assert len(logs) > 1
    indexes = [log.with_suffix(suffix) for log in logs for suffix in (".index", ".timeindex")]

    printed = dump(logs + indexes, "--deep-iteration")
    offsets = [int(offset) for offset in re.findall(r"^\| offset: (\d+)", printed, re.MULTILINE)]
    assert offsets == list(range(len(CODECS) * RECORDS_PER_CODEC))
    assert set(re.findall(r"isvalid: (\w+)", printed)) == {"true"}
    assert set(re.findall(r"compresscodec: (\w+)", printed)) == set(CODECS)
    assert "invalid bytes" not in printed
    assert len(re.findall(r"^offset: \d+ position: \d+", printed, re.MULTILINE)) > len(logs)
    assert len(re.findall(r"^timestamp: \d+ offset: \d+", printed, re.MULTILINE)) > len(logs)
    assert dump(indexes, "--index-sanity-check").count("passed sanity check") == len(indexes)
