"""Keeps a group's target assignment in step with its members, the topics and the ACLs.

A plan works on the members as they were when it began, and is stored under the epoch of that time.
Whatever changes meanwhile raises the group's epoch or its topics' version, and brings another plan.
Targets may be written in several batches, and their epoch comes last.
"""

import contextlib
import hashlib
import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

from floodmark.coordinator.group.consumer.assignors import ASSIGNORS, Candidate, GroupSpec
from floodmark.coordinator.group.consumer.backlog import Backlog, Work
from floodmark.coordinator.group.consumer.records import MemberMetadataValue, TargetEpochValue
from floodmark.coordinator.group.consumer.stored import StoredGroup, Target
from floodmark.coordinator.group.consumer.subscriptions import Subscription, TopicFinder
from floodmark.coordinator.group.memory import HELD_BYTES, TARGET_BYTES, MemberMemory, share_bytes
from floodmark.coordinator.runtime.records import CoordinatorRecord
from floodmark.coordinator.runtime.shard import ShardContext
from floodmark.protocol.errors import ErrorCode, KafkaError

logger = logging.getLogger(__name__)

#: The topics of a group's distinct subscriptions, added up. A plan has them all in memory.
SUBSCRIBED_TOPICS_MAX = 1_000_000
#: A member's assignment is one record, in which each topic and each partition takes some bytes.
SHARE_BYTES_MAX = 900_000
TOPIC_BYTES, PARTITION_BYTES = 22, 8
#: Writing and replaying about so many microseconds' worth of targets is one step.
_WRITE_US = 4000
_RETRY_MS = 5000


class Planning(NamedTuple):
    """What the planners of a broker's groups share."""

    topics: TopicFinder
    backlog: Backlog


