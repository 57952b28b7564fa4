"""A broker whose own rules are broken stops, wherever it finds that out."""

import subprocess
import sys

import pytest

from tests.integration.wire.driver import Driver, batch_of
from tests.support import free_port

pytestmark = pytest.mark.floodmark_only

_PROGRAM = """
import os
os.environ["FLOODMARK_INTERPRETED"] = "1"  # Compiled code cannot be patched.

import asyncio
from floodmark.cli.main import main
from floodmark.storage.log.segment import Segment

add_batch = Segment.add_batch

def fail(kind=AssertionError):
    raise kind("planted")

def planted(*arguments):
    add_batch(*arguments)
    {}

Segment.add_batch = planted
main()
"""


@pytest.mark.parametrize(
    "fault",
    ["fail()", "fail(KeyError)", "asyncio.get_running_loop().call_soon(fail)"],
    ids=["in an append", "any error in an append", "in a callback"],
)
def test_failed_invariant_stops_the_broker(tmp_path, fault):
    address = f"127.0.0.1:{free_port()}"
    flags = ["--listen", address, "--http", "off", "--set", "journal.bytes=4194304"]
    command = [sys.executable, "-c", _PROGRAM.format(fault), "serve", *flags]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as broker:
        try:
            assert "is ready" in broker.stdout.readline()
            with Driver(address) as wire, pytest.raises(ConnectionError):
                wire.produce(wire.create("orders"), batch_of(b"m1"))
            _, log = broker.communicate(timeout=30)
        finally:
            broker.kill()
    assert broker.returncode == 1
    assert "planted" in log


def test_a_broker_does_not_start_with_its_checks_turned_off(tmp_path):
    command = [sys.executable, "-O", "-m", "floodmark", "serve", "--listen", "127.0.0.1:0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "PYTHONOPTIMIZE" in done.stderr
    assert list(tmp_path.iterdir()) == []
