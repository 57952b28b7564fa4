"""What must hold in every run, checked from the clients' history and from inside the brokers.

- No acknowledged write or committed offset is lost, and nothing that was read is undone.
- Every replica that could be elected has all that is committed.
- Replicas agree below the high watermark.
- An epoch has one leader, in one process.
- A reassignment never takes an ISR below its minimum.
- Idempotent writes appear once, and in order.
"""

import asyncio
import collections
import itertools
from collections.abc import Mapping, Sequence

from floodmark.metadata.model import NO_LEADER, PartitionState
from floodmark.protocol import batches
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.schema import Buffer
from floodmark.replication.replica import Replica
from simulation.cluster import Cluster

_INSPECTION_INTERVAL_S = 0.2
#: A minimum ISR that is raised above this cannot speak for what was committed before.
_COPIES = 2


class Violation(AssertionError):
    pass


class Checker:
    def __init__(self, cluster: Cluster, *, is_relaxed: bool = False) -> None:
        self.is_relaxed = is_relaxed
        self._cluster = cluster
        self._counts = cluster.trace.counts
        #: The key at each offset that was acknowledged or read.
        self._known: dict[PartitionId, dict[int, bytes]] = collections.defaultdict(dict)
        #: The highest end that was ever acknowledged, read or below a high watermark.
        self._committed: collections.Counter[PartitionId] = collections.Counter()
        #: Found within a commit to the store, where raising would only fail the broker.
        self._deferred: Violation | None = None
        self._deletable: dict[PartitionId, int] = {}
        self._leaders: dict[tuple[PartitionId, int], tuple[int, int]] = {}
        self._producer_ids: set[int] = set()
        self._committed_offset = -1
        self._is_forgiving = False
        cluster.on_state.append(self._check_transition)

    def note_acknowledged(
        self, partition_id: PartitionId, offset: int, keys: Sequence[bytes]
    ) -> None:
        self._counts["acknowledgements"] += 1
        name = self._cluster.name_of(partition_id)
        self._cluster.trace.note(
            "client", f"{name}: {keys[0].decode()} is acknowledged at {offset}"
        )
        for delta, key in enumerate(keys):
            self._learn(partition_id, offset + delta, key)
        self._check_electable(partition_id, offset + len(keys), "was acknowledged")

    def note_read(self, partition_id: PartitionId, batch: memoryview) -> None:
        self._counts["batches read"] += 1
        header = batches.read_header(batch)
        if batches.crc32c(batch[batches.CRC_START :]) != header.crc:
            raise Violation(f"a damaged batch was served at offset {header.base_offset}")
        for record in batches.read_records(batch):
            self._learn(partition_id, record.offset, record.key or b"")
        self._check_electable(partition_id, header.end_offset, "was read")

    def note_producer_id(self, producer_id: int) -> None:
        if producer_id in self._producer_ids:
            raise Violation(f"producer id {producer_id} was handed out twice")
        self._producer_ids.add(producer_id)

    def note_committed_offset(self, offset: int) -> None:
        self._counts["offset commits"] += 1
        self._committed_offset = offset

    def note_deletion(self, partition_id: PartitionId, offset: int) -> None:
        self._deletable[partition_id] = max(offset, self.deletable_below(partition_id))

    def forgive_losses(self) -> None:
        """For a story that asks for an unclean election."""
        self._is_forgiving = True

    def deletable_below(self, partition_id: PartitionId) -> int:
        return self._deletable.get(partition_id, 0)

    def check_committed_offset(self, fetched: int) -> None:
        if fetched < self._committed_offset:
            raise Violation(f"the group committed {self._committed_offset}, but has {fetched}")

    async def keep_inspecting(self) -> None:
        while True:
            await asyncio.sleep(_INSPECTION_INTERVAL_S)
            self.inspect()

    def inspect(self) -> None:
        cluster = self._cluster
        if self._deferred:
            raise self._deferred
        if cluster.trace.internal_errors:
            raise Violation(f"a broker logged an exception: {cluster.trace.internal_errors[0]}")
        for partition_id in cluster.image.partitions:
            replicas = cluster.replicas(partition_id)
            for node, replica in replicas.items():
                if replica.leadership:
                    self._check_sole_leader(partition_id, replica.leadership.epoch, node)
                if replica.log.start_offset > replica.high_watermark:
                    raise Violation(f"{replica} starts above its high watermark on broker-{node}")
            self._check_committed(partition_id)
            sound = [(node, r) for node, r in replicas.items() if r.is_fit]
            for one, other in itertools.combinations(sound, 2):
                _check_same_epochs(one, other)

    def check_final_logs(
        self, partition_id: PartitionId, logs: Mapping[int, Sequence[Buffer]]
    ) -> None:
        """`logs` has each replica's batches, once the cluster has converged."""
        name, floor = self._cluster.name_of(partition_id), self.deletable_below(partition_id)
        kept = {
            node: [bytes(batch) for batch in log if batches.read_header(batch).end_offset > floor]
            for node, log in logs.items()
        }
        (first, log), *others = kept.items()
        for node, other in others:
            if other != log:
                raise Violation(f"{name} differs between broker-{first} and broker-{node}")
        if partition_id not in self._known:
            return
        stored = {r.offset: r.key or b"" for batch in log for r in batches.read_records(batch)}
        for offset, key in self._known[partition_id].items():
            if offset >= floor and stored.get(offset) != key:
                raise Violation(
                    f"{name}: offset {offset} had {key!r}, and has {stored.get(offset)!r}"
                )
        latest: dict[bytes, int] = {}
        for offset, key in stored.items():
            producer, _, number = key.partition(b":")
            if int(number) != latest.get(producer, int(number) - 1) + 1:
                raise Violation(f"{name}: {key!r} at offset {offset} is repeated or out of order")
            latest[producer] = int(number)

    def _learn(self, partition_id: PartitionId, offset: int, key: bytes) -> None:
        earlier = self._known[partition_id].setdefault(offset, key)
        if earlier != key:
            name = self._cluster.name_of(partition_id)
            raise Violation(f"{name}: offset {offset} had {earlier!r}, and now has {key!r}")

    def _check_committed(self, partition_id: PartitionId) -> None:
        marks = (r.high_watermark for r in self._cluster.replicas(partition_id).values())
        self._check_electable(
            partition_id, max((self._committed[partition_id], *marks)), "was committed"
        )

    def _check_electable(self, partition_id: PartitionId, end_offset: int, why: str) -> None:
        if self._is_forgiving:
            return
        self._committed[partition_id] = max(self._committed[partition_id], end_offset)
        state = self._cluster.image.partitions[partition_id]
        electable = (*state.isr, *state.eligible)
        if end_offset and len(electable) + len(state.last_known) < min(state.min_isr, _COPIES):
            raise Violation(f"only {electable} vouch for {self._cluster.name_of(partition_id)}")
        for node in electable:
            replica = self._cluster.machines[node].replica(partition_id)
            if replica and not replica.unreported_losses:
                log = replica.log
                has = log.end_offset if self.is_relaxed else log.durable_end_offset
                if has < end_offset:
                    raise Violation(
                        f"{replica}: offset {end_offset - 1} {why}, but broker-{node} could be"
                        f" elected and has only up to {has - 1}"
                    )

    def _check_sole_leader(self, partition_id: PartitionId, epoch: int, node: int) -> None:
        process = node, self._cluster.machines[node].starts
        first = self._leaders.setdefault((partition_id, epoch), process)
        if first != process:
            raise Violation(
                f"{self._cluster.name_of(partition_id)}: epoch {epoch} is led by start {process[1]}"
                f" of broker-{node}, and was by start {first[1]} of broker-{first[0]}"
            )

    def _check_transition(self, old: PartitionState | None, new: PartitionState) -> None:
        if old is None:
            return
        is_new = (new.leader, new.leader_incarnation) != (old.leader, old.leader_incarnation)
        try:
            if new.leader_epoch < old.leader_epoch + is_new:
                name = self._cluster.name_of(new.partition_id)
                raise Violation(f"{name}: epoch {new.leader_epoch} is reused")
            if any(node not in new.replicas for node in old.isr) and len(new.isr) < new.min_isr:
                name = self._cluster.name_of(new.partition_id)
                raise Violation(f"{name}: a reassignment took the ISR below its minimum")
            self._check_committed(new.partition_id)
        except Violation as violation:
            self._deferred = self._deferred or violation
        if is_new and new.leader != NO_LEADER:
            self._counts["elections"] += 1
            if new.leader not in old.isr:
                source = "eligible replicas" if new.leader in old.eligible else "longest log"
                self._counts[f"elections from the {source}"] += 1
        self._counts["reassignments finished"] += bool(old.target and not new.target)
        self._counts["ISR shrinks"] += len(new.isr) < len(old.isr)
        self._counts["ISR expansions"] += len(new.isr) > len(old.isr)


def _check_same_epochs(one: tuple[int, Replica], other: tuple[int, Replica]) -> None:
    """One leader writes an epoch, so logs whose offsets have the same epochs are the same."""
    logs = one[1].log, other[1].log
    start = max(log.start_offset for log in logs)
    end = min(log.high_watermark for log in logs)
    while start < end:
        (epoch, until), (other_epoch, other_until) = (log.epochs.span_at(start) for log in logs)
        if epoch != other_epoch:
            raise Violation(
                f"{one[1]}: offset {start} has epoch {epoch} on broker-{one[0]},"
                f" and {other_epoch} on broker-{other[0]}"
            )
        start = min(until, other_until)
