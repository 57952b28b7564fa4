"""Reads the letters that the cluster wrote for the jobs that it gave up."""

import time
from collections.abc import Iterator
from contextlib import closing

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from floodmark.client.producer.outcomes import error_text
from floodmark.verify.clients import Clients
from floodmark.verify.consuming import partition_and_offset

#: What a letter has in place of its job, if it only says where that was.
BARE = -2
#: For each of the run's partitions, the message in each letter, by the offset of its job.
Letters = list[dict[int, int]]

_POLL_S = 0.05
_BATCH = 2000
_ASK_TIMEOUT_S = 5


class Unfinished(Exception):
    """Not all of the letters could be read."""


class DeadLetters:
    def __init__(self, clients: Clients, named: str) -> None:
        """`named` is the group's topic for them. Without one, Floodmark has a topic for each
        queue, and Kafka has none."""
        self.topic = named or f"{clients.name}.queue.dlq"
        self._clients = clients
        self._starts: dict[int, int] = {}

    def pass_over_earlier(self) -> None:
        """A topic that the group names may hold any number of other letters."""
        with closing(self._clients.consumer({})) as consumer:
            self._starts = self._ends(consumer)

    def read(self) -> Letters:
        """Call once the queue is finished, since a job is so only when its letter is committed."""
        letters: Letters = [{} for _ in range(self._clients.plan.partitions)]
        settings = {"enable.partition.eof": True, "isolation.level": "read_uncommitted"}
        with closing(self._clients.consumer(settings)) as consumer:
            for letter in self._records(consumer):
                self._file(letter, letters)
        return letters

    def _ends(self, consumer: Consumer) -> dict[int, int]:
        """A new leader gives no end until it knows that of the last one."""
        give_up_at = time.monotonic() + self._clients.plan.timeout_s
        while True:
            try:
                topic = consumer.list_topics(self.topic, _ASK_TIMEOUT_S).topics[self.topic]
                if topic.error and topic.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    return {}
                if topic.error:
                    raise KafkaException(topic.error)
                wanted = (TopicPartition(self.topic, index) for index in topic.partitions)
                ask = consumer.get_watermark_offsets
                return {each.partition: ask(each, _ASK_TIMEOUT_S)[1] for each in wanted}
            except KafkaException as error:
                is_denied = error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
                if is_denied or time.monotonic() >= give_up_at:
                    raise Unfinished(error_text(error.args[0])) from None
                time.sleep(_POLL_S)

    def _records(self, consumer: Consumer) -> Iterator[Message]:
        ends = self._ends(consumer)
        ends = {index: end for index, end in ends.items() if end > self._starts.get(index, 0)}
        consumer.assign(
            [TopicPartition(self.topic, p, self._starts.get(p, OFFSET_BEGINNING)) for p in ends]
        )
        progress_at, trouble = time.monotonic(), "The topic did not answer."
        while ends:
            if time.monotonic() - progress_at > self._clients.plan.timeout_s:
                raise Unfinished(trouble)
            for record in consumer.consume(_BATCH, _POLL_S):
                error = record.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    trouble = error_text(error)
                    continue
                partition, offset = partition_and_offset(record)
                if not error:
                    progress_at, offset = time.monotonic(), offset + 1
                    yield record
                if offset >= ends.get(partition, 0):
                    ends.pop(partition, None)

    def _file(self, letter: Message, letters: Letters) -> None:
        headers = dict(letter.headers() or ())
        topic, *place = (headers.get(f"__dlq.errors.{n}") for n in ("topic", "partition", "offset"))
        numbers = [int(text) for text in place if isinstance(text, bytes) and text.isdigit()]
        if topic != self._clients.name.encode() or len(numbers) < 2 or numbers[0] >= len(letters):
            return
        partition, offset = numbers
        key, value = letter.key(), letter.value()
        is_bare = key is None and value is None
        found = BARE if is_bare else self._clients.payloads.identify(partition, key, value)
        letters[partition][offset] = found
