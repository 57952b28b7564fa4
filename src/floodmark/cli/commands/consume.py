"""`floodmark consume`: prints records. A group's offset never passes what was written out."""

import time
from contextlib import closing, suppress

import click
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from floodmark.cli.failures import BadInput, Failure
from floodmark.cli.interruption import Interruption
from floodmark.cli.kafka.connection import REQUEST_TIMEOUT_S, Connection, retried
from floodmark.cli.kafka.errors import explain
from floodmark.cli.kafka.options import Name, Separator, cluster_command
from floodmark.cli.kafka.positions import Position, PositionType
from floodmark.cli.kafka.record_output import RecordOutput
from floodmark.cli.terminal import note, progress

_OUTAGE_CHECK_S = 10
_CLOSE_TIMEOUT_S = 10
_RECORDS_PER_ROUND = 5000
_CONSUMER_SETTINGS = {
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": 1000,
    "check.crcs": True,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
}


@click.command()
@click.argument("topic", type=Name())
@click.option("--group", type=Name(), help="Join this group, resume at its offsets and commit.")
@click.option(
    "--from",
    "position",
    type=PositionType(),
    default="start",
    show_default=True,
    help="Where to begin; with --group, only where the group has no offset.",
)
@click.option("--until-end", is_flag=True, help="Stop at the end that the topic has now.")
@click.option("--max-records", type=click.IntRange(1), metavar="N", help="Stop after N records.")
@click.option(
    "--key-separator", type=Separator(), help="Print the key and TEXT first; \\t is a tab."
)
@cluster_command
def consume(
    connection: Connection,
    topic: str,
    group: str | None,
    position: Position,
    until_end: bool,
    max_records: int | None,
    key_separator: bytes | None,
    as_json: bool,
) -> None:
    """Print a topic's records, one on each line.

    A pipe or file gets the exact bytes. With --json, each line also has the key, headers,
    partition, offset and timestamp.

    \b
    Example:
      floodmark consume orders --group billing --until-end
    """
    if as_json and key_separator:
        raise BadInput("--json already prints the key. Drop --key-separator.")
    if taken := connection.settings.keys() & _commit_settings(group, until_end).keys():
        raise BadInput(f"consume sets {min(taken)} itself, from --group and --until-end. Drop -X.")
    output = RecordOutput(key_separator, as_json)
    reader = _Reader(connection, topic, group, position, until_end, max_records, output)
    with Interruption() as interruption, closing(reader.consumer):
        try:
            with suppress(BrokenPipeError):
                reader.run(interruption)
        finally:
            interruption.give_up_after(
                _CLOSE_TIMEOUT_S,
                "The brokers did not answer at the end. A group may get the last records again.",
            )
        reader.commit()


def _commit_settings(group: str | None, until_end: bool) -> dict[str, object]:
    return {
        # The client wants a name even when it joins no group.
        "group.id": group or "floodmark-consume",
        # It commits in the background, but only the offsets that `_write_out` has stored.
        "enable.auto.commit": group is not None,
        "enable.auto.offset.store": False,
        "enable.partition.eof": until_end,
    }


