"""`floodmark verify`: drive numbered messages through a cluster, and check what became of them."""

import random
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from floodmark.admin.errors import BadInput, Failure, reported_as
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.wording import counted
from floodmark.cli.interruption import Interruption
from floodmark.cli.options import cluster_command, is_bootstrap_given
from floodmark.cli.parameters import PAIR, Parsed, flag, number, option, repeated
from floodmark.cli.terminal import note, print_outcome
from floodmark.verify import (
    BadPlan,
    CannotStart,
    Plan,
    QueueRun,
    Result,
    Run,
    chaos,
    report,
    summary,
)
from floodmark.verify.history import MESSAGES_MAX, PRODUCERS_MAX
from floodmark.verify.result import without_secrets
from floodmark.verify.summary import clock

_DEFAULT_DURATION_S = 30
_DEFAULT_CHAOS_DURATION_S = 60  # Room for each kind of fault.
_BOOTSTRAP_SETTINGS = {"bootstrap.servers", "metadata.broker.list"}
_TICK_S = 0.05


def _prefix(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", value):
        raise click.BadParameter("use up to 200 ASCII letters, digits, '.', '_' and '-'.")
    return value


@click.command()
@number("--duration", 1, 86_400, "Of the load. Default: 30, or 60 with --chaos.", metavar="SECONDS")
@number("--rate", 1, 100_000, "Messages a second, at most.", default=Plan.rate)
@number("--message-bytes", 1, 10_000_000, "The size of each value.", default=Plan.message_bytes)
@number("--producers", 1, PRODUCERS_MAX, "They share the rate.", default=Plan.producers)
@flag("--transactions", "Send in transactions, and abort every fifth.")
@flag("--queue", "Have a share group accept, release, reject and abandon the messages.")
@number("--consumers", 1, 200, f"Of --queue. Default: {Plan.consumers}.")
@repeated("--group-set group_settings", "A setting for the group of --queue.", type=PAIR)
@number("--partitions", 1, 1000, "Of the run's topic.", default=Plan.partitions)
@number("--replicas", 1, 10_000, "Default: the broker's.")
@repeated("--set topic_settings", "A topic setting.", type=PAIR)
@option(
    "--name-prefix prefix",
    "Starts the names of the topic, the group and the transactional ids.",
    default=Plan.prefix,
    type=Parsed("TEXT", _prefix),
)
@number(
    "--timeout",
    1,
    86_400,
    "For the last sends, and a stuck final read or queue.",
    default=Plan.timeout_s,
    metavar="SECONDS",
)
@flag("--chaos with_chaos", "Start three brokers, and inject faults.")
@number("--seed", 0, 2**32, "Of the faults of --chaos. Default: a random one.")
@repeated("--broker-set broker_settings", "A setting for the brokers of --chaos.", type=PAIR)
@option(
    "--report report_path",
    "Write a page with charts and every anomaly.",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
)
@cluster_command
def verify(
    connection: Connection,
    duration: int | None,
    topic_settings: list[tuple[str, str]],
    queue: bool,
    consumers: int | None,
    group_settings: list[tuple[str, str]],
    timeout: int,
    with_chaos: bool,
    seed: int | None,
    broker_settings: list[tuple[str, str]],
    report_path: Path | None,
    **load: Any,
) -> None:
    """Check that a cluster loses, duplicates and reorders nothing.

    Numbered messages go through a new topic, which is removed after a pass. Restart or break
    brokers meanwhile, or let --chaos do so to a cluster of its own. Ctrl-C ends the load early.

    With --queue, each job must end accepted or dead-lettered, and none may come again after its
    acceptance. The group has the cluster's settings, unless --group-set gives others.

    \b
    Examples:
      floodmark verify -b kafka1:9092 --replicas 3 --duration 300 --report verify.html
      floodmark verify --chaos --broker-set durability=relaxed -X acks=1
      floodmark verify --chaos -X group.protocol=consumer
      floodmark verify -b kafka1:9092 --queue --transactions
    """
    duration = duration or (_DEFAULT_CHAOS_DURATION_S if with_chaos else _DEFAULT_DURATION_S)
    plan = Plan(
        connection.bootstrap,
        topic_settings=dict(topic_settings),
        client_settings=connection.settings,
        timeout_s=timeout,
        consumers=consumers or Plan.consumers,
        group_settings=dict(group_settings),
        **load,
    )
    if duration * plan.rate > MESSAGES_MAX:
        raise BadInput(f"A run holds {MESSAGES_MAX:,} messages. Lower --rate or --duration.")
    if with_chaos and (is_bootstrap_given() or _BOOTSTRAP_SETTINGS & connection.settings.keys()):
        raise BadInput(
            "--chaos injects faults only into a cluster that it starts itself.",
            "Drop -b and any -X bootstrap.servers, or drop --chaos and cause the faults yourself.",
        )
    if not with_chaos and (seed is not None or broker_settings):
        raise BadInput("--seed and --broker-set are for the cluster that --chaos starts.")
    if not queue and (consumers or group_settings):
        raise BadInput("--consumers and --group-set are for --queue.")
    if report_path is not None:
        _check_writable(report_path)
    kind = QueueRun if queue else Run
    with reported_as(Failure, CannotStart), reported_as(BadInput, BadPlan):
        if with_chaos:
            result = _with_chaos(kind, plan, duration, seed, dict(broker_settings))
        else:
            connection.check_reachable()
            with _Display(duration) as display, kind(plan) as run:
                display.follow(run)
                display.wait(duration)
                result = display.finish()
    print_outcome(*summary.lines(result), as_json=result.as_json())
    if report_path is not None:
        try:
            report_path.write_text(report.render(result), encoding="utf-8")
        except OSError as error:
            raise Failure(f"Cannot write the report to {report_path}: {error.strerror}.") from None
    sys.exit(0 if result.verdict == "pass" else 1)


def _with_chaos(
    kind: type[Run], plan: Plan, duration_s: int, seed: int | None, settings: dict[str, str]
) -> Result:
    from floodmark.testing import Cluster

    seed = random.randrange(100_000) if seed is None else seed
    if (plan.replicas or 0) > chaos.BROKERS:
        raise BadInput(f"--chaos starts {chaos.BROKERS} brokers. Use no more replicas than that.")
    with reported_as(BadInput, ValueError, lines=True):
        cluster = Cluster(brokers=chaos.BROKERS, settings=settings)
    with _Display(duration_s) as display:
        try:
            cluster.start()
        except (RuntimeError, OSError) as error:
            raise Failure(f"The brokers did not start: {_first_and_last_line(error)}") from None
        with cluster, kind(replace(plan, bootstrap=cluster.bootstrap_servers)) as run:
            display.follow(run)
            try:
                chaos.Chaos(cluster, run, seed, display.wait).strike_until_the_end()
            except (RuntimeError, OSError, ValueError) as error:
                run.doubt(
                    f"The cluster did not come through a fault: {_first_and_last_line(error)}"
                )
            result = display.finish()
    result.seed, result.broker_settings, result.topic_kept = seed, without_secrets(settings), False
    if not result.timeline.marks:
        result.doubts.append("The load ended before the first fault. Raise --duration.")
    if result.verdict != "pass":
        result.notes.append(_keep_logs(cluster.logs()))
    return result


def _first_and_last_line(error: Exception) -> str:
    """A broker's error can carry its whole log, which ends with the cause."""
    lines = str(error).strip().splitlines() or [repr(error)]
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"


def _keep_logs(text: str) -> str:
    try:
        with tempfile.NamedTemporaryFile(
            prefix="floodmark-verify-", suffix=".log", delete=False
        ) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        return f"The brokers' logs could not be kept: {error.strerror}."
    return f"The brokers' logs are in {file.name}"


def _check_writable(path: Path) -> None:
    """Leaves an earlier report as it is, in case this run does not start."""
    try:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            path.open("a").close()
        else:
            path.unlink()
    except OSError as error:
        raise BadInput(
            f"Cannot write the report to {path}: {error.strerror}. Change --report."
        ) from None


class _Display(ExitStack):
    """Keeps time for a run, shows it on a terminal, and lets Ctrl-C end its load."""

    _run: Run

    def __init__(self, duration_s: int) -> None:
        super().__init__()
        self._duration_s = duration_s
        #: None during the load.
        self._phase: str | None = "Getting ready"

    def __enter__(self) -> Self:
        self._interruption = self.enter_context(Interruption())
        if sys.stderr.isatty():
            console = Console(stderr=True, markup=False)
            live = Live(console=console, get_renderable=self._render, transient=True)
            self.enter_context(live)
            # A second Ctrl-C ends the process at once, and must not leave the cursor hidden.
            console.show_cursor(True)
        return self

    def follow(self, run: Run) -> None:
        self._run, self._phase = run, None

    def wait(self, seconds: float) -> bool:
        """Sleeps that long, or until the load is to end. Says whether it is to go on."""
        until = time.monotonic() + seconds
        while self._run.loading and not self._interruption.is_requested():
            if self._run.progress().elapsed_s >= self._duration_s:
                break
            if time.monotonic() >= until:
                return True
            time.sleep(_TICK_S)
        return False

    def finish(self) -> Result:
        if self._interruption.is_requested():
            note("Ending the load, and checking what was sent. Interrupt again to quit at once.")
        self._phase = "Waiting for the last acknowledgements"
        self._run.end_load()
        self._reading(0)
        return self._run.finish(self._reading)

    def _reading(self, records: int) -> None:
        work = "finishing the queue" if isinstance(self._run, QueueRun) else "checking"
        self._phase = f"Reading the topic and {work}: {counted(records, 'record')}"

    def _render(self) -> RenderableType:
        if self._phase is not None:
            return Text(self._phase)
        now = self._run.progress()
        line = Table.grid(padding=(0, 1))
        line.add_row(
            ProgressBar(self._duration_s, min(now.elapsed_s, self._duration_s), width=16),
            clock(now.elapsed_s, 0),
            f"{now.sent:,} sent, {now.acknowledged:,} acknowledged, {now.read:,} read",
        )
        news = Text(now.latest_mark)
        if now.partitions_out:
            news = Text.assemble((f"{counted(now.partitions_out, 'partition')} out ", "red"), news)
        return Group(line, news) if news else line
