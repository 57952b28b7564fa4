"""`floodmark work`: runs an application's Worker, with logs, and health and metrics over HTTP."""

import contextlib
import importlib
import logging
import os
import socket
import socketserver
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

import click

import floodmark
from floodmark.admin.errors import BadInput, Failure, reported_as
from floodmark.cli.parameters import example, option
from floodmark.cli.terminal import note, visible
from floodmark.client import ClientError, ConfigError, Worker
from floodmark.config import SettingError, parse_endpoint

_EXIT_GRACE_S = 3


@click.command()
@click.argument("target", metavar="MODULE:WORKER")
@option("--queue", "Run it as with `queue=True`, as a member of a share group.", is_flag=True)
@option(
    "--http",
    "Serve /healthz, /readyz and /metrics. The default host is 127.0.0.1.",
    default="off",
    metavar="[HOST:]PORT|off",
)
@option(
    "--log-level",
    "Applies unless the module sets up logging itself.",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@example("floodmark work billing.app:worker --http 9100")
def work(target: str, queue: bool, http: str, log_level: str) -> None:
    """Run a Worker, until SIGTERM or Ctrl-C.

    WORKER is a `floodmark.client.Worker` in MODULE, or a function that returns one. MODULE is
    looked for in the current folder first. --http has no authentication. An outage of the cluster
    fails `/healthz`, so alert on that rather than restart.
    """
    address = _parse_address(http)
    worker = _load_worker(target)
    if queue:
        with reported_as(BadInput, ConfigError):
            worker._join_as_queue()
    logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    threading.Thread(target=_end_leftovers, args=[worker], daemon=True).start()
    with _serving(worker, address):
        try:
            worker.run()
        except ConfigError as error:
            raise BadInput(str(error)) from None
        except ClientError as error:
            raise Failure(str(error), *_place_of(error.__cause__)) from None


def _end_leftovers(worker: Worker) -> None:
    """Ends the process if what a handler left running keeps it alive after the worker's end."""
    while worker.health().state != "stopped":
        time.sleep(0.2)
    time.sleep(_EXIT_GRACE_S + 3)  # The worker's own cleaning up takes up to three seconds.
    note("Error: The worker has stopped, but a thread or task that it did not start has not.")
    os._exit(1)


def _load_worker(target: str) -> Worker:
    module, _, name = (part.strip() for part in target.partition(":"))
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(module.split(".")) or not name.isidentifier():
        raise BadInput(f"'{target}' is not MODULE:WORKER, such as billing.app:worker.")
    sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
        if callable(found):
            found = found()
    except Exception as error:
        problem = f"Cannot load {module}:{name}: {type(error).__name__}: {error}"
        remedy = "Check both names, and run this in the folder from which the module imports."
        raise BadInput(problem, *(_place_of(error) or [remedy])) from None
    if not isinstance(found, Worker):
        raise BadInput(f"{module}:{name} gives a {type(found).__name__}, and not a Worker.")
    return found


def _place_of(error: BaseException | None) -> list[str]:
    """The last line of the application's own code that the error passed, if there is one."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    package = os.path.dirname(floodmark.__file__) + os.sep
    skipped = (package, os.path.dirname(os.__file__), "<")
    own = [frame for frame in frames if not frame.filename.startswith(skipped)]
    return [f"Raised at {frame.filename}, line {frame.lineno}." for frame in own[-1:]]


def _parse_address(text: str) -> tuple[str, int] | None:
    if (text := text.strip()).lower() == "off":
        return None
    try:
        return parse_endpoint(f"127.0.0.1:{text}" if text.isdigit() else text)
    except SettingError as error:
        raise BadInput(f"--http: {error}.") from None


@contextlib.contextmanager
def _serving(worker: Worker, address: tuple[str, int] | None) -> Iterator[None]:
    if address is None:
        yield
        return
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    host, port = address

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self.answer(200, generate_latest(worker.metrics), CONTENT_TYPE_LATEST)
            elif path in ("/healthz", "/readyz"):
                health = worker.health()
                is_well = health.ok if path == "/readyz" else not health.problems
                lines = "".join(f"{visible(line)}\n" for line in (health.state, *health.problems))
                self.answer(200 if is_well else 503, lines.encode())
            else:
                self.answer(404, b"See /healthz, /readyz or /metrics.\n")

        def answer(self, status: int, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise Failure(f"Cannot listen on {host}:{port}: {error.strerror}. Change --http.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        note(f"Serving /healthz, /readyz and /metrics on port {server.server_address[1]}.")
        try:
            yield
        finally:
            server.shutdown()
