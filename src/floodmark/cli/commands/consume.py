"""`floodmark consume`: prints records."""

import json
from contextlib import closing, suppress

import click
from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, Message

from floodmark.admin.errors import BadInput
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.positions import Position
from floodmark.admin.records.output import open_output
from floodmark.admin.records.queue import QueueReader
from floodmark.admin.records.stream import TopicReader, check_settings
from floodmark.cli.interruption import Interruption
from floodmark.cli.options import POSITION, cluster_command
from floodmark.cli.parameters import NAME, SEPARATOR, example, flag, number, option
from floodmark.cli.terminal import progress, text_or_base64, visible, wants_json
from floodmark.client.records.message import read_headers

_CLOSE_TIMEOUT_S = 10


@click.command()
@click.argument("topic", type=NAME)
@option("--group", "Join this group, resume at its offsets and commit.", type=NAME)
@option(
    "--queue",
    "Join this share group, and accept each job that is printed.",
    type=NAME,
    metavar="GROUP",
)
@option(
    "--from position",
    "Where to begin; with --group, only where the group has no offset.",
    type=POSITION,
    default="start",
)
@flag("--until-end", "Stop at the end that the topic has now.")
@number("--max-records", 1, None, "Stop after N records.")
@option("--key-separator", "Print the key and TEXT first; \\t is a tab.", type=SEPARATOR)
@cluster_command
@example("floodmark consume orders --group billing --until-end")
def consume(
    connection: Connection,
    topic: str,
    group: str | None,
    queue: str | None,
    position: Position,
    until_end: bool,
    max_records: int | None,
    key_separator: bytes | None,
) -> None:
    """Print a topic's records, one on each line.

    A pipe or file gets the exact bytes, and a terminal gets escapes. Use --json where values hold
    newlines, or null must differ from empty.

    A group commits a record only once it has arrived: in a file that is synced, or taken by the
    reader of a pipe, so `| head -1` takes one record. An output that cannot tell, such as a TCP
    socket, is refused. A reader that crashes loses the record that it took, so use a Worker for
    work that must be done. On macOS, the last record through a pipe may come again.

    If the next records were deleted, or a restored log lacks some that were read, it names the
    offsets and fails. It waits for brokers that go away. Under --until-end that is a failure, and
    so is a transaction that holds it back for 10 s.

    A queue accepts a job by the rule by which a group commits. It takes no more jobs than
    --max-records, whereas `| head` may cost the next job one of its deliveries. Under --until-end
    it stops once no job from before the end waits, and may print later ones. It fails if one waits
    and none comes for 60 s. On Apache Kafka it first corrects the group's unsafe defaults, and
    says so.
    """
    as_json = wants_json()
    if as_json and key_separator:
        raise BadInput("--json already prints the key. Drop --key-separator.")
    if group and queue:
        raise BadInput("Give --group or --queue, and not both.")
    if queue and position.kind != "start":
        raise BadInput("A queue takes no --from. Place it with `floodmark groups reset --queue`.")
    check_settings(connection)
    output = open_output(tracks_arrival=bool(group or queue))

    def as_line(message: Message) -> bytes:
        if as_json:
            return json.dumps(record_fields(message)).encode()
        line = message.value() or b""
        if key_separator is not None:
            line = (message.key() or b"") + key_separator + line
        if output.is_terminal:
            return visible(line.decode(errors="backslashreplace")).encode()
        return line

    interruption = Interruption()
    common = until_end, max_records, output, as_line, interruption.is_requested
    reader: TopicReader | QueueReader
    if queue is None:
        reader = TopicReader(connection, topic, group, position, *common)
    else:
        reader = QueueReader(connection, topic, queue, *common)
    with interruption, closing(reader):
        try:
            bar = progress(reader.expected_records, wanted=reader.is_finite and output.is_file)
            with suppress(BrokenPipeError), bar as show:
                reader.run(lambda records: show(records, records))
        finally:
            interruption.give_up_after(
                _CLOSE_TIMEOUT_S,
                "The brokers did not answer at the end. A group may get the last records again.",
            )
        reader.commit()


def record_fields(message: Message) -> dict[str, object]:
    kind, timestamp = message.timestamp()
    return {
        "topic": message.topic(),
        "partition": message.partition(),
        "offset": message.offset(),
        "timestamp": None if kind == TIMESTAMP_NOT_AVAILABLE else timestamp,
        "key": text_or_base64(message.key()),
        "value": text_or_base64(message.value()),
        "headers": [[name, text_or_base64(value)] for name, value in read_headers(message) or ()],
    }
