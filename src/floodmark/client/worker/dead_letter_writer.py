"""Writes dead letters and the ledger of parked keys, and reads the ledger back.

A letter is acknowledged before its entry is written, and both before the task finishes.
"""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

from floodmark.client.backoff import REQUEST_BACKOFF
from floodmark.client.dlq.topics import prepare_topic
from floodmark.client.dlq.writer import ProducerRecord, RecordWriter, failed_with, is_too_large
from floodmark.client.errors import ClientError, ConfigError
from floodmark.client.logs import librdkafka_log
from floodmark.client.records.dead_letters import (
    FORMAT,
    LedgerEntry,
    later_format_of_entry,
    ledger_topic,
    letter_headers,
)
from floodmark.client.worker.health import Problems, describe
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment, Task
from floodmark.provenance.ids import ConsumerRecord, for_letter, letter_origin, replay_origin
from floodmark.provenance.origins import Origin

_TIMEOUT_S = 15
#: A topic may be deleted or changed under a worker, so it is checked before a letter, this often.
_CHECK_INTERVAL_S = 5
#: No retry cures these. Any other failure is reported, and waited out.
_REFUSALS = (
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)


def _as_logged(task: Task) -> ConsumerRecord:
    try:
        return ConsumerRecord.of(task.record, task.record.headers())
    except ValueError:  # Its headers cannot be read.
        return ConsumerRecord.of(task.record, None)


def replay_origin_of(task: Task) -> Origin | None:
    return replay_origin(_as_logged(task))


def origin_of(task: Task, group: str) -> Origin:
    return letter_origin(_as_logged(task), group)


class _Write(NamedTuple):
    task: Task
    #: The first that is not too large is written.
    forms: list[ProducerRecord]
    then: Callable[[], None]


class DeadLetterWriter:
    """Its constructor returns once the worker's own topics are ready.

    If the worker names no topic for letters, `default_topic` gives one for each that it reads.
    """

    def __init__(
        self,
        options: Options,
        problems: Problems,
        refused: Callable[[Task, str], None],
        default_topic: Callable[[str], str] | None = None,
    ) -> None:
        self._options = options
        self._default_topic = default_topic
        names = [options.dead_letters] if options.dead_letters else options.topics
        #: Whether each is compacted.
        self._topics = {self._topic_for(name): False for name in names if not name.startswith("^")}
        self._ledger = ledger_topic(options.dead_letters or "")
        if options.park:
            self._topics[self._ledger] = True
        self._group = options.group
        self._problems = problems
        self._refused = refused
        #: A task has one at a time, so the worker's buffer bounds them.
        self._waiting: list[_Write] = []
        self._changed = threading.Condition()
        self._closed = False
        self._next_check = 0.0
        self._failures = 0
        deadline = time.monotonic() + options.connect_timeout
        while trouble := self._prepare_topics():  # Brokers may be starting still.
            if time.monotonic() > deadline:
                raise ConfigError(trouble)
            self._back_off()
        self._writer = RecordWriter(options.bootstrap, options.connection_config(), _TIMEOUT_S)
        threading.Thread(target=self._serve, name="floodmark-letters", daemon=True).start()

    def close(self) -> None:
        """What is unanswered is uncommitted too, and so is the next owner's to write."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._writer.close()

    def write(
        self, task: Task, error: BaseException | None, parks: bool, then: Callable[[], None]
    ) -> None:
        record, origin = _as_logged(task), origin_of(task, self._group)
        headers = for_letter(record, origin)
        letter = ProducerRecord(self._topic_for(record.topic), record.key, record.value, [])
        forms = [
            letter._replace(headers=letter_headers(headers, origin, error, stack=stack))
            for stack in (True, False)
        ]

        def enter() -> None:
            self._add(_Write(task, [self._entry(task, b"parked")], then))

        self._add(_Write(task, forms, enter if parks else then))

    def release(self, task: Task, then: Callable[[], None]) -> None:
        self._add(_Write(task, [self._entry(task, None)], then))

    def _topic_for(self, source: str) -> str:
        if self._options.dead_letters is not None:
            return self._options.dead_letters
        assert self._default_topic is not None
        return self._default_topic(source)

    def _entry(self, task: Task, value: bytes | None) -> ProducerRecord:
        offset = origin_of(task, self._group).offset
        key = LedgerEntry(self._group, *task.assignment.name, task.record.key(), offset).encode()
        return ProducerRecord(self._ledger, key, value, [], partition=0)

    def _add(self, write: _Write) -> None:
        with self._changed:
            self._waiting.append(write)
            self._changed.notify()

    def _back_off(self) -> None:
        self._failures += 1
        time.sleep(REQUEST_BACKOFF.after(self._failures))

    def _prepare_topics(self) -> str | None:
        """Returns what went wrong, if another try may help."""
        if time.monotonic() < self._next_check:
            return None
        options = self._options
        admin = AdminClient(options.connection_config() | {"log_level": 0})
        for topic, compacted in self._topics.items():
            try:
                prepare_topic(admin, topic, compacted=compacted, serves=options.reads)
            except KafkaException as error:
                return f"Cannot find or create {topic}: {error.args[0].str().rstrip('.')}."
        self._next_check = time.monotonic() + _CHECK_INTERVAL_S
        return None

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                writes, self._waiting = self._waiting, []
            try:
                trouble = self._write_all(writes)
            except Exception as error:
                reason = str(error) if isinstance(error, ClientError) else describe(error)
                for write in writes:
                    trouble = self._refuse(write, reason)
            if trouble is None:
                self._failures = 0
                self._problems.clear("letters")
            elif not self._closed:
                self._problems.report("letters", trouble)
                self._next_check = 0
                self._back_off()

    def _write_all(self, writes: list[_Write]) -> str | None:
        """Puts back those that should be tried again, and returns why."""
        for topic in {write.forms[0].topic for write in writes} - self._topics.keys():
            self._topics[topic], self._next_check = False, 0
        if trouble := self._prepare_topics():
            for write in writes:
                self._add(write)
            return trouble
        outcomes = self._writer.write([write.forms[0] for write in writes])
        for write, error in zip(writes, outcomes, strict=True):
            if error is None:
                write.then()
            elif is_too_large(error) and len(write.forms) > 1:
                self._add(write._replace(forms=write.forms[1:]))
            elif is_too_large(error):
                reason = f"It is too large for {write.forms[0].topic}. Raise its max.message.bytes."
                trouble = self._refuse(write, reason) or trouble
            elif failed_with(error, *_REFUSALS):
                trouble = self._refuse(write, str(error)) or trouble
            else:
                trouble = f"Cannot write to {write.forms[0].topic}. {error}"
                self._add(write)
        return trouble

    def _refuse(self, write: _Write, reason: str) -> str | None:
        """A queue's job waits for an operator, since each stop would use up a delivery."""
        if not self._options.queue:
            self._refused(write.task, reason)
            return None
        self._add(write)
        return f"Cannot write the dead letter of {write.task}. {reason}"