@dataclass(eq=False, repr=False)
class Planner:
    _stored: StoredGroup
    _context: ShardContext
    _planning: Planning
    _memory: MemberMemory
    _work: Work[None] | None = None
    #: The version of the topics against which the members' subscriptions were last checked.
    _checked_version: int | None = None
    _failed_at_ms: int = 0

    def assignor(self, leaving: str | None = None, joining: str | None = None) -> str:
        """The one that most members ask for, if one vote were moved. A tie goes by the setting."""
        offered = self._context.view.settings.group_consumer_assignors.split(",")
        votes = self._stored.assignors
        return max(
            map(str.strip, offered), key=lambda a: votes[a] - (a == leaving) + (a == joining)
        )

    @property
    def is_current(self) -> bool:
        """Whether the target is known to cover the topics as they are now."""
        is_checked = self._checked_version == self._planning.topics.version
        return is_checked and not self._work and not self._stored.is_target_stale

    def recheck(self) -> None:
        """A member has changed in a way that may give it other rights."""
        self._checked_version = None

    def advance(self) -> None:
        """Begin a plan if one is due. That of a small group is stored before this returns."""
        if self._work or not self._stored.members or self._is_within(_RETRY_MS, self._failed_at_ms):
            return
        if self._stored.is_target_stale:
            is_due = not self._is_too_soon()
        else:
            is_due = self._checked_version != self._planning.topics.version
        if is_due:
            self._work = self._try_to_plan()
            self._planning.backlog.start(self._work)

    def cancel(self) -> None:
        # A plan whose own write has ended the shard cannot be closed, but can write no more.
        if self._work:
            with contextlib.suppress(ValueError):
                self._work.close()

    def _assign(self, assignor: str, spec: GroupSpec) -> Work[list[Target]]:
        return ASSIGNORS[assignor](spec)

    def _interval_ms(self) -> int:
        settings = self._context.view.group_settings(self._stored.group_id)
        return settings.consumer_assignment_interval_ms

    def _is_too_soon(self) -> bool:
        return self._is_within(self._interval_ms(), self._stored.target_epoch.timestamp)

    def _is_within(self, interval_ms: int, since_ms: int) -> bool:
        """A time in the future is from another clock, and must not make the group wait for it."""
        return 0 <= self._context.wall_ms() - since_ms < interval_ms

    def _try_to_plan(self) -> Work[None]:
        try:
            yield from self._plan()
        except KafkaError as error:
            logger.warning("Group %r gets no new assignment: %s", self._stored.group_id, error)
            self._checked_version, self._failed_at_ms = None, self._context.wall_ms()
        finally:
            self._work = None

    def _plan(self) -> Work[None]:
        stored, context = self._stored, self._context
        epoch, members = stored.group.epoch, stored.members.copy()
        assignor = self.assignor()
        self._checked_version = self._planning.topics.version
        spec, metadata_hash = yield from self._survey(members, stored.targets.copy())
        if epoch <= stored.target_epoch.epoch:
            if metadata_hash == stored.group.metadata_hash or stored.is_target_stale:
                return
            context.write([stored.next_epoch_record(context.wall_ms())])
            epoch = stored.group.epoch
            if self._is_too_soon():
                return
        targets = yield from self._assign(assignor, spec)
        growth = 0
        for member_id, target in zip(members, targets, strict=True):
            partitions = sum(map(len, target.values()))
            growth += _bytes_when_held(target) - _bytes_when_held(stored.targets.get(member_id, {}))
            if len(target) * TOPIC_BYTES + partitions * PARTITION_BYTES > SHARE_BYTES_MAX:
                reason = f"it needs more members, since one would get {partitions} partitions"
                raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)
            yield 1 + len(target) // 16
        self._memory.check_assignments(growth)
        if not (yield from self._write_targets(members, targets)):
            metadata_hash = 0  # So that the next look at the topics finds the target outdated.
        context.write(
            [
                stored.epoch_record(replace(stored.group, metadata_hash=metadata_hash)),
                stored.target_epoch_record(TargetEpochValue(epoch, context.wall_ms())),
            ]
        )
        message = "Group %r has a %s assignment for %d members in epoch %d"
        logger.info(message, stored.group_id, assignor, len(members), epoch)

    def _survey(
        self, members: dict[str, MemberMetadataValue], targets: dict[str, Target]
    ) -> Work[tuple[GroupSpec, int]]:
        """What an assignor needs to know, and a hash of what each member reads."""
        finder = self._planning.topics
        candidates, counts = [], {}
        subscriptions: list[list[bytes]] = []
        digests: dict[Subscription, int] = {}
        #: By digest, so that subscriptions which come to the same topics count once.
        numbers: dict[int, int] = {}
        metadata_hash, room = 0, SUBSCRIBED_TOPICS_MAX
        for member_id, member in members.items():
            subscription = finder.subscription(member)
            if (digest := digests.get(subscription)) is None:
                digest, topic_ids = 0, []
                client = member.principal, member.client_host
                for topic in (yield from finder.find(subscription, client)):
                    topic_ids.append(topic.topic_id)
                    counts[topic.topic_id] = len(topic.assignment)
                    digest += _hash(topic.topic_id + len(topic.assignment).to_bytes(4))
                    yield 2
                digests[subscription] = digest
                if digest not in numbers:
                    if (room := room - len(topic_ids)) < 0:
                        reason = f"its subscriptions add up to over {SUBSCRIBED_TOPICS_MAX} topics"
                        raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)
                    numbers[digest] = len(subscriptions)
                    subscriptions.append(topic_ids)
            if digest:
                metadata_hash += _hash(f"{member.instance_id or member_id} {digest}".encode())
            target = targets.get(member_id, {})
            candidates.append(Candidate(member_id, member.instance_id, numbers[digest], target))
            yield 5 + len(member.topic_names) // 32
        return GroupSpec(candidates, subscriptions, counts), metadata_hash % 2**63

    def _write_targets(
        self, members: dict[str, MemberMetadataValue], targets: list[Target]
    ) -> Work[bool]:
        """Say whether each member still subscribed as it did when the plan began.

        Nothing yields between the look at a member and the write of its target.
        """
        stored, is_as_planned = self._stored, True
        records: list[CoordinatorRecord] = []
        cost_us = 0
        for (member_id, planned_for), target in zip(members.items(), targets, strict=True):
            if planned_for.instance_id is not None:
                # A static member that has restarted takes its place with no new epoch.
                member_id = stored.static.get(planned_for.instance_id, member_id)
            member = stored.members.get(member_id)
            cost_us += 2 + len(target) // 4
            if member and target != stored.targets.get(member_id, {}):
                if not self._subscribe_alike(member, planned_for):
                    subscription = self._planning.topics.subscription(member)
                    target = self._planning.topics.narrow(target, subscription)
                    cost_us, is_as_planned = cost_us + _WRITE_US, False
                records.append(stored.target_record(member_id, target))
                cost_us += 40 + 5 * len(target) + sum(map(len, target.values())) // 8
            if cost_us >= _WRITE_US:
                self._context.write(records, atomic=False)
                yield cost_us
                records, cost_us = [], 0
        self._context.write(records, atomic=False)
        return is_as_planned

    def _subscribe_alike(self, first: MemberMetadataValue, second: MemberMetadataValue) -> bool:
        subscription = self._planning.topics.subscription
        return first is second or subscription(first) == subscription(second)


def _bytes_when_held(target: Target) -> int:
    return share_bytes(target, *TARGET_BYTES) + share_bytes(target, *HELD_BYTES)


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
