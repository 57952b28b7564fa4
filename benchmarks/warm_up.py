"""Runs a load unmeasured until the JVMs in it are as quick as they will get.

A rate that has stopped rising does not prove that. On few cores it can stay level for many seconds
while the compiler works through its queue. So the compilers must have come to rest too.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_RISE_MIN = 1.03
_RESTING_CORES_MAX = 0.1
_LEVEL_ROUNDS = 2


@dataclass(frozen=True)
class WarmUp:
    seconds: float
    #: False if the time limit ended it.
    is_steady: bool
    #: Of each round.
    speeds: list[float]
    compiler_cores: list[float]


def has_stopped_rising(speeds: Sequence[float]) -> bool:
    """Whether the last rounds failed to beat the best before them."""
    earlier, last = speeds[:-_LEVEL_ROUNDS], speeds[-_LEVEL_ROUNDS:]
    return bool(earlier) and max(last) < max(earlier) * _RISE_MIN


def warm_up(run_round: Callable[[], float], jvm_pids: Sequence[int], seconds_max: float) -> WarmUp:
    """`run_round` returns a speed. Without a JVM, one round is enough.

    The limit counts from the end of the first round, which a new cluster can spend on starting up.
    """
    start, deadline = time.perf_counter(), math.inf
    speeds: list[float] = []
    cores: list[float] = []
    while True:
        round_start, compiling_s = time.perf_counter(), _compiling_s(jvm_pids)
        speeds.append(run_round())
        now = time.perf_counter()
        cores.append((_compiling_s(jvm_pids) - compiling_s) / (now - round_start))
        is_steady = not jvm_pids or (has_stopped_rising(speeds) and cores[-1] < _RESTING_CORES_MAX)
        deadline = min(deadline, now + seconds_max)
        if is_steady or now >= deadline:
            return WarmUp(now - start, is_steady, speeds, cores)


def _compiling_s(pids: Sequence[int]) -> float:
    """The CPU time of HotSpot's compiler threads. Only Linux tells their names."""
    total = 0.0
    for pid in pids:
        for thread in psutil.Process(pid).threads():
            with suppress(OSError):
                if "CompilerThre" in Path(f"/proc/{pid}/task/{thread.id}/comm").read_text():
                    total += thread.user_time + thread.system_time
    return total
