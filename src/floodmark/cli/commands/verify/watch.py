"""Keeps time for a `verify` run, shows it on a terminal, and lets Ctrl-C end its load."""

import sys
import time
from contextlib import ExitStack
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from floodmark.cli.interruption import Interruption
from floodmark.cli.terminal import counted, note
from floodmark.verify import Result, Run
from floodmark.verify.charts import clock

_TICK_S = 0.05


class Watch:
    _run: Run

    def __init__(self, duration_s: int) -> None:
        self._duration_s = duration_s
        #: None during the load.
        self._phase: str | None = "Getting ready"
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        self._interruption = self._exits.enter_context(Interruption())
        if sys.stderr.isatty():
            console = Console(stderr=True, markup=False)
            live = Live(console=console, get_renderable=self._picture, transient=True)
            self._exits.enter_context(live)
            # A second Ctrl-C ends the process at once, and must not leave the cursor hidden.
            console.show_cursor(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def follow(self, run: Run) -> None:
        self._run, self._phase = run, None

    def wait(self, seconds: float) -> bool:
        """Sleeps that long, or until the load is to end. Says whether it is to go on."""
        until = time.monotonic() + seconds
        while self._run.loading and not self._interruption.requested:
            if self._run.progress().elapsed_s >= self._duration_s:
                break
            if time.monotonic() >= until:
                return True
            time.sleep(_TICK_S)
        return False

    def finish(self) -> Result:
        if self._interruption.requested:
            note("Ending the load, and checking what was sent. Interrupt again to quit at once.")
        self._phase = "Waiting for the last acknowledgements"
        self._run.end_load()
        self._reading(0)
        return self._run.finish(self._reading)

    def _reading(self, records: int) -> None:
        self._phase = f"Reading the topic and checking: {counted(records, 'record')}"

    def _picture(self) -> RenderableType:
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
