"""How far this broker's groups have read, so that retention deletes nothing that they still need.

A group with any offset in a topic, or a member subscribed to it, counts in all its partitions: it
needs the whole of one for which it has no offset. A share group's offset is that of its first
unfinished record. A shard is counted only if it has answered.
"""

import asyncio
import functools
from collections.abc import Mapping, Sequence

from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.group.shard import GroupCoordinatorShard
from floodmark.partition.maintenance.reports import AskedTopic, CountedShard, Position
from floodmark.protocol.schema import NO_UUID

_Key = tuple[bytes, int]


async def lowest_positions(
    groups: GroupCoordinator, topics: Sequence[AskedTopic]
) -> tuple[list[CountedShard], list[Position]]:
    read = functools.partial(_lowest_in, {topic.name: topic for topic in topics})
    answers: list[tuple[CountedShard, asyncio.Future[dict[_Key, Position] | None]]] = []
    for index in list(groups.runners) if topics else ():
        if runner := groups.runners.get(index):
            answer = groups.submit_to(index, read, lambda error: None)
            answers.append((CountedShard(index, runner.leader_epoch), answer))
        await asyncio.sleep(0)
    counted = []
    lowest: dict[_Key, Position] = {}
    for asked, answer in answers:
        if (found := await answer) is not None:
            counted.append(asked)
            for key, position in found.items():
                if key not in lowest or position.offset < lowest[key].offset:
                    lowest[key] = position
    return counted, list(lowest.values())


def _lowest_in(
    topics: Mapping[str, AskedTopic], shard: GroupCoordinatorShard
) -> dict[_Key, Position]:
    store = shard.offsets.store
    names = {topic.topic_id: name for name, topic in topics.items()}
    lowest: dict[_Key, Position] = {}
    # One that is needed whole is not looked at again, so the work is linear in the offsets.
    undecided = {name: dict.fromkeys(topic.partitions) for name, topic in topics.items()}
    for group_id in dict.fromkeys((*store.committed, *store.pending, *shard.groups.by_id)):
        wanted = {name for name, _ in store.pending.get(group_id, ())}
        if group := shard.groups.by_id.get(group_id):
            wanted.update(group.subscribed_topics() or ())
        read: dict[str, dict[int, int]] = {name: {} for name in sorted(wanted) if name in topics}
        for (name, partition), value in store.committed.get(group_id, {}).items():
            if name in topics and value.topic_id in (topics[name].topic_id, NO_UUID):
                read.setdefault(name, {})[partition] = value.offset
        for (topic_id, partition), state in shard.share_states.by_group.get(group_id, {}).items():
            if topic_id in names:
                read.setdefault(names[topic_id], {})[partition] = state.start_offset
        for name, offsets in read.items():
            for partition in list(undecided[name]):
                key, offset = (topics[name].topic_id, partition), max(offsets.get(partition, 0), 0)
                if key not in lowest or offset < lowest[key].offset:
                    lowest[key] = Position(*key, group_id, offset)
                if not offset:
                    del undecided[name][partition]
    return lowest
