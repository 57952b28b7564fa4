"""Counts the jobs of queues for a page or a scrape, with a bounded amount of work."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from floodmark.admin import jobs
from floodmark.admin.jobs import Head, Jobs
from floodmark.admin.lag import GroupOffsets, Logs
from floodmark.admin.offsets import Partition
from floodmark.console.lookups import Lookups
from floodmark.runtime.environment import Clock
from floodmark.runtime.tasks import paced

#: For all the queues together. One that does not fit is left out.
PARTITIONS_MAX = 50_000
#: Each age takes a read from a log. The rest are unknown.
AGES_MAX = 2000


class Counted(NamedTuple):
    by_partition: dict[Partition, Jobs]
    by_topic: dict[str, Jobs]


async def count_jobs(
    lookups: Lookups,
    clock: Clock,
    queues: Mapping[str, GroupOffsets],
    logs: Logs,
    is_wanted: Callable[[str], bool],
) -> dict[str, Counted]:
    """In the topics that are wanted. The first of the `queues` are served first."""
    chosen: dict[str, list[Partition]] = {}
    heads: dict[Head, None] = {}
    room = PARTITIONS_MAX
    async for name, queue in paced(queues.items(), clock):
        if len(partitions := logs.partitions(filter(is_wanted, queue.topics))) > room:
            continue
        chosen[name], room = partitions, room - len(partitions)
        async for partition in paced(partitions, clock):
            if len(heads) < AGES_MAX and (head := jobs.head_of(queue, logs, partition)):
                heads[head] = None
    firsts, now_ms = await lookups.first_records(heads), clock.wall_ms()
    counted = {name: Counted({}, {}) for name in chosen}
    pairs = ((name, partition) for name, partitions in chosen.items() for partition in partitions)
    async for name, partition in paced(pairs, clock):
        by_partition, by_topic = counted[name]
        own = by_partition[partition] = jobs.jobs_in(queues[name], logs, partition, firsts, now_ms)
        so_far = by_topic.get(partition[0])
        by_topic[partition[0]] = jobs.total([so_far, own]) if so_far else own
    return counted
