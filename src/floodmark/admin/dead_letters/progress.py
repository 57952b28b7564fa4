"""How far a replay has come, so that the next one sends each letter that this one did not.

Letters stay for good, and Kafka forgets a group's offsets after a week. So the places are kept in
the compacted topic `TOPIC.replays`. A record's key is `progress_group`, and its value is
`{"format": 2, "places": {PARTITION: [next, left_out]}}`. Format 1 is that group's offsets alone,
and they are still committed.
"""

import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import astuple, dataclass

from confluent_kafka import KafkaException, TopicPartition

from floodmark.admin.dead_letters.letters import Letter, LetterReader, Selection
from floodmark.admin.errors import Failure
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.errors import explain
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S, checked, retried
from floodmark.client import ConfigError
from floodmark.client.dlq.topics import prepare_topic
from floodmark.client.dlq.writer import ProducerRecord, RecordWriter
from floodmark.provenance.origins import replay_group, replayed_origin

FORMAT = 2


def progress_group(selection: Selection, topic_id: str, destination: str | None) -> str:
    """Each choice of letters has a place of its own, or a replay would skip another's letters."""
    topic, filters, first, _ = selection
    choices = {"from": first.kind, "at": first.number, "to": destination, **filters._asdict()}
    return replay_group(topic, topic_id, choices)


@dataclass
class Place:
    #: Each letter below this offset was sent, or not chosen, or left out.
    next: int
    #: The first that was left out. A later run reads from there, and so fails for it again.
    left_out: int | None = None


class Progress:
    def __init__(self, connection: Connection, reader: LetterReader, group: str) -> None:
        self.places = {partition: Place(start) for partition, start in reader.starts.items()}
        self._connection = connection
        self._reader = reader
        self._group = group
        self._topic = f"{reader.topic[:240]}.replays"
        #: The group's offsets.
        self._committed: dict[int, int] = {}

    def resume(self, is_cancelled: Callable[[], bool]) -> bool:
        """Moves the reader's starts to the saved places. Returns whether there were any."""
        reader, saved = self._reader, self._read_saved(is_cancelled)
        asked = [TopicPartition(reader.topic, partition) for partition in self.places]
        for found in checked(retried(lambda: reader.consumer.committed(asked, REQUEST_TIMEOUT_S))):
            if found.offset >= 0:
                self._committed[found.partition] = found.offset
        # After `committed`, librdkafka would idle for a second before it looked for the leaders.
        with suppress(KafkaException):
            reader.consumer.list_topics(reader.topic, timeout=1)
        partitions = [(reader.topic, partition) for partition in self.places]
        firsts = self._connection.start_offsets(partitions)
        for (_, partition), end in self._connection.end_offsets(partitions).items():
            place = self.places[partition] = saved.get(partition, self.places[partition])
            first, reached = firsts[reader.topic, partition], self._reached(partition)
            if reached > end:
                raise Failure(
                    f"An earlier replay reached offset {reached} of partition {partition}, which "
                    f"now ends at {end}.",
                    "If the cluster was restored, start over with --again.",
                )
            if reached < first:
                self._connection.note(
                    f"Offsets {reached} to {first - 1} of partition {partition} were deleted."
                )
            start = place.next if place.left_out is None else place.left_out
            reader.starts[partition] = max(first, start)
        return bool(saved or self._committed)

    def has_passed(self, letter: Letter, to_origin: bool) -> bool:
        if letter.offset < self.places[letter.partition].next:
            return True
        # An offset of format 1 passed, unsent, the letters whose origin its release could not read.
        was_left_out = to_origin and replayed_origin(letter.headers) is None
        return letter.offset < self._committed.get(letter.partition, 0) and not was_left_out

    def prepare(self) -> None:
        admin, letters = self._connection.admin, self._reader.topic
        try:
            prepare_topic(admin, self._topic, compacted=True, serves=letters.__eq__)
        except KafkaException as error:
            raise self._cannot_save(explain(error.args[0])) from None
        except ConfigError as error:
            raise Failure(str(error)) from None

    def save(self, writer: RecordWriter) -> None:
        places = {partition: astuple(place) for partition, place in self.places.items()}
        value = json.dumps({"format": FORMAT, "places": places}).encode()
        (failure,) = writer.write([ProducerRecord(self._topic, self._group.encode(), value, [], 0)])
        if failure is not None:
            raise self._cannot_save(str(failure))
        offsets = [TopicPartition(self._reader.topic, p, self._reached(p)) for p in self.places]
        commit = self._reader.consumer.commit
        try:
            retried(lambda: checked(commit(offsets=offsets, asynchronous=False)))
        except KafkaException as error:
            raise self._cannot_save(explain(error.args[0])) from None

    def _reached(self, partition: int) -> int:
        return max(self.places[partition].next, self._committed.get(partition, 0))

    def _cannot_save(self, cause: str) -> Failure:
        return Failure(
            f"Cannot save the replay's place in '{self._topic}' and its group: {cause}",
            "The next run may send the last letters again.",
        )

    def _read_saved(self, is_cancelled: Callable[[], bool]) -> dict[int, Place]:
        if self._connection.find_topic(self._topic) is None:
            return {}
        reader, value = LetterReader(self._connection, Selection(self._topic), self._group), None
        with closing(reader.consumer):
            for entry in reader.read(is_cancelled):
                if entry.record.key() == self._group.encode():
                    value = entry.record.value()
        if not reader.finished:
            raise Failure("Interrupted.")
        try:
            saved = json.loads(value or b'{"format": %d, "places": {}}' % FORMAT)
            if saved["format"] == FORMAT:
                return {int(number): Place(*place) for number, place in saved["places"].items()}
        except (ValueError, LookupError, TypeError):
            pass
        raise Failure(
            f"The replay's place in '{self._topic}' is not of format {FORMAT}.",
            "Upgrade Floodmark, or start over with --again.",
        )
