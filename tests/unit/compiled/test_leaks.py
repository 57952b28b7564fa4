"""Compiled code counts its own references. The same work, done again, must leave nothing behind."""

import gc
import sys
from random import Random

import pytest

from tests.fuzz import batches, data_codecs, requests
from tests.fuzz.mutations import mutated
from tests.simulation.scenario import run_seed

pytestmark = pytest.mark.compiled

#: Caches and the tables of dicts move a few blocks either way.
NOISE_BLOCKS = 50

#: The interpreter's cache of attributes keeps their names alive. Python 3.13 renamed the call.
clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def blocks_left_by(work):
    counts = []
    for _ in range(3):  # The first two rounds fill the caches.
        work()
        clear_caches()
        while gc.collect():
            pass
        counts.append(sys.getallocatedblocks())
    return counts[-1] - counts[-2]


@pytest.mark.parametrize("target", [requests, data_codecs, batches])
def test_parsers_leave_nothing_of_sound_or_bad_input(target):
    corpus, random = list(target.seeds()), Random(0)
    inputs = [mutated(corpus, random) for _ in range(1500)]
    assert blocks_left_by(lambda: [target.check(data) for data in inputs]) < NOISE_BLOCKS


def test_a_cluster_under_faults_leaves_nothing():
    assert blocks_left_by(lambda: [run_seed(seed) for seed in range(3)]) < NOISE_BLOCKS


def test_a_leak_would_show():
    kept = []
    assert blocks_left_by(lambda: kept.extend(object() for _ in range(100))) > NOISE_BLOCKS
