"""Finds the Worker that MODULE:WORKER names, and the application's line behind an error."""

import importlib
import os
import sys
import traceback
from typing import TYPE_CHECKING

import floodmark
from floodmark.cli.failures import BadInput

if TYPE_CHECKING:
    from floodmark.client import Worker


def load_worker(target: str) -> "Worker":
    from floodmark.client import Worker

    module, _, name = (part.strip() for part in target.partition(":"))
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(module.split(".")) or not name.isidentifier():
        raise BadInput(f"'{target}' is not MODULE:WORKER, such as billing.app:worker.")
    sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
        if callable(found):
            found = found()
    except Exception as error:
        problem = f"Cannot load {module}:{name}: {type(error).__name__}: {error}"
        remedy = "Check both names, and run this in the folder from which the module imports."
        raise BadInput(problem, *(place_of(error) or [remedy])) from None
    if not isinstance(found, Worker):
        raise BadInput(f"{module}:{name} gives a {type(found).__name__}, and not a Worker.")
    return found


def place_of(error: BaseException | None) -> list[str]:
    """The last line of the application's own code that the error passed, if there is one."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    package = os.path.dirname(floodmark.__file__) + os.sep
    skipped = (package, os.path.dirname(os.__file__), "<")
    own = [frame for frame in frames if not frame.filename.startswith(skipped)]
    return [f"Raised at {frame.filename}, line {frame.lineno}." for frame in own[-1:]]
