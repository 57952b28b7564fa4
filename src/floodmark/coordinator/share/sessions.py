"""Share sessions: which partitions a member fetches from this broker, and where it holds locks.

A session belongs to the connection that opened it, and the member's locks end with either. Only
the principal that opened it can find it or use those locks, whoever else gives the member's id.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from floodmark.coordinator.share.manager import SharePartitionManager
from floodmark.coordinator.share.share_partition import SharePartition
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.waiting import Signal

OPENING_EPOCH, CLOSING_EPOCH = 0, -1
#: In all the sessions of a broker.
SESSION_PARTITIONS_MAX = 1_000_000
#: In those of one connection, which all end in one step.
CONNECTION_PARTITIONS_MAX = 20_000

_EPOCH_MAX = 2**31 - 1


class SessionKey(NamedTuple):
    principal: str
    group_id: str
    member_id: str


@dataclass(slots=True, eq=False)
class CachedPartition:
    session: "ShareSession"
    partition_id: PartitionId
    source: SharePartition | None = None

    def notify(self, *, urgent: bool) -> None:
        self.session.pending[self] = None
        self.session.woken.set()

    def watch(self, source: SharePartition | None) -> None:
        """It goes to the back of the share-partition's watchers, even if it was among them."""
        if self.source is not None:
            del self.source.watchers[self]
        self.source = source
        if source is not None:
            source.watchers[self] = None


class ShareSession:
    def __init__(self, key: SessionKey, connection: int) -> None:
        self.key = key
        self.group_id = key.group_id
        self.connection = connection
        #: That of its next request.
        self.epoch = 1
        self.is_closed = False
        #: When its client's quota lets it have records again, once a fetch has worked that out.
        self.turn = math.inf
        self.partitions: dict[PartitionId, CachedPartition] = {}
        #: Those that may have something to tell. The next to be served comes first.
        self.pending: dict[CachedPartition, None] = {}
        self.woken = Signal()
        #: Where it has been given records. It may still hold some in a partition that it forgot.
        self.served: dict[PartitionId, None] = {}
        #: Where it was last given a suspect, unless that is known to have ended.
        self.suspect_in: PartitionId | None = None


class ShareSessionCache:
    def __init__(self, manager: SharePartitionManager) -> None:
        self._manager = manager
        self._sessions: dict[SessionKey, ShareSession] = {}
        self._by_connection: dict[int, dict[ShareSession, None]] = {}
        self._partitions = 0
        self._partitions_by_connection: Counter[int] = Counter()

    def open(self, key: SessionKey, connection: int) -> ShareSession:
        """It takes the place of the member's old session, and keeps that one's locks."""
        old = self._sessions.get(key)
        limit = self._manager.view.settings.group_share_max_share_sessions
        if old is None and len(self._sessions) >= limit:
            raise _limit_reached(f"{limit} share sessions (group.share.max.share.sessions)")
        session = ShareSession(key, connection)
        if old is not None:
            self._remove(old)
            session.served, session.suspect_in = old.served, old.suspect_in
        self._sessions[key] = session
        self._by_connection.setdefault(connection, {})[session] = None
        return session

    def resume(self, key: SessionKey, epoch: int) -> ShareSession:
        """Count a request in the session. A fetch of it that still waits gives up."""
        if (session := self._sessions.get(key)) is None:
            raise KafkaError(ErrorCode.SHARE_SESSION_NOT_FOUND)
        if epoch not in (session.epoch, CLOSING_EPOCH):
            raise KafkaError(ErrorCode.INVALID_SHARE_SESSION_EPOCH)
        session.epoch = session.epoch % _EPOCH_MAX + 1
        session.woken.set()
        return session

    def add(self, session: ShareSession, partition_id: PartitionId) -> None:
        if partition_id in session.partitions or session.is_closed:
            return
        if self._partitions >= SESSION_PARTITIONS_MAX:
            self.close(session)
            raise _limit_reached(f"{SESSION_PARTITIONS_MAX} partitions in its share sessions")
        if self._partitions_by_connection[session.connection] >= CONNECTION_PARTITIONS_MAX:
            self.close(session)
            raise _limit_reached(f"{CONNECTION_PARTITIONS_MAX} partitions for this connection")
        self._partitions += 1
        self._partitions_by_connection[session.connection] += 1
        cached = session.partitions[partition_id] = CachedPartition(session, partition_id)
        session.pending[cached] = None

    def forget(self, session: ShareSession, partition_id: PartitionId) -> None:
        if cached := session.partitions.pop(partition_id, None):
            self._partitions -= 1
            self._partitions_by_connection[session.connection] -= 1
            cached.watch(None)
            session.pending.pop(cached, None)
            if self._manager.find(session.group_id, partition_id) is None:
                session.served.pop(partition_id, None)

    def close(self, session: ShareSession) -> None:
        """Release all that its member holds."""
        if not session.is_closed:
            self._remove(session)
            for partition_id in session.served:
                if source := self._manager.find(session.group_id, partition_id):
                    source.release_all(session.key)

    def note_disconnected(self, connection: int) -> None:
        for session in list(self._by_connection.get(connection, ())):
            self.close(session)

    def _remove(self, session: ShareSession) -> None:
        del self._sessions[session.key]
        for cached in session.partitions.values():
            cached.watch(None)
        self._partitions -= len(session.partitions)
        self._partitions_by_connection[session.connection] -= len(session.partitions)
        session.partitions.clear()
        session.pending.clear()
        del (of_connection := self._by_connection[session.connection])[session]
        if not of_connection:
            del self._by_connection[session.connection]
            del self._partitions_by_connection[session.connection]
        session.is_closed = True
        session.woken.set()


def _limit_reached(what: str) -> KafkaError:
    return KafkaError(ErrorCode.SHARE_SESSION_LIMIT_REACHED, f"This broker already has {what}.")
