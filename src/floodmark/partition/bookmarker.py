"""Lets a broker notice that the metadata store has been put back to an earlier state.

A bookmark is a counter that only its broker raises, after each change to the metadata: first in the
store, then in the data directory. So a store with a lower count was rolled back. The invariant: a
replica leads, follows a new leader, or is deleted only under metadata that a saved bookmark covers.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from floodmark.cluster.records import (
    Bookmark,
    ControllerLease,
    MetadataRecord,
    PartitionState,
    Registration,
)
from floodmark.cluster.view import ClusterView
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import paced, wait_for_event
from floodmark.storage.log.log import Log
from floodmark.storage.log_manager import LogManager

_REVIEWS_AT_ONCE = 128


@dataclass(eq=False, repr=False)
class Bookmarker:
    _clock: Clock
    _view: ClusterView
    _storage: LogManager
    _incarnation: int
    #: Called with the partitions that were kept waiting, when they may go on.
    _review: Callable[[Iterable[PartitionId]], None]

    def __post_init__(self) -> None:
        #: The saved bookmark covers the store up to this revision.
        self._revision = 0
        #: The revision of the last change that needs a bookmark.
        self._wanted_revision = self._view.image.revision
        self._next_count = 0
        self._waiting: dict[PartitionId, None] = {}
        #: While `_review` runs, the revision under which each of its partitions may be led.
        self._cleared: dict[PartitionId, int] = {}
        self._woken = asyncio.Event()
        #: Whether the disk has kept a bookmark waiting for `replica.lag.time.max.ms`.
        self.is_stuck = False
        self._view.listeners.append(self._note)

    async def start(self) -> None:
        saved = self._storage.bookmark
        # The last run may have committed one more than it saved. The clock carries an empty
        # directory past the counts of the one that it replaces, should the store have lost them.
        known = max(saved.first_count, saved.count + 1, self._stored().count, self._clock.wall_ms())
        await self._count_from(known + 1)
        await self._advance()

    async def run(self) -> None:
        while True:
            await wait_for_event(self._woken, None)
            await self._advance()

    async def catch_up(self) -> None:
        """Wait until all that the image now holds is covered."""
        wanted = self._wanted_revision
        await self._view.until(lambda: self._revision >= wanted)

    def covers(self, state: PartitionState) -> bool:
        return state.revision <= self._revision

    def holds_back(self, state: PartitionState) -> bool:
        """Whether this broker is to lead under a new state, and may not yet."""
        is_held = self._leads(state) and self._cleared.get(state.partition_id) != state.revision
        if is_held or not self.covers(state):
            self._waiting[state.partition_id] = None
            self._woken.set()
        return is_held

    def _leads(self, state: PartitionState) -> bool:
        return (state.leader, state.leader_incarnation) == (self._view.node_id, self._incarnation)

    def _stored(self) -> Bookmark:
        return self._view.image.bookmark(self._view.node_id)

    def _note(self, changed: Sequence[MetadataRecord]) -> None:
        if not all(isinstance(r, Bookmark | Registration | ControllerLease) for r in changed):
            self._wanted_revision = self._view.image.revision
            self._woken.set()

    async def _advance(self) -> None:
        revision, count = self._revision, self._storage.bookmark.count
        if revision < self._wanted_revision:
            committed = await self._commit()
            revision, count = committed.revision, committed.count
        in_sync = self._in_sync_up_to(revision)
        led = [state for state in in_sync.values() if self._leads(state)]
        with self._watching_disk():
            for log, state in in_sync.items():
                self._storage.note_in_sync(log, count, state.leader_epoch, state.revision)
            if revision != self._revision:
                await self._save(count)
            if led:
                await self._storage.flush()
        self._revision, self.is_stuck = revision, False
        self._cleared = {state.partition_id: state.revision for state in led}
        waiting, self._waiting = self._waiting, {}
        keys = list(waiting)
        async for start in paced(range(0, len(keys), _REVIEWS_AT_ONCE), self._clock):
            self._review(keys[start : start + _REVIEWS_AT_ONCE])
        self._cleared = {}
        self._view.recheck()

    async def _commit(self) -> Bookmark:
        while True:
            count = max(self._next_count, self._stored().count + 1)
            interruptions = self._view.interruptions if self._view.is_following else None
            # An unknown outcome is tried again under the same guard, so each count lands once.
            while (stored := self._stored()).count < count:
                await self._view.commit([stored.guard()], [replace(stored, count=count).put()])
            if stored.count == count and interruptions == self._view.interruptions:
                self._view.bookmark_count, self._next_count = count, count + 1
                return stored
            # The store may have been rolled back between two tries. The count is then in both
            # histories, and a restore would take all that it covers for the original's.
            with self._watching_disk():
                await self._count_from(stored.count + 1)

    async def _count_from(self, count: int) -> None:
        self._next_count = count
        saved = self._storage.bookmark
        await self._storage.save_bookmark(replace(saved, first_count=count, is_running=True))

    def _in_sync_up_to(self, revision: int) -> dict[Log, PartitionState]:
        """After a rollback, these logs are the ones to trust, and so each keeps a note of it."""
        logs, states = self._storage.logs, self._view.image.partitions
        found = ((logs.get(key), states.get(key)) for key in self._waiting)
        return {
            log: state
            for log, state in found
            if log and state and self._view.node_id in state.isr and state.revision <= revision
        }

    async def _save(self, count: int) -> None:
        image = self._view.image
        overrides = image.overrides(None), image.overrides(self._view.node_id)
        bookmark = replace(
            self._storage.bookmark,
            count=count,
            wall_ms=self._clock.wall_ms(),
            seen=tuple((node, image.bookmark(node).count) for node in image.members),
            overrides={record.key: dict(record.settings) for record in overrides},
            features=(image.features.put().value or b"").decode() if image.features else "",
        )
        await self._storage.save_bookmark(bookmark)

    @contextlib.contextmanager
    def _watching_disk(self) -> Iterator[None]:
        lag_max_s = self._view.settings.replica_lag_time_max_ms / 1000
        timer = asyncio.get_running_loop().call_later(lag_max_s, self._note_stuck)
        try:
            yield
        finally:
            timer.cancel()

    def _note_stuck(self) -> None:
        self.is_stuck = True
        self._review(list(self._waiting))
