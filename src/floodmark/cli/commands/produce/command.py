"""`floodmark produce`: a record for each line. Exit code 0 means that all were acknowledged."""

import os
import select
import stat
import sys
import time
from functools import partial
from typing import BinaryIO

import click
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from floodmark.cli.commands.produce.lines import LineSplitter, UnreadableLine, too_long
from floodmark.cli.failures import BadInput, Failure, unreadable
from floodmark.cli.interruption import Interruption
from floodmark.cli.kafka.connection import REQUEST_TIMEOUT_S, Connection
from floodmark.cli.kafka.errors import explain
from floodmark.cli.kafka.options import Name, Pair, Separator, cluster_command
from floodmark.cli.terminal import counted, note, print_outcome, progress

_CHUNK_BYTES = 256 * 1024
_AUTO_CREATE_TIMEOUT_S = 3
_RECORD_BYTES_MAX = 1_000_000
_PRODUCER_SETTINGS = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",  # A key goes to the partition that Java clients choose.
    "message.max.bytes": _RECORD_BYTES_MAX,
    "message.timeout.ms": 30_000,
    "queue.buffering.max.kbytes": 64 * 1024,
}


@click.command()
@click.argument("topic", type=Name())
@click.argument("path", type=click.Path(readable=False), metavar="[FILE]", default="-")
@click.option(
    "--key-separator",
    type=Separator(),
    help="Split each line into key and value at the first TEXT; \\t is a tab.",
)
@click.option(
    "--header", "headers", type=Pair(), multiple=True, help="A header for every record; may repeat."
)
@click.option("--raw", is_flag=True, help="Split at LF and keep every other byte as it is.")
@cluster_command
def produce(
    connection: Connection,
    topic: str,
    path: str,
    key_separator: bytes | None,
    headers: list[tuple[str, str]],
    raw: bool,
    as_json: bool,
) -> None:
    """Write a record for each line of FILE or standard input.

    Without --raw, a byte order mark and the CR of CRLF are dropped, and UTF-16 becomes UTF-8.

    \b
    Example:
      echo 'order-17:paid' | floodmark produce orders --key-separator :
    """
    if "delivery.report.only.error" in connection.settings:
        raise BadInput("produce counts every acknowledgement. Drop -X delivery.report.only.error.")
    file = _open(path)
    missing = connection.find_topic(topic) is None
    sender = _Sender(connection, topic, key_separator, headers)
    if missing:
        _let_broker_create(connection, sender.producer, topic)
    if file.isatty():
        note("Type a record on each line, and Ctrl-D to finish.")

    bad_line = None
    with Interruption() as interruption:
        try:
            _send_file(file, LineSplitter(sender.record_bytes_max, raw), sender, interruption)
        except UnreadableLine as error:
            bad_line = f"Line {sender.line + 1} {error}."
        sender.flush()

    if sender.failed or bad_line or (interruption.requested and not file.isatty()):
        causes = [*sender.describe_failures(), *filter(None, [bad_line])] or ["Interrupted."]
        summary = (
            f"Wrote {counted(sender.acknowledged, 'record')}; "
            f"nothing after line {sender.line} was sent."
        )
        kind = BadInput if bad_line and not sender.failed else Failure
        raise kind(*causes, summary if sender.line else "Nothing was sent.")
    print_outcome(
        f"Wrote {counted(sender.acknowledged, 'record')} to {topic}.",
        {"topic": topic, "records": sender.acknowledged},
        as_json,
    )


def _open(path: str) -> BinaryIO:
    if path == "-":
        if sys.stdin is None:
            raise BadInput("Standard input is closed. Name a FILE, or pipe the records in.")
        return sys.stdin.buffer
    try:
        return click.get_current_context().with_resource(open(path, "rb"))
    except OSError as error:
        raise unreadable(path, error) from None


def _let_broker_create(connection: Connection, producer: Producer, topic: str) -> None:
    """Asks as a producer, which creates the topic on a broker that allows it."""
    deadline = time.monotonic() + _AUTO_CREATE_TIMEOUT_S
    while time.monotonic() < deadline:
        found = producer.list_topics(topic, timeout=REQUEST_TIMEOUT_S).topics.get(topic)
        if found is not None and found.partitions:
            note(f"The broker created topic {topic}.")
            return
        time.sleep(0.05)
    raise connection.no_such_topic(topic)


class _Sender:
    """Sends lines in order, and keeps account of what became of each."""

    def __init__(
        self,
        connection: Connection,
        topic: str,
        key_separator: bytes | None,
        headers: list[tuple[str, str]],
    ) -> None:
        self.producer = connection.client(Producer, _PRODUCER_SETTINGS)
        limit = connection.settings.get("message.max.bytes", "").strip()
        self.record_bytes_max = int(limit) if limit.isdecimal() else _RECORD_BYTES_MAX
        self.line = 0
        self.acknowledged = 0
        #: Line numbers by cause. Bounded by the queue, since a failure stops the reading.
        self.failed: dict[str, list[int]] = {}
        self._key_separator = key_separator
        self._produce = partial(self.producer.produce, topic, headers=list(headers))

    def send(self, line: bytes) -> None:
        key = None
        if self._key_separator is not None:
            if not line.strip() and self._key_separator not in line:
                self.line += 1
                return
            key, found, line = line.partition(self._key_separator)
            if not found:
                raise UnreadableLine("has no key separator. Add one, or change --key-separator")
        report = partial(self._report, self.line + 1)
        while not self.failed:
            try:
                self._produce(line, key, on_delivery=report)
            except BufferError:
                self.producer.poll(0.1)
                continue
            except KafkaException as error:
                if error.args[0].code() == KafkaError.MSG_SIZE_TOO_LARGE:
                    raise UnreadableLine(too_long(self.record_bytes_max)) from None
                report(error.args[0], None)
            self.line += 1
            return

    def flush(self) -> None:
        while self.producer.flush(0.1):
            pass

    def describe_failures(self) -> list[str]:
        return [f"{_line_ranges(lines)} failed: {cause}" for cause, lines in self.failed.items()]

    def _report(self, line: int, error: KafkaError | None, message: Message | None) -> None:
        if error is None:
            self.acknowledged += 1
        else:
            self.failed.setdefault(explain(error), []).append(line)


def _send_file(
    file: BinaryIO, splitter: LineSplitter, sender: _Sender, interruption: Interruption
) -> None:
    status = os.fstat(file.fileno())
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    read_bytes = 0
    with progress(size, wanted=not file.isatty()) as show:
        while not (sender.failed or interruption.requested):
            # A pipe may stay silent for long, and a failure should not wait for its next line.
            if select.select([file], [], [], 0.1)[0]:
                try:
                    chunk = os.read(file.fileno(), _CHUNK_BYTES)
                except OSError as error:
                    raise UnreadableLine(f"cannot be read: {error.strerror}") from None
                for line in splitter.feed(chunk):
                    sender.send(line)
                    if sender.failed or interruption.requested:
                        return
                read_bytes += len(chunk)
                if not chunk:
                    return
            sender.producer.poll(0)
            show(read_bytes, sender.acknowledged)


def _line_ranges(lines: list[int]) -> str:
    ranges: list[list[int]] = []
    for line in sorted(lines):
        if ranges and ranges[-1][1] == line - 1:
            ranges[-1][1] = line
        else:
            ranges.append([line, line])
    text = ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in ranges)
    return f"Line {text}" if len(lines) == 1 else f"Lines {text}"
