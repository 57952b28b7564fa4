"""Feature levels (KIP-584): what this release supports, and which brokers may run beside it.

A feature's finalized level says what brokers may store and clients may use. It governs writing
only. Whatever was stored under a higher level must still be read after a downgrade or a restore.
"""

import enum
from collections.abc import Mapping

from floodmark.cluster.records import Node


class Feature(enum.StrEnum):
    #: At level 1 no broker of release 0.1.0 is a member, and none can become one.
    FLOODMARK_VERSION = "floodmark.version"
    #: Level 1 is the consumer group protocol of KIP-848.
    GROUP_VERSION = "group.version"
    #: Level 2 is the transaction protocol of KIP-890. Levels 0 and 1 are the same here.
    TRANSACTION_VERSION = "transaction.version"
    #: Level 1 is the share groups of KIP-932. Levels 1 and 2 both have dead letters here.
    SHARE_VERSION = "share.version"
    #: Tools read Kafka's release from this. Level 33 is 4.4, whose protocol Floodmark speaks.
    METADATA_VERSION = "metadata.version"
    #: Level 1 is KIP-966, without which Floodmark's elections cannot run.
    ELIGIBLE_LEADER_REPLICAS_VERSION = "eligible.leader.replicas.version"


#: The lowest and the highest level that this release can run at. Level 0 is off.
SUPPORTED: Mapping[str, tuple[int, int]] = {
    Feature.METADATA_VERSION: (33, 33),
    Feature.ELIGIBLE_LEADER_REPLICAS_VERSION: (1, 1),
    Feature.FLOODMARK_VERSION: (0, 1),
    Feature.GROUP_VERSION: (0, 1),
    Feature.TRANSACTION_VERSION: (0, 2),
    Feature.SHARE_VERSION: (0, 2),
}


def own_ranges() -> tuple[tuple[str, int, int], ...]:
    """What this broker says of itself in its `Node` record."""
    return tuple((str(name), *levels) for name, levels in SUPPORTED.items())


def highest_levels() -> dict[str, int]:
    return {str(name): highest for name, (_, highest) in SUPPORTED.items()}


def supports(node: Node, name: str, level: int) -> bool:
    ranges = (levels for feature, *levels in node.features if feature == name)
    lowest, highest = next(ranges, (0, 0))
    return lowest <= level <= highest


def is_too_old(node: Node, levels: Mapping[str, int]) -> bool:
    """Whether `node` must stay out of a cluster that has a `Features` record with these levels."""
    return not node.features or not all(supports(node, *each) for each in levels.items())


def why_unsupported(levels: Mapping[str, int]) -> str | None:
    """Why this release cannot run at these levels, if it cannot."""
    for name, level in levels.items():
        if level > (highest := SUPPORTED.get(name, (0, 0))[1]):
            return f"has {name} at level {level}, and this release supports up to {highest}"
    return None
