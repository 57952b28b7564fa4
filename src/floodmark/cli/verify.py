"""`floodmark verify`: drive numbered messages through a cluster, and check what became of them."""

import sys
import time

import click

from floodmark.cli.connection import Connection
from floodmark.cli.failures import BadInput, Failure
from floodmark.cli.interruption import Interruption
from floodmark.cli.options import cluster_command
from floodmark.cli.terminal import print_json, visible
from floodmark.verify import BadPlan, CannotStart, Plan, Run, summary


@click.command()
@click.option(
    "--duration", type=click.IntRange(1), default=30, metavar="SECONDS", show_default=True
)
@click.option("--transactions", is_flag=True, help="Send in transactions, and abort some.")
@cluster_command
def verify(connection: Connection, duration: int, transactions: bool, as_json: bool) -> None:
    """Check that a cluster loses, duplicates and reorders nothing."""
    plan = Plan(
        connection.bootstrap, transactions=transactions, client_settings=connection.settings
    )
    connection.check_reachable()
    try:
        with Interruption() as interruption, Run(plan) as run:
            while run.progress().elapsed_s < duration and not interruption.requested:
                time.sleep(0.1)
            result = run.finish()
    except BadPlan as error:
        raise BadInput(str(error)) from None
    except CannotStart as error:
        raise Failure(str(error)) from None
    if as_json:
        print_json(result.as_json())
    else:
        click.echo("\n".join(map(visible, summary.lines(result))))
    sys.exit(result.verdict != "pass")
