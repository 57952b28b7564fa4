"""Runs seeds and reports what they exercised, or replays one and prints its trace."""

import argparse
import collections
import functools
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence

from floodmark.compiled import SWITCH, build_name
from tests.simulation import builds
from tests.simulation.bugs import known_bugs
from tests.simulation.events import EVENTS
from tests.simulation.scenario import has_queue


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulation",
        description="Run a cluster under faults, on virtual time.",
    )
    add = parser.add_argument
    add("--seeds", type=int, default=1000, help="how many to run (default: 1000)")
    add("--first", type=int, default=0, help="the first seed (default: 0)")
    add("--queues", action="store_true", help="run only seeds that have a queue")
    add("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    add("--replay", type=int, metavar="SEED", help="run this seed alone, and print its trace")
    add("--bug", metavar="NAME", help="plant this one of bugs/, which runs the source interpreted")
    add("--compare-builds", action="store_true", help="run each seed on both, and compare traces")
    options = parser.parse_args()
    if options.seeds < 1 or options.jobs < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if options.compare_builds and options.replay is not None:
        parser.error("to compare one seed, use --first SEED --seeds 1")
    if options.bug and build_name() == "compiled":
        os.execve(sys.executable, sys.orig_argv, os.environ | {SWITCH: "1"})
    if options.bug and options.bug not in known_bugs():
        parser.error(f"no bug is named {options.bug!r}; tests/simulation/bugs/ has the names")
    return options


def replay(seed: int, bug: str | None) -> int:
    result = builds.run(seed, bug)
    print(*result.trace, sep="\n")
    print(f"Seed {seed} failed: {result.failure}" if result.failure else f"Seed {seed} passed.")
    return 1 if result.failure else 0


def compare_builds(seeds: Sequence[int], jobs: int, bug: str | None) -> int:
    alike = len(seeds)
    for difference in builds.differences(seeds, jobs, bug):
        alike -= 1
        print(difference, flush=True)
    print(f"{alike} of {len(seeds)} seeds passed with the same trace, compiled and interpreted.")
    return 0 if alike == len(seeds) else 1


def run_many(seeds: Sequence[int], jobs: int, bug: str | None) -> int:
    run = functools.partial(builds.run_quietly, bug=bug)
    counts: collections.Counter[str] = collections.Counter()
    failed = []
    started = time.monotonic()
    with multiprocessing.Pool(jobs) as pool:
        for done, result in enumerate(pool.imap_unordered(run, seeds), 1):
            counts += result.counts
            if result.failure:
                failed.append(result.seed)
                print(f"Seed {result.seed}: {result.failure.splitlines()[-1]}", flush=True)
            if done % 500 == 0:
                print(f"{done} seeds, {len(failed)} failed", file=sys.stderr, flush=True)
    for event in EVENTS:
        print(f"{counts[event]:>10,}  {event}")
    passed = len(seeds) - len(failed)
    elapsed_s = time.monotonic() - started
    print(f"{passed} of {len(seeds)} seeds passed, {build_name()}, in {elapsed_s:.0f} s.")
    if failed:
        planted = f" --bug {bug!r}" if bug else ""
        print(f'To see why: make simulate ARGS="--replay {min(failed)}{planted}"')
    if unseen := [event for event in EVENTS if not counts[event]]:
        print(f"These never happened, so run more seeds: {', '.join(unseen)}.")
    return 1 if failed or unseen else 0


if __name__ == "__main__":
    chosen = parse_options()
    if chosen.replay is not None:
        sys.exit(replay(chosen.replay, chosen.bug))
    action = compare_builds if chosen.compare_builds else run_many
    wanted = (
        seed for seed in itertools.count(chosen.first) if has_queue(seed) or not chosen.queues
    )
    sys.exit(action(list(itertools.islice(wanted, chosen.seeds)), chosen.jobs, chosen.bug))
