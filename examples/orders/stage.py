"""Starts and stops what a deployment would run for the shop: a broker, a relay and workers."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from floodmark.client import Worker

_FLOODMARK = [sys.executable, "-m", "floodmark"]
_PATIENCE_S = 60


def floodmark(*arguments: str) -> str:
    """Runs a command to its end, and returns what it printed."""
    command = [*_FLOODMARK, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.rstrip()


@contextmanager
def broker(directory: Path) -> Iterator[str]:
    """Gives its address, on a free port."""
    log = directory / "broker.log"
    flags = ["--data-dir", str(directory / "broker"), "--listen", "127.0.0.1:0", "--http", "off"]
    with _background(["serve", *flags], log) as process:
        wait_until(lambda: "is ready" in log.read_text() or process.poll() is not None, "a broker")
        if not (ready := re.search(r"is ready: .*?(127\.0\.0\.1:\d+)", log.read_text())):
            sys.exit(f"The broker did not start:\n{log.read_text()}")
        yield ready[1]


@contextmanager
def relay(directory: Path, bootstrap: str, database_url: str) -> Iterator[None]:
    arguments = ["outbox", "relay", "-b", bootstrap]
    with _background(arguments, directory / "relay.log", FLOODMARK_OUTBOX_URL=database_url):
        yield


@contextmanager
def running(worker: Worker) -> Iterator[Worker]:
    """On a thread. A deployment would give it a process, with `floodmark work`."""
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        yield worker
    finally:
        worker.stop()
        thread.join()


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {_PATIENCE_S} s for {what}.")
        time.sleep(0.02)


@contextmanager
def _background(
    arguments: list[str], log: Path, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    command, environment = [*_FLOODMARK, *arguments], os.environ | variables
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
