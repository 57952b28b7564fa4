"""The rig for workers of a queue, and stories that are played on either broker."""

import time
from contextlib import suppress

from confluent_kafka.admin import ResourceType

from floodmark.admin.kafka.connection import settings_change
from floodmark.client import ClusterUnavailable, Retry, Worker
from floodmark.client.share.consumer import ShareConsumer
from tests.integration.client.reading import read_topic
from tests.integration.client.rig import Rig
from tests.support import wait_until


class QueueRig(Rig):
    def __init__(self, bootstrap, name, kind):
        super().__init__(bootstrap, name)
        self.kind = kind
        self.consumers = []
        self._asking = None
        if kind == "floodmark":
            self.configure({"share.redelivery.backoff.ms": 0})

    def configure(self, settings):
        change = {name: str(value) for name, value in settings.items()}
        resource = settings_change(ResourceType.GROUP, self.group, change)
        self.admin.incremental_alter_configs([resource])[resource].result()
        return self

    def with_short_locks(self):
        return self.configure({"share.record.lock.duration.ms": 1000})

    def worker(self, handler, **options):
        basics = {"group": self.group, "topics": [self.topic], "queue": True}
        basics["retry"] = Retry(attempts=2, backoff=0.001)
        return Worker(self.bootstrap, handler=handler, **basics | options)

    def consumer(self, joins=True):
        settings = {"bootstrap.servers": self.bootstrap}
        self.consumers.append(consumer := ShareConsumer(settings, self.group, [self.topic]))
        consumer.make_safe(30)
        if joins:
            consumer.join()
        return consumer

    def wait_until_finished(self, timeout_s=60):
        """Until the broker says that no job is left."""
        wait_until(self.is_finished, timeout_s, "a lag of 0")

    def is_finished(self):
        self._asking = self._asking or self.consumer(joins=False)
        with suppress(ClusterUnavailable):
            return [each.lag for each in self._asking.offsets().values()] == [0] * self.partitions

    def default_letters(self):
        name = f"{self.topic}.queue.dlq"
        wait_until(lambda: name in self.admin.list_topics(timeout=10).topics)
        return read_topic(self.bootstrap, name)

    def close(self):
        for consumer in self.consumers:
            consumer.close(1)
        super().close()


def take(consumer, count):
    records = []

    def has_all():
        records.extend(consumer.poll(count - len(records), 0.1))
        return len(records) >= count

    wait_until(has_all, 60, f"{count} records", interval=0)
    return records


KILLER = """
import os
def handle(message):
    if message.value == b"7":
        time.sleep(0.05)
        os._exit(9)
    time.sleep(0.2)
    with open("done", "a") as done:
        done.write(f"{message.value.decode()}\\n")
"""


def outlive_a_killing_job(rig, folder, options=""):
    """Returns the number of deaths. Its neighbours are slower, so they die with it."""
    rig.create().send_numbers(range(16))
    (done := folder / "done").touch()
    deaths = 0
    process, deadline = rig.launch(folder, KILLER, "--queue", options=options), time.time() + 150
    while not rig.is_finished():
        assert time.time() < deadline
        time.sleep(0.1)
        if process.poll() is not None:
            assert process.returncode == 9, process.communicate()
            process, deaths = rig.launch(folder, KILLER, "--queue", options=options), deaths + 1
    assert set(map(int, done.read_text().split())) == set(range(16)) - {7}
    return deaths
