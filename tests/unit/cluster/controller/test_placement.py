"""Replicas go to different racks and hosts whenever there are enough, and load is even."""

from collections import Counter
from random import Random

import pytest

from floodmark.cluster.controller.placement import place
from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import Registration


def broker(node, host, rack=None):
    return Registration(node, "directory", 1, f"host{host}", 9092 + node, rack)


@pytest.mark.parametrize("seed", range(40))
def test_replicas_span_as_many_racks_and_hosts_as_they_can(seed):
    random = Random(seed)
    racks = [f"rack{random.randrange(3)}" if seed % 2 else None for _ in range(5)]
    hosts = [random.randrange(5) for _ in range(random.randint(1, 9))]
    brokers = [broker(node, host, racks[host]) for node, host in enumerate(hosts)]
    factor = random.randint(1, min(len(brokers), 5))
    assignment = list(place(MetadataImage(), brokers, 30, factor))
    for replicas in assignment:
        assert len(set(replicas)) == factor
        for domain in ("rack", "host"):
            spanned = {getattr(brokers[node], domain) for node in replicas}
            assert len(spanned) == min(factor, len({getattr(b, domain) for b in brokers})), domain
    leading = Counter(replicas[0] for replicas in assignment)
    assert max(leading.values()) - min(leading[b.node_id] for b in brokers) <= 1


def test_failover_spreads_a_brokers_partitions_over_the_others():
    assignment = place(MetadataImage(), [broker(node, node) for node in (1, 2, 3)], 12, 3)
    assert set(Counter(replicas[:2] for replicas in assignment).values()) == {2}
