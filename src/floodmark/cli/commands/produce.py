"""`floodmark produce`: a record for each line. Exit code 0 means that all are stored."""

import logging
import os
import select
import stat
import sys
import threading
import time
from contextlib import closing
from functools import partial
from typing import BinaryIO

import click
import confluent_kafka

from floodmark.admin.errors import BadInput, Failure, unreadable
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S, attempts
from floodmark.admin.wording import counted
from floodmark.cli.interruption import Interruption
from floodmark.cli.lines import LineSplitter, UnreadableLine, too_long
from floodmark.cli.options import cluster_command
from floodmark.cli.parameters import NAME, PAIR, PATH, SEPARATOR, example, flag, option, repeated
from floodmark.cli.terminal import note, print_outcome, progress
from floodmark.client import ClientError, ConfigError, OutcomeUnknown, Producer, Receipt
from floodmark.client.records.outgoing import Outgoing
from floodmark.provenance.origins import Headers

_CHUNK_BYTES = 256 * 1024
_AUTO_CREATE_TIMEOUT_S = 3
_RECORD_BYTES_MAX = 1_000_000
#: What librdkafka counts towards its limit besides the key, the value and the headers.
_RECORD_OVERHEAD_BYTES = 36
_PRODUCER_SETTINGS = {
    "client.id": "floodmark",
    "message.max.bytes": _RECORD_BYTES_MAX,
    "message.timeout.ms": 30_000,
}


@click.command()
@click.argument("topic", type=NAME)
@click.argument("path", type=PATH, metavar="[FILE]", default="-")
@option(
    "--key-separator",
    "Split each line into key and value at the first TEXT; \\t is a tab.",
    type=SEPARATOR,
)
@repeated("--header headers", "A header for every record.", type=PAIR)
@flag("--raw", "Split at LF and keep every other byte as it is.")
@cluster_command
@example("echo 'order-17:paid' | floodmark produce orders --key-separator :")
def produce(
    connection: Connection,
    topic: str,
    path: str,
    key_separator: bytes | None,
    headers: list[tuple[str, str]],
    raw: bool,
) -> None:
    """Write a record for each line of FILE or standard input.

    Exit code 0 means that every record is stored. Keys are hashed as Java does, and unsafe settings
    such as `acks=1` are refused. Without --raw, the input is UTF-8 or, by its byte order mark,
    UTF-16, and is sent as UTF-8 without the CR of CRLF. An empty line is an empty record, except
    under --key-separator.

    Reading stops at the first unreadable line, failed record or Ctrl-C. Records on their way get 30
    s. The error lists the lines that failed, which may be a whole batch, and says where the outcome
    is unknown.
    """
    if "transactional.id" in connection.settings:
        raise BadInput("produce uses no transactions. Drop -X transactional.id.")
    file = _open(path)
    missing = connection.find_topic(topic) is None
    sender = _Sender(connection, topic, key_separator, headers)
    if missing:
        _let_broker_create(connection, topic)
    if file.isatty():
        note("Type a record on each line, and Ctrl-D to finish.")

    bad_line = None
    with Interruption() as interruption, closing(sender):
        try:
            _send_file(file, LineSplitter(sender.record_bytes_max, raw), sender, interruption)
        except UnreadableLine as error:
            bad_line = f"Line {sender.line + 1} {error}."

    wrote = f"Wrote {counted(sender.acknowledged, 'record')}"
    if sender.failed or bad_line or (interruption.is_requested() and not file.isatty()):
        causes = [*sender.describe_failures(), *filter(None, [bad_line])] or ["Interrupted."]
        summary = f"{wrote}; nothing after line {sender.line} was sent."
        kind = BadInput if bad_line and not sender.failed else Failure
        raise kind(*causes, summary if sender.line else "Nothing was sent.")
    print_outcome(f"{wrote} to {topic}.", as_json={"topic": topic, "records": sender.acknowledged})


def _open(path: str) -> BinaryIO:
    if path == "-":
        if sys.stdin is None:
            raise BadInput("Standard input is closed. Name a FILE, or pipe the records in.")
        return sys.stdin.buffer
    try:
        return click.get_current_context().with_resource(open(path, "rb"))
    except OSError as error:
        raise unreadable(path, error) from None


