"""Proves that a leader still leads, so that it may answer a read from what it knows.

A leader that has been replaced may not have heard. It commits nothing, but its offsets are old,
and a client that trusts them skips or repeats messages. Either of two proofs will do. Both are
gathered after the read has arrived, and neither rests on a clock, so a pause fools neither.

- Every replica that could be elected has fetched in this leader's epoch, as with Raft's read
  index. Its first successor would be one of them, and would have stopped. This needs no store.
- The store still holds the partition's state as the leader has it. This needs no follower.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from floodmark.cluster.stores.interface import OPERATIONS_MAX, Applied
from floodmark.cluster.view import NO_CHANGE, ClusterView
from floodmark.partition.fetch.sessions import CachedPartition, FetchSession
from floodmark.partition.leadership import Leadership
from floodmark.partition.partition import Partition
from floodmark.runtime.tasks import TaskScope, wait_for_event

logger = logging.getLogger(__name__)

TIMEOUT_S = 3.0
#: Followers are nearly always quicker than this, which spares the store.
_STORE_DELAY_S = 0.05
_CHECK_INTERVAL_S = 0.5
_BEGUN_AT_ONCE = 256


@dataclass(slots=True, eq=False)
class _Read:
    partition: Partition
    leadership: Leadership
    reply: Callable[[bool], None]
    #: The followers that have fetched in this epoch since the read arrived.
    heard: list[int] = field(default_factory=list)
    listening: list[tuple[FetchSession, Callable[[], None]]] = field(default_factory=list)

    @property
    def is_proven(self) -> bool:
        return all(node in self.heard for node in self.leadership.possible_successors())


class ReadIndex:
    def __init__(self, view: ClusterView, tasks: TaskScope) -> None:
        #: While the store is out of reach, the partitions that could not show that they still lead.
        self.doubted: dict[Partition, None] = {}
        self._view = view
        #: Oldest first. A connection waits for one request's reads at a time, and for TIMEOUT_S.
        self._waiting: dict[_Read, asyncio.TimerHandle] = {}
        self._woken = asyncio.Event()
        tasks.spawn(self._keep_asking_store())

    def when_proven(self, partition: Partition, reply: Callable[[bool], None]) -> None:
        """Say, perhaps at once, whether no other broker can have led before this call."""
        if partition.leadership is None:
            reply(False)
            return
        read = _Read(partition, partition.leadership, reply)
        if read.is_proven:
            reply(True)
            return
        loop = asyncio.get_running_loop()
        self._waiting[read] = loop.call_later(TIMEOUT_S, self._settle, read, False)
        for cached in partition.followers:
            assert isinstance(cached, CachedPartition)
            hear = partial(self._hear, read, cached)
            cached.session.after_new_request(hear)
            read.listening.append((cached.session, hear))
        self._woken.set()

    async def unproven(self, partitions: Iterable[Partition]) -> dict[Partition, None]:
        """Those of `partitions` that may have been replaced."""
        asked = list(partitions)
        unproven: dict[Partition, None] = {}
        awaited, is_done = len(asked), asyncio.Event()

        def note(partition: Partition, is_proven: bool) -> None:
            nonlocal awaited
            if not is_proven:
                unproven[partition] = None
            if not (awaited := awaited - 1):
                is_done.set()

        for count, partition in enumerate(asked, 1):
            self.when_proven(partition, partial(note, partition))
            if not count % _BEGUN_AT_ONCE:
                await asyncio.sleep(0)
        if awaited:
            await is_done.wait()
        return unproven

    async def keep_checking(self, partitions: Iterable[Partition]) -> None:
        """Keep `doubted` current, for answers that need no proof but should not mislead for long.

        `partitions` is a live view. A broker that follows the store is told when it is replaced.
        """
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            doubted = {}
            if not self._view.is_following:
                doubted = await self.unproven(each for each in partitions if each.is_leader)
            if doubted and not self.doubted:
                logger.warning(
                    "Neither the metadata store nor their followers confirm that this broker still"
                    " leads %d partitions, such as %s. It sends their clients elsewhere",
                    len(doubted),
                    next(iter(doubted)),
                )
            self.doubted = doubted

    def _hear(self, read: _Read, cached: CachedPartition) -> None:
        # A follower that learns of a new epoch takes the partition out of its next request.
        if cached.is_wanted and cached.wanted.current_leader_epoch == read.leadership.epoch:
            assert cached.session.follower is not None
            read.heard.append(cached.session.follower.node_id)
            if read.is_proven:
                self._settle(read, True)

    async def _keep_asking_store(self) -> None:
        while True:
            if not self._waiting:
                await wait_for_event(self._woken, None)
            earlier = list(self._waiting)
            await asyncio.sleep(_STORE_DELAY_S)
            late = (read for read in earlier if read in self._waiting)
            while reads := list(itertools.islice(late, OPERATIONS_MAX)):
                await self._ask_store(reads)

    async def _ask_store(self, reads: list[_Read]) -> None:
        for read in reads:
            if read.partition.leadership is not read.leadership:
                self._settle(read, False)
        guards = {read.partition.state.guard(): None for read in reads if read in self._waiting}
        if guards and isinstance(await self._view.store.commit([*guards], [NO_CHANGE]), Applied):
            for read in reads:
                self._settle(read, True)

    def _settle(self, read: _Read, is_proven: bool) -> None:
        if timer := self._waiting.pop(read, None):
            timer.cancel()
            for session, hear in read.listening:
                session.listeners.pop(hear, None)
            read.reply(is_proven and read.partition.leadership is read.leadership)
