"""Compiles the data path while pip builds a wheel, or in place for an editable install.

If that cannot be done, the install goes on without it, and the wheel is a pure one.
FLOODMARK_REQUIRE_COMPILED=1 makes that an error, and FLOODMARK_INTERPRETED=1 does not try.
"""

import functools
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """mypy has compiled dependencies of its own, so it is asked for only where it can work."""
        return [] if _obstacle() else self.config["compiler"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="floodmark-build-")
        output = Path(self._scratch.name, "lib")
        is_editable = version == "editable"
        places = [] if is_editable else ["--output", output, "--work", output.with_name("work")]
        command = [sys.executable, Path(self.root, "tools", "compile.py"), *places]
        obstacle = _obstacle()
        if not obstacle and subprocess.run(command).returncode:
            obstacle = "the compilation failed"
        if obstacle and _is_set("FLOODMARK_REQUIRE_COMPILED"):
            self.app.abort(f"FLOODMARK_REQUIRE_COMPILED is set, but {obstacle}.")
        elif obstacle:
            self.app.display_warning(f"Floodmark will run interpreted, since {obstacle}.")
        elif not is_editable:
            build_data["force_include"][str(output)] = "floodmark/compiled/lib"
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


@functools.cache
def _obstacle() -> str | None:
    if _is_set("FLOODMARK_INTERPRETED"):
        return "FLOODMARK_INTERPRETED is set"
    if sys.implementation.name != "cpython":
        return "mypyc compiles for CPython only"
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    includes = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    command = [*compiler, *includes, "-fsyntax-only", "-x", "c", "-"]
    try:
        tried = subprocess.run(command, input=b"#include <Python.h>\n")
    except OSError:
        return f"there is no C compiler named {compiler[0]}"
    return f"{compiler[0]} cannot compile Python.h" if tried.returncode else None


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")
