"""Chooses the brokers for new partitions. Pure: the same inputs give the same assignment."""

from collections import Counter
from collections.abc import Iterable

from floodmark.metadata.image import Image
from floodmark.metadata.model import Registration


def place(
    image: Image, brokers: Iterable[Registration], partitions: int, replication_factor: int
) -> tuple[tuple[int, ...], ...]:
    """Spread each partition over racks, then hosts, and even out leaders and replicas."""
    candidates = sorted(brokers, key=lambda broker: broker.node_id)
    leading: Counter[int] = Counter()
    holding: Counter[int] = Counter()
    #: How often a broker is next in line after a leader, so that a failover spreads its load.
    succeeding: Counter[tuple[int, int]] = Counter()

    def count(replicas: tuple[int, ...]) -> None:
        leading[replicas[0]] += 1
        holding.update(replicas)
        if len(replicas) > 1:
            succeeding[replicas[0], replicas[1]] += 1

    def choose() -> tuple[int, ...]:
        chosen = [min(candidates, key=lambda b: (leading[b.node_id], holding[b.node_id]))]
        while len(chosen) < replication_factor:
            follower = min(
                (broker for broker in candidates if broker not in chosen),
                key=lambda broker: (
                    # Once every rack has a replica, a host without one beats an even spread.
                    any(_share_rack(broker, other) for other in chosen),
                    sum(broker.host == other.host for other in chosen),
                    sum(_share_rack(broker, other) for other in chosen),
                    holding[broker.node_id],
                    succeeding[chosen[0].node_id, broker.node_id],
                ),
            )
            chosen.append(follower)
        leader, *followers = (broker.node_id for broker in chosen)
        return leader, *sorted(followers, key=lambda node: succeeding[leader, node])

    if len(candidates) > 1:
        for state in image.partitions.values():
            count(state.replicas)
        # Start from the order of the present load, but not from its size: a new broker that took
        # every leader of a topic until it had caught up would be that topic's bottleneck.
        candidates.sort(key=lambda b: (leading[b.node_id], holding[b.node_id]))
        leading.clear()
        holding.clear()
    assignment = []
    for _ in range(partitions):
        assignment.append(replicas := choose())
        count(replicas)
    return tuple(assignment)


def _share_rack(one: Registration, other: Registration) -> bool:
    return one.rack is not None and one.rack == other.rack
