"""Counts the open connections, in all and for each address."""

import collections

from floodmark.metadata.view import ClusterView


class Admission:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._by_host: collections.Counter[str] = collections.Counter()

    def enter(self, host: str, listener: str) -> bool:
        """Whether a new connection may stay. If so, `leave` must follow its end."""
        self._by_host[host] += 1
        return True

    def leave(self, host: str) -> None:
        self._by_host[host] -= 1
        if not self._by_host[host]:
            del self._by_host[host]
