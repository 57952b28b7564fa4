"""CONTRIBUTING.md's commands work, and it leaves out no target and no kind of test."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.manual import CHECKOUT, example
from tests.support.programs import require

pytestmark = pytest.mark.floodmark_only

PAGE = (CHECKOUT / "CONTRIBUTING.md").read_text(encoding="utf-8")
BIN = Path(sys.executable).parent


def test_a_part_of_the_tests_runs_alone(tmp_path):
    part = example("CONTRIBUTING.md", ".venv/bin/pytest").replacing(
        {".venv/bin/pytest": f"{BIN}/pytest -p no:cacheprovider --basetemp={tmp_path}/base"}
    )
    assert re.search(r"\d+ passed, \d+ deselected", part.run(CHECKOUT))


def test_a_seed_replays_to_the_same_trace():
    # The environment that runs this test is not to be installed or compiled again.
    make = f"{require('make')} --silent --assume-old=compile BIN={BIN}"
    replay = example("tests/simulation/README.md", "--replay").replacing({"make": make})
    trace = replay.run(CHECKOUT)
    assert trace.endswith("Seed 4711 passed.\n") and trace.count("\n") > 10
    assert replay.run(CHECKOUT) == trace


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_program_skips_a_test_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="install it") as end:
        require("a-program-that-nobody-has")
    assert end.type is outcome.Exception


def test_every_make_target_is_explained():
    targets = re.findall(r"^([a-z-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    assert [target for target in targets if f"`make {target}`" not in PAGE] == []


def test_every_directory_of_tests_is_explained():
    table = PAGE.split("| In `tests/` |")[1].split("\n\n")[0]
    directories = {path.relative_to(CHECKOUT).parts[1] for path in CHECKOUT.glob("tests/*/**/*.py")}
    assert [name for name in sorted(directories) if f"`{name}`" not in table] == []
