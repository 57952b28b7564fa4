"""The README's first screen, run as a newcomer would run it."""

import shutil
import sysconfig
from urllib.request import urlopen

import pytest

from tests.support import free_port
from tests.support.manual import CHECKOUT, RunningExample, example

pytestmark = pytest.mark.floodmark_only


@pytest.mark.timeout(300)
def test_the_first_screen_gets_a_message_through(tmp_path, monkeypatch):
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, tmp_path)
    for name in ("src", "tools"):
        shutil.copytree(CHECKOUT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.pyc"))
    # This newcomer has no C compiler. The one in tests/integration/test_install.py has.
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_CONSTRAINT", str(CHECKOUT / "constraints.txt"))
    # The dependencies are lent, as tests/integration/test_install.py installs them afresh.
    monkeypatch.setenv("PIP_COMPILE", "false")
    install = example("README.md", "pip install").replacing({"install": "install --no-deps"})
    install.run(tmp_path, timeout_s=240)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))

    installed = tmp_path / ".venv" / "bin" / "floodmark"
    address, http = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    serve = example("README.md", "floodmark serve").replacing(
        {"floodmark serve": f"exec {installed} serve --listen {address} --http {http}"}
    )
    talk = example("README.md", "floodmark produce").replacing(
        {f"floodmark {verb}": f"{installed} {verb} -b {address}" for verb in ("produce", "consume")}
    )
    with RunningExample(serve, tmp_path, "is ready") as broker:
        assert talk.run(tmp_path).splitlines()[-1] == "order 17 paid"
        with urlopen(f"http://{http}/", timeout=30) as console:
            assert "Floodmark" in console.read().decode()
        assert broker.stop() == 0
        assert "interpreted" in broker.output()
    assert any((tmp_path / "floodmark-data").iterdir())