class _Reader:
    """Reads one topic. Partitions are known by their numbers."""

    def __init__(
        self,
        connection: Connection,
        topic: str,
        group: str | None,
        position: Position,
        until_end: bool,
        max_records: int | None,
        output: RecordOutput,
    ) -> None:
        self._connection = connection
        self._topic = topic
        self._group = group
        self._position = position
        self._records_max = max_records
        self._output = output
        partitions = connection.partitions(topic)
        self._starts = {p: at for (_, p), at in position.offsets(connection, partitions).items()}
        self._ends = None
        if until_end:
            self._ends = {p: at for (_, p), at in connection.end_offsets(partitions).items()}
        self._unfinished: set[int] = set()
        self._assigned = False
        #: For each partition, the offset after its last record in the output's buffer.
        self._buffered: dict[int, int] = {}
        self._records = 0
        self._cut_off_at: float | None = None
        self._told_of_outage = False
        settings = _CONSUMER_SETTINGS | _commit_settings(group, until_end)
        self.consumer = connection.client(Consumer, settings | {"error_cb": self._on_error})

    def run(self, interruption: Interruption) -> None:
        if self._group is None:
            self._take([TopicPartition(self._topic, p, at) for p, at in self._starts.items()])
        else:
            self.consumer.subscribe(
                [self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke
            )
        total = self._records_max
        if total is None and self._ends is not None and self._group is None:
            total = sum(self._ends.values()) - sum(self._starts.values())
        finite = self._ends is not None or self._records_max is not None
        with progress(total, wanted=finite and self._output.is_file) as show:
            while not (self._is_done() or interruption.requested):
                if not self._read_round():
                    if self._output.is_abandoned():
                        return
                    self._check_outage()
                self._write_out()
                show(self._records, self._records)

    def commit(self) -> None:
        if self._group is None:
            return
        try:
            for partition in self.consumer.commit(asynchronous=False):
                if partition.error:
                    raise KafkaException(partition.error)
        except KafkaException as error:
            if error.args[0].code() != KafkaError._NO_OFFSET:
                raise Failure(
                    f"Cannot commit for group '{self._group}': {explain(error.args[0])}",
                    "The group will be given the last records again.",
                ) from None

    def _is_done(self) -> bool:
        at_end = self._ends is not None and self._assigned and not self._unfinished
        return at_end or self._records == self._records_max

    def _read_round(self) -> bool:
        """Buffers what has arrived, if anything. `poll` keeps rebalances in order with records."""
        for count in range(_RECORDS_PER_ROUND):
            message = self.consumer.poll(0 if count else 0.1)
            if message is None:
                return count > 0
            self._accept(message)
            if self._output.is_full or self._is_done():
                break
        return True

    def _accept(self, message: Message) -> None:
        partition, error = message.partition() or 0, message.error()
        if error is not None:
            if error.code() == KafkaError._PARTITION_EOF:
                self._unfinished.discard(partition)
                # Markers and aborted records may lie after the last one that was printed.
                offset = message.offset() or 0
                if self._ends and 0 < offset <= self._ends.get(partition, 0):
                    self._buffered[partition] = offset
            elif error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED and self._group is None:
                pass  # The client looks for a coordinator even when it joins no group.
            elif error.code() != KafkaError._MAX_POLL_EXCEEDED:  # A slow reader; it joins again.
                self._write_out()
                raise Failure(f"Cannot read '{self._topic}': {explain(error)}")
            return
        self._cut_off_at, self._told_of_outage = None, False
        next_offset = (message.offset() or 0) + 1
        if self._ends is not None:
            end = self._ends.get(partition, 0)
            if next_offset >= end:
                self._unfinished.discard(partition)
            if next_offset > end:
                return
        self._output.add(message)
        self._buffered[partition] = next_offset
        self._records += 1

    def _write_out(self) -> None:
        offsets, self._buffered = self._buffered, {}
        self._output.flush()
        if self._group is None or not offsets:
            return
        try:
            self.consumer.store_offsets(
                offsets=[TopicPartition(self._topic, p, at) for p, at in offsets.items()]
            )
        except KafkaException as error:
            # The partitions have gone to another member, which reads those records again.
            if error.args[0].code() != KafkaError._STATE:
                raise

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        if partitions and self._position.kind != "start":
            partitions = retried(lambda: consumer.committed(partitions, REQUEST_TIMEOUT_S))
            if self._position.kind != "end" and any(p.offset >= 0 for p in partitions):
                note(
                    "The group resumes at its offsets. To move them, use `floodmark groups reset`."
                )
            for partition in partitions:
                if partition.error:
                    raise KafkaException(partition.error)
                if partition.offset < 0:
                    partition.offset = self._starts.get(partition.partition, OFFSET_BEGINNING)
                    # Committed even if nothing follows, or the next run would skip to a later end.
                    if partition.offset >= 0:
                        self._buffered[partition.partition] = partition.offset
        self._take(partitions)

    def _take(self, partitions: list[TopicPartition]) -> None:
        settings = self._connection.settings
        if self._group is not None and (
            "cooperative" in settings.get("partition.assignment.strategy", "")
            or settings.get("group.protocol", "").lower() == "consumer"
        ):
            self.consumer.incremental_assign(partitions)
        else:
            self.consumer.assign(partitions)
        self._unfinished.update(partition.partition for partition in partitions)
        self._assigned = True

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._write_out()
        self._unfinished.difference_update(partition.partition for partition in partitions)
        self._assigned = False

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN and self._cut_off_at is None:
            self._cut_off_at = time.monotonic()

    def _check_outage(self) -> None:
        """Under --until-end a lasting outage is a failure. Otherwise it is waited out."""
        if self._cut_off_at is None or time.monotonic() - self._cut_off_at < _OUTAGE_CHECK_S:
            return
        self._cut_off_at = None
        if self._told_of_outage:
            return
        try:
            self._connection.check_reachable()
        except Failure:
            if self._ends is not None:
                raise
            self._told_of_outage = True
            note(f"Lost the brokers at {self._connection.bootstrap}; waiting for them.")
