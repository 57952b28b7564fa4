"""What the controller should change, as a pure function of the image."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from floodmark.cluster.controller.election import explained, next_state
from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import PartitionState, Topic
from floodmark.cluster.stores.interface import Change, Guard
from floodmark.cluster.transitions import Transition
from floodmark.config import TopicSettings
from floodmark.protocol.identifiers import PartitionId

#: The partition, its topic, and its leader's registration.
STEP_GUARDS_MAX = 3


class Step(NamedTuple):
    """One change, and the records on which the decision rests."""

    guards: tuple[Guard, ...]
    change: Change
    transition: Transition | None = None


def plan_partitions(
    image: MetadataImage,
    partition_ids: Iterable[PartitionId],
    settings_of: Callable[[Topic], TopicSettings],
) -> Iterator[Step]:
    for partition_id in partition_ids:
        topic = image.topics_by_id.get(partition_id.topic_id)
        old = image.partitions.get(partition_id)
        if topic is None:
            if old is not None and old.topic_id in image.deletions:
                yield Step((old.guard(),), old.delete())
            continue
        old = old or PartitionState(*partition_id, topic.assignment[partition_id.partition], 1)
        new, kind = next_state(old, image.brokers, settings_of(topic))
        if new != old and new.leader_epoch >= 0:
            guards = [old.guard(), topic.guard()]
            if leader := image.brokers.get(new.leader):
                guards.append(leader.guard())
            yield Step(tuple(guards), new.put(), explained(old, new, kind, image.brokers))


def plan_deletions(image: MetadataImage) -> Iterator[Step]:
    """Drop each deletion record once nothing of its topic is left."""
    members = set(image.members)
    for deletion in image.deletions.values():
        if members.isdisjoint(deletion.nodes) and deletion.topic_id not in image.state_counts:
            yield Step((deletion.guard(),), deletion.delete())
