"""The last hour of traffic and lag in the whole cluster, sampled into memory of a bounded size.

The more partitions and offsets there are, the less often they are sampled, so the share of a core
that it takes has a bound too. An idle partition takes no room in a sample.
"""

import asyncio
import base64
import heapq
import itertools
import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from floodmark.admin.lag import GroupOffsets, Lag, Logs
from floodmark.admin.offsets import Partition
from floodmark.admin.queue_health import Standstill, standstill
from floodmark.cluster.lifecycle import BrokerLifecycle
from floodmark.cluster.records import Topic
from floodmark.cluster.view import ClusterView
from floodmark.config.topic import takes_dead_letters
from floodmark.console.lookups import Lookups
from floodmark.provenance.origins import REPLAY_GROUP_PREFIX, replay_group
from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import paced

logger = logging.getLogger(__name__)

SPAN_MS = 3_600_000
#: A point is a number in a sample, and takes up to about 100 bytes.
POINTS_MAX = 200_000
_INTERVAL_MIN_S = 5.0
_INTERVAL_PER_OFFSET_S = 0.003
_RETRY_S = 60.0
_BEHIND_KEPT = 200
#: The partitions of queues that are watched for a standstill.
WATCHED_MAX = 50_000

#: A group's lag in each of its topics, where it is known.
Lags = tuple[tuple[str, Lag | None], ...]
#: The high watermark of each of a topic's partitions, where it is known.
Ends = list[int | None]


class Sample(NamedTuple):
    time_ms: int
    #: Since the sample before, and 0 for the first.
    seconds: float
    #: By topic id, the records that were committed in that time: in all, and by partition.
    totals: dict[bytes, int]
    records: dict[bytes, dict[int, int]]
    #: A group whose coordinator did not answer is missing.
    lags: dict[str, Lags]
    points: int


