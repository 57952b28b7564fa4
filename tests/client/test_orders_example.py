"""examples/orders, run as its README says."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "orders"

pytestmark = pytest.mark.floodmark_only


def run_example(*arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)


def test_every_order_is_paid_once_as_the_readme_shows():
    result = run_example()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "NotEnoughMoney" in result.stdout
    summary = result.stdout.rpartition("\n\n")[2]
    assert "ada 45, ben 15, cleo 5" in summary
    assert summary in (EXAMPLE / "README.md").read_text()


def test_a_database_with_tables_is_left_alone(tmp_path):
    path = tmp_path / "mine.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE wallets (owner)")
    before = path.read_bytes()
    result = run_example("--database", f"sqlite:///{path}")
    assert result.returncode == 2
    assert "Give an empty one" in result.stderr
    assert path.read_bytes() == before
