"""Random runs, and proof that a run repeats exactly."""

import asyncio
import collections
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation import loop, scenario
from tests.simulation.disk import FakeFile
from tests.simulation.events import EVENTS
from tests.simulation.scenario import run_seed

ROOT = Path(__file__).resolve().parents[2]

#: Beyond the minimum, only until the rarest event has come. Every change deals the seeds anew.
SEEDS_MIN, SEEDS_MAX = 80, 600


@pytest.mark.timeout(400)
def test_invariants_hold_and_every_kind_of_event_occurs():
    counts = collections.Counter()
    for seed in range(SEEDS_MAX):
        result = run_seed(seed)
        assert not result.failure, f'make simulate ARGS="--replay {seed}"\n{result.failure}'
        counts += result.counts
        if seed + 1 >= SEEDS_MIN and all(counts[event] for event in EVENTS):
            break
    assert [event for event in EVENTS if not counts[event]] == []


def test_an_attempt_ends_with_its_result_its_error_or_its_process():
    async def fail():
        raise KeyError

    async def main():
        process = loop.Process()
        assert await process.attempt(asyncio.sleep(1, "read")) == "read"
        with pytest.raises(KeyError):
            await process.attempt(fail())
        asyncio.get_running_loop().call_later(0.5, process.kill)
        return await process.attempt(asyncio.sleep(1, "read"))

    assert loop.run(main()) is None


def test_a_run_that_hangs_fails(monkeypatch):
    monkeypatch.setattr(scenario, "_RUN_MAX_S", 5)
    monkeypatch.setattr(scenario._Run, "_story", lambda run: asyncio.Event().wait())
    assert "still waits after 5 s" in run_seed(0).failure


def test_a_run_that_does_not_converge_fails_but_has_broken_no_invariant(monkeypatch):
    monkeypatch.setattr(scenario, "CONVERGENCE_MAX_S", 1)
    monkeypatch.setattr(scenario._Run, "_is_at_rest", lambda run: False)
    result = run_seed(0)
    assert "no convergence" in result.failure and not result.is_violation


def replay(seed, hash_seed):
    command = [sys.executable, "-m", "tests.simulation", "--replay", str(seed)]
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    return run.stdout.decode().splitlines()


@pytest.mark.parametrize("seed", [1000, 1001, 1002, 23])
def test_a_seed_gives_the_same_trace_under_any_hash_seed(seed):
    trace = replay(seed, "1")
    assert trace == replay(seed, "2")
    assert trace[:-1] == "\n".join(run_seed(seed).trace).splitlines()
    assert any("checksum" in line for line in trace)


def compare_builds(*arguments):
    command = [sys.executable, "-m", "tests.simulation", "--compare-builds", "--jobs", "1"]
    return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.compiled
def test_a_seed_gives_the_same_trace_on_both_builds():
    compared = compare_builds("--first", "2000", "--seeds", "8")
    assert compared.returncode == 0, compared.stdout + compared.stderr
    assert compared.stdout.startswith("8 of 8 seeds passed with the same trace")


@pytest.mark.compiled
def test_builds_that_differ_are_told_apart():
    compared = compare_builds("--seeds", "1", "--bug", "skipped sync")
    assert compared.returncode == 1 and "Seed 0 differs from line" in compared.stdout


def test_a_trace_shows_a_write_that_nobody_reads(monkeypatch):
    """Here that is the first write of the run, made twice."""
    usual, write = run_seed(0).trace, FakeFile.write

    def write_twice(file, *arguments):
        monkeypatch.undo()
        write(file, *arguments)
        write(file, *arguments)

    monkeypatch.setattr(FakeFile, "write", write_twice)
    (changed,) = set(run_seed(0).trace) - set(usual)
    assert "its writes' checksum" in changed
