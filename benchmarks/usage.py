"""What a stretch of work costs a system's processes together: time, CPU and resident memory."""

import threading
import time
from collections.abc import Sequence
from typing import Self

import psutil

from benchmarks.loads import BROKER_CORES, CLIENT_CORES, CPU, MEMORY, Sample


def cpu_so_far_s(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return float(times.user + times.system)


class Usage:
    """Measures the body of a `with` statement, or the sum of several."""

    def __init__(self, pids: Sequence[int], client_pids: Sequence[int] = ()) -> None:
        self.seconds = self._cpu_s = self._client_cpu_s = 0.0
        self._processes = [psutil.Process(pid) for pid in pids]
        self._client_pids = client_pids
        self._peak_resident_bytes = 0

    def __enter__(self) -> Self:
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._sample_memory, daemon=True)
        self._sampler.start()
        self._cpu_at_start_s = self._cpu_so_far_s()
        self._client_cpu_at_start_s = sum(map(cpu_so_far_s, self._client_pids))
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds += time.perf_counter() - self._start
        self._ended.set()
        self._sampler.join()
        self._cpu_s += self._cpu_so_far_s() - self._cpu_at_start_s
        self._client_cpu_s += (
            sum(map(cpu_so_far_s, self._client_pids)) - self._client_cpu_at_start_s
        )

    def costs(self, payload_bytes: int) -> Sample:
        costs = {CPU: self._cpu_s / (payload_bytes / 1e9), MEMORY: self._peak_resident_bytes / 1e6}
        if self._client_pids:
            costs[BROKER_CORES] = self._cpu_s / self.seconds
            costs[CLIENT_CORES] = self._client_cpu_s / self.seconds
        return costs

    def _cpu_so_far_s(self) -> float:
        return sum(cpu_so_far_s(process.pid) for process in self._processes)

    def _sample_memory(self) -> None:
        while True:
            resident_bytes = sum(process.memory_info().rss for process in self._processes)
            self._peak_resident_bytes = max(self._peak_resident_bytes, resident_bytes)
            if self._ended.wait(0.2):
                return
