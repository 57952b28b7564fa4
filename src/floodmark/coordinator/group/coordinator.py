"""A broker's group coordinator: its shards of `__consumer_offsets`, and what spans them.

Most requests go through `submit`. A join or a sync instead waits in its group, which sees to it
that the answer is committed, and a classic heartbeat tells nothing that needs to be.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from floodmark.cluster.records import OFFSETS_TOPIC, Deletion, MetadataRecord
from floodmark.config.topic import topic_name_problem
from floodmark.coordinator.group.classic.group import join_refusal
from floodmark.coordinator.group.classic.join import Join
from floodmark.coordinator.group.consumer.backlog import Backlog
from floodmark.coordinator.group.consumer.heartbeat import Heartbeat, heartbeat_refusal
from floodmark.coordinator.group.consumer.planner import Planning
from floodmark.coordinator.group.consumer.subscriptions import MayDescribe, TopicFinder
from floodmark.coordinator.group.shard import GROUP_TYPES, GroupCoordinatorShard
from floodmark.coordinator.group.share.heartbeat import ShareHeartbeat, share_refusal
from floodmark.coordinator.runtime.pattern_matcher import PatternMatcher
from floodmark.coordinator.runtime.runtime import CoordinatorRuntime, resolve
from floodmark.coordinator.runtime.shard import ShardContext
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.consumer_group_heartbeat import ConsumerGroupHeartbeatResponse
from floodmark.protocol.messages.heartbeat import HeartbeatRequest
from floodmark.protocol.messages.join_group import JoinGroupResponse
from floodmark.protocol.messages.list_groups import ListedGroup
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatResponse
from floodmark.protocol.messages.sync_group import SyncGroupRequest, SyncGroupResponse
from floodmark.runtime.tasks import paced

logger = logging.getLogger(__name__)

#: A search for groups to evict visits every group, so refused clients may not cause one each.
_SEARCH_INTERVAL_MS = 60_000
#: Well within a member's session, so that groups rebalance while the metadata store hangs.
_CATCH_UP_S = 1.0


@dataclass(eq=False)
class GroupCoordinator(CoordinatorRuntime[GroupCoordinatorShard]):
    topic_name = OFFSETS_TOPIC
    key_kind = "groups"

    _may_describe: MayDescribe
    _matcher: PatternMatcher

    def __post_init__(self) -> None:
        super().__post_init__()
        spawn, matching = self._tasks.spawn, self._matcher.matching
        self._planning = Planning(
            TopicFinder(self._view, self._clock.monotonic, self._may_describe, matching, spawn),
            Backlog(lambda: spawn(self._work_off_backlog())),
        )
        #: When each was last active, and its id. The longest idle comes last.
        self._evictable: list[tuple[int, str]] = []
        self._next_search_ms = 0
        self._deleted_topics: set[bytes] = set()
        self._is_deleting = False
        self._view.listeners.append(self._note_deleted_topics)

    async def join(self, join: Join) -> JoinGroupResponse:
        answer: asyncio.Future[JoinGroupResponse] = asyncio.get_running_loop().create_future()
        try:
            join.validate(self._view.settings)
            self.shard(join.request.group_id).join(join, partial(resolve, answer))
        except KafkaError as error:
            answer.set_result(join_refusal(error.code, join.request.member_id))
        response = await answer
        self._count_refusal(response.error_code)
        if response.members:
            await self._catch_up_on_subscriptions(join.request.group_id)
        return response

    async def sync(self, request: SyncGroupRequest) -> SyncGroupResponse:
        answer: asyncio.Future[SyncGroupResponse] = asyncio.get_running_loop().create_future()
        try:
            self.shard(request.group_id).sync(request, partial(resolve, answer))
        except KafkaError as error:
            if error.code == ErrorCode.COORDINATOR_LOAD_IN_PROGRESS:
                # The rebalance did not survive the move, and old clients take that code for fatal.
                return SyncGroupResponse(error_code=ErrorCode.REBALANCE_IN_PROGRESS)
            return SyncGroupResponse(error_code=error.code)
        return await answer

    def heartbeat(self, request: HeartbeatRequest) -> ErrorCode:
        try:
            code = self.shard(request.group_id).heartbeat(request)
        except KafkaError as error:
            code = error.code
        runner = self.runners.get(self.partition_for(request.group_id))
        if runner and runner.partition in self._read_index.doubted:
            return ErrorCode.COORDINATOR_NOT_AVAILABLE  # A successor may give its partitions away.
        # As in Kafka, since Java's consumer would take a load in progress for fatal.
        return ErrorCode.NONE if code == ErrorCode.COORDINATOR_LOAD_IN_PROGRESS else code

    def consumer_heartbeat(
        self, heartbeat: Heartbeat
    ) -> ConsumerGroupHeartbeatResponse | asyncio.Future[ConsumerGroupHeartbeatResponse]:
        def handle(shard: GroupCoordinatorShard) -> ConsumerGroupHeartbeatResponse:
            try:
                return shard.consumer.heartbeat(heartbeat)
            except KafkaError as error:
                self._count_refusal(error.code)
                return heartbeat_refusal(error.code, error.message)

        try:
            heartbeat.validate(self._view.settings)
        except KafkaError as error:
            return heartbeat_refusal(error.code, error.message)
        index = self.partition_for(heartbeat.request.group_id)
        return self.submit_to(index, handle, heartbeat_refusal, _is_routine)

    def share_heartbeat(
        self, heartbeat: ShareHeartbeat
    ) -> asyncio.Future[ShareGroupHeartbeatResponse]:
        """Handle a request that has passed `ShareHeartbeat.validate`."""

        def handle(shard: GroupCoordinatorShard) -> ShareGroupHeartbeatResponse:
            try:
                return shard.share.heartbeat(heartbeat)
            except KafkaError as error:
                self._count_refusal(error.code)
                return share_refusal(error.code, error.message)

        index = self.partition_for(heartbeat.request.group_id)
        return self.submit_to(index, handle, share_refusal, _is_routine)

    async def list_groups(self, states: Iterable[str], types: Iterable[str]) -> list[ListedGroup]:
        """An empty filter lets every group through."""
        wanted_states = {state.strip().lower() for state in states}
        wanted_types = set(map(str.lower, types)) or GROUP_TYPES

        def read(shard: GroupCoordinatorShard) -> list[ListedGroup]:
            return [
                ListedGroup(group.group_id, group.protocol_type, group.state, group.TYPE)
                for group in shard.groups.by_id.values()
                if group.TYPE in wanted_types
                and (not wanted_states or group.state.lower() in wanted_states)
            ]

        return await self.collect(read) if wanted_types & GROUP_TYPES else []

    async def _catch_up_on_subscriptions(self, group_id: str) -> None:
        """Before a group's leader assigns, know each partition that its members can have seen.

        librdkafka joins because of what any broker says of a topic, but assigns by what the
        coordinator says. If that lags, the missing partitions are left unread until the next
        rebalance, which may never come.
        """
        with contextlib.suppress(KafkaError):
            topics = self.shard(group_id).classic.group(group_id).subscribed_topics()
            valid = [name for name in topics or () if not topic_name_problem(name)]
            await self._view.catch_up_on(valid, _CATCH_UP_S)

    def _new_shard(self, context: ShardContext) -> GroupCoordinatorShard:
        random_bytes = self._environment.random.randbytes
        checks = self._check_room, self._check_memory
        return GroupCoordinatorShard(context, random_bytes, *checks, self._planning)

    def _check_memory(self, size: int, budgets: int) -> None:
        limit = self._view.settings.max_broker_group_member_bytes
        used = sum(shard.groups.memory.used for shard in self.loaded_shards())
        if used + size > limit * budgets:
            reason = (
                f"The members of this broker's groups take {used} bytes, and {size} more would"
                f" pass max.broker.group.member.bytes, which is {limit}."
            )
            if self._warnings.allows(self._clock.monotonic()):
                # JoinGroup's response has no field for a reason.
                logger.warning("Refusing to let a group grow. %s", reason)
            raise KafkaError(ErrorCode.GROUP_MAX_SIZE_REACHED, reason)

    async def _work_off_backlog(self) -> None:
        while self._planning.backlog.take_turn():
            await asyncio.sleep(0)

    def _count_refusal(self, code: int) -> None:
        if code == ErrorCode.GROUP_MAX_SIZE_REACHED:
            self._environment.meters.refusals["group_size"] += 1

    def _expiry_interval_ms(self) -> int:
        return self._view.settings.offsets_retention_check_interval_ms

    def _note_deleted_topics(self, changed: Sequence[MetadataRecord]) -> None:
        self._deleted_topics.update(r.topic_id for r in changed if isinstance(r, Deletion))
        if self._deleted_topics and not self._is_deleting:
            self._is_deleting = True
            self._tasks.spawn(self._delete_offsets_of_deleted_topics())

    async def _delete_offsets_of_deleted_topics(self) -> None:
        """A shard that misses or fails this hides those offsets, and expires them later."""
        while topic_ids := self._deleted_topics:
            self._deleted_topics = set()
            shards = self.loaded_shards()
            groups = (
                (shard, group_id)
                for shard in shards
                for group_id in (*shard.offsets.store.committed, *shard.share_states.by_group)
            )
            async for shard, group_id in paced(groups, self._clock):
                with contextlib.suppress(KafkaError):
                    shard.offsets.delete_in_topics(group_id, topic_ids)
                    shard.share_states.delete_in_topics(group_id, topic_ids.__contains__)
        self._is_deleting = False

    def _make_room(self) -> bool:
        """Evict the group that has been idle longest, but none sooner than Kafka would."""
        if not self._evictable and self._clock.elapsed_ms() >= self._next_search_ms:
            self._next_search_ms = self._clock.elapsed_ms() + _SEARCH_INTERVAL_MS
            self._evictable = [
                (since_ms, group_id)
                for shard in self.loaded_shards()
                for group_id in shard.groups.by_id
                if (since_ms := shard.evictable_since_ms(group_id)) is not None
            ]
            self._evictable.sort(reverse=True)
        while self._evictable:
            since_ms, group_id = self._evictable.pop()
            with contextlib.suppress(KafkaError):
                shard = self.shard(group_id)
                if shard.evictable_since_ms(group_id) == since_ms:
                    shard.delete_group(group_id)
                    logger.warning(
                        "Forgot group %r and its offsets, idle for %d days, to make room for a new"
                        " group within max.broker.groups",
                        group_id,
                        (self._clock.wall_ms() - since_ms) // (24 * 3_600_000),
                    )
                    return True
        return False


def _is_routine(response: ConsumerGroupHeartbeatResponse | ShareGroupHeartbeatResponse) -> bool:
    return response.assignment is None and not response.error_code
