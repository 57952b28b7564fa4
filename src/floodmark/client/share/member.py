"""A share consumer's place in its group: what it subscribes to, is assigned, and who leads that.

An assignment only says where to fetch. Locks belong to sessions, and outlive it.
"""

import asyncio
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from floodmark.client.backoff import OUTAGE_BACKOFF, REQUEST_BACKOFF
from floodmark.client.errors import ConfigError
from floodmark.client.share.brokers import PASSING, Brokers, cause_of
from floodmark.config.group import DEAD_LETTER_SUFFIX
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.identifiers import PartitionId, id_to_text, new_id
from floodmark.protocol.messages import alter_share_group_offsets
from floodmark.protocol.messages.describe_share_group_offsets import (
    DescribeShareGroupOffsetsRequest,
    DescribeShareGroupOffsetsRequestGroup,
)
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from floodmark.runtime.tasks import wait_for_event

_JOIN, _LEAVE = 0, -1
_METADATA_INTERVAL_S = 5
_METADATA_INTERVAL_MIN_S = 0.1
_UNASSIGNED = (
    "The group has given this member no partition. Apache Kafka on fewer than three brokers needs "
    "a lower share.coordinator.state.topic.replication.factor and .min.isr."
)


class Offsets(NamedTuple):
    """Each is negative if the broker does not know it."""

    #: The first that the group has not finished.
    start: int
    lag: int


