"""Floodmark works from a fresh virtual environment, with nothing of the checkout in reach.

`make test` installs the wheel on this Python, with the versions of constraints.txt.
`make install-matrix` installs each kind of source on each of INSTALL_PYTHONS, with the newest
dependencies, as a newcomer would get them. Both compile at -O0, unless MYPYC_OPT_LEVEL is set.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from urllib.request import urlopen

import pytest

from floodmark.compiled import SWITCH
from floodmark.compiled.modules import COMPILED_MODULES
from tests.support import require, unavailable

pytestmark = [pytest.mark.floodmark_only, pytest.mark.timeout(600)]

CHECKOUT = Path(__file__).resolve().parents[2]
PYTHONS = os.environ.get("INSTALL_PYTHONS", "").split()
SOURCES = ("wheel", "sdist", "git", "directory", "editable", "no-compiler")
MATRIX = [(python, source) for python in PYTHONS for source in SOURCES]
BUILD = "floodmark/compiled/lib/"
MODULE_LIST = "src/floodmark/compiled/modules.py"
#: For `make test`. It has compiled them all already, in the way that an install does.
FEW_MODULES = ("floodmark.protocol.records.compression", "floodmark.protocol.varints")

A_USERS_TEST = """
from floodmark.client import Producer

def test_an_order(floodmark_broker):
    with Producer(floodmark_broker.bootstrap_servers) as producer:
        assert producer.send("orders", b"paid").result().offset == 0
