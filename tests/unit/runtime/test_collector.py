"""No collection looks at all that lives long, and frozen cycles are freed all the same."""

import subprocess
import sys

# In a process of its own, since the collector's state is the whole interpreter's.
SCRIPT = """
import asyncio, gc
from floodmark.runtime.collector import Collector

class Cycle:
    alive = 0
    def __init__(self):
        self.itself = self
        Cycle.alive += 1
    def __del__(self):
        Cycle.alive -= 1

def note(phase, details):
    if phase == "start":
        looked_at.append(len(gc.get_objects()))

async def main():
    partitions = []
    Collector(lambda: len(partitions) // 10).start()
    gc.callbacks.append(note)
    for _ in range(50):
        await asyncio.sleep(0)
        partitions += ([[] for _ in range(7)] for _ in range(1000))
    print(max(looked_at))
    gc.callbacks.remove(note)
    most = 0
    for _ in range(25):
        held = [Cycle() for _ in range(100_000)]
        await asyncio.sleep(0)
        most = max(most, Cycle.alive)
    print(most)

looked_at = []
asyncio.run(main())
"""


def test_collections_stay_small_and_garbage_stays_bounded():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    looked_at, most_cycles = map(int, result.stdout.split())
    assert looked_at < 120_000  # Of 400,000.
    assert most_cycles < 1_500_000  # Of 2,500,000.
