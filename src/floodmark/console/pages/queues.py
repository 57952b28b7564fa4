"""What several pages say of queues: their jobs as far as the viewer may see, and their troubles."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from floodmark.admin import jobs, queue_health
from floodmark.admin.jobs import Jobs
from floodmark.admin.lag import GroupOffsets, Logs
from floodmark.admin.offsets import Partition
from floodmark.admin.queue_health import Trouble
from floodmark.console.pages.request import PageRequest
from floodmark.console.queues import count_jobs
from floodmark.runtime.tasks import paced

#: How many queues a page that is not about one of them looks at.
EXAMINED_MAX = 100


class QueueRow(NamedTuple):
    name: str
    members: int
    jobs: Jobs
    by_partition: Mapping[Partition, Jobs]
    troubles: list[Trouble]


async def queue_rows(
    request: PageRequest,
    groups: Mapping[str, GroupOffsets],
    logs: Logs,
    is_wanted: Callable[[str], bool],
) -> dict[str, QueueRow]:
    """For those of the groups that are queues, over the topics that are wanted."""
    queues = {name: group for name, group in groups.items() if group.queue}
    clock, rows = request.clock, {}
    counted = await count_jobs(request.lookups, clock, queues, logs, is_wanted)
    async for name, group in paced(queues.items(), clock):
        members = group.queue.members if group.queue else 0
        if name not in counted:
            rows[name] = QueueRow(name, members, Jobs(), {}, [])
            continue
        (by_partition, by_topic), now = counted[name], clock.monotonic()
        standstills = {}
        async for at, before in paced(request.history.standstills.get(name, {}).items(), clock):
            if still := queue_health.standstill(before, group, logs, at, now):
                standstills[at] = still
        troubles = queue_health.troubles(members, by_partition, standstills, now)
        rows[name] = QueueRow(name, members, jobs.total(by_topic.values()), by_partition, troubles)
    return rows


async def examine(
    request: PageRequest, names: Iterable[str], is_wanted: Callable[[str], bool]
) -> list[QueueRow]:
    """Looks at the first of these queues that the viewer may see. The worst come first."""
    visible: list[str] = []
    async for name in paced(names, request.clock):
        if len(visible) < EXAMINED_MAX and request.viewer.sees_group(name):
            visible.append(name)
    groups = await request.lookups.group_offsets(visible)
    rows = await queue_rows(request, groups, await request.lookups.logs(groups.values()), is_wanted)
    last = len(Trouble)
    return sorted(rows.values(), key=lambda row: (min(row.troubles, default=last), row.name))
