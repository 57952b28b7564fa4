"""Random runs can fail: each of these bugs, once planted, soon breaks an invariant."""

import pytest

from simulation.scenario import run_seed
from tests.simulation.bugs import planted

#: Far more than any needs, since every change to the broker deals the seeds anew.
SEEDS_MAX = 400

#: Where the search for each bug starts, which only saves time. `pytest -rP` prints today's seeds.
FIRST_SEEDS = {
    "skipped sync": 0,
    "leader's own sync ignored": 0,
    "fetch before sync": 0,
    "high watermark moves below the minimum": 5,
    "consumers read to the log end": 0,
    "truncation to the high watermark": 2,
    "reused epoch": 12,
    "restarted leader carries on": 14,
    "early ISR shrink": 5,
    "late ISR expansion": 3,
    "leader's commit not guarded": 2,
    "eligible set never emptied": 4,
    "wiped replica stays in the ISR": 2,
    "duplicate acknowledged before commit": 3,
    "no producer state on followers": 0,
    "prepared transactions forgotten on load": 0,
    "first write not verified": 11,
    "repeated marker written": 8,
    "old connection heard": 8,
    "readers pass the last stable offset": 1,
    "aborts listed only with their markers": 3,
    "aborted offsets count": 3,
    "no fresh copy after a purge": 34,
    "compaction passes the last stable offset": 3,
    "aborted records replace values": 3,
    "marker goes before its records": 8,
    "last batch compacted away": 3,
}


@pytest.mark.parametrize("bug", FIRST_SEEDS)
def test_random_runs_catch(bug):
    first = FIRST_SEEDS[bug]
    with planted(bug):
        results = (run_seed(seed) for seed in range(first, first + SEEDS_MAX))
        caught = next((result for result in results if result.is_violation), None)
    assert caught, f"{SEEDS_MAX} seeds missed it"
    print(f"Seed {caught.seed} caught '{bug}': {caught.failure}")
    assert not run_seed(caught.seed).failure, "this seed fails without the bug too"
