"""`make payments`. The exit code is 0 only if the audit finds nothing and every kind was killed."""

import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from soak.payments.run import run


@click.command()
@click.option("--payments", type=click.IntRange(1000), default=100_000, show_default=True)
@click.option(
    "--kills", type=click.IntRange(1), default=10, show_default=True, help="Of each kind."
)
@click.option("--seed", type=int, help="Fixes the payments and the kills.  [default: random]")
@click.option("--no-inbox", is_flag=True, help="Leave out SqlInbox, to see the audit fail.")
def main(payments: int, kills: int, seed: int | None, no_inbox: bool) -> None:
    """Pay through an outbox, three brokers and three workers, while all of them are killed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no child is left behind.
    seed = random.randrange(1_000_000) if seed is None else seed
    directory = Path(tempfile.mkdtemp(prefix="floodmark-payments-"))
    click.echo(f"Seed {seed}. The processes write to {directory}, which is kept after a failure.")
    outcome = run(
        directory, seed=seed, count=payments, kills=kills, inbox=not no_inbox, say=click.echo
    )
    click.echo(f"\nPayments:    {payments:,} in {outcome.seconds:.0f} s")
    click.echo(f"Kills:       {_listed(outcome.kills)}")
    click.echo(
        f"Duplicates:  {outcome.absorbed:,} absorbed by the inbox; "
        f"the relays sent {outcome.resent:,} again"
    )
    click.echo(f"Audit:       {_listed(outcome.faults)}")
    for line in outcome.trouble:
        click.echo(f"Trouble:     {line}")
    if not outcome.passed:
        click.echo("FAILED")
        sys.exit(1)
    click.echo("PASSED: every balance is exact, and each payment was applied once and in order.")
    shutil.rmtree(directory)


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


main(prog_name="python -m soak.payments")
