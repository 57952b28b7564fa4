"""One share group's use of one partition, at its leader. Kafka's class has the same name.

A change is made to the window at once, and stored afterwards. The invariant: no consumer hears of
a change, and no dead letter is written for one, before it is committed. That goes for acquiring
too, so delivery counts outlast any crash, and a leader that has been replaced hands out nothing.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from floodmark.cluster.view import ClusterView
from floodmark.config.group import reset_duration_ms
from floodmark.coordinator.group.share.state import RecordState, ShareState, StateBatch
from floodmark.coordinator.runtime.runtime import resolve
from floodmark.coordinator.share.dead_letters import DeadLetterWriter
from floodmark.coordinator.share.persister import StateOperation
from floodmark.coordinator.share.state_writer import StateWriter, Storing
from floodmark.coordinator.share.window import Acknowledgement, AcknowledgeType, Run, Window
from floodmark.partition.append import Watcher
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.offsets import LATEST, NOT_FOUND, find_offset
from floodmark.partition.partition import Partition
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import new_id
from floodmark.runtime.backoff import backoff_s
from floodmark.runtime.environment import Environment
from floodmark.runtime.log_limiter import LogLimiter
from floodmark.runtime.meters import QueueEvent
from floodmark.storage.log.epochs import NO_EPOCH
from floodmark.storage.log.reader import LogReader

logger = logging.getLogger(__name__)

_EVENTS: dict[int, QueueEvent] = {
    AcknowledgeType.ACCEPT: "accepted",
    AcknowledgeType.RELEASE: "released",
    AcknowledgeType.REJECT: "rejected",
}
_LETTER_RETRY_MAX_S = 5.0


class Services(NamedTuple):
    """What all the share-partitions of a broker use."""

    environment: Environment
    view: ClusterView
    reader: LogReader
    read_index: ReadIndex
    letters: DeadLetterWriter
    storing: Storing
    warnings: LogLimiter
    on_closed: Callable[["SharePartition"], None]


class SharePartition:
    def __init__(self, services: Services, group_id: str, partition: Partition) -> None:
        self.group_id = group_id
        self.partition = partition
        #: Why it is closed, or NONE.
        self.refusal = ErrorCode.NONE
        self.was_loaded = False
        #: The sessions that fetch from it. The one that was served longest ago comes first.
        self.watchers: dict[Watcher, None] = {}
        self._services = services
        self._loop = services.storing.deadlines.loop
        self._now = services.environment.clock.monotonic
        self._counts = services.environment.meters.queue_records
        self._leadership = partition.check_leader()
        read = StateOperation(group_id, *partition.partition_id, self._leadership.epoch)
        writer_id = new_id(services.environment.random.randbytes)
        self.writer = StateWriter(services.storing, self, read, writer_id)
        #: None until it is loaded, and once it is closed.
        self._window: Window | None = None
        #: The unfinished records, as they were last committed.
        self._stored: Sequence[StateBatch] = ()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._loading = services.storing.tasks.spawn(self._load())
        self._archiving: asyncio.Task[None] | None = None
        partition.consumers[self] = None

    def __str__(self) -> str:
        return f"{self.partition} of share group {self.group_id!r}"

    @property
    def is_needed(self) -> bool:
        """A record that only waits counts too, since each load would begin its back-off anew."""
        return bool(self.watchers or self._stored) or not self.writer.is_committed

    def window(self) -> Window | None:
        """The window, under the present settings and without what the log no longer has."""
        if (window := self._window) is None:
            return None
        window.settings = self._services.view.group_settings(self.group_id)
        first, log_start_offset = window.start_offset, self.partition.log.log_start_offset
        if first < log_start_offset and (count := window.skip(first, log_start_offset)):
            self._counts["deleted"] += count
            self._warn(f"{count} offsets below {log_start_offset} were deleted, but not finished")
            self._note_change()
        return window

    def acknowledge(
        self, holder: Hashable, acknowledgements: Sequence[Acknowledgement]
    ) -> asyncio.Future[ErrorCode]:
        """Raises if they are refused. Otherwise the result is NONE once they are committed."""
        if (window := self.window()) is None:
            raise no_locks()
        is_renewal = any(each.type == AcknowledgeType.RENEW for each in acknowledgements)
        if is_renewal and not window.settings.share_renew_acknowledge_enable:
            reason = "The group has share.renew.acknowledge.enable=false."
            raise KafkaError(ErrorCode.INVALID_RECORD_STATE, reason)
        if window.unfinished and acknowledgements[-1].end > window.end_offset:
            reason = f"No offset from {window.end_offset} on has been delivered."
            raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
        accepted = window.acknowledge(holder, acknowledgements, self._now())
        if any(each.type != AcknowledgeType.RENEW for each in acknowledgements):
            self._note_change()
        outcome: asyncio.Future[ErrorCode] = self._loop.create_future()

        def finish(error: ErrorCode) -> None:
            if not error:
                for first, end, kind in acknowledgements:
                    if event := _EVENTS.get(kind):
                        self._counts[event] += end - first
            elif accepted and not self.refusal:
                window.undo_acceptance(accepted)
                self._note_change()
            resolve(outcome, error)

        self.writer.when_committed(finish)
        return outcome

    def hand_out(self, acquired: Sequence[Run]) -> None:
        """Start the locks of records whose acquisition is committed."""
        assert self._window is not None, f"{self} hands out records after it was closed"
        self._window.hand_out(acquired, self._now())
        self._wake_at(acquired[0].due)
        self._counts["redelivered"] += sum(run.size for run in acquired if run.delivery_count > 1)

    def take_back(self, acquired: Sequence[Run]) -> None:
        if self._window is not None:
            self._window.take_back(acquired, self._now())
            self._note_change()

    def release_all(self, holder: Hashable) -> None:
        if (window := self.window()) and (count := window.release_all(holder, self._now())):
            self._counts["released"] += count
            self._note_change()

    def look_again(self) -> None:
        """Nothing tells it that its group's settings or offsets have been changed."""
        if self.window():
            self.writer.check()
            self._wake_watchers()

    def notify(self, *, urgent: bool) -> None:
        """The partition has more records, or another role."""
        if self.partition.leadership is self._leadership:
            self._wake_watchers()
        else:
            self.close(ErrorCode.NOT_LEADER_OR_FOLLOWER)

    def close(self, refusal: ErrorCode) -> None:
        if self.refusal:
            return
        self.refusal, self._window = refusal, None
        # The partition may be going through its consumers at this moment.
        self._loop.call_soon(self.partition.consumers.pop, self)
        for pending in (self._timer, self._loading, self._archiving):
            if pending:
                pending.cancel()
        self._services.on_closed(self)
        self.writer.close(refusal)
        self._wake_watchers()

    def snapshot(self) -> ShareState:
        assert self._window is not None, f"{self} is stored while it is not open"
        log, end = self.partition.log, self._window.end_offset
        # An operator may have set an offset that the log has yet to reach.
        epoch = log.epochs.span_at(end - 1)[0] if end <= log.log_end_offset else NO_EPOCH
        return ShareState(end, epoch, self._window.to_batches())

    def note_stored(self, state: ShareState) -> None:
        self._stored = state.batches
        if self._archiving is None and self._awaiting_letters() and not self.refusal:
            self._archiving = self._services.storing.tasks.spawn(self._archive())

    # Loading

    async def _load(self) -> None:
        try:
            stored = await self.writer.load()
            # A leader that has been replaced would take its own short log for one that was cut.
            if await self._services.read_index.unproven([self.partition]):
                raise KafkaError(ErrorCode.NOT_LEADER_OR_FOLLOWER)
            state = self._within_log(stored) if stored else ShareState(await self._first_offset())
        except KafkaError as error:
            self.close(error.code)
            return
        settings = self._services.view.group_settings(self.group_id)
        self._window = Window(settings, state.end_offset, state.batches, self._now())
        self.was_loaded = True
        self._note_change()

    async def _first_offset(self) -> int:
        """Where a group begins that has never read the partition."""
        services, partition = self._services, self.partition
        settings = services.view.group_settings(self.group_id)
        if (strategy := settings.share_auto_offset_reset) == "earliest":
            return partition.log.log_start_offset
        end_is_known: asyncio.Future[ErrorCode] = self._loop.create_future()
        partition.when_committed(self._leadership.start_offset, lambda e: resolve(end_is_known, e))
        await end_is_known
        is_committed_only = settings.share_isolation_level == "read_committed"
        find = partial(find_offset, partition, services.reader, read_committed=is_committed_only)
        found = NOT_FOUND
        if strategy != "latest":
            since_ms = services.environment.clock.wall_ms() - reset_duration_ms(strategy)
            found = await find(max(since_ms, 0))
        if found == NOT_FOUND:
            found = await find(LATEST)
        return found.offset

    def _within_log(self, state: ShareState) -> ShareState:
        """After an unclean election or a restore, new records take offsets that were finished."""
        log = self.partition.log
        _, end = log.epochs.end_offset_for(state.end_epoch, log.log_end_offset)
        if state.end_epoch == NO_EPOCH or state.end_offset <= end:
            return state
        message = "%s: the log has lost offsets %d to %d. Those that take their place are delivered"
        logger.error(message, self, end, state.end_offset - 1)
        batches = [
            replace(batch, last_offset=min(batch.last_offset, end - 1))
            for batch in state.batches
            if batch.first_offset < end
        ]
        return ShareState(end, batches=batches)

    # Locks, back-offs and dead letters

    def _note_change(self) -> None:
        """For a change that may have freed records, or begun a back-off."""
        assert self._window is not None
        self.writer.note_change()
        self._wake_at(self._window.next_due(self._now()))
        self._wake_watchers()

    def _wake_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.notify(urgent=True)

    def _wake_at(self, due: float) -> None:
        if due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = due
            self._timer = self._loop.call_later(max(due - self._now(), 0.001), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if (window := self.window()) is None:
            return
        now = self._now()
        if count := window.expire_locks(now):
            self._counts["expired"] += count
            self.writer.note_change()
        self._wake_at(window.next_due(now))
        self._wake_watchers()

    def _awaiting_letters(self) -> list[StateBatch]:
        return [batch for batch in self._stored if batch.state == RecordState.ARCHIVING]

    async def _archive(self) -> None:
        failures = 0
        while batches := self._awaiting_letters():
            try:
                end = await self._services.letters.write(self.group_id, self.partition, batches)
            except KafkaError as error:
                self._warn(f"offset {batches[0].first_offset} waits for its dead letter: {error}")
                await asyncio.sleep(backoff_s(failures, longest_s=_LETTER_RETRY_MAX_S))
                failures += 1
                continue
            failures = 0
            assert self._window is not None
            for batch in batches:
                if (first := batch.first_offset) < end:
                    finished = self._window.finish_archiving(first, min(batch.last_offset + 1, end))
                    self._counts["dead_lettered"] += finished
            self._note_change()
            while await self.writer.committed() and not self.refusal:
                pass  # Until then, these still count as awaiting their letters.
        self._archiving = None

    def _warn(self, problem: str) -> None:
        if self._services.warnings.allows(self._now(), self):
            logger.warning("%s: %s", self, problem)


def no_locks() -> KafkaError:
    reason = "The member holds no lock in this partition. Locks do not outlast its leader."
    return KafkaError(ErrorCode.INVALID_RECORD_STATE, reason)
