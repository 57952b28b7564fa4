"""Sends dead letters back. The saved place never passes a letter that was not acknowledged."""

import logging
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

import cramjam
from confluent_kafka import KafkaException

from floodmark.admin.dead_letters.letters import Letter, LetterReader, Selection
from floodmark.admin.dead_letters.progress import Progress, progress_group
from floodmark.admin.errors import BadInput, reported_as
from floodmark.admin.kafka.connection import Connection
from floodmark.client import ClientError, ConfigError
from floodmark.client.dlq.topics import SIZE_LIMIT, read_settings
from floodmark.client.dlq.writer import ProducerRecord, RecordWriter, is_too_large
from floodmark.client.records import dead_letters
from floodmark.client.records.message import for_replay

_LETTERS_PER_SAVE = 500
_UNSENT_BYTES_MAX = 16 * 1024 * 1024
_TIMEOUT_S = 30
#: More than a batch of one record takes besides its key, value and headers.
_FRAMING_BYTES = 1024


def _open_writer(connection: Connection) -> RecordWriter:
    silent = logging.Logger("librdkafka", logging.CRITICAL + 1)
    quiet = {} if "debug" in connection.settings else {"logger": silent}
    settings = {"client.id": "floodmark", **quiet, **connection.settings}
    with reported_as(BadInput, ConfigError):
        return RecordWriter(connection.bootstrap, settings, _TIMEOUT_S)


@dataclass
class Replay:
    """One run over a selection of letters. It must be closed.

    It goes on where an earlier one with the same filters, start and `destination` ended, unless
    it starts `again`. A `dry_run` only counts.
    """

    connection: Connection
    selection: Selection
    destination: str | None = None
    again: bool = False
    skip_malformed: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        connection, selection, destination = self.connection, self.selection, self.destination
        if destination is not None:
            connection.topic(destination)
        topic_id = str(connection.topic(selection.topic).topic_id)
        group = progress_group(selection, topic_id, destination)
        self.reader = LetterReader(connection, selection, group)
        self._writer = _open_writer(connection)
        self._progress = Progress(connection, self.reader, group)
        self._partition_counts: dict[str, int] = {}
        self._unsent: list[tuple[Letter, ProducerRecord]] = []
        self._unsent_keys: set[bytes | None] = set()
        self._unsent_bytes = 0
        self._unsaved = 0
        #: Why it stopped before the end, if a letter made it.
        self.failure: str | None = None
        #: By topic.
        self.sent: Counter[str] = Counter()
        self.chosen = 0
        self.skipped = 0
        #: Those of the `skipped` that hold no record.
        self.empty = 0

    def begin(self, is_cancelled: Callable[[], bool]) -> bool:
        """Finds where to start, and says whether an earlier run had saved a place."""
        resumed = not self.again and self._progress.resume(is_cancelled)
        if self.skip_malformed:
            for place in self._progress.places.values():
                place.left_out = None
        if not self.dry_run:  # Nothing is sent unless its place can be saved.
            self._progress.prepare()
            self.save()
        return resumed

    def send(self, letters_max: int | None, is_cancelled: Callable[[], bool]) -> Iterator[int]:
        """Yields the number of letters read so far. However it ends, `save` must follow."""
        for count, letter in enumerate(self.reader.read(is_cancelled), 1):
            self._take(letter)
            yield count
            if self.failure or self.chosen == letters_max:
                return

    def close(self) -> None:
        with closing(self.reader.consumer):
            self._writer.close()

    def _take(self, letter: Letter) -> None:
        # Whether it is wanted cannot be told either, so the saved place must not pass it.
        if later := dead_letters.later_format_of_letter(letter.headers):
            self.failure = self.failure or (
                f"{letter.place} has format {later}, and this release reads"
                f" {dead_letters.FORMAT}. Upgrade Floodmark."
            )
            return
        place, filters = self._progress.places[letter.partition], self.selection.filters
        topic = self.destination or (letter.origin.topic if letter.origin else None)
        # A letter that does not tell its origin may be one of those that are wanted.
        possible = filters if letter.origin else filters._replace(origin=None, group=None)
        if topic is not None and letter.has_record and filters.match(letter):
            is_due = not self._progress.has_passed(letter, to_origin=self.destination is None)
            if is_due and not self._add(letter, topic):
                return
        elif letter.problem and possible.match(letter):
            self.skipped += 1
            self.empty += not letter.has_record
            self.connection.note(f"{letter.place} is left out: {letter.problem}.")
            if place.left_out is None and not self.skip_malformed:
                place.left_out = letter.offset
        place.next = max(place.next, letter.offset + 1)
        self._unsaved += 1
        if self._unsaved >= _LETTERS_PER_SAVE:
            self.save()

    def save(self) -> None:
        self._flush()
        self._unsaved = 0
        if not self.dry_run:
            self._progress.save(self._writer)

    def _add(self, letter: Letter, topic: str) -> bool:
        """False if the replay must stop before this letter."""
        if topic not in self._partition_counts:
            if (description := self.connection.find_topic(topic)) is None:
                self._fail(letter, topic, "No such topic. Create it, or use --destination.")
                return False
            self._partition_counts[topic] = len(description.partitions)
        key, origin, partition = letter.record.key(), letter.origin, None
        if origin and origin.topic == topic and origin.partition < self._partition_counts[topic]:
            partition = origin.partition
        # A letter must not overtake an earlier one of its key that is yet to fail.
        if (key is not None and key in self._unsent_keys) or self._unsent_bytes > _UNSENT_BYTES_MAX:
            self._flush()
        if self.failure is not None:
            return False
        value, headers = letter.record.value(), dead_letters.replay_headers(letter.headers)
        headers, timestamp = for_replay(topic, key, value, headers)
        record = ProducerRecord(topic, key, value, headers, partition, timestamp)
        self.chosen += 1
        self._unsent.append((letter, record))
        self._unsent_keys.add(key)
        self._unsent_bytes += record.size
        return True

    def _flush(self) -> None:
        records = [record for _, record in self._unsent]
        # They stay unsent until each has its outcome, so no error in between lets a save pass one.
        errors = [None] * len(records) if self.dry_run else self._writer.write(records)
        for (letter, record), error in zip(self._unsent, errors, strict=True):
            if error is None:
                self.sent[record.topic] += 1
            else:
                self._fail(letter, record.topic, self._explain(record, error))
        self._unsent, self._unsent_keys, self._unsent_bytes = [], set(), 0

    def _explain(self, record: ProducerRecord, error: ClientError) -> str:
        """A message that filled its topic's limit does not fit it with a replay's headers."""
        if not is_too_large(error):
            return str(error)
        compressed = len(cramjam.zstd.compress(b"".join(record.parts()), level=12))
        needed = compressed * 11 // 10 + _FRAMING_BYTES  # librdkafka may compress it less well.
        with suppress(KafkaException):
            if needed <= int(read_settings(self.connection.admin, record.topic)[SIZE_LIMIT].value):
                return str(error)  # It has met another limit.
        command = ["floodmark", "topics", "alter", record.topic, "--set", f"{SIZE_LIMIT}={needed}"]
        command += ["-b", self.connection.bootstrap]
        return f"It is too large. Raise the topic's limit with `{shlex.join(command)}`."

    def _fail(self, letter: Letter, topic: str, cause: str) -> None:
        place = self._progress.places[letter.partition]
        place.next = min(place.next, letter.offset)
        if place.left_out is not None and place.left_out > place.next:
            place.left_out = None  # The next run comes to it anyway.
        self.failure = self.failure or f"{letter.place} cannot go to '{topic}': {cause}"