"""


def run(*command, stdin="", cwd=None):
    result = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def require_a_clone():
    require("git")
    if not (CHECKOUT / ".git").exists():
        unavailable("needs a git clone, not an unpacked archive")


@pytest.fixture(autouse=True)
def newcomers_environment(monkeypatch):
    for name in ("PYTHONPATH", SWITCH, "FLOODMARK_REQUIRE_COMPILED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MYPYC_OPT_LEVEL", os.environ.get("MYPYC_OPT_LEVEL", "0"))


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", directory, CHECKOUT)
    (archive,) = directory.iterdir()
    with tarfile.open(archive) as opened:
        held = {name.partition("/")[2] for name in opened.getnames()}
    assert {"LICENSE", "README.md", "Makefile", "constraints.txt", "tests/conftest.py"} <= held
    unwanted = r"(^|/)(\.(?!git)|__pycache__|results/|compiled/lib)"
    assert {name for name in held if re.search(unwanted, name)} == set()
    return archive


def compiled_files_in(wheel):
    """The names of its compiled files, once it is seen to hold each source and nothing else."""
    with zipfile.ZipFile(wheel) as opened:
        names = set(opened.namelist())
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    built = {name for name in names if name.startswith(BUILD)}
    package = {name for name in names - built if ".dist-info/" not in name}
    files = (path for path in (CHECKOUT / "src").rglob("*") if path.is_file())
    sources = {str(path.relative_to(CHECKOUT / "src")) for path in files}
    assert package == {name for name in sources if not re.search(f"__pycache__|{BUILD}", name)}
    assert {Path(name).suffix for name in package} == {".py", ".typed", ".j2", ".css", ".svg"}
    assert "floodmark/py.typed" in package
    assert wheel.name.endswith("-py3-none-any.whl") == (not built)
    return {name for name in built if name.endswith(".so")}


def prepare(source, sdist, pip, directory):
    """What to give `pip install`."""
    if source == "git":
        require_a_clone()
        return [f"git+{CHECKOUT.as_uri()}"]  # The last commit, not the working tree.
    if source == "sdist":
        return [sdist]
    run("tar", "-xf", sdist, "-C", directory)
    (unpacked,) = directory.glob("floodmark-*")
    if source == "wheel":
        modules = COMPILED_MODULES if MATRIX else FEW_MODULES
        (unpacked / MODULE_LIST).write_text(f"COMPILED_MODULES = {modules}")
        run(*pip, "wheel", "--no-deps", "--wheel-dir", directory, unpacked)
        (wheel,) = directory.glob("*.whl")
        assert len(compiled_files_in(wheel)) == len(modules) + 1
        return [wheel]
    return ["--editable", unpacked] if source == "editable" else [unpacked]


def test_a_failed_compilation_gives_a_pure_wheel_or_an_error_if_asked(tmp_path, monkeypatch):
    """The build that lies in the checkout must stay out of the wheel."""
    checkout = tmp_path / "checkout"
    for name in ("src", "tools"):
        shutil.copytree(CHECKOUT / name, checkout / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, checkout)
    (checkout / "src" / BUILD).mkdir(exist_ok=True)
    (checkout / "src" / BUILD / "earlier.so").touch()
    (checkout / MODULE_LIST).write_text('COMPILED_MODULES = ("absent",)')
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, checkout]
    built = run(*build)
    assert "the compilation failed" in built.stdout + built.stderr
    assert compiled_files_in(*tmp_path.glob("*.whl")) == set()

    monkeypatch.setenv("FLOODMARK_REQUIRE_COMPILED", "1")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(AssertionError, match="is set, but false cannot compile"):
        run(*build)


@pytest.mark.parametrize(
    ("python", "source"),
    MATRIX or [pytest.param(sys.executable, "wheel", id="wheel", marks=pytest.mark.compiled)],
)
def test_an_installed_floodmark_works(python, source, sdist, tmp_path, start_broker, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if source == "no-compiler":
        monkeypatch.setenv("CC", str(tmp_path / "absent"))
    programs = tmp_path / "venv" / "bin"
    if MATRIX:
        run(python, "-m", "venv", programs.parent)
        pip, options = [programs / "pip"], []
    else:
        run(python, "-m", "venv", "--without-pip", programs.parent)
        pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
        options = ["--no-compile", "--constraint", CHECKOUT / "constraints.txt"]
    run(*pip, "install", *options, *prepare(source, sdist, pip, tmp_path), "pytest")
    location = run(programs / "python", "-c", "import floodmark; print(floodmark.__file__)")
    assert Path(location.stdout.strip()).is_relative_to(tmp_path)

    floodmark = programs / "floodmark"
    build = "interpreted" if source == "no-compiler" else "compiled"
    assert run(floodmark, "--version").stdout.endswith(f"({build})\n")
    broker = start_broker(program=[str(floodmark)], http=True)
    assert f"runs {build}" in broker.output()
    produced = run(floodmark, "produce", "orders", "-b", broker.bootstrap, stdin="order 17 paid\n")
    consumed = run(
        floodmark, "consume", "orders", "-b", broker.bootstrap, "--group", "billing", "--until-end"
    )
    assert consumed.stdout == "order 17 paid\n"
    check_the_console(broker.http_address)
    assert broker.stop() == 0
    assert not re.search("Warning|Traceback", broker.output() + produced.stderr + consumed.stderr)

    (tmp_path / "test_orders.py").write_text(A_USERS_TEST)
    tested = run(programs / "pytest", "-W", "error", "--basetemp=base", "test_orders.py")
    assert "1 passed" in tested.stdout


def check_the_console(address):
    def get(path):
        with urlopen(f"http://{address}{path}", timeout=60) as response:
            return response.read().decode()

    for path, shown in {
        "/brokers": "127.0.0.1",
        "/topics": "orders",
        "/topics/orders": "retention.ms",
        "/topics/orders/messages": "order 17 paid",
        "/groups": "billing",
        "/group?name=billing": "orders",
        "/metrics": "floodmark_build_info",
    }.items():
        assert shown in get(path), path
    assets = set(re.findall(r'"(/assets/[^"]+)"', get("/")))
    assert {Path(path.partition("?")[0]).suffix for path in assets} == {".css", ".svg"}
    assert all(map(get, assets))
