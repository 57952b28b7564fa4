"""Reads a dead-letter topic up to an end that is fixed first, and chooses among its letters."""

import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from floodmark.admin.errors import BadInput, Failure
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.errors import cannot_read
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S
from floodmark.admin.positions import Position
from floodmark.client.records import dead_letters
from floodmark.client.records.message import read_headers
from floodmark.provenance.origins import CONNECT, SHARE, Cause, Headers, Origin, dialect_of

_TOPIC_NAME = re.compile(r"(?!\.\.?$)[a-zA-Z0-9._-]{1,249}")
_FIXED_SETTINGS = {
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "isolation.level": "read_committed",
}
_TUNING = {
    "check.crcs": True,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "receive.message.max.bytes": 1_000_000_000,  # It is also the most that zstd may expand to.
}


class Letter(NamedTuple):
    """A record of a dead-letter topic, with what its headers say of its failure."""

    record: Message
    partition: int
    offset: int
    headers: Headers
    origin: Origin | None
    cause: Cause
    #: Why it cannot go back: it has no origin, or no record.
    problem: str | None
    has_record: bool

    @property
    def place(self) -> str:
        return f"Offset {self.offset} of partition {self.partition}"


class Filters(NamedTuple):
    """A letter must pass all that are set."""

    origin: str | None = None
    group: str | None = None
    key: bytes | None = None
    error: str | None = None
    malformed: bool = False

    def match(self, letter: Letter) -> bool:
        topic, group = (letter.origin.topic, letter.origin.group) if letter.origin else (None, None)
        error = f"{letter.cause.exception}: {letter.cause.message}".casefold()
        return (
            self.origin in (None, topic)
            and self.group in (None, group)
            and self.key in (None, letter.record.key())
            and (self.error is None or self.error.casefold() in error)
            and (not self.malformed or letter.problem is not None)
        )


class Selection(NamedTuple):
    """The letters of `topic` from `first` until `until` that match the `filters`."""

    topic: str
    filters: Filters = Filters()
    first: Position = Position("start")
    until: Position = Position("end")


class LetterReader:
    """Partitions are known by their numbers. `group` is never joined, and only holds offsets.

    It gives every letter of the selection's range, whether or not the filters match.
    """

    def __init__(self, connection: Connection, selection: Selection, group: str) -> None:
        topic, _, first, until = selection
        if taken := connection.settings.keys() & {*_FIXED_SETTINGS, "group.id"}:
            raise BadInput(f"dlq sets {min(taken)} itself. Drop -X.")
        self.topic = topic
        self._connection = connection
        partitions = connection.partitions(topic)
        self.ends = {p: at for (_, p), at in until.offsets(connection, partitions).items()}
        self.starts = {p: at for (_, p), at in first.offsets(connection, partitions).items()}
        self.consumer = connection.client(Consumer, _TUNING | _FIXED_SETTINGS | {"group.id": group})
        self.finished = False

    @property
    def span(self) -> int:
        return sum(max(0, self.ends[p] - start) for p, start in self.starts.items())

    def read(self, is_cancelled: Callable[[], bool]) -> Iterator[Letter]:
        """In order within each partition."""
        left = {p for p, start in self.starts.items() if start < self.ends[p]}
        self.consumer.assign([TopicPartition(self.topic, p, self.starts[p]) for p in left])
        waiting_since = time.monotonic()
        while left and not is_cancelled():
            record = self.consumer.poll(0.1)
            if record is None:
                if time.monotonic() - waiting_since > REQUEST_TIMEOUT_S:
                    self._connection.check_reachable()
                    raise Failure(
                        f"Partition {min(left)} of '{self.topic}' does not answer. "
                        "See its leader in `floodmark topics describe`."
                    )
                continue
            partition, offset, error = record.partition() or 0, record.offset() or 0, record.error()
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                raise Failure(cannot_read(self.topic, error))
            if partition not in left:
                continue
            if error is not None or offset + 1 >= self.ends[partition]:
                left.discard(partition)
                self.consumer.pause([TopicPartition(self.topic, partition)])
            if error is None and offset < self.ends[partition]:
                yield _parse(record, partition, offset)
            waiting_since = time.monotonic()
        self.finished = not left


def _parse(record: Message, partition: int, offset: int) -> Letter:
    headers = list(read_headers(record) or [])
    origin = dead_letters.read_origin(headers)
    problem = None
    if origin is None:
        problem = _find_problem(headers)
    elif not _TOPIC_NAME.fullmatch(origin.topic):
        origin, problem = None, "its headers give an origin that is no topic's name"
    has_record = not dead_letters.lacks_record(record.key(), record.value(), headers)
    if not has_record:
        problem = "it holds no record"
    cause = dead_letters.read_cause(headers)
    return Letter(record, partition, offset, headers, origin, cause, problem, has_record)


def _find_problem(headers: Headers) -> str:
    """Names the header at fault, by trying each in a set that is otherwise sound."""
    dialect, found = dialect_of(headers), dict(reversed(headers))
    values = [b"0"] * 3 if dialect in (CONNECT, SHARE) else [b"topic", bytes(4), bytes(8)]
    sound = dict(zip((dialect.topic, dialect.partition, dialect.offset), values, strict=True))
    if found.keys() & sound.keys():
        for name in sound:
            if found.get(name) is None:
                return f"the header {name} is missing"
            if dialect.origin({**sound, name: found[name]}.items()) is None:
                return f"the header {name} is malformed"
    return "no header says where it came from"
