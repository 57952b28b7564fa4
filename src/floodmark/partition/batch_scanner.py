"""Decompresses and walks large batches on other cores, while the event loop serves on."""

import asyncio
from functools import partial

from floodmark.protocol.records.validation import RecordScan, scan_records
from floodmark.runtime.environment import Environment

#: Each may hold a decompressed batch of the largest size.
THREADS = 2


class BatchScanner:
    def __init__(self, environment: Environment) -> None:
        self._workers = environment.workers("scan", THREADS)
        #: The others wait here, so that the batch of a connection that closes is dropped.
        self._places = asyncio.Semaphore(THREADS)

    async def scan(self, batch: bytearray) -> RecordScan:
        await self._places.acquire()
        scanned = self._workers.run(partial(scan_records, batch))
        scanned.add_done_callback(lambda _: self._places.release())
        return await asyncio.shield(scanned)

    async def close(self) -> None:
        await self._workers.close()
