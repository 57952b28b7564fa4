"""A group as ConsumerGroupDescribe shows it. ShareGroupDescribe shows a part of the same."""

from collections.abc import Generator
from dataclasses import replace

from floodmark.cluster.image import MetadataImage
from floodmark.coordinator.group.consumer.modern_group import ModernGroup
from floodmark.coordinator.group.consumer.reconciliation import Partitions
from floodmark.coordinator.group.consumer.stored import NOTHING_ASSIGNED
from floodmark.protocol.messages.consumer_group_describe import (
    Assignment,
    DescribedGroup,
    Member,
    TopicPartitions,
)

_CLASSIC_MEMBER, _CONSUMER_MEMBER = 0, 1


class Description:
    """The group at one moment, which is quick to take. Spelling it out may be long work."""

    def __init__(self, group: ModernGroup) -> None:
        stored = group.stored
        self._summary = DescribedGroup(
            group_id=group.group_id,
            group_state=group.state,
            group_epoch=stored.group.epoch,
            assignment_epoch=stored.target_epoch.epoch,
            assignor_name=group.planner.assignor(),
        )
        self._members = stored.members.copy()
        self._targets = stored.targets.copy()
        self._assignments = stored.assignments.copy()

    def spell_out(self, image: MetadataImage) -> Generator[None, None, DescribedGroup]:
        """It yields for each member and topic. What a member is giving up still counts as its."""
        members = []
        for member_id, member in self._members.items():
            current = self._assignments.get(member_id, NOTHING_ASSIGNED)
            described = Member(
                member_id=member_id,
                instance_id=member.instance_id,
                rack_id=member.rack_id,
                member_epoch=current.epoch,
                client_id=member.client_id,
                client_host=member.client_host,
                subscribed_topic_names=member.topic_names,
                subscribed_topic_regex=member.pattern,
                assignment=(yield from _named(image, current.assigned, current.revoking)),
                target_assignment=(yield from _named(image, self._targets.get(member_id, {}))),
                member_type=_CLASSIC_MEMBER if member.classic else _CONSUMER_MEMBER,
            )
            members.append(described)
            yield
        return replace(self._summary, members=members)


def _named(image: MetadataImage, *parts: Partitions) -> Generator[None, None, Assignment]:
    topics = []
    for topic_id in dict.fromkeys(topic_id for part in parts for topic_id in part):
        if topic := image.topics_by_id.get(topic_id):
            indexes = sorted(index for part in parts for index in part.get(topic_id, ()))
            topics.append(TopicPartitions(topic_id, topic.name, indexes))
        yield
    return Assignment(topics)
