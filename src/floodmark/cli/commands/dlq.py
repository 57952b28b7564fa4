"""`floodmark dlq`: list and replay the letters of a dead-letter topic."""

import functools
import itertools
import json
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from typing import Any

import click

from floodmark.admin.dead_letters.letters import Filters, Letter, LetterReader, Selection
from floodmark.admin.dead_letters.replay import Replay
from floodmark.admin.errors import Failure
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.positions import Position
from floodmark.admin.wording import counted
from floodmark.cli.commands.consume import record_fields
from floodmark.cli.interruption import Interruption
from floodmark.cli.options import POSITION, cluster_command
from floodmark.cli.parameters import NAME, example, flag, number, option
from floodmark.cli.terminal import note, print_outcome, print_table, progress, wants_json
from floodmark.client.records import dead_letters

_ROWS_PER_TABLE = 1000
_CLOSE_TIMEOUT_S = 45


@click.group()
@example("floodmark dlq replay orders.dlq --error timeout --dry-run")
def dlq() -> None:
    """List and replay dead letters: a Worker's, a queue's, Spring's or Kafka Connect's."""


def _choosing_letters(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the topic and the options that choose letters. Most arrive as one `selection`."""

    @click.argument("topic", type=NAME)
    @option("--origin", "Only letters from this topic.", type=NAME, metavar="TOPIC")
    @option("--group", "Only letters that failed in this group.", type=NAME)
    @option("--key", "Only letters with exactly this key.")
    @option("--error", "Only letters whose error contains TEXT, in any letter case.")
    @flag("--malformed", "Only letters with no origin or no record.")
    @option("--from first", "Where to begin.", type=POSITION, default="start")
    @option("--until", "Stop before this.", type=POSITION, default="end")
    @number("--max-records", 1, None, "Stop after N letters.")
    @functools.wraps(function)
    def command(topic: str, first: Position, until: Position, **options: Any) -> None:
        if options["key"] is not None:
            options["key"] = options["key"].encode(errors="surrogateescape")
        filters = Filters(*(options.pop(name) for name in Filters._fields))
        function(selection=Selection(topic, filters, first, until), **options)

    return command


@dlq.command("list")
@_choosing_letters
@cluster_command
@example("floodmark dlq list orders.dlq --from 2025-01-31 --error timeout")
def list_letters(connection: Connection, selection: Selection, max_records: int | None) -> None:
    """List the letters in TOPIC, with where and why each failed.

    With --json, each letter also has its value, headers and stack trace.
    """
    reader = LetterReader(connection, selection, "floodmark-dlq-list")
    with Interruption() as interruption, closing(reader.consumer):
        chosen = filter(selection.filters.match, reader.read(interruption.is_requested))
        letters = itertools.islice(chosen, max_records)
        if wants_json():
            for letter in letters:
                click.echo(json.dumps(_fields(letter)))
        else:
            shown = 0
            while rows := [_row(letter) for letter in itertools.islice(letters, _ROWS_PER_TABLE)]:
                print_table(rows)
                shown += len(rows)
            if not shown and reader.finished:
                note("No letter matches." if reader.span else "There are no letters.")
        if interruption.is_requested():
            raise Failure("Interrupted.")


@dlq.command()
@_choosing_letters
@option("--destination", "Send there, and not to the origin.", type=NAME, metavar="TOPIC")
@flag("--again", "Start over, with letters that were replayed before.")
@flag("--skip-malformed", "Pass letters with no origin or no record, for good.")
@flag("--dry-run", "Count what would be sent, and change nothing.")
@cluster_command
@example("floodmark dlq replay orders.dlq --origin orders")
def replay(
    connection: Connection, selection: Selection, max_records: int | None, **options: Any
) -> None:
    """Send the letters in TOPIC back to where they failed.

    Letters keep their key, value, own headers and `message.id`, and those of a key keep their
    order. Every group that reads the topic gets them again.

    It stops at the end that TOPIC has now, and saves its place in the topic `TOPIC.replays`. A
    later run goes on from there: it skips nothing, and may repeat 500 letters. Each choice of
    filters, --from and --destination has a place of its own. A letter with no origin is left out,
    and gives exit code 1 until --skip-malformed passes it. So is a queue's letter that holds no
    record, which is what Apache Kafka writes by default.
    """
    run = Replay(connection, selection, **options)
    with Interruption() as interruption, closing(run):
        resumed = run.begin(interruption.is_requested)
        try:
            with progress(run.reader.span, wanted=True) as show:
                for count in run.send(max_records, interruption.is_requested):
                    show(count, run.chosen)
        finally:
            interruption.give_up_after(
                _CLOSE_TIMEOUT_S,
                "The brokers did not answer at the end. The next run may repeat the last letters.",
            )
            run.save()

    total = run.sent.total()
    summary = f"{'Would replay' if run.dry_run else 'Replayed'} {counted(total, 'letter')}"
    if run.sent:
        summary += ": " + ", ".join(f"{n:,} to {name}" for name, n in sorted(run.sent.items()))
    summary += "."
    if run.failure or (interruption.is_requested() and not run.reader.finished):
        raise Failure(run.failure or "Interrupted.", f"{summary} Run it again to go on.")
    if run.skipped:
        summary += f" Left out {run.skipped:,}; see them with `floodmark dlq list --malformed`."
    if resumed:
        summary += " Letters that an earlier run sent go again only with --again."
    result = {
        "topic": selection.topic,
        "dry_run": run.dry_run,
        "resumed": resumed,
        "replayed": total,
        "skipped": run.skipped,
        "destinations": dict(run.sent),
    }
    print_outcome(summary, as_json=result)
    if run.empty and not run.skip_malformed:
        raise Failure(
            f"{counted(run.empty, 'letter')} cannot be replayed, for want of a record. Read each "
            "at its origin with `floodmark consume`, and then pass them with --skip-malformed.",
            "For later ones, run `floodmark groups alter GROUP --set "
            "errors.deadletterqueue.copy.record.enable=true`.",
        )
    if run.skipped and not run.skip_malformed:
        raise Failure(
            f"{counted(run.skipped, 'letter')} cannot be replayed, for want of an origin.",
            "Send such letters with --malformed --destination TOPIC, and then pass them here with "
            "--skip-malformed.",
        )


def _fields(letter: Letter) -> dict[str, object]:
    return {
        **record_fields(letter.record),
        "origin": letter.origin and letter.origin._asdict(),
        "error": letter.cause._asdict() if any(letter.cause) else None,
        "parked": dead_letters.is_parked(letter.headers),
        "replays": dead_letters.replay_count(letter.headers),
        "deliveries": dead_letters.delivery_count(letter.headers),
        "problem": letter.problem,
    }


def _row(letter: Letter) -> dict[str, object]:
    origin, key = letter.origin, letter.record.key() or b""
    error = ": ".join(filter(None, [letter.cause.exception, letter.cause.message]))
    if dead_letters.is_parked(letter.headers):
        error = "parked behind an earlier letter of its key"
    if letter.problem:
        error = f"({letter.problem}) {error}"
    return {
        "partition": letter.partition,
        "offset": letter.offset,
        "time": _local_time(letter.record.timestamp()[1]),
        "origin": origin and f"{origin.topic}:{origin.partition}:{origin.offset}",
        "group": origin and _clipped(origin.group or "", 40),
        "key": _clipped(key.decode(errors="backslashreplace"), 40),
        "replays": dead_letters.replay_count(letter.headers),
        "error": _clipped(error, 160),
    }


def _clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def _local_time(time_ms: int) -> str | None:
    try:
        return datetime.fromtimestamp(time_ms // 1000).isoformat() if time_ms >= 0 else None
    except (ValueError, OverflowError, OSError):
        return None
