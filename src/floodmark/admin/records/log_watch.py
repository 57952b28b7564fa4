"""Notices that a partition's log is no longer the one that was read, as a worker does.

A restored log may have grown past the reader's offset again, so offsets alone do not tell.
"""

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from floodmark.admin.errors import BadInput, reported_as
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S, ignoring
from floodmark.client.errors import ConfigError
from floodmark.client.logs import ConsumerLog
from floodmark.client.records.commit_metadata import CommitMetadata
from floodmark.client.records.message import read_headers
from floodmark.client.records.samples import Sample, Samples
from floodmark.client.worker.truncation import READER_SETTINGS, Comparison, compare_with
from floodmark.provenance.ids import ConsumerRecord


class LogWatch:
    """Keeps samples of what was read from one topic. Partitions are known by their numbers."""

    def __init__(self, connection: Connection, topic: str) -> None:
        self._connection = connection
        self._topic = topic
        self._samples: dict[int, Samples] = {}
        self._last_read: dict[int, Message] = {}
        self._begun_at: dict[int, int] = {}
        self._fetched_again: set[int] = set()
        self._confirmed: set[int] = set()
        self._reader: Consumer | None = None
        self._log = ConsumerLog.for_command(connection.settings)
        #: For the consumer that reads, so that its lost connections are seen.
        self.settings = self._log.settings

    def check_client(self) -> None:
        with reported_as(BadInput, ConfigError):
            self._log.check(has_read=bool(self._fetched_again))

    def begin(self, partition: int, offset: int, metadata: str | None) -> None:
        samples = CommitMetadata.decode(metadata, self._topic, offset).samples
        # A worker reads ahead of what it commits.
        self._samples[partition] = samples.below(offset) if samples.end > offset else samples
        self._begun_at[partition] = offset
        self._last_read.pop(partition, None)
        self._confirmed.discard(partition)

    def note_read(self, partition: int, message: Message) -> None:
        self._last_read[partition] = message

    def commit_at(self, partition: int, offset: int) -> TopicPartition:
        """All below the offset has been read."""
        samples = self._sampled(partition)
        if samples.end >= self._begun_at.get(partition, 0):  # Else records lie after the last.
            self._samples[partition] = samples = samples.reaching(offset)
        metadata = CommitMetadata(samples).encode(self._topic, offset)
        return TopicPartition(self._topic, partition, offset, metadata)

    def must_fetch_again(self, partition: int) -> bool:
        """True once after each lost connection, since the queue may hold records of two logs."""
        if self._log.has_lost_a_connection:
            self._log.has_lost_a_connection = False
            self._fetched_again.clear()
            self._confirmed.clear()
            self.close()  # Or it would go on naming the leader epochs that it knew.
        if partition in self._fetched_again:
            return False
        self._fetched_again.add(partition)
        return True

    def is_in_doubt(self, partition: int) -> bool:
        return partition not in self._confirmed

    def changed_from(self, partition: int) -> int | None:
        """Where to read again in order to miss nothing, or None if the log is the same."""
        if (samples := self._sampled(partition)).taken:
            found, log = self._compare((self._topic, partition), samples)
            if found.is_truncated or not (found.is_certain or self._may_be_compacted()):
                return max(found.samples.end, log.start)
        self._confirmed.add(partition)
        return None

    def close(self) -> None:
        """Until the next comparison."""
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    def _compare(self, name: tuple[str, int], samples: Samples) -> tuple[Comparison, range]:
        fixed = READER_SETTINGS | {"group.id": "floodmark-consume"}
        if (reader := self._reader) is None:
            reader = self._reader = self._connection.client(Consumer, {}, fixed)
        try:
            log = range(*reader.get_watermark_offsets(TopicPartition(*name), REQUEST_TIMEOUT_S))
            found = compare_with(reader, name, samples, log, may_be_compacted=True)
            reader.unassign()
        except KafkaException:
            self.close()
            raise
        return found, log

    def _sampled(self, partition: int) -> Samples:
        samples = self._samples.get(partition, Samples())
        if (message := self._last_read.pop(partition, None)) is not None:
            record = ConsumerRecord.of(message, read_headers(message))
            self._samples[partition] = samples = samples.plus(Sample.of(record))
        return samples

    def _may_be_compacted(self) -> bool:
        with ignoring(KafkaError.TOPIC_AUTHORIZATION_FAILED):
            policy = self._connection.topic_settings(self._topic).get("cleanup.policy")
            return policy is None or "compact" in (policy.value or "")
        return True
