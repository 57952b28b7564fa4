"""The comparison of the builds passes on sound code, and notices each kind of fault."""

import shutil
import subprocess
import sys

import pytest

from tests.fuzz.builds import CHECKOUT

pytestmark = pytest.mark.compiled

#: A target whose input says what is to go wrong, and in which build.
FAULTY = """
import os
from floodmark.compiled import build_name

def check(data):
    if data == b"overrun" and "ASAN_OPTIONS" in os.environ:
        from tests.fuzz import overrun
        overrun.check(data)
    if data == b"error" and build_name() == "compiled":
        raise TypeError("planted")
    return build_name() if data == b"difference" else data
"""

RUN = """
from pathlib import Path
from random import Random
from tests.fuzz import batches, builds, mutations

with builds.every_build("tests.fuzz.batches", Path(".fuzz")) as check:
    corpus, random = list(batches.seeds()), Random(0)
    for _ in range(300):
        check(mutations.mutated(corpus, random))
for data in (b"difference", b"error", b"overrun"):
    with builds.every_build("tests.fuzz.faulty", Path(".fuzz")) as check:
        check(b"sound")
        try:
            check(data)
        except builds.Fault as fault:
            print(fault)
"""


def test_a_difference_an_error_and_an_overrun_are_each_noticed(tmp_path, monkeypatch):
    """On a copy that compiles one module, as two more builds of them all would take minutes."""
    for name in ("src", "tools", "tests/fuzz"):
        shutil.copytree(CHECKOUT / name, tmp_path / name)
    (tmp_path / "tests/__init__.py").touch()
    (tmp_path / "tests/fuzz/faulty.py").write_text(FAULTY)
    modules = 'COMPILED_MODULES = ("floodmark.protocol.varints",)\n'
    (tmp_path / "src/floodmark/compiled/modules.py").write_text(modules)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    subprocess.run([sys.executable, "-m", "tools.compile", "-O0"], check=True)
    said = subprocess.check_output([sys.executable, "-c", RUN], text=True)
    assert "The builds disagree.\n interpreted: 'interpreted'\n    compiled: 'compiled'" in said
    assert "TypeError: planted\nThe compiled build ended with code 1." in said
    assert "AddressSanitizer: heap-buffer-overflow" in said and "last_byte" in said
