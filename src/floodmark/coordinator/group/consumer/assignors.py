"""The assignors, which give each partition to one of the members that read its topic.

They are pure, and they yield as they go, since a group may have thousands of members.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from floodmark.coordinator.group.consumer.backlog import Work
from floodmark.coordinator.group.consumer.stored import Target

#: Where subscriptions overlap in a long chain, each round passes partitions on by one link.
_BALANCING_ROUNDS_MAX = 32


class Candidate(NamedTuple):
    member_id: str
    instance_id: str | None
    #: Which of the group's distinct subscriptions is its own.
    subscription: int
    #: Its last target. After a write that was cut short, those of two members may overlap.
    target: Target


class GroupSpec(NamedTuple):
    members: Sequence[Candidate]
    #: For each distinct subscription, the ids of its topics.
    subscriptions: Sequence[Sequence[bytes]]
    #: By topic id.
    partition_counts: dict[bytes, int]


class Pool(NamedTuple):
    """Topics that the same members read. Where all subscribe alike, there is one."""

    topic_ids: list[bytes]
    #: For each subscription that has these topics, the positions of its members in the spec.
    readers: list[list[int]]

    def members(self) -> list[int]:
        return [member for members in self.readers for member in members]


def assign_ranges(spec: GroupSpec) -> Work[list[Target]]:
    """A run of each topic's partitions, so that topics of one size are divided alike.

    Static members come first and in the order of their instances, which a restart leaves as it is.
    """
    members = spec.members
    ranks = [(m.instance_id is None, m.instance_id or m.member_id) for m in members]
    targets: list[dict[bytes, tuple[int, ...]]] = [{} for _ in members]
    for pool in (yield from find_pools(spec)):
        readers = sorted(pool.members(), key=ranks.__getitem__)
        yield 3 * len(readers)
        for topic_id in pool.topic_ids:
            count, start = spec.partition_counts[topic_id], 0
            share, extra = divmod(count, len(readers))
            for position, member in enumerate(readers[:count]):
                end = start + share + (position < extra)
                targets[member][topic_id] = tuple(range(start, end))
                start = end
                yield 2 + share // 16
    return list(targets)


def assign_uniformly(spec: GroupSpec) -> Work[list[Target]]:
    """Even shares, reached by moving as few partitions as it takes.

    A partition moves only to a member that reads its topic and has at least two fewer.
    """
    pools = yield from find_pools(spec)
    # Those that few members can take go first, so that the others fill in around them.
    pools.sort(key=lambda pool: sum(map(len, pool.readers)))
    shares = _Shares(spec, pools)
    yield from shares.keep_targets()
    for number in range(len(pools)):
        yield from shares.hand_out_the_rest(number)
    for _ in range(_BALANCING_ROUNDS_MAX):
        moves = 0
        for number in range(len(pools)):
            moves += yield from shares.balance(number)
        if not moves or len(pools) == 1:
            break
    return (yield from shares.targets())


ASSIGNORS: dict[str, Callable[[GroupSpec], Work[list[Target]]]] = {
    "uniform": assign_uniformly,
    "range": assign_ranges,
}


def find_pools(spec: GroupSpec) -> Work[list[Pool]]:
    readers: list[list[int]] = [[] for _ in spec.subscriptions]
    for position, member in enumerate(spec.members):
        readers[member.subscription].append(position)
    subscriptions: dict[bytes, list[int]] = {}
    for number, topic_ids in enumerate(spec.subscriptions):
        for topic_id in topic_ids:
            subscriptions.setdefault(topic_id, []).append(number)
            yield 1
    pools: dict[tuple[int, ...], Pool] = {}
    for topic_id, numbers in subscriptions.items():
        if (key := tuple(numbers)) not in pools:
            pools[key] = Pool([], [readers[number] for number in numbers])
        pools[key].topic_ids.append(topic_id)
        yield 1 + len(numbers) // 8
    return list(pools.values())


class _Shares:
    """The uniform assignor's work in progress. Members and pools go by their positions."""

    def __init__(self, spec: GroupSpec, pools: list[Pool]) -> None:
        self._spec = spec
        self._pools = pools
        self._loads = [0] * len(spec.members)
        #: By pool and member, the index and the topic id of each partition. The last goes first.
        self._shares: list[dict[int, list[tuple[int, bytes]]]] = [{} for _ in pools]
        #: By topic id, a flag for each partition that has stayed with its member.
        self._is_kept: dict[bytes, bytearray] = {}

    def keep_targets(self) -> Work[None]:
        pool_of: dict[bytes, int] = {}
        for number, pool in enumerate(self._pools):
            for topic_id in pool.topic_ids:
                pool_of[topic_id] = number
                self._is_kept[topic_id] = bytearray(self._spec.partition_counts[topic_id])
                yield 1
        readable = []
        for topic_ids in self._spec.subscriptions:
            readable.append(set(topic_ids))
            yield 1 + len(topic_ids) // 8
        for member, candidate in enumerate(self._spec.members):
            for topic_id, indexes in candidate.target.items():
                if topic_id in readable[candidate.subscription]:
                    is_kept = self._is_kept[topic_id]
                    for index in indexes:
                        if index < len(is_kept) and not is_kept[index]:
                            is_kept[index] = True
                            self._give(pool_of[topic_id], member, (index, topic_id))
                        yield 1
                yield 1

    def hand_out_the_rest(self, number: int) -> Work[None]:
        pool = self._pools[number]
        lightest = yield from self._heap(pool.members(), 1)
        for topic_id in pool.topic_ids:
            is_kept, index = self._is_kept[topic_id], -1
            while (index := is_kept.find(0, index + 1)) >= 0:
                load, member = lightest[0]
                self._give(number, member, (index, topic_id))
                heapq.heapreplace(lightest, (load + 1, member))
                yield 3
            yield 1

    def balance(self, number: int) -> Work[int]:
        """Move partitions from the pool's most loaded members to its least, and count them."""
        shares, moves = self._shares[number], 0
        lightest = yield from self._heap(self._pools[number].members(), 1)
        heaviest = yield from self._heap([member for member in shares if shares[member]], -1)
        givers = set()
        # The least load only rises and the greatest only falls, so no member both gives and
        # takes, and its entry in the other heap is never reached with a gap of two.
        while heaviest and self._loads[heaviest[0][1]] - self._loads[lightest[0][1]] >= 2:
            giver, taker = heapq.heappop(heaviest)[1], lightest[0][1]
            if giver not in givers:
                # It gives up the highest indexes, and so some of each topic, busy or quiet.
                givers.add(giver)
                shares[giver].sort(key=lambda partition: partition[0])
                yield len(shares[giver]) // 4
            self._loads[giver] -= 1
            self._give(number, taker, shares[giver].pop())
            heapq.heapreplace(lightest, (self._loads[taker], taker))
            if shares[giver]:
                heapq.heappush(heaviest, (-self._loads[giver], giver))
            moves += 1
            yield 4
        return moves

    def targets(self) -> Work[list[Target]]:
        found: list[dict[bytes, list[int]]] = [{} for _ in self._loads]
        for shares in self._shares:
            for member, partitions in shares.items():
                for index, topic_id in partitions:
                    found[member].setdefault(topic_id, []).append(index)
                    yield 1
        targets: list[Target] = []
        for topics, load in zip(found, self._loads, strict=True):
            targets.append({t: tuple(sorted(indexes)) for t, indexes in topics.items()})
            yield 1 + len(topics) + load // 8
        return targets

    def _give(self, number: int, member: int, partition: tuple[int, bytes]) -> None:
        self._shares[number].setdefault(member, []).append(partition)
        self._loads[member] += 1

    def _heap(self, members: list[int], sign: int) -> Work[list[tuple[int, int]]]:
        heap = [(sign * self._loads[member], member) for member in members]
        heapq.heapify(heap)
        yield 1 + len(heap) // 2
        return heap
