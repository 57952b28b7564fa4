"""Real local brokers for tests, with faults on demand. The names exported here are public."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from floodmark.testing.cluster import Cluster

__all__ = ["Cluster"]


def __getattr__(name: str) -> object:
    # Every run of pytest imports this package for its plugin, and most start no broker.
    if name != "Cluster":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from floodmark.testing.cluster import Cluster

    return Cluster
