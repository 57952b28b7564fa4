"""Gives each input to three processes: interpreted, compiled, and compiled for AddressSanitizer."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from floodmark.compiled import SWITCH

CHECKOUT = Path(__file__).resolve().parents[2]

_CANARY = "def last_byte(data: bytes) -> int:\n    return data[-1]\n"
_SHOWN_CHARACTERS = 300


class Fault(Exception):
    """A build failed on an input, or the builds disagree."""


class Worker(contextlib.AbstractContextManager["Worker"]):
    def __init__(self, name: str, target: str, variables: dict[str, str]) -> None:
        self.name = name
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.fuzz.worker", target],
            cwd=CHECKOUT,
            env=os.environ | {SWITCH: ""} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def __enter__(self) -> "Worker":
        if (self.receive() == "interpreted") != (self.name == "interpreted"):
            self.__exit__()
            raise Fault(f"There is no {self.name} build. Run `make compile`.")
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()

    def send(self, data: bytes) -> None:
        print(data.hex(), file=self._process.stdin, flush=True)

    def receive(self) -> str:
        if (line := self._process.stdout.readline()).endswith("\n"):
            return line[:-1]
        code = self._process.wait()
        self._errors.seek(0)
        raise Fault(f"{self._errors.read()}The {self.name} build ended with code {code}.")


@contextlib.contextmanager
def every_build(target: str, directory: Path) -> Iterator[Callable[[bytes], None]]:
    """A function that raises `Fault` for a bad input. `target` names a module with a `check`."""
    sanitized = _build_sanitized(directory.resolve() / "sanitized")
    _prove_the_sanitizer(sanitized)
    builds = {"interpreted": {SWITCH: "1"}, "compiled": {}, "sanitized": sanitized}
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(name, target, builds[name])) for name in builds]

        def check(data: bytes) -> None:
            for worker in workers:
                worker.send(data)
            outcomes = {worker.name: worker.receive() for worker in workers}
            if len(set(outcomes.values())) > 1:
                alike = os.path.commonprefix([*outcomes.values()])  # noqa: RUF071
                start = max(len(alike) - 80, 0)
                shown = (f"{n:>12}: {o[start:][:_SHOWN_CHARACTERS]}" for n, o in outcomes.items())
                raise Fault("\n".join(["The builds disagree.", *shown]))

        yield check


def _build_sanitized(copy: Path) -> dict[str, str]:
    """Compile a copy of the source, with a canary in it. Returns the variables that run it."""
    for name in ("src", "tools"):
        ignored = shutil.ignore_patterns("lib", "__pycache__")
        shutil.copytree(CHECKOUT / name, copy / name, ignore=ignored, dirs_exist_ok=True)
    (copy / "src/floodmark/canary.py").write_text(_CANARY)
    with (copy / "src/floodmark/compiled/modules.py").open("a") as modules:
        modules.write(
            'COMPILED_MODULES = (*COMPILED_MODULES, "floodmark.canary")  # type: ignore\n'
        )
    subprocess.run(
        [sys.executable, copy / "tools/compile.py", "-O0", "-g", "--sanitize"], check=True
    )
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
    runtime = subprocess.check_output([*compiler, "-print-file-name=libasan.so"], text=True)
    return {
        "PYTHONPATH": str(copy / "src"),
        "LD_PRELOAD": runtime.strip(),
        # Python's own allocator would keep small objects in arenas, where no overrun shows.
        "PYTHONMALLOC": "malloc",
        # The interpreter does not free everything at its exit.
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=64",
    }


def _prove_the_sanitizer(variables: dict[str, str]) -> None:
    with Worker("sanitized", "tests.fuzz.overrun", variables) as worker:
        worker.send(b"")
        worker.receive()
        worker.send(b"far")
        try:
            worker.receive()
        except Fault as fault:
            if "AddressSanitizer: heap-buffer-overflow" in str(fault):
                return
            raise
    raise Fault("AddressSanitizer missed a planted overrun, so its silence would prove nothing.")
