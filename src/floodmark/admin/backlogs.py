"""Whether retention has deleted what a group had not read, or is about to. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from floodmark.admin.lag import GroupOffsets, Logs
from floodmark.admin.offsets import Offsets, Partition
from floodmark.audit import live
from floodmark.audit.brokers import SERVERS
from floodmark.audit.model import Backlog, Purpose, Topic

_NEAR = 0.8


def expires(topic: Topic) -> bool:
    """Whether retention deletes records that applications wrote."""
    policy = topic.settings.text("cleanup.policy") or ""
    return topic.purpose is Purpose.RECORDS and "delete" in policy


def ages_from_append(topic: Topic) -> bool:
    """Floodmark gives a backfill its full time. Kafka goes by the records' timestamps."""
    return live.server_of(topic.settings) == SERVERS["floodmark"]


def old_before_ms(
    partitions: Iterable[Partition], topics: Mapping[str, Topic], now_ms: int
) -> dict[int, list[Partition]]:
    """The partitions with a time limit, by the moment before which records have used most of it."""
    by_moment: defaultdict[int, list[Partition]] = defaultdict(list)
    for partition in partitions:
        settings = topics[partition[0]].settings
        retention_ms = settings.number("retention.ms")
        if retention_ms is None or retention_ms < 0:
            continue
        # Where nobody has set a time, Floodmark waits for the groups.
        if settings["retention.ms"].origin != f"default of {SERVERS['floodmark']}":
            by_moment[max(0, int(now_ms - _NEAR * retention_ms))].append(partition)
    return by_moment


def backlog(
    group: str,
    partition: Partition,
    offsets: GroupOffsets,
    topic: Topic,
    logs: Logs,
    young: Offsets,
) -> Backlog | None:
    """`young` has the first offset that is not from before `old_before_ms`, or -1 for none."""
    lag = logs.lag(partition, logs.position(offsets, partition))
    left = logs.lag_in(offsets, partition)
    if lag is None or left is None or not any(left):
        return None
    lag = lag._replace(deleted=left.deleted)  # A queue may have finished some of those.
    start, end = logs.starts[partition], logs.ends[partition]
    first_young = young.get(partition, 0)
    is_old = first_young < 0 or end - lag.waiting < first_young
    # A log that has lost its start to a size limit is about as long as it can get.
    is_full = start > 0 and (topic.settings.number("retention.bytes") or -1) > 0
    if not (lag.deleted or is_old or (is_full and lag.waiting > _NEAR * (end - start))):
        return None
    limit = topic.settings["retention.bytes" if is_full and not is_old else "retention.ms"]
    return Backlog(group, *partition, limit, lag.deleted)
