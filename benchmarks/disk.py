"""What the disk does by itself, which bounds any broker that syncs."""

import fcntl
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.loads import KIB, MIB, RATE, TIMED, Sample

_BLOCK_BYTES = 8 * MIB
_PAGE_BYTES = 4 * KIB
_SMALL_SYNCS = 300


def write_and_sync(directory: Path, seconds: float, bytes_max: int) -> Sample:
    """The rate of appending to a new file, with a sync after each block."""
    block = os.urandom(_BLOCK_BYTES)
    path = directory / "disk-probe"
    os.sync()
    with path.open("wb", buffering=0) as file:
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            if file.tell() > bytes_max:
                raise no_room(directory)
            file.write(block)
            _sync(file.fileno())
        written = file.tell()
    path.unlink()
    return {RATE: written / 1e6 / elapsed, TIMED: elapsed}


def small_sync_ms(directory: Path) -> float:
    """The median time to overwrite one page and sync it, which is the least that a sync costs."""
    page = os.urandom(_PAGE_BYTES)
    path = directory / "disk-probe"
    times = []
    with path.open("wb", buffering=0) as file:
        for _ in range(_SMALL_SYNCS):
            file.write(page)
        _sync(file.fileno())
        for number in range(_SMALL_SYNCS):
            start = time.perf_counter()
            os.pwrite(file.fileno(), page, number * _PAGE_BYTES)
            _sync(file.fileno())
            times.append(time.perf_counter() - start)
    path.unlink()
    return statistics.median(times) * 1000


def no_room(directory: Path) -> OSError:
    return OSError(f"a measurement would fill {directory}: lower --seconds, or use --directory")


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)
