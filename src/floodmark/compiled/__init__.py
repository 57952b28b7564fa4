"""Decides whether this process runs the data path compiled, or from its source files.

The build lies in `lib/`, where Python would not look, and a finder leads imports there. The
decision is made once for all the modules, so a process is never half compiled, and a build is
used only with the very sources that it was made from.
"""

import functools
import os
import sys
import zlib
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec

from floodmark.compiled.modules import COMPILED_MODULES

SWITCH = "FLOODMARK_INTERPRETED"
LIBRARY = "floodmark.compiled.lib.data_path"
BUILD_DIRECTORY = os.path.join(os.path.dirname(__file__), "lib")
SOURCE_LIST = "sources.txt"  # A checksum and a path on each line.

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def install_finder() -> None:
    sys.meta_path.insert(0, _Finder())


def build_name() -> str:
    return "interpreted" if why_interpreted() else "compiled"


@functools.cache
def why_interpreted() -> str | None:
    """The reason and its remedy, or None once the compiled library is loaded."""
    if os.environ.get(SWITCH, "").lower() not in ("", "0", "false"):
        return f"{SWITCH} is set. Unset it for the faster, compiled build."
    reinstall = (
        "For the faster, compiled build, install a C compiler and Python's headers, then install"
        " Floodmark again with pip's --force-reinstall and --no-cache-dir."
    )
    rebuild = "For the faster, compiled build, run `make compile` in a checkout, or install again."
    try:
        if changed := changed_source(BUILD_DIRECTORY):
            return f"{changed} has changed since it was compiled. {rebuild}"
        import_module(f"{LIBRARY}__mypyc")
    except FileNotFoundError:
        return f"it was installed without being compiled. {reinstall}"
    except (ImportError, OSError) as error:
        return f"its compiled build does not load ({error}). {rebuild}"
    return None


def changed_source(build_directory: str) -> str | None:
    """The first file that is no longer as the build read it."""
    with open(os.path.join(build_directory, SOURCE_LIST), encoding="utf-8") as listed:
        for line in listed:
            recorded, _, path = line.rstrip("\n").partition(" ")
            if checksum(path) != recorded:
                return f"floodmark/{path}"
    return None


def checksum(path: str) -> str | None:
    """Of a file in the package. Times of change would not do: installers and git reset them."""
    try:
        with open(os.path.join(_PACKAGE, path), "rb", buffering=0) as source:
            return f"{zlib.crc32(source.read()):08x}"
    except FileNotFoundError:
        return None


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in COMPILED_MODULES or why_interpreted():
            return None
        file = os.path.join(BUILD_DIRECTORY, *name.split(".")) + EXTENSION_SUFFIXES[0]
        spec = ModuleSpec(name, ExtensionFileLoader(name, file), origin=file)
        spec.has_location = True
        return spec
