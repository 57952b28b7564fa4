"""`make queue-soak`. The exit code is 0 only for a pass."""

import random
import sys
import time
from pathlib import Path

import click

from floodmark.verify import report, summary
from floodmark.verify.chaos import QUEUE_FAULTS
from tests.soak.queue.trial import run_trial

_COUNT = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.option("--jobs", type=_COUNT, default=100_000, help="At least.")
@click.option("--consumers", type=click.IntRange(1, 200), default=16)
@click.option("--rate", type=_COUNT, default=800, help="Jobs a second.")
@click.option("--seed", type=int, help="Fixes the faults and their order.  [default: random]")
@click.option("--relaxed", is_flag=True, help="Do not sync, to see the trial fail.")
def main(jobs: int, consumers: int, rate: int, seed: int | None, relaxed: bool) -> None:
    """Send jobs through one partition of three brokers, under every kind of fault."""
    seed = random.randrange(1_000_000) if seed is None else seed
    folder = Path(__file__).parents[1] / "results" / f"queue-soak-{time.strftime('%Y%m%d-%H%M%S')}"
    folder.mkdir(parents=True)
    click.echo(f"Seed {seed}. The report and the logs go to {folder}.")
    result, logs = run_trial(
        jobs=jobs,
        consumers=consumers,
        rate=rate,
        seed=seed,
        settings={"durability": "relaxed"} if relaxed else {},
        faults_min=QUEUE_FAULTS,
        say=lambda text: click.echo(f"{time.strftime('%H:%M:%S')} {text}"),
    )
    (folder / "report.html").write_text(report.render(result), encoding="utf-8")
    (folder / "brokers.log").write_text(logs, encoding="utf-8")
    click.echo("\n".join(["", *summary.lines(result)]))
    sys.exit(result.verdict != "pass")


main(prog_name="python -m tests.soak.queue")
