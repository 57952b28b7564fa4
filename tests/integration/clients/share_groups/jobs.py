"""A share group whose members are processes, on a topic of one partition, and what they did.

A member's program takes the journal's path, its own name, the bootstrap address, the group, the
topic, `implicit` or `explicit`, and the acquire mode. An explicit member goes by a job's first
word. It releases a `flaky` job on its first delivery, rejects a `bad` one, renews its lock on a
`slow` one for three seconds, and accepts the rest.

Each line of the journal is one write of `MEMBER EVENT OFFSET DELIVERY_COUNT VALUE`. The event is
`got`, or else what the member has acknowledged, once the broker has answered without an error.
"""

import collections
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import Producer

from tests.integration.clients.consumer_protocol.group import Member
from tests.integration.clients.test_compaction import EAGER
from tests.integration.wire.driver import SET, TOPIC, Driver
from tests.integration.wire.share_consumer import ALIKE, configure_group
from tests.support import wait_until
from tests.support.clients import TIMEOUT_S, create_topic, produce, read_all

LIBRDKAFKA = [sys.executable, str(Path(__file__).with_name("member.py"))]
CODECS = "none", "gzip", "snappy", "lz4", "zstd"


class Event(NamedTuple):
    member: str
    kind: str
    offset: int
    count: int
    value: str


def faults_in(events, *, exact_counts=True):
    """Members note a delivery some time after it, so counts give the order, and lines do not."""
    finished = {e.offset: e.count for e in events if e.kind in ("accepted", "rejected")}
    deliveries = collections.Counter((e.offset, e.count) for e in events if e.kind == "got")
    for (offset, count), times in deliveries.items():
        if count > finished.get(offset, count):
            yield f"offset {offset} came again after delivery {finished[offset]} had finished it"
        if times > 1 and exact_counts:
            yield f"offset {offset} came {times} times as delivery {count}"


class Queue:
    """Only Kafka's groups are configured, and only to do what Floodmark's do by default."""

    def __init__(self, server, group, topic, directory):
        self.group, self.topic, self.members = group, topic, []
        self._server, self._directory = server, directory
        self._journal = directory / f"{group}.journal"
        self._journal.touch()
        self._serials = itertools.count(1)
        if server.kind == "kafka":
            self.configure(ALIKE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for member in self.members:
            member.kill()
            print(f"{member.name}:\n{member.output()[-3000:]}")  # Shown if the test failed.

    def configure(self, settings):
        with Driver(self._server.bootstrap) as wire:
            configure_group(wire, self.group, settings)

    def join(self, program, acknowledgement="explicit", acquire_mode="batch_optimized"):
        name = f"{self.group}-{Path(program[-1]).stem}-{next(self._serials)}"
        arguments = [str(self._journal), name, self._server.bootstrap, self.group, self.topic]
        command = [*program, *arguments, acknowledgement, acquire_mode]
        self.members.append(Member(self._directory, name, command))
        return self.members[-1].start()

    def events(self, *kinds):
        *lines, _unfinished = self._journal.read_text().split("\n")
        fields = (line.split(" ", 4) for line in lines)
        events = [Event(m, kind, int(o), int(count), v) for m, kind, o, count, v in fields]
        assert not list(faults_in(events, exact_counts=self._server.kind == "floodmark"))
        return [event for event in events if event.kind in kinds]

    def finished(self, count):
        """Wait until so many jobs are accepted or rejected, and return those events in order."""
        wait_until(
            lambda: len(self.events("accepted", "rejected")) >= count,
            TIMEOUT_S,
            f"{count} jobs of {self.group} to be finished",
            interval=0.05,
        )
        return sorted(self.events("accepted", "rejected"), key=lambda event: event.offset)


def write_rough_log(bootstrap, topic):
    """Make a topic with gaps, every codec, markers and aborted batches. Returns its jobs."""
    create_topic(bootstrap, topic, settings=EAGER)

    def jobs(prefix, keys):
        return [{"key": f"{prefix}{key}", "value": f"ok {prefix}{key} " + "x" * 99} for key in keys]

    # Compaction empties the first batch and one in the middle, and leaves holes in another.
    for prefix, keys in ("a", range(3)), ("b", range(9)), ("c", range(3)), ("b", (0, 4, 5, 8)):
        produce(bootstrap, topic, jobs(prefix, keys), {"linger.ms": 50})
    produce(bootstrap, topic, jobs("a", range(3)) + jobs("c", range(3)))

    def is_compacted():
        produce(bootstrap, topic, jobs("roll", [0]))
        return sum(m.key() != b"roll0" for m in read_all(bootstrap, topic)) == 15

    wait_until(is_compacted, TIMEOUT_S, "compaction", interval=0.1)
    with Driver(bootstrap) as wire:  # So that the log stays as it is from here on.
        wire.alter(TOPIC, topic, ("cleanup.policy", SET, "delete"))
        wire.wait_for_setting(TOPIC, topic, "cleanup.policy", "delete")
    for codec in CODECS:
        produce(bootstrap, topic, jobs(codec, range(20)), {"compression.type": codec})
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": topic})
    producer.init_transactions(TIMEOUT_S)
    for number, commits in enumerate((False, True, False, False, True)):
        producer.begin_transaction()
        for job in jobs(f"transaction{number}-", range(3)):
            producer.produce(topic, **job)
        producer.flush(TIMEOUT_S)
        (producer.commit_transaction if commits else producer.abort_transaction)(TIMEOUT_S)

    def committed():
        found = [(m.offset(), m.value().decode()) for m in read_all(bootstrap, topic)]
        return "transaction4-2" in found[-1][1] and found

    return wait_until(committed, TIMEOUT_S, "the last commit")
