"""Runs seeds in processes of a chosen build, and compares the traces of the two builds."""

import contextlib
import functools
import itertools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.pool import Pool
from unittest import mock

from floodmark.compiled import SWITCH, build_name
from tests.simulation.bugs import planted
from tests.simulation.scenario import Result, run_seed

#: The traces of so many seeds are held at once.
_SEEDS_AT_ONCE = 200


def run(seed: int, bug: str | None = None) -> Result:
    with planted(bug) if bug else contextlib.nullcontext():
        return run_seed(seed)


def run_quietly(seed: int, bug: str | None = None) -> Result:
    """Without its trace. A process pool's workers cannot import this from `__main__`."""
    return replace(run(seed, bug), trace=[])


def differences(seeds: Sequence[int], jobs: int, bug: str | None = None) -> Iterator[str]:
    """A report for each seed that fails or differs. Only the interpreted build gets the bug."""
    with _pool("compiled", jobs) as compiled, _pool("interpreted", jobs) as interpreted:
        for start in range(0, len(seeds), _SEEDS_AT_ONCE):
            some = seeds[start : start + _SEEDS_AT_ONCE]
            waiting = compiled.map_async(run, some)
            from_source = interpreted.map(functools.partial(run, bug=bug), some)
            yield from filter(None, map(_difference, waiting.get(), from_source))


def _pool(build: str, jobs: int) -> Pool:
    with mock.patch.dict(os.environ, {SWITCH: "1" if build == "interpreted" else ""}):
        pool = multiprocessing.get_context("spawn").Pool(jobs)
    if pool.apply(build_name) != build:
        pool.terminate()
        raise SystemExit("There is no compiled build to compare. Run `make compile`.")
    return pool


def _difference(compiled: Result, interpreted: Result) -> str | None:
    lines = itertools.zip_longest(compiled.trace, interpreted.trace, fillvalue="(ends)")
    for number, (one, other) in enumerate(lines, 1):
        if one != other:
            return (
                f"Seed {compiled.seed} differs from line {number} of its trace.\n"
                f"  compiled:    {one}\n  interpreted: {other}"
            )
    if failure := compiled.failure or interpreted.failure:
        return f"Seed {compiled.seed}: {failure.splitlines()[-1]}"
    if compiled.counts != interpreted.counts:
        return f"Seed {compiled.seed} differs in its counts of events."
    return None
