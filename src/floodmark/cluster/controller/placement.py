"""Chooses the brokers for new partitions. Pure: the same inputs give the same assignment."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import Registration, Topic


def place(
    image: MetadataImage, brokers: Iterable[Registration], partitions: int, replication_factor: int
) -> Iterator[tuple[int, ...]]:
    """Spread each partition over racks, then hosts, and even out leaders and replicas."""
    candidates = sorted(brokers, key=lambda broker: broker.node_id)
    leading: Counter[int] = Counter()
    holding: Counter[int] = Counter()
    #: How often a broker is next in line after a leader, so that a failover spreads its load.
    succeeding: Counter[tuple[int, int]] = Counter()

    def count(replicas: tuple[int, ...], times: int = 1) -> None:
        leading[replicas[0]] += times
        for node in replicas:
            holding[node] += times
        if len(replicas) > 1:
            succeeding[replicas[0], replicas[1]] += times

    @functools.cache
    def furthest_from(nodes: frozenset[int]) -> list[int]:
        chosen = [broker for broker in candidates if broker.node_id in nodes]
        closeness = {b.node_id: _closeness(b, chosen) for b in candidates if b.node_id not in nodes}
        least = min(closeness.values())
        return [node for node in closeness if closeness[node] == least]

    def choose() -> tuple[int, ...]:
        leader = min(candidates, key=lambda b: (leading[b.node_id], holding[b.node_id])).node_id
        followers: list[int] = []
        while len(followers) + 1 < replication_factor:
            furthest = furthest_from(frozenset((leader, *followers)))
            followers.append(min(furthest, key=lambda n: (holding[n], succeeding[leader, n])))
        return leader, *sorted(followers, key=lambda node: succeeding[leader, node])

    if len(candidates) > 1:
        for replicas, times in image.layouts.items():
            count(replicas, times)
        # Start from the order of the present load, but not from its size: a new broker that took
        # every leader of a topic until it had caught up would be that topic's bottleneck.
        candidates.sort(key=lambda b: (leading[b.node_id], holding[b.node_id]))
        leading.clear()
        holding.clear()
    for _ in range(partitions):
        count(replicas := choose())
        yield replicas


def extend(
    replicas: Sequence[Registration], spare: Sequence[Registration], holding: Counter[int]
) -> Registration:
    """The best of `spare` for one more replica: the furthest away, and then the least loaded."""
    return min(spare, key=lambda b: (_closeness(b, replicas), holding[b.node_id], b.node_id))


def _closeness(broker: Registration, chosen: Sequence[Registration]) -> tuple[bool, int, int]:
    """Once every rack has a replica, a host without one beats an even spread over the racks."""
    in_rack = sum(broker.rack is not None and broker.rack == other.rack for other in chosen)
    return in_rack > 0, sum(broker.host == other.host for other in chosen), in_rack


def took_the_default(topic: Topic) -> bool:
    if topic.has_chosen_factor is not None:
        return not topic.has_chosen_factor
    # Format 1 does not record it. A needless copy is the lesser harm, so one replica counts as the
    # default. But if the partitions began on different brokers, somebody chose it in a cluster.
    first, *second = topic.assignment[:2]
    return len(first) == 1 and (topic.is_internal or second in ([], [first]))
