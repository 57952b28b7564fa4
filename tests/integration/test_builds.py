"""A process runs one build whole, says which, and never runs a build of other sources."""

import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.machinery import ExtensionFileLoader

import psutil
import pytest

from floodmark import __version__
from floodmark.compiled import BUILD_DIRECTORY, SWITCH
from floodmark.compiled.modules import COMPILED_MODULES
from tests.support.manual import CHECKOUT

pytestmark = pytest.mark.floodmark_only

COUNT_COMPILED = """
import importlib
from floodmark.compiled import COMPILED_MODULES, why_interpreted
print(sum(importlib.import_module(name).__file__.endswith(".so") for name in COMPILED_MODULES))
print(why_interpreted())
"""


def python(checkout, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": f"{checkout}/src:{CHECKOUT}", SWITCH: ""} | variables
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=checkout,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture
def copy(tmp_path):
    for name in ("src", "tools"):
        shutil.copytree(CHECKOUT / name, tmp_path / name)
    return tmp_path


def has_loaded_the_library(broker):
    return any(BUILD_DIRECTORY in each.path for each in psutil.Process(broker.pid).memory_maps())


@pytest.mark.compiled
@pytest.mark.parametrize("name", COMPILED_MODULES)
def test_a_listed_module_is_machine_code_here(name):
    module = importlib.import_module(name)
    assert isinstance(module.__loader__, ExtensionFileLoader)
    functions = filter(inspect.isfunction, vars(module).values())
    assert [each for each in functions if each.__globals__ is vars(module)] == []


@pytest.mark.compiled
def test_the_brokers_of_the_tests_are_compiled_and_say_so(broker):
    assert f"{__version__} runs compiled\n" in broker.output()
    assert has_loaded_the_library(broker)
    said = python(CHECKOUT, "-m", "floodmark", "--version").stdout
    assert said == f"floodmark, version {__version__} (compiled)\n"


def test_a_variable_runs_the_source_instead(start_broker, monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    broker = start_broker()
    assert f"interpreted, since {SWITCH} is set" in broker.output()
    assert "name no setting" not in broker.output()
    assert not has_loaded_the_library(broker)
    said = python(CHECKOUT, "-m", "floodmark", "--version", **{SWITCH: "1"}).stdout
    assert said == f"floodmark, version {__version__} (interpreted)\n"


@pytest.mark.compiled
def test_an_edit_or_a_broken_build_makes_every_module_run_from_source(copy):
    def check(count, reason):
        assert python(copy, "-c", COUNT_COMPILED).stdout.startswith(f"{count}\n{reason}")

    check(len(COMPILED_MODULES), None)
    # The second is not compiled, but its constants are copied into what is.
    for name in (COMPILED_MODULES[0], "floodmark.protocol.messages.error_codes"):
        path = f"{name.replace('.', '/')}.py"
        with (copy / "src" / path).open("a") as source:
            source.write("EDITED = True\n")
        check(0, f"{path} has changed")
        shutil.copy(CHECKOUT / "src" / path, copy / "src" / path)
    (library,) = (copy / "src/floodmark/compiled/lib").glob("*.so")
    library.write_bytes(b"for another machine")
    check(0, "its compiled build does not load")
    shutil.rmtree(library.parent)
    check(0, "it was installed without being compiled")


@pytest.mark.compiled
def test_the_compiler_keeps_asserts_and_stops_at_a_warning(copy):
    package = copy / "src" / "floodmark"
    (package / "compiled" / "modules.py").write_text('COMPILED_MODULES = ("floodmark.sample",)')
    (package / "sample.py").write_text("def check(n: int) -> None:\n    assert n, 'kept'\n")
    assert python(copy, "-m", "tools.compile", "-O0").returncode == 0
    assert python(copy, "-c", COUNT_COMPILED).stdout == "1\nNone\n"
    checked = python(copy, "-O", "-c", "import floodmark.sample as s; s.check(0)")
    assert checked.stdout.endswith(
        '"floodmark/sample.py", line 2, in check\nAssertionError: kept\n'
    )

    (package / "sample.py").write_text("lazy = (n for n in range(3))\n")
    warned = python(copy, "-m", "tools.compile", "-O0")
    assert warned.returncode == 1 and "generator comprehension as list" in warned.stdout
    assert python(copy, "-c", COUNT_COMPILED).stdout.startswith("0\n")


NARROWED = """
class Flusher:
    failure: str | None = None

    def flush(self) -> None:
        self.failure = "full"

    def run(self) -> object:
        if self.failure is None:
            self.flush()
            if self.failure is not None:
                return 1
            return self.failure
        self.failure = None
        return None
"""


def test_what_mypy_wrongly_remembers_of_an_attribute_is_refused(copy):
    package = copy / "src" / "floodmark"
    (package / "compiled" / "modules.py").write_text('COMPILED_MODULES = ("floodmark.sample",)')
    (package / "sample.py").write_text(NARROWED)
    checked = python(copy, "-m", "tools.narrowing")
    found = re.findall(r"sample.py:(\d+): error: .*?(unreachable|for None)", checked.stdout)
    assert checked.returncode == 1
    assert sorted(found) == [("11", "for None"), ("12", "unreachable"), ("13", "for None")]


def test_an_install_uses_the_compiler_that_is_tested():
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    needs = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]["compiler"]
    (mypy,) = (need for need in needs if need.startswith("mypy"))
    assert mypy in (CHECKOUT / "constraints.txt").read_text().splitlines()


SOME_TESTS = f"""
import importlib
import pytest

def test_plain(): pass

@pytest.mark.interpreted
def test_marked(): pass

def test_unmarked_patch(monkeypatch):
    monkeypatch.setattr(importlib.import_module({COMPILED_MODULES[0]!r}), "__doc__", "")
"""


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("switch", "options", "outcome"),
    [
        ("", [], "1 failed, 1 passed, 1 skipped"),
        ("", ["--build=compiled"], "1 failed, 1 passed, 1 deselected"),
        ("1", ["--build=interpreted"], "1 passed, 2 deselected"),
        ("1", ["--build=compiled"], "ERROR: Floodmark is interpreted"),
    ],
)
def test_each_test_gets_its_build(tmp_path, switch, options, outcome):
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    command = ["-m", "pytest", "-p", "tests.support.builds", f"--basetemp={tmp_path}/base"]
    variables = {SWITCH: switch, "PYTHONPATH": f"{CHECKOUT}/src:{CHECKOUT}"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    assert outcome in python(tmp_path, *command, *options, **variables).stdout
