"""Random runs, and proof that a run repeats exactly."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import pytest

from simulation.scenario import EVENTS, run_seed

ROOT = Path(__file__).parents[2]

#: Beyond the minimum, only until the rarest event has come. Every change deals the seeds anew.
SEEDS_MIN, SEEDS_MAX = 120, 600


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


def replay(seed, hash_seed):
    command = [sys.executable, "-m", "simulation", "--replay", str(seed)]
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    return run.stdout.decode().splitlines()


@pytest.mark.parametrize("seed", range(1000, 1004))
def test_a_seed_gives_the_same_trace_under_any_hash_seed(seed):
    trace = replay(seed, "1")
    assert trace == replay(seed, "2")
    assert trace[:-1] == "\n".join(run_seed(seed).trace).splitlines()
    assert any("checksum" in line for line in trace)
