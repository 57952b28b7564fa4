"""Keeps the pauses of Python's cycle collector short, however many partitions a broker has.

A collection takes time for each object that it looks at, so those that live long are frozen, which
hides them from it. A frozen object is still freed when its last reference goes, but a frozen cycle
is not. So when memory has doubled, new partitions aside, all thaw for one long collection.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

#: Above what the requests in flight hold, so that they are freed before a collection sees them.
_YOUNG_OBJECTS_MAX = 20_000
#: A start makes many objects, and next to no garbage.
_YOUNG_OBJECTS_MAX_AT_START = 5_000_000
#: Once a full collection leaves so many, they are frozen.
_SURVIVORS_MAX = 30_000
#: Memory is counted in the interpreter's blocks, of about 80 bytes. The longest request fits in the
#: spare ones.
_BLOCKS_PER_PARTITION = 50
_SPARE_BLOCKS = 1_000_000
_OLDEST = 2


def put_off_collections() -> None:
    gc.set_threshold(_YOUNG_OBJECTS_MAX_AT_START)


class Collector:
    def __init__(self, count_partitions: Callable[[], int]) -> None:
        self._count_partitions = count_partitions
        self._loop = asyncio.get_running_loop()
        #: How many of each there were when last there was no garbage.
        self._blocks = self._partitions = 0
        self._is_thawed = False

    def start(self) -> None:
        """Call once the broker has started. What it has made by then lives on."""
        self._freeze_all_alive()
        # Each generation is collected right after the one below it, so that none grows large.
        gc.set_threshold(_YOUNG_OBJECTS_MAX, 0, 0)
        gc.callbacks.append(self._after_collection)

    def stop(self) -> None:
        if self._after_collection in gc.callbacks:
            gc.callbacks.remove(self._after_collection)

    def _after_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase != "stop" or details["generation"] != _OLDEST:
            return
        if self._is_thawed:
            self._freeze_all_alive()
        elif len(gc.get_objects()) > _SURVIVORS_MAX:
            self._is_thawed = self._has_doubled()
            gc.unfreeze() if self._is_thawed else gc.freeze()

    def _freeze_all_alive(self) -> None:
        gc.freeze()
        self._blocks = sys.getallocatedblocks()
        self._partitions, self._is_thawed = self._count_partitions(), False
        # Python puts off a full collection in proportion to what the last one left, which was all.
        self._loop.call_soon_threadsafe(gc.collect)

    def _has_doubled(self) -> bool:
        new_partitions = max(self._count_partitions() - self._partitions, 0)
        expected = self._blocks + _BLOCKS_PER_PARTITION * new_partitions
        return sys.getallocatedblocks() > 2 * expected + _SPARE_BLOCKS
