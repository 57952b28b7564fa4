"""Random runs can fail: each of these bugs, once planted, soon breaks an invariant."""

import pytest

from tests.simulation.bugs import planted
from tests.simulation.scenario import has_queue, run_seed
from tests.simulation.test_seeds import SEEDS_MIN

pytestmark = pytest.mark.interpreted

#: Far more than any needs, since every change to the broker deals the seeds anew.
SEEDS_MAX = 400

#: Where the search for each bug starts, which only saves time. `pytest -rP` prints today's seeds.
FIRST_SEEDS = {
    "skipped sync": 0,
    "leader's own sync ignored": 0,
    "fetch before sync": 0,
    "journal syncs before it writes": 2,
    "new segment's name not synced": 0,
    "high watermark moves below the minimum": 9,
    "consumers read to the log end": 4,
    "reads need no proof": 34,
    "truncation to the high watermark": 12,
    "reused epoch": 2,
    "restarted leader carries on": 2,
    "early ISR shrink": 6,
    "late ISR expansion": 4,
    "leader's commit not guarded": 6,
    "eligible set never emptied": 25,
    "wiped replica stays in the ISR": 17,
    "duplicate acknowledged before commit": 0,
    "no producer state on followers": 0,
    "four batches remembered": 5,
    "first batch overtaken": 9,
    "sequence of an ended transaction taken for a retry": 15,
    "stray request heard": 34,
    "repeated marker written": 14,
    "old connection heard": 19,
    "last transaction's EndTxn heard": 36,
    "only a transaction's first partition added": 5,
    "readers pass the last stable offset": 4,
    "aborts listed only with their markers": 4,
    "aborted offsets count": 5,
    "no fresh copy after a purge": 97,
    "compaction passes the last stable offset": 5,
    "aborted records replace values": 1,
    "marker goes before its records": 7,
    "last batch compacted away": 5,
    "revocation not awaited": 37,
}
#: These are looked for only in the seeds that have a queue.
QUEUE_SEEDS = {
    "acknowledgement answered before commit": 3,
    "handed out before commit": 3,
    "done before the letter": 8,
    "counts forgotten at load": 3,
    "aborted records acquired": 3,
}

#: These also make brokers give wrong errors. The loss itself must show, in the seeds that CI runs.
LOSSES = ("first batch overtaken", "sequence of an ended transaction taken for a retry")


@pytest.mark.parametrize("bug", FIRST_SEEDS | QUEUE_SEEDS)
def test_random_runs_catch(bug):
    wanted, count = ("is not in the log", SEEDS_MIN) if bug in LOSSES else ("", SEEDS_MAX)
    seeds = (((FIRST_SEEDS | QUEUE_SEEDS)[bug] + step) % count for step in range(count))
    with planted(bug):
        results = (run_seed(seed) for seed in seeds if has_queue(seed) or bug in FIRST_SEEDS)
        caught = next((r for r in results if r.is_violation and wanted in r.failure), None)
    assert caught, f"{count} seeds missed it"
    print(f"Seed {caught.seed} caught '{bug}': {caught.failure}")
    if caught.seed >= SEEDS_MIN:  # `test_seeds.py` runs the others.
        assert not run_seed(caught.seed).failure, "this seed fails without the bug too"