class History:
    def __init__(
        self, lookups: Lookups, view: ClusterView, clock: Clock, lifecycle: BrokerLifecycle
    ) -> None:
        self.samples: deque[Sample] = deque()
        #: The pairs of group and topic that had lost most, or had most to read, in the last sample.
        self.behind: list[tuple[str, str]] = []
        #: For each queue, its partitions that had a job in the last sample.
        self.standstills: dict[str, dict[Partition, Standstill]] = {}
        #: For each topic that takes queues' dead letters, those that nobody had dealt with.
        self.unread_letters: dict[str, int | None] = {}
        #: Whether a coordinator did not answer for the last sample.
        self.misses_groups = False
        self._view = view
        self._clock = clock
        self._lifecycle = lifecycle
        self._lookups = lookups
        self._points = 0
        self._sampled_at: float | None = None
        self._ends: dict[bytes, Ends] = {}
        self._interruptions = deque([view.interruptions], maxlen=2)

    @property
    def is_stale(self) -> bool:
        """Whether the broker is unregistered, or lost its store since the sample before last."""
        has_lost_the_store = self._view.interruptions > self._interruptions[0]
        return has_lost_the_store or not self._lifecycle.is_registered

    async def run(self, is_serving: Callable[[], bool]) -> None:
        while is_serving():
            try:
                offsets = await self.sample()
            except Exception:
                logger.exception("The console could not take a sample")
                await asyncio.sleep(_RETRY_S)
            else:
                await asyncio.sleep(max(_INTERVAL_MIN_S, offsets * _INTERVAL_PER_OFFSET_S))

    async def sample(self) -> int:
        """Take a sample, and say how many offsets that took."""
        view, clock = self._view, self._clock
        self._interruptions.append(view.interruptions)
        groups, has_every_group = await self._lookups.all_group_offsets()
        topics = list(view.image.topics.values())
        ends = await self._lookups.high_watermarks(
            (topic.name, index) for topic in topics for index in range(len(topic.assignment))
        )
        now, time_ms = clock.monotonic(), clock.wall_ms()

        before, self._ends = self._ends, {}
        records: dict[bytes, dict[int, int]] = {}
        async for topic in paced(topics, self._clock):
            new = [ends.get((topic.name, index)) for index in range(len(topic.assignment))]
            old = before.get(topic.topic_id, [])
            if self._sampled_at is not None and new != old:
                new, grown = growth(old, new)
                if grown:
                    records[topic.topic_id] = grown
            self._ends[topic.topic_id] = new

        takers = [t for t in topics if takes_dead_letters(t.settings)]
        unread = GroupOffsets({}, [topic.name for topic in takers])
        logs = await self._lookups.logs([*groups.values(), unread], ends)
        lags = await self._lags(groups, logs)
        await self._watch_queues(groups, logs, now)
        await self._count_letters(takers, lags, logs)
        points = 1 + sum(len(grown) + 4 for grown in records.values())
        points += sum(1 + 2 * len(each) for each in lags.values())
        seconds = 0 if self._sampled_at is None else now - self._sampled_at
        totals = {topic_id: sum(grown.values()) for topic_id, grown in records.items()}
        self._sampled_at, self.misses_groups = now, not has_every_group
        self.keep(Sample(time_ms, seconds, totals, records, lags, points))
        return len(ends) + sum(len(group.committed) + 1 for group in groups.values())

    def keep(self, sample: Sample) -> None:
        samples = self.samples
        if samples and sample.time_ms < samples[-1].time_ms:  # The clock was set back.
            samples.clear()
            self._points = 0
        samples.append(sample)
        self._points += sample.points
        while len(samples) > 2 and (
            self._points > POINTS_MAX or samples[0].time_ms < sample.time_ms - SPAN_MS
        ):
            self._points -= samples.popleft().points

    def recent(self, span_s: float) -> list[Sample]:
        """The samples that cover the last stretch of about this length, newest first."""
        found = []
        for sample in reversed(self.samples):
            if span_s <= 0 or not sample.seconds:
                break
            found.append(sample)
            span_s -= sample.seconds
        return found

    async def _lags(self, groups: Mapping[str, GroupOffsets], logs: Logs) -> dict[str, Lags]:
        before = self.samples[-1].lags if self.samples else {}
        lags: dict[str, Lags] = {}
        behind: list[tuple[int, int, str, str]] = []
        async for group_id, offsets in paced(groups.items(), self._clock):
            new = tuple(logs.by_topic(offsets).items())
            lags[group_id] = before[group_id] if before.get(group_id) == new else new
            for topic, lag in new:
                waiting, deleted = lag or (1, 0)  # Its other partitions may be known.
                if waiting or deleted:
                    put = heapq.heappush if len(behind) < _BEHIND_KEPT else heapq.heappushpop
                    put(behind, (deleted, waiting, group_id, topic))
        self.behind = [(group_id, topic) for _, _, group_id, topic in behind]
        return lags

    async def _watch_queues(
        self, groups: Mapping[str, GroupOffsets], logs: Logs, now: float
    ) -> None:
        queues = {name: group for name, group in groups.items() if group.queue}
        found: dict[str, dict[Partition, Standstill]] = {name: {} for name in queues}
        pairs = ((n, at) for n, queue in queues.items() for at in logs.partitions(queue.topics))
        async for name, at in paced(itertools.islice(pairs, WATCHED_MAX), self._clock):
            before = self.standstills.get(name, {}).get(at)
            if still := standstill(before, queues[name], logs, at, now):
                found[name][at] = still
        self.standstills = found

    async def _count_letters(
        self, topics: list[Topic], lags: Mapping[str, Lags], logs: Logs
    ) -> None:
        """A replay keeps its place as a group's offsets too. One with a filter passes over letters
        that it does not send, so it has not dealt with them."""
        left: dict[str, Lag | None] = {}
        whole_replays = set()
        async for taker in paced(topics, self._clock):
            left[taker.name] = logs.unread(taker.name)
            librdkafkas_id = base64.b64encode(taker.topic_id).decode().rstrip("=")
            whole_replays.add(replay_group(taker.name, librdkafkas_id, {}))
        async for group_id, each in paced(lags.items() if left else (), self._clock):
            if group_id in whole_replays or not group_id.startswith(REPLAY_GROUP_PREFIX):
                for topic, lag in each:
                    if lag and (so_far := left.get(topic)):
                        left[topic] = min(lag, so_far)
        self.unread_letters = {topic: lag.waiting if lag else None for topic, lag in left.items()}


def growth(old: Ends, new: Ends) -> tuple[Ends, dict[int, int]]:
    """The ends as last known, and by how much each partition has grown.

    One that was not there before has grown from nothing. One whose leader is silent keeps its end,
    so its traffic is counted late rather than never.
    """
    pairs = list(zip(old + [0] * (len(new) - len(old)), new, strict=False))
    grown = {
        index: end - start
        for index, (start, end) in enumerate(pairs)
        if start is not None and end is not None and end > start
    }
    return [start if end is None else end for start, end in pairs], grown
