"""One member of the run's share group. It accepts most jobs, and treats some badly on purpose.

It acknowledges each batch by itself and waits for the answer, so that it knows the outcome of every
acceptance, or knows that it does not.
"""

import contextlib
import math
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from confluent_kafka import AcknowledgeType, KafkaError, KafkaException, Message, ShareConsumer

from floodmark.client.producer.outcomes import error_text
from floodmark.verify.clients import END, SOCKET_TIMEOUT_MS, Clients
from floodmark.verify.consuming import partition_and_offset
from floodmark.verify.queue.deliveries import DeliveryRecorder, Fate

_POLL_S = 0.1
_LEAVE_EVERY_S = 5
_PAST_THE_LOCK_S = 0.5
#: Of every so many jobs, one is rejected, one released until it is given up, and one released once.
_REJECT_EVERY = 97
_POISON_EVERY = 499
_RELEASE_EVERY = 19

_ACKNOWLEDGEMENTS = {
    Fate.UNKNOWN: AcknowledgeType.ACCEPT,
    Fate.RELEASED: AcknowledgeType.RELEASE,
    Fate.REJECTED: AcknowledgeType.REJECT,
}


class _Job(NamedTuple):
    message: Message
    partition: int
    #: Among the partition's deliveries. None for one of the run's closing records.
    place: int | None


def _treatment(message: Message) -> Fate:
    """It follows from the job and its delivery count, so that all members agree."""
    if message.key() == END:
        return Fate.UNKNOWN
    lot = zlib.crc32(message.key() or b"")
    if lot % _REJECT_EVERY == 0:
        return Fate.REJECTED
    is_first = message.delivery_count() == 1
    if lot % _POISON_EVERY == 0 or (lot % _RELEASE_EVERY == 0 and is_first):
        return Fate.RELEASED
    return Fate.UNKNOWN


class Member:
    """Two members abandon jobs during the load. The second of a group now and then leaves it with
    a batch in hand, and the third sleeps until its locks have run out and then tries to accept.
    """

    def __init__(self, number: int, clients: Clients, recorder: DeliveryRecorder) -> None:
        self._number = number
        self._clients = clients
        self._recorder = recorder
        # Made here, so that settings which cannot be used stop the run before it begins.
        self._consumer: ShareConsumer | None = clients.share_consumer()
        self._load_ended = threading.Event()
        self._stopping = threading.Event()
        self._abandon_at = 0.0 if number in (1, 2) else math.inf
        self._lock_s = 0.0

    def behave(self) -> None:
        """Abandons no more, so that the queue can be finished."""
        self._load_ended.set()

    def stop(self) -> None:
        self._load_ended.set()
        self._stopping.set()

    def run(self, lock_s: float, wait_for_backlog: Callable[[], None]) -> None:
        self._lock_s = lock_s
        wait_for_backlog()
        while self._wanted:
            consumer, self._consumer = self._consumer or self._clients.share_consumer(), None
            try:
                consumer.subscribe([self._clients.name])
                self._work(consumer)
            except KafkaException as error:
                self._recorder.error(f"Consumer: {error_text(error.args[0])}")
                self._stopping.wait(1)
            finally:
                with contextlib.suppress(KafkaException):
                    consumer.close()

    @property
    def _wanted(self) -> bool:
        return not self._stopping.is_set() and not self._recorder.full

    def _work(self, consumer: ShareConsumer) -> None:
        """Returns when this member of the group is to be closed."""
        while self._wanted:
            jobs = self._take(consumer)
            if time.monotonic() >= self._abandon_at and not self._load_ended.is_set():
                if self._number == 1:
                    self._abandon_at = time.monotonic() + _LEAVE_EVERY_S
                    return
                self._load_ended.wait(self._lock_s + _PAST_THE_LOCK_S)
                # On Kafka its jobs hold up the partition, which must have time to catch up.
                self._abandon_at = time.monotonic() + 2 * self._lock_s
            self._answer(consumer, jobs)

    def _take(self, consumer: ShareConsumer) -> list[_Job]:
        # librdkafka fetches only when a poll finds nothing in hand, and then goes on until it has
        # records. So a later poll may bring what this one asked for, but nothing older.
        asked, jobs = self._recorder.now(), list[_Job]()
        while not jobs and self._wanted:
            try:
                messages = consumer.poll(_POLL_S)
            except KafkaException as exception:
                if exception.args[0].fatal() or exception.args[0].code() == KafkaError._FATAL:
                    raise
                self._recorder.error(f"Consumer: {error_text(exception.args[0])}")
                self._stopping.wait(_POLL_S)
                continue
            for message in messages:
                if error := message.error():
                    # librdkafka acknowledges a record that it cannot read by itself.
                    self._recorder.error(f"Consumer: {error_text(error)}")
                else:
                    jobs.append(self._record(message, asked))
        return jobs

    def _record(self, message: Message, asked: int) -> _Job:
        partition, offset = partition_and_offset(message)
        if message.key() == message.value() == END:
            return _Job(message, partition, None)
        found = self._clients.payloads.identify(partition, message.key(), message.value())
        attempt = message.delivery_count() or 0
        place = self._recorder.delivered(self._number, partition, offset, found, attempt, asked)
        return _Job(message, partition, place)

    def _answer(self, consumer: ShareConsumer, jobs: Sequence[_Job]) -> None:
        accepted = []
        for job in jobs:
            fate = _treatment(job.message)
            if job.place is not None:
                self._recorder.settled(job.partition, job.place, fate)
                if fate is Fate.UNKNOWN:
                    accepted.append((job.partition, job.place))
            consumer.acknowledge(job.message, _ACKNOWLEDGEMENTS[fate])
        fates = {}
        for where, failure in consumer.commit_sync(SOCKET_TIMEOUT_MS / 1000).items():
            if failure is None:
                fates[where.partition] = Fate.ACCEPTED
            elif failure.args[0].code() == KafkaError.INVALID_RECORD_STATE:
                fates[where.partition] = Fate.REFUSED
            else:
                self._recorder.error(f"Acknowledgement: {error_text(failure.args[0])}")
        for partition, place in accepted:
            if partition in fates:
                self._recorder.settled(partition, place, fates[partition])