class Member:
    def __init__(
        self, brokers: Brokers, topics: Sequence[str], rack: str | None, changed: Callable[[], None]
    ) -> None:
        self.id = id_to_text(new_id(secrets.token_bytes))
        self.has_joined = False
        #: The topic and the leader, or -1, of each assigned partition. Replaced, never changed.
        self.assigned: dict[PartitionId, tuple[str, int]] = {}
        self.metadata_is_stale = asyncio.Event()
        self._brokers = brokers
        self._names = [name for name in topics if not name.startswith("^")]
        self._patterns = [re.compile(name) for name in topics if name.startswith("^")]
        self._rack = rack
        self._changed = changed
        self._epoch = _JOIN
        self._subscription = self._names
        self._assignment: set[PartitionId] = set()
        self._known: dict[PartitionId, tuple[str, int]] = {}
        self._must_beat = asyncio.Event()

    async def follow_group(self) -> None:
        failures = waits = 0
        while True:
            try:
                wait_s, failures = await self._beat(), 0
                self._brokers.note_success("group")
            except PASSING as error:
                failures += 1
                wait_s = REQUEST_BACKOFF.after(failures)
                self._brokers.note_failure("group", f"Cannot reach the group: {cause_of(error)}.")
            if self._known and not self._assignment and not failures:
                # The first assignment is ready long before the next heartbeat is due.
                waits += 1
                wait_s = min(wait_s, REQUEST_BACKOFF.after(waits))
                self._brokers.note_failure("assignment", _UNASSIGNED)
            else:
                self._brokers.note_success("assignment")
            await wait_for_event(self._must_beat, wait_s)

    async def follow_leaders(self) -> None:
        waits = 0
        while True:
            try:
                is_whole = await self._read_metadata()
            except PASSING:  # The heartbeats fail too, and are reported.
                is_whole = False
            waits = 0 if is_whole else waits + 1
            await asyncio.sleep(_METADATA_INTERVAL_MIN_S)
            wait_s = OUTAGE_BACKOFF.after(waits) if waits else _METADATA_INTERVAL_S
            await wait_for_event(self.metadata_is_stale, wait_s)

    async def leave(self) -> None:
        if self.has_joined:
            request = ShareGroupHeartbeatRequest(self._brokers.group, self.id, _LEAVE, None, None)
            await self._brokers.ask_coordinator(request, 1)

    async def offsets(self, needed: Collection[tuple[str, int]]) -> dict[tuple[str, int], Offsets]:
        """Of each partition in which the group has begun. Only the `needed` ones' errors count."""
        asked = DescribeShareGroupOffsetsRequestGroup(self._brokers.group, None)
        request = DescribeShareGroupOffsetsRequest([asked])
        (group,) = (await self._brokers.ask_coordinator(request, 1)).groups
        self._brokers.check(group.error_code, group.error_message)
        found = {}
        for topic in group.topics:
            for each in topic.partitions:
                name = topic.topic_name, each.partition_index
                if not each.error_code:
                    found[name] = Offsets(each.start_offset, each.lag)
                elif name in needed:
                    self._brokers.check(each.error_code, each.error_message, topic.topic_name)
        return found

    async def place(self, offsets: Mapping[tuple[str, int], int]) -> None:
        """Sets start offsets. The broker refuses that while the group has members."""
        api, by_topic = alter_share_group_offsets, defaultdict(list)
        for (topic, partition), offset in offsets.items():
            by_topic[topic].append(api.AlterShareGroupOffsetsRequestPartition(partition, offset))
        topics = [api.AlterShareGroupOffsetsRequestTopic(*each) for each in by_topic.items()]
        request = api.AlterShareGroupOffsetsRequest(self._brokers.group, topics)
        response = await self._brokers.ask_coordinator(request, 0)
        self._brokers.check(response.error_code, response.error_message)
        for topic in response.responses:
            for each in topic.partitions:
                self._brokers.check(each.error_code, each.error_message, topic.topic_name)

    async def _beat(self) -> float:
        """Returns the seconds until the next heartbeat."""
        if self._epoch == _JOIN and not self._subscription:  # Brokers refuse to admit it.
            return _METADATA_INTERVAL_S
        group = self._brokers.group
        request = ShareGroupHeartbeatRequest(
            group, self.id, self._epoch, self._rack, self._subscription
        )
        response = await self._brokers.ask_coordinator(request, 1)
        code, message = response.error_code, response.error_message
        if code == ErrorCode.GROUP_ID_NOT_FOUND and self._epoch == _JOIN:
            raise ConfigError(f"{group!r} is another kind of group. Give the queue another name.")
        if code in (ErrorCode.INVALID_REQUEST, ErrorCode.INVALID_GROUP_ID):
            raise ConfigError(f"Cannot join {group!r}: {message or ErrorCode(code).name}")
        if code in (
            ErrorCode.UNKNOWN_MEMBER_ID,
            ErrorCode.FENCED_MEMBER_EPOCH,
            ErrorCode.GROUP_ID_NOT_FOUND,
        ):
            self._epoch = _JOIN
        self._brokers.check(code, message)
        self._epoch, self.has_joined = response.member_epoch, True
        if response.assignment is not None:
            self._assignment = {
                PartitionId(topic.topic_id, partition)
                for topic in response.assignment.topic_partitions
                for partition in topic.partitions
            }
            if not self._assignment <= self._known.keys():
                self.metadata_is_stale.set()
            self._publish()
        return float(response.heartbeat_interval_ms / 1000)

    async def _read_metadata(self) -> bool:
        """Whether every topic is there, and every assigned partition has a leader."""
        response = await self._brokers.metadata(None if self._patterns else self._names)
        known = {}
        for topic in response.topics:
            name = topic.name or ""
            if topic.error_code == ErrorCode.TOPIC_AUTHORIZATION_FAILED:
                self._brokers.check(topic.error_code, topic=name)
            if name in self._names or (not topic.is_internal and self._matches(name)):
                for each in topic.partitions:
                    known[PartitionId(topic.topic_id, each.partition_index)] = name, each.leader_id
        present = {name for name, _ in known.values()}
        if known.keys() != self._known.keys():
            self._must_beat.set()
        self._known, self._subscription = known, sorted({*self._names, *present})
        self._publish()
        is_led = all(known.get(each, ("", -1))[1] >= 0 for each in self._assignment)
        return is_led and present.issuperset(self._names)

    def _matches(self, topic: str) -> bool:
        """A queue that read its own dead letters would give them letters of their own, for ever."""
        is_letters = topic.endswith(DEAD_LETTER_SUFFIX)
        return not is_letters and any(pattern.search(topic) for pattern in self._patterns)

    def _publish(self) -> None:
        self.assigned = {each: self._known[each] for each in self._assignment & self._known.keys()}
        self._changed()
