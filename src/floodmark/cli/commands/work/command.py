"""`floodmark work`: runs an application's Worker, with logs, and health and metrics over HTTP."""

import logging
import os
import threading
import time
from typing import TYPE_CHECKING

import click

from floodmark.cli.commands.work.health_server import parse_address, serving
from floodmark.cli.commands.work.loading import load_worker, place_of
from floodmark.cli.failures import BadInput, Failure
from floodmark.cli.terminal import note

if TYPE_CHECKING:
    from floodmark.client import Worker

_EXIT_GRACE_S = 3


@click.command()
@click.argument("target", metavar="MODULE:WORKER")
@click.option(
    "--http",
    default="off",
    show_default=True,
    metavar="[HOST:]PORT|off",
    help="Serve /healthz, /readyz and /metrics. The default host is 127.0.0.1.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    help="Applies unless the module sets up logging itself.",
)
def work(target: str, http: str, log_level: str) -> None:
    """Run a Worker, until SIGTERM or Ctrl-C.

    WORKER is a floodmark.client.Worker in MODULE, or a function that returns one. MODULE is looked
    for in the current folder first.

    \b
    Example:
      floodmark work billing.app:worker --http 9100
    """
    from floodmark.client import ClientError, ConfigError

    address = parse_address(http)
    worker = load_worker(target)
    logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    threading.Thread(target=_end_leftovers, args=[worker], daemon=True).start()
    with serving(worker, address):
        try:
            worker.run()
        except ConfigError as error:
            raise BadInput(str(error)) from None
        except ClientError as error:
            raise Failure(str(error), *place_of(error.__cause__)) from None


def _end_leftovers(worker: "Worker") -> None:
    """Ends the process if what a handler left running keeps it alive after the worker's end."""
    while worker.health().state != "stopped":
        time.sleep(0.2)
    time.sleep(_EXIT_GRACE_S + 3)  # The worker's own cleaning up takes up to three seconds.
    note("Error: The worker has stopped, but a thread or task that it did not start has not.")
    os._exit(1)
