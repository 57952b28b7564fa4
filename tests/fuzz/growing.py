"""Grows a target's corpus under atheris, on the interpreted build."""

import functools
import hashlib
import importlib
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import atheris

from tests.fuzz import INPUT_TIMEOUT_S, RSS_MAX_MB, TARGETS


def grow(name: str, corpus: Path, seconds: int) -> None:
    packages, length_max = TARGETS[name]
    logging.disable()
    _import_instrumented(packages)
    target = importlib.import_module(f"tests.fuzz.{name}")
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
        target.check(seed)  # Compiles what the run needs, so that no input is timed for that.
    flags = {
        "max_total_time": seconds,
        "max_len": length_max,
        # libFuzzer lengthens inputs slowly, which suits all but a target that runs slowly itself.
        "len_control": 0 if name == "recovery" else 100,
        "timeout": INPUT_TIMEOUT_S,
        "rss_limit_mb": RSS_MAX_MB,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], *(f"-{flag}={value}" for flag, value in flags.items()), str(corpus)]
    atheris.Setup(arguments, target.check)
    atheris.Fuzz()


def _import_instrumented(packages: list[str]) -> None:
    """atheris can only pick whole top-level packages, so the functions are patched one by one."""
    from floodmark.protocol import codec, compiler

    def compile_reader(*arguments: Any) -> Callable[..., Any]:
        reader: Callable[..., Any] = atheris.instrument_func(compiler.compile_reader(*arguments))
        return reader

    # The readers are compiled at run time, where no import hook sees them.
    codec._reader = functools.cache(compile_reader)
    for name in ("storage.log_manager", "protocol.records.validation", "protocol.framing"):
        importlib.import_module(f"floodmark.{name}")
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(packages)) and module is not compiler and ".messages" not in name:
            owners = [module, *(v for v in vars(module).values() if isinstance(v, type))]
            for member in (member for owner in owners for member in list(vars(owner).values())):
                if getattr(getattr(member, "__code__", None), "co_filename", "") == module.__file__:
                    atheris.instrument_func(member)


grow(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
