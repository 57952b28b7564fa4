"""The `simple` assignor leaves no partition unread and no member idle, and moves little."""

from collections import Counter
from random import Random

import pytest

from floodmark.coordinator.group.consumer.assignors import Candidate, GroupSpec
from floodmark.coordinator.group.consumer.reconciliation import flatten
from floodmark.coordinator.group.share import assignor
from tests.unit.coordinator.group.consumer.members import refused


def assign(counts, subscriptions, targets):
    """One subscription and one former target for each member."""
    distinct = list(dict.fromkeys(map(tuple, subscriptions)))
    members = [
        Candidate(f"m{n}", None, distinct.index(tuple(topics)), target)
        for n, (topics, target) in enumerate(zip(subscriptions, targets, strict=True))
    ]
    read = {topic: counts[topic] for topics in distinct for topic in topics}
    work = assignor.assign_simply(GroupSpec(members, distinct, read))
    with pytest.raises(StopIteration) as finished:
        while True:
            next(work)
    return finished.value.value


def alike(partitions, targets):
    return assign({b"t": partitions}, [[b"t"]] * len(targets), targets)


def lost(before, after):
    pairs = zip(before, after, strict=False)
    return sum(len({*flatten(old)} - {*flatten(new)}) for old, new in pairs)


def test_any_group_is_covered_and_balanced_and_then_left_alone():
    for seed in range(400):
        random = Random(seed)
        counts = {bytes([n]): random.randint(1, 7) for n in range(random.randint(1, 4))}
        choices = [random.sample(list(counts), random.randint(0, len(counts))) for _ in range(3)]
        choices = choices[: random.randint(1, 3)]
        subscriptions = [random.choice(choices) for _ in range(random.randint(1, 20))]
        # These overlap, and name partitions that do not exist or that the member does not read.
        former = [
            {t: tuple(random.sample(range(9), random.randint(0, 4))) for t in [*counts, b"gone"]}
            for _ in subscriptions
        ]
        targets = assign(counts, subscriptions, former)
        pools = {}
        for topic in counts:
            readers = tuple(n for n, topics in enumerate(subscriptions) if topic in topics)
            pools.setdefault(readers, []).append(topic)
            assert all(n in readers for n, target in enumerate(targets) if topic in target), seed
        pools.pop((), None)
        for readers, topics in pools.items():
            shares = [[p for p in flatten(targets[n]) if p[0] in topics] for n in readers]
            sizes = [len(set(share)) for share in shares]
            assert min(sizes) >= 1 and max(sizes) - min(sizes) <= 1, seed
            everything = [(topic, index) for topic in topics for index in range(counts[topic])]
            sharing = -(-len(readers) // len(everything))
            holders = Counter(partition for share in shares for partition in set(share))
            assert holders == dict.fromkeys(everything, sharing), seed
        assert assign(counts, subscriptions, targets) == targets, seed


@pytest.mark.parametrize("partitions", [1, 2, 5, 12])
def test_members_lose_no_more_than_a_newcomer_gets(partitions):
    targets = []
    for _ in range(30):
        after = alike(partitions, [*targets, {}])
        assert lost(targets, after) <= len(after[-1][b"t"])
        targets = after


def test_nobody_loses_a_partition_when_one_of_a_few_leaves():
    targets = alike(12, [{}] * 6)
    while len(targets) > 1:
        before, targets = targets[1:], alike(12, targets[1:])
        assert lost(before, targets) == 0


def test_subscriptions_that_overlap_in_too_many_ways_are_refused(monkeypatch):
    monkeypatch.setattr(assignor, "READERS_MAX", 3)
    counts = {b"t": 1, b"u": 1}
    assign(counts, [[b"t", b"u"], [b"t"]], [{}] * 2)
    with refused("POLICY_VIOLATION"):
        assign(counts, [[b"t", b"u"], [b"t"], [b"u"]], [{}] * 3)
