"""The disk's own write-and-sync rate, which bounds any broker that syncs."""

import fcntl
import os
import sys
import time
from pathlib import Path

from benchmarks.loads import MIB

BLOCK_BYTES = 8 * MIB


def write_and_sync_rate(directory: Path, seconds: float, bytes_max: int) -> float:
    """MB/s of appending to a new file, with a sync after each block."""
    block = os.urandom(BLOCK_BYTES)
    path = directory / "disk-probe"
    os.sync()
    with path.open("wb", buffering=0) as file:
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds and file.tell() < bytes_max:
            file.write(block)
            if sys.platform == "darwin":
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            else:
                os.fdatasync(file)
        written = file.tell()
    path.unlink()
    return written / 1e6 / elapsed
