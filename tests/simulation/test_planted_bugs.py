"""Random runs can fail: each of these bugs, once planted, soon breaks an invariant."""

import pytest

from simulation.scenario import run_seed
from tests.simulation.bugs import planted

#: Far more than any needs, since every change to the broker deals the seeds anew.
SEEDS_MAX = 400


@pytest.mark.parametrize(
    "bug",
    [
        "skipped sync",
        "leader's own sync ignored",
        "fetch before sync",
        "high watermark moves below the minimum",
        "consumers read to the log end",
        "truncation to the high watermark",
        "reused epoch",
        "restarted leader carries on",
        "early ISR shrink",
        "late ISR expansion",
        "leader's commit not guarded",
        "eligible set never emptied",
        "wiped replica stays in the ISR",
        "duplicate acknowledged before commit",
        "no producer state on followers",
        "prepared transactions forgotten on load",
        "first write not verified",
        "repeated marker written",
        "old connection heard",
        "readers pass the last stable offset",
        "aborts listed only with their markers",
        "aborted offsets count",
        "no fresh copy after a purge",
        "compaction passes the last stable offset",
        "aborted records replace values",
        "marker goes before its records",
        "last batch compacted away",
    ],
)
def test_random_runs_catch(bug):
    with planted(bug):
        results = (run_seed(seed) for seed in range(SEEDS_MAX))
        caught = next((result for result in results if result.is_violation), None)
    assert caught, f"{SEEDS_MAX} seeds missed it"
    print(f"Seed {caught.seed} caught '{bug}': {caught.failure}")
    assert not run_seed(caught.seed).failure, "this seed fails without the bug too"
