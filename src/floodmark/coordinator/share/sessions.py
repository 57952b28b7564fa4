"""Share sessions: which partitions a member fetches from this broker, and where it holds locks.

A session belongs to the connection that opened it, and the member's locks end with either.
"""

from dataclasses import dataclass

from floodmark.coordinator.share.manager import SharePartitionManager
from floodmark.coordinator.share.share_partition import SharePartition
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.waiting import Signal

OPENING_EPOCH, CLOSING_EPOCH = 0, -1
#: In all the sessions of a broker.
SESSION_PARTITIONS_MAX = 1_000_000

_EPOCH_MAX = 2**31 - 1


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
    def __init__(self, group_id: str, member_id: str, connection: int) -> None:
        self.group_id = group_id
        self.member_id = member_id
        self.connection = connection
        #: That of its next request.
        self.epoch = 1
        self.is_closed = False
        self.partitions: dict[PartitionId, CachedPartition] = {}
        #: Those that may have something to tell. The next to be served comes first.
        self.pending: dict[CachedPartition, None] = {}
        self.woken = Signal()
        #: Where it has been given records. It may still hold some in a partition that it forgot.
        self.served: dict[PartitionId, None] = {}


class ShareSessionCache:
    def __init__(self, manager: SharePartitionManager) -> None:
        self._manager = manager
        self._sessions: dict[tuple[str, str], ShareSession] = {}
        self._by_connection: dict[int, dict[ShareSession, None]] = {}
        self._partitions = 0

    def open(self, group_id: str, member_id: str, connection: int) -> ShareSession:
        """It takes the place of the member's old session, and keeps that one's locks."""
        old = self._sessions.get((group_id, member_id))
        limit = self._manager.view.settings.group_share_max_share_sessions
        if old is None and len(self._sessions) >= limit:
            raise _limit_reached(f"{limit} share sessions (group.share.max.share.sessions)")
        session = ShareSession(group_id, member_id, connection)
        if old is not None:
            self._remove(old)
            session.served = old.served
        self._sessions[group_id, member_id] = session
        self._by_connection.setdefault(connection, {})[session] = None
        return session

    def resume(self, group_id: str, member_id: str, epoch: int) -> ShareSession:
        """Count a request in the session. A fetch of it that still waits gives up."""
        if (session := self._sessions.get((group_id, member_id))) is None:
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
        self._partitions += 1
        cached = session.partitions[partition_id] = CachedPartition(session, partition_id)
        session.pending[cached] = None

    def forget(self, session: ShareSession, partition_id: PartitionId) -> None:
        if cached := session.partitions.pop(partition_id, None):
            self._partitions -= 1
            cached.watch(None)
            session.pending.pop(cached, None)

    def close(self, session: ShareSession) -> None:
        """Release all that its member holds."""
        if not session.is_closed:
            self._remove(session)
            for partition_id in session.served:
                if source := self._manager.find(session.group_id, partition_id):
                    source.release_all(session.member_id)

    def note_disconnected(self, connection: int) -> None:
        for session in list(self._by_connection.get(connection, ())):
            self.close(session)

    def _remove(self, session: ShareSession) -> None:
        del self._sessions[session.group_id, session.member_id]
        del (of_connection := self._by_connection[session.connection])[session]
        if not of_connection:
            del self._by_connection[session.connection]
        for partition_id in list(session.partitions):
            self.forget(session, partition_id)
        session.is_closed = True
        session.woken.set()


def _limit_reached(what: str) -> KafkaError:
    return KafkaError(ErrorCode.SHARE_SESSION_LIMIT_REACHED, f"This broker already has {what}.")
