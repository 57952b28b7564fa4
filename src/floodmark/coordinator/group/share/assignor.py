"""The `simple` assignor, which lets members share a partition.

Of the topics that the same members read, every partition gets the same number of members: the
least that leaves no member idle. The members' shares of them differ by at most one, and a member
keeps what it had as far as that allows.
"""

from collections import deque

from floodmark.coordinator.group.consumer.assignors import GroupSpec, Pool, find_pools
from floodmark.coordinator.group.consumer.backlog import Work
from floodmark.coordinator.group.consumer.reconciliation import PartitionKey, flatten
from floodmark.coordinator.group.consumer.stored import Target
from floodmark.protocol.errors import ErrorCode, KafkaError

SIMPLE = "simple"
#: For each set of topics that the same members read, those members, added up.
READERS_MAX = 200_000


def assign_simply(spec: GroupSpec) -> Work[list[Target]]:
    pools = yield from find_pools(spec)
    former = yield from _former_shares(spec, pools)
    found: list[dict[bytes, list[int]]] = [{} for _ in spec.members]
    loads, room = [0] * len(spec.members), READERS_MAX
    for pool, had in zip(pools, former, strict=True):
        # Those with the least so far come first, and so get what does not divide evenly.
        readers = sorted(pool.members(), key=loads.__getitem__)
        if (room := room - len(readers)) < 0:
            reason = "its members' subscriptions overlap in too many ways"
            raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)
        yield len(readers)
        counts = {topic_id: spec.partition_counts[topic_id] for topic_id in pool.topic_ids}
        for member, share in (yield from _divide(counts, readers, had)).items():
            loads[member] += len(share)
            for topic_id, index in share:
                found[member].setdefault(topic_id, []).append(index)
                yield 1
    targets: list[Target] = []
    for topics, load in zip(found, loads, strict=True):
        targets.append({t: tuple(sorted(indexes)) for t, indexes in topics.items()})
        yield 1 + len(topics) + load // 8
    return targets


def _former_shares(spec: GroupSpec, pools: list[Pool]) -> Work[list[dict[int, list[PartitionKey]]]]:
    """By pool and member, the partitions of the last target that still exist."""
    shares: list[dict[int, list[PartitionKey]]] = [{} for _ in pools]
    pool_of: dict[bytes, int] = {}
    for number, pool in enumerate(pools):
        pool_of |= dict.fromkeys(pool.topic_ids, number)
        yield 1 + len(pool.topic_ids) // 8
    for member, candidate in enumerate(spec.members):
        for topic_id, index in flatten(candidate.target):
            if index < spec.partition_counts.get(topic_id, 0):
                shares[pool_of[topic_id]].setdefault(member, []).append((topic_id, index))
            yield 1
    return shares


def _divide(
    counts: dict[bytes, int], readers: list[int], had: dict[int, list[PartitionKey]]
) -> Work[dict[int, dict[PartitionKey, None]]]:
    """By member, its share of the topics that have these numbers of partitions."""
    total = sum(counts.values())
    sharing = -(-len(readers) // total)
    least, spare = divmod(total * sharing, len(readers))
    shares: dict[int, dict[PartitionKey, None]] = {member: {} for member in readers}
    #: By topic id and index, how many more members each partition is to get.
    places: dict[bytes, list[int]] = {}
    for topic_id, count in counts.items():
        places[topic_id] = [sharing] * count
        yield 1

    # Each member keeps its least share before any keeps one more.
    for size in (least, least + 1):
        for member, share in shares.items():
            for topic_id, index in had.get(member, ()):
                if len(share) == size or (size > least and not spare):
                    break
                if places[topic_id][index] and (topic_id, index) not in share:
                    places[topic_id][index] -= 1
                    share[topic_id, index] = None
                    spare -= size - least
                yield 1
            yield 1

    short = deque(member for member in readers if len(shares[member]) < least)
    roomy = deque(member for member in readers if len(shares[member]) <= least)
    for topic_id, counts_left in places.items():
        for index, left in enumerate(counts_left):
            for _ in range(left):
                if short:
                    # They take turns, so that each gets some of every topic, busy or quiet.
                    member = short.popleft()
                    if len(shares[member]) + 1 < least:
                        short.append(member)
                else:
                    # More members have room than a partition has places, so one of them lacks it.
                    while (topic_id, index) in shares[roomy[0]]:
                        roomy.rotate(-1)
                    member = roomy.popleft()
                shares[member][topic_id, index] = None
                yield 2
            yield 1
    return shares
