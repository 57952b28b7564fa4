"""Floodmark serves from a fresh virtual environment, with nothing of the checkout in reach."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from harness import require, unavailable
from harness.clients import create_topic, produce, read_all

pytestmark = [pytest.mark.floodmark_only, pytest.mark.timeout(300)]

CHECKOUT = Path(__file__).resolve().parent.parent


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(directory):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", directory, CHECKOUT)
    (path,) = directory.glob("floodmark-*.whl")
    return path


def git_url(directory):
    """This installs the last commit, not the working tree."""
    require("git")
    if not (CHECKOUT / ".git").exists():
        unavailable("needs a git clone, not an unpacked archive")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_floodmark_serves(source, tmp_path, start_broker, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    venv.create(tmp_path / "venv", symlinks=True)
    programs = tmp_path / "venv" / "bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    constraints = CHECKOUT / "constraints.txt"
    run(*pip, "install", "--no-compile", "--constraint", constraints, source(tmp_path))
    location = run(programs / "python", "-c", "import floodmark; print(floodmark.__file__)")
    assert Path(location.strip()).is_relative_to(tmp_path)

    broker = start_broker(program=[str(programs / "floodmark")], http=True)
    create_topic(broker.bootstrap, "greetings")
    produce(broker.bootstrap, "greetings", [b"hello"])

    assert [message.value() for message in read_all(broker.bootstrap, "greetings")] == [b"hello"]
    assert broker.stop() == 0
