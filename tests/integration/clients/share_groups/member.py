"""A librdkafka share consumer that writes what it does to a journal. See `jobs.py`."""

import os
import signal
import sys
import threading

from confluent_kafka import AcknowledgeType, KafkaException, ShareConsumer

EVENTS = {
    AcknowledgeType.ACCEPT: "accepted",
    AcknowledgeType.RELEASE: "released",
    AcknowledgeType.REJECT: "rejected",
}


def verdict(job):
    if job.value().startswith(b"flaky") and job.delivery_count() == 1:
        return AcknowledgeType.RELEASE
    return AcknowledgeType.REJECT if job.value().startswith(b"bad") else AcknowledgeType.ACCEPT


def main(journal_path, name, bootstrap, group, topic, acknowledgement, _acquire_mode):
    journal = os.open(journal_path, os.O_WRONLY | os.O_APPEND)
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    is_explicit = acknowledgement == "explicit"

    def note(event, job):
        line = f"{name} {event} {job.offset()} {job.delivery_count()} {job.value().decode()}\n"
        os.write(journal, line.encode())

    def consume():
        jobs = [job for job in consumer.poll(0.2) if not job.error()]
        for job in jobs:
            note("got", job)
            if is_explicit:
                consumer.acknowledge(job, verdict(job))
        if jobs and list(consumer.commit_sync().values()) == [None]:
            for job in jobs:
                note(EVENTS[verdict(job)] if is_explicit else "accepted", job)

    config = {"bootstrap.servers": bootstrap, "client.id": name, "group.id": group}
    with ShareConsumer(config | {"share.acknowledgement.mode": acknowledgement}) as consumer:
        consumer.subscribe([topic])
        while not stopping.is_set():
            try:
                consume()
            except KafkaException as error:
                print(error, file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