def load_parked(options: Options, assignments: Collection[Assignment]) -> None:
    """Reads the ledger to its end, and gives each assignment its parked keys."""
    assert options.dead_letters is not None
    owners = {assignment.name: assignment for assignment in assignments}
    entries: set[LedgerEntry] = set()
    #: The formats of the entries that only a later release can read, by their keys.
    unreadable: dict[bytes | None, int] = {}
    settings = options.connection_config() | {
        "group.id": options.group,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "auto.offset.reset": "earliest",
        "fetch.wait.max.ms": 10,
        "fetch.queue.backoff.ms": 10,
        "logger": librdkafka_log,
    }
    with closing(Consumer(settings)) as reader:
        reader.assign([TopicPartition(ledger_topic(options.dead_letters), 0, OFFSET_BEGINNING)])
        deadline = time.monotonic() + _TIMEOUT_S
        while True:
            record = reader.poll(0.1)
            if record is None:
                if time.monotonic() > deadline or all(each.halted for each in assignments):
                    raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
                continue
            if error := record.error():
                if error.code() == KafkaError._PARTITION_EOF:
                    break
                raise KafkaException(error)
            deadline = time.monotonic() + _TIMEOUT_S
            entry = LedgerEntry.decode(record.key())
            if entry and entry.group == options.group and (entry.topic, entry.partition) in owners:
                (entries.add if record.value() else entries.discard)(entry)
            elif entry is None and not record.value():
                unreadable.pop(record.key(), None)
            elif entry is None and (later := later_format_of_entry(record.key())):
                unreadable[record.key()] = later
    if unreadable:  # To pass over one would let its key's later records overtake its letter.
        raise ConfigError(
            f"{ledger_topic(options.dead_letters)} has parked keys of format "
            f"{max(unreadable.values())}, and this release reads {FORMAT}. Upgrade Floodmark."
        )
    for assignment in assignments:
        assignment.parked, assignment.parked_count = {}, 0
    for entry in sorted(entries):
        assignment = owners[entry.topic, entry.partition]
        assignment.parked.setdefault(entry.key, []).append(entry.offset)
        assignment.parked_count += 1