def _let_broker_create(connection: Connection, topic: str) -> None:
    """Asks as a producer, which creates the topic on a broker that allows it."""
    producer = connection.client(confluent_kafka.Producer, {})
    for _ in attempts(_AUTO_CREATE_TIMEOUT_S):
        found = producer.list_topics(topic, timeout=REQUEST_TIMEOUT_S).topics.get(topic)
        if found is not None and found.partitions:
            note(f"The broker created topic {topic}.")
            return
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
        self._producer = _producer(connection)
        limit = connection.settings.get("message.max.bytes", "").strip()
        self.record_bytes_max = int(limit) if limit.isdecimal() else _RECORD_BYTES_MAX
        self.line = 0
        self.acknowledged = 0
        #: Line numbers by cause. Bounded by the queue, since a failure stops the reading.
        self.failed: dict[str, list[int]] = {}
        self._key_separator = key_separator
        self._lock = threading.Lock()  # Outcomes come on the producer's thread, or on ours.
        self._topic = topic
        self._headers: Headers = [(name, value.encode()) for name, value in headers]
        header_bytes = sum(len(f"{name}={value}".encode()) for name, value in headers)
        self._overhead_bytes = _RECORD_OVERHEAD_BYTES + header_bytes

    def send(self, line: bytes) -> None:
        key = None
        if self._key_separator is not None:
            if not line.strip() and self._key_separator not in line:
                self.line += 1
                return
            key, found, line = line.partition(self._key_separator)
            if not found:
                raise UnreadableLine("has no key separator. Add one, or change --key-separator")
        size = len(key or b"") + len(line) + self._overhead_bytes
        if size > self.record_bytes_max:
            raise UnreadableLine(too_long(self.record_bytes_max))
        # Not through `send`, which would add headers that the user did not ask for.
        now_ms = time.time_ns() // 1_000_000
        message = Outgoing(self._topic, line, key, self._headers, None, now_ms, "", size)
        self.line += 1
        try:
            self._producer._send(message).add_done_callback(partial(self._report, self.line))
        except ClientError as error:
            self._fail(self.line, error)

    def close(self) -> None:
        """Waits until every line has its outcome."""
        try:
            self._producer.close()
        except ClientError as error:
            if not self.failed:  # Otherwise the receipts have told of it.
                raise Failure(str(error)) from None

    def describe_failures(self) -> list[str]:
        return [f"{_line_ranges(lines)} failed: {cause}" for cause, lines in self.failed.items()]

    def _report(self, line: int, receipt: Receipt) -> None:
        if error := receipt.exception():
            self._fail(line, error)
        else:
            with self._lock:
                self.acknowledged += 1

    def _fail(self, line: int, error: ClientError) -> None:
        cause = str(error)
        if isinstance(error, OutcomeUnknown):
            cause += " The outcome is unknown: read the topic before sending again."
        self.failed.setdefault(cause, []).append(line)


def _producer(connection: Connection) -> Producer:
    """The library's, since librdkafka alone can report success for a batch that was refused."""
    settings = {**_PRODUCER_SETTINGS, **connection.settings}
    if "delivery.timeout.ms" in settings:  # The other name of the same setting.
        del settings["message.timeout.ms"]
    if "debug" in settings:
        logging.basicConfig(level=logging.DEBUG, format="%(message)s")
    else:
        logging.getLogger("floodmark.client").setLevel(logging.CRITICAL + 1)
    try:
        bootstrap = connection.settings.get("metadata.broker.list", connection.bootstrap)
        return Producer(bootstrap, config=settings)
    except ConfigError as error:
        raise BadInput(f"Cannot use the client's settings: {error}") from None


def _send_file(
    file: BinaryIO, splitter: LineSplitter, sender: _Sender, interruption: Interruption
) -> None:
    status = os.fstat(file.fileno())
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    read_bytes = 0
    with progress(size, wanted=not file.isatty()) as show:
        while not (sender.failed or interruption.is_requested()):
            # A pipe may stay silent for long, and a failure should not wait for its next line.
            if select.select([file], [], [], 0.1)[0]:
                try:
                    chunk = os.read(file.fileno(), _CHUNK_BYTES)
                except OSError as error:
                    raise UnreadableLine(f"cannot be read: {error.strerror}") from None
                for line in splitter.feed(chunk):
                    sender.send(line)
                    if sender.failed or interruption.is_requested():
                        return
                read_bytes += len(chunk)
                if not chunk:
                    return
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
