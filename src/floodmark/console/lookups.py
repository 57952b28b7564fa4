"""Offsets from all over the cluster: where logs start and end, and where groups stand.

What no broker could tell is left out of an answer, never guessed. Work is cut into small requests
and slices, so that neither this broker's loop nor another's is held for long.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from floodmark.admin.jobs import Firsts, Head, offsets_in
from floodmark.admin.lag import GroupOffsets, Logs, Queue
from floodmark.admin.offsets import (
    CONSUMER_ID,
    DEBUGGING_REPLICA_ID,
    EARLIEST,
    LATEST,
    Offsets,
    Partition,
    list_offsets_request,
    listed_offsets,
    request_for_each,
)
from floodmark.cluster.features import Feature
from floodmark.cluster.records import NO_LEADER, OFFSETS_TOPIC
from floodmark.cluster.view import ClusterView
from floodmark.console.broker_client import TIMEOUT_S, BrokerClient
from floodmark.coordinator.group.classic.group import ClassicGroupState
from floodmark.coordinator.group.classic.records import Subscription
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.groups import CONSUMER
from floodmark.coordinator.group.share.group import ShareGroup
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol import codec
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.identifiers import BY_OFFSET, BY_RETENTION_AGE, PartitionId
from floodmark.protocol.messages import consumer_group_describe, share_group_describe
from floodmark.protocol.messages import describe_share_group_offsets as share_offsets
from floodmark.protocol.messages.describe_groups import DescribedGroup, DescribeGroupsRequest
from floodmark.protocol.messages.list_groups import ListedGroup, ListGroupsRequest
from floodmark.protocol.messages.offset_fetch import OffsetFetchRequest, OffsetFetchRequestGroup
from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import paced

T = TypeVar("T")
#: Each group protocol has an API of its own that describes a group.
DescribedQueue = share_group_describe.DescribedGroup
Description = DescribedGroup | consumer_group_describe.DescribedGroup | DescribedQueue

_PARTITIONS_PER_REQUEST = 500
_GROUPS_PER_REQUEST = 25
#: Each is a read from a log.
_RECORDS_PER_REQUEST = 50
#: Members write their subscriptions themselves. This much names some thousands of topics.
_SUBSCRIPTION_BYTES_MAX = 64 << 10


class GroupListing(NamedTuple):
    groups: dict[str, ListedGroup]
    #: False if some groups may be missing, because their coordinator did not answer.
    is_complete: bool

    @property
    def idle(self) -> set[str]:
        """The consumer groups that have no members."""
        return {
            name
            for name, group in self.groups.items()
            if group.group_state == ClassicGroupState.EMPTY and group.group_type != ShareGroup.TYPE
        }


@dataclass
class Lookups:
    client: BrokerClient
    _view: ClusterView
    _clock: Clock
    _replicas: ReplicaManager
    _read_index: ReadIndex
    _groups: GroupCoordinator

    def leader(self, partition: Partition) -> int:
        image = self._view.image
        topic = image.topics.get(partition[0])
        state = topic and image.partitions.get(PartitionId(topic.topic_id, partition[1]))
        return state.leader if state and state.leader in image.brokers else NO_LEADER

    def coordinator(self, group_id: str) -> int:
        return self.leader((OFFSETS_TOPIC, self._groups.partition_for(group_id)))

    async def high_watermarks(self, partitions: Iterable[Partition]) -> Offsets:
        return await self.offsets_at(partitions, LATEST)

    async def start_offsets(self, partitions: Iterable[Partition]) -> Offsets:
        return await self.offsets_at(partitions, EARLIEST)

    async def first_younger(self, partitions: Iterable[Partition], time_ms: int) -> Offsets:
        """The first offsets whose age, as retention counts it, begins after that time."""
        return await self.offsets_at(partitions, time_ms, BY_RETENTION_AGE)

    async def logs(self, groups: Iterable[GroupOffsets], ends: Offsets | None = None) -> Logs:
        """Of the topics that these groups read. `ends` are high watermarks that are at hand."""
        topics = self._view.image.topics
        counts: dict[str, int] = {}
        async for group in paced(groups, self._clock):
            counts |= {t: len(topics[t].assignment) for t in group.topics if t in topics}
        partitions = [(name, index) for name, count in counts.items() for index in range(count)]
        starts = await self.start_offsets(partitions)
        return Logs(counts, starts, ends or await self.high_watermarks(partitions))

    async def offsets_at(
        self, partitions: Iterable[Partition], timestamp: int, replica_id: int = CONSUMER_ID
    ) -> Offsets:
        """As the leaders tell it. -1 where no record is as late as `timestamp`."""
        found: dict[Partition, int] = {}
        by_leader: defaultdict[int, list[Partition]] = defaultdict(list)
        async for partition in paced(list(partitions), self._clock):
            leader = self.leader(partition)
            if leader == self.client.node_id and timestamp in (EARLIEST, LATEST):
                # Sampled for every partition, so it is worth going round the protocol.
                if (offset := self._own_offset(partition, timestamp)) is not None:
                    found[partition] = offset
            elif leader != NO_LEADER:
                by_leader[leader].append(partition)
        asked = (self._list(n, ps, timestamp, replica_id) for n, ps in by_leader.items())
        for part in await asyncio.gather(*asked):
            found.update(part)
        return found

    async def first_records(self, heads: Iterable[Head]) -> Firsts:
        """Those that their leaders tell within about the time that one request may take."""
        # A request names a partition only once, so queues that share one are asked for in turns.
        turns: defaultdict[int, dict[tuple[int, bool], list[Head]]] = defaultdict(dict)
        named: Counter[Partition] = Counter()
        async for head in paced(heads, self._clock):
            named[head.partition] += 1
            turn = named[head.partition], head.is_read_committed
            turns[self.leader(head.partition)].setdefault(turn, []).append(head)
        deadline = self._clock.monotonic() + TIMEOUT_S
        asked = (self._firsts(node, own.values(), deadline) for node, own in turns.items())
        return {head: got for part in await asyncio.gather(*asked) for head, got in part.items()}

    async def end_offsets(self, node_id: int, partitions: Sequence[Partition]) -> Offsets:
        """Where one broker's own replicas end, whether they lead or follow."""
        return await self._list(node_id, partitions, LATEST, DEBUGGING_REPLICA_ID)

    async def list_groups(self) -> GroupListing:
        image = self._view.image
        topic = image.topics.get(OFFSETS_TOPIC)
        nodes = sorted({state.leader for state in image.states(topic)}) if topic else []
        answers = await asyncio.gather(*(self.client.ask(n, ListGroupsRequest(), 5) for n in nodes))
        groups = {group.group_id: group for a in answers if a for group in a.groups}
        return GroupListing(groups, all(answer and not answer.error_code for answer in answers))

    async def describe_groups(self, node_id: int, names: Sequence[str]) -> dict[str, Description]:
        """Those that their coordinator answered for, if only with an error."""
        classic = await self.client.ask(node_id, DescribeGroupsRequest(names), 6)
        found: dict[str, Description] = {g.group_id: g for g in classic.groups} if classic else {}
        absent = ErrorCode.GROUP_ID_NOT_FOUND
        for feature, request_for in (
            (Feature.GROUP_VERSION, consumer_group_describe.ConsumerGroupDescribeRequest),
            (Feature.SHARE_VERSION, share_group_describe.ShareGroupDescribeRequest),
        ):
            # Only a classic group can have an empty name.
            others = [name for name, group in found.items() if name and group.error_code == absent]
            # Below that level there are none, and the coordinator may not know the request.
            if others and self._view.image.feature_level(feature):
                response = await self.client.ask(node_id, request_for(others), 1)
                for name in others:
                    del found[name]
                found |= {group.group_id: group for group in response.groups} if response else {}
        return found

    async def own_group_offsets(self) -> tuple[dict[str, GroupOffsets], int]:
        """Those of the groups that this broker coordinates, and how many queues are missing."""
        found: dict[str, GroupOffsets] = {}
        queues = []
        runners = list(self._groups.runners.values())
        own = ((runner, group_id) for runner in runners for group_id in list(runner.shard.keys()))
        async for runner, group_id in paced(own, self._clock):
            is_sure = not runner.refusal and runner.partition not in self._read_index.doubted
            group = runner.shard.groups.by_id.get(group_id) if is_sure else None
            if isinstance(group, ShareGroup):
                queues.append(group_id)
            elif group:
                offsets = runner.shard.offsets.committed(group_id)
                committed = {key: v.offset for key, v in offsets.items() if v.offset >= 0}
                found[group_id] = GroupOffsets(committed, group.subscribed_topics() or ())
        told = await self._fetch(self.client.node_id, queues, ())
        return found | told, len(queues) - len(told)

    async def all_group_offsets(self) -> tuple[dict[str, GroupOffsets], bool]:
        """Those of every group that could be asked about, and whether that is all of them."""
        (found, _), listing = await self.own_group_offsets(), await self.list_groups()
        found |= await self.group_offsets(listing.groups.keys() - found.keys(), listing.idle)
        return found, listing.is_complete and found.keys() >= listing.groups.keys()

    async def group_offsets(
        self, group_ids: Iterable[str], idle: Collection[str] = ()
    ) -> dict[str, GroupOffsets]:
        """The `idle` groups are known to have no members, which saves asking what they read."""
        by_coordinator: defaultdict[int, list[str]] = defaultdict(list)
        async for group_id in paced(group_ids, self._clock):
            by_coordinator[self.coordinator(group_id)].append(group_id)
        asked = (self._fetch(node, ids, idle) for node, ids in by_coordinator.items())
        return {name: got for part in await asyncio.gather(*asked) for name, got in part.items()}

    def _own_offset(self, partition: Partition, timestamp: int) -> int | None:
        topic = self._view.image.topics[partition[0]]
        replica = self._replicas.local.get(PartitionId(topic.topic_id, partition[1]))
        if replica is None or not replica.is_leader or replica in self._read_index.doubted:
            return None
        return replica.high_watermark if timestamp == LATEST else replica.log.log_start_offset

    async def _list(
        self, node_id: int, partitions: Sequence[Partition], timestamp: int, replica_id: int
    ) -> Offsets:
        found: dict[Partition, int] = {}
        for chunk in _chunks(partitions, _PARTITIONS_PER_REQUEST):
            request = list_offsets_request(chunk, timestamp, replica_id)
            if (response := await self.client.ask(node_id, request, 5)) is None:
                break
            found |= listed_offsets(response)
            await asyncio.sleep(0)
        return found

    async def _firsts(self, node_id: int, turns: Iterable[list[Head]], deadline: float) -> Firsts:
        found: dict[Head, int | None] = {}
        for chunk in (each for turn in turns for each in _chunks(turn, _RECORDS_PER_REQUEST)):
            heads = {head.partition: head for head in chunk}
            request = request_for_each({at: head.offset for at, head in heads.items()}, BY_OFFSET)
            request.isolation_level = int(chunk[0].is_read_committed)
            is_in_time = self._clock.monotonic() < deadline
            if not (response := is_in_time and await self.client.ask(node_id, request, 5)):
                break
            for topic in response.topics:
                for each in topic.partitions:
                    if not each.error_code:
                        head = heads[topic.name, each.partition_index]
                        found[head] = each.timestamp if each.offset >= 0 else None
        return found

    async def _fetch(
        self, node_id: int, group_ids: Sequence[str], idle: Collection[str]
    ) -> dict[str, GroupOffsets]:
        found: dict[str, GroupOffsets] = {}
        for chunk in _chunks(group_ids, _GROUPS_PER_REQUEST):
            subscribed: dict[str, Collection[str]] = {name: () for name in chunk if name in idle}
            queues: dict[str, DescribedQueue] = {}
            if active := [name for name in chunk if name not in idle]:
                for name, each in (await self.describe_groups(node_id, active)).items():
                    if isinstance(each, DescribedQueue) and not each.error_code:
                        queues[name] = each
                    elif each.error_code in (ErrorCode.NONE, ErrorCode.GROUP_ID_NOT_FOUND):
                        subscribed[name] = await self._subscribed(each)
            if queues:
                found |= await self._fetch_queues(node_id, queues)
            asked = [OffsetFetchRequestGroup(n, topics=None) for n in chunk if n not in queues]
            if not asked:
                continue
            response = await self.client.ask(node_id, OffsetFetchRequest(groups=asked), 8)
            if response is None:
                break
            for group in response.groups:
                if not group.error_code and group.group_id in subscribed:
                    committed = {
                        (topic.name, each.partition_index): each.committed_offset
                        for topic in group.topics
                        for each in topic.partitions
                        if each.committed_offset >= 0
                    }
                    found[group.group_id] = GroupOffsets(committed, subscribed[group.group_id])
        return found

    async def _fetch_queues(
        self, node_id: int, queues: Mapping[str, DescribedQueue]
    ) -> dict[str, GroupOffsets]:
        asked = [share_offsets.DescribeShareGroupOffsetsRequestGroup(n, None) for n in queues]
        request = share_offsets.DescribeShareGroupOffsetsRequest(asked)
        response = await self.client.ask(node_id, request, 1)
        found = {}
        async for answer in paced(response.groups if response else (), self._clock):
            if not answer.error_code:
                name, described = answer.group_id, queues[answer.group_id]
                settings = self._view.group_settings(name)
                queue = Queue(
                    {},
                    len(described.members),
                    skips_backlog=settings.share_auto_offset_reset == "latest",
                    is_read_committed=settings.share_isolation_level == "read_committed",
                )
                found[name] = offsets_in(answer, await self._subscribed(described), queue)
        return found

    async def _subscribed(self, group: Description) -> set[str]:
        topics: set[str] = set()
        if isinstance(group, DescribedQueue):
            async for sharer in paced(group.members, self._clock):
                topics.update(sharer.subscribed_topic_names)
        elif not isinstance(group, DescribedGroup):
            async for each in paced(group.members, self._clock):
                topics.update(each.subscribed_topic_names)
                if target := each.target_assignment:  # What a pattern matches shows only here.
                    topics.update(topic.topic_name for topic in target.topic_partitions)
        elif group.protocol_type == CONSUMER:
            async for member in paced(group.members, self._clock):
                with contextlib.suppress(codec.MalformedMessage):
                    metadata = member.member_metadata[:_SUBSCRIPTION_BYTES_MAX]
                    topics.update(codec.decode(Subscription, 0, metadata).topics)
        return topics & self._view.image.topics.keys()


def _chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
