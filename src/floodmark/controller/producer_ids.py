"""Hands out producer ids from blocks that were first reserved in the store."""

import asyncio
from dataclasses import replace

from floodmark.metadata.stores.interface import Applied
from floodmark.metadata.view import ClusterView
from floodmark.protocol.errors import ErrorCode, KafkaError

BLOCK_SIZE = 1000

_RESERVE_TIMEOUT_S = 5.0


class ProducerIdSource:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._block = range(0)
        self._reserving = asyncio.Lock()

    async def take(self) -> int:
        try:
            async with asyncio.timeout(_RESERVE_TIMEOUT_S), self._reserving:
                while not self._block:
                    await self._reserve()
                producer_id, self._block = self._block[0], self._block[1:]
        except TimeoutError:
            raise KafkaError(ErrorCode.COORDINATOR_LOAD_IN_PROGRESS) from None
        return producer_id

    async def _reserve(self) -> None:
        # A block whose commit has an unknown outcome is never used: it may be another broker's.
        old = self._view.image.producer_ids
        new = replace(old, next_id=old.next_id + BLOCK_SIZE)
        if isinstance(await self._view.commit([old.guard()], [new.put()]), Applied):
            self._block = range(old.next_id, new.next_id)
