"""What must hold in every run, checked from the clients' history and from inside the brokers.

- No acknowledged write or committed offset is lost, and nothing that was read is undone.
- Every replica that could be elected has all that is committed.
- Replicas agree below the high watermark.
- An epoch has one leader, in one process.
- A reassignment never takes an ISR below its minimum.
- A replica comes back from a crash with all that it took for synced: see `durability`.
- What an application is told has succeeded is in the log, once and in order: see `deliveries`.
- A transaction is visible whole or not at all, and none hangs: see `outcomes`.
- Compaction keeps each key's latest value, and brings nothing back: see `contents`.
- Each job of a queue ends accepted or dead-lettered: see `queues.ledger`.
"""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from floodmark.cluster.records import NO_LEADER, PartitionState
from floodmark.partition.partition import Partition
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records import batches
from floodmark.protocol.schema import Buffer
from floodmark.storage.log.log import Log
from tests.simulation import contents
from tests.simulation.cluster import Cluster
from tests.simulation.deliveries import Deliveries, Delivery
from tests.simulation.history import Batch, History, Violation, Witness
from tests.simulation.outcomes import Outcomes

_INSPECTION_INTERVAL_S = 0.25
#: A minimum ISR that is raised above this cannot speak for what was committed before.
_COPIES = 2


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
        self._leaders: dict[tuple[PartitionId, int], tuple[int, int]] = {}
        self._producer_ids: set[int] = set()
        self._committed_offset = -1
        self._is_forgiving = False
        #: The last generation of the store in which each partition had its minimum ISR.
        self._whole_in: dict[PartitionId, int] = {}
        self.deliveries = Deliveries()
        self.outcomes = Outcomes(self._counts, self.deliveries)
        #: The producers that have been silent for so long that they may have expired.
        self.retired: set[int] = set()
        self._histories: dict[PartitionId, History] = {}
        self._appended: dict[PartitionId, dict[tuple[int, int], bytes]] = {}
        self._witnesses: dict[Partition, Witness] = {}
        #: What each partition's logs were like when their epochs were last compared.
        self._compared: dict[PartitionId, list[tuple[Log, int, int]]] = {}
        #: What each compacted log was like when it was last read through.
        self._shapes: dict[Log, tuple[int, ...]] = {}
        cluster.on_state.append(self._check_transition)
        cluster.on_leadership.append(self._watch)
        cluster.on_leadership_apart.append(self._watch_appends)

    def history(self, partition_id: PartitionId) -> History:
        if partition_id not in self._histories:
            self._histories[partition_id] = History(self._cluster.name_of(partition_id))
        return self._histories[partition_id]

    def last_appended(self, partition_id: PartitionId) -> bytes:
        return next(reversed(self._appended[partition_id].values()))

    def is_compacted(self, partition_id: PartitionId) -> bool:
        topic = self._cluster.image.topics_by_id[partition_id.topic_id]
        return "compact" in topic.settings.get("cleanup.policy", "")

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """For checks within a broker's process. The next inspection raises what they find."""
        try:
            yield
        except Violation as violation:
            self._deferred = self._deferred or violation

    def raise_deferred(self) -> None:
        if self._deferred:
            raise self._deferred

    def note_delivered(
        self, partition_id: PartitionId, delivery: Delivery, offset: int | None
    ) -> None:
        self.raise_deferred()
        self.deliveries.check_success(self.history(partition_id), delivery, offset)
        keys = [record.key or b"" for record in delivery.records]
        self.note_acknowledged(partition_id, delivery.offset, keys, str(delivery))

    def may_have_forgotten(self, partition_id: PartitionId, producer_id: int) -> bool:
        """Whether a replica that copied the log afresh could lack the producer's last batch."""
        history = self.history(partition_id)
        last = history.last_batches.get(producer_id)
        is_compacted = self.is_compacted(partition_id)
        floor = history.remembered_from if is_compacted else history.deleted_below
        return last is not None and last.header.base_offset < floor

    def note_committed_read(
        self, partition_id: PartitionId, span: range, shown: Iterable[Batch]
    ) -> None:
        is_compacted = self.is_compacted(partition_id)
        contents.check_reading(self.history(partition_id), span, shown, is_compacted=is_compacted)

    def retire_producers(self) -> None:
        for history in self._histories.values():
            self.retired.update(history.last_batches, history.last_markers)
            history.expired_below = history.end_offset

    def note_acknowledged(
        self, partition_id: PartitionId, offset: int, keys: Sequence[bytes], what: str = ""
    ) -> None:
        self._counts["acknowledgements"] += 1
        name = self._cluster.name_of(partition_id)
        self._cluster.trace.note(
            "client", f"{name}: {what or keys[0].decode()} is acknowledged at {offset}"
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
        self.history(partition_id).deleted_below = max(offset, self.deletable_below(partition_id))

    def forgive_losses(self) -> None:
        """For a story that asks for an unclean election."""
        self._is_forgiving = True

    def deletable_below(self, partition_id: PartitionId) -> int:
        return self.history(partition_id).deleted_below

    def check_committed_offset(self, fetched: int) -> None:
        if fetched < self._committed_offset:
            raise Violation(f"the group committed {self._committed_offset}, but has {fetched}")

    def check_no_errors_logged(self) -> None:
        if errors := self._cluster.trace.internal_errors:
            raise Violation(f"a broker logged an exception: {errors[0]}")

    async def keep_inspecting(self) -> None:
        while True:
            await asyncio.sleep(_INSPECTION_INTERVAL_S)
            self.inspect()

    def inspect(self) -> None:
        cluster = self._cluster
        self.raise_deferred()
        self.check_no_errors_logged()
        for partition_id in cluster.image.partitions:
            replicas = cluster.replicas(partition_id)
            for node, replica in replicas.items():
                if replica.leadership:
                    self._check_sole_leader(partition_id, replica.leadership.epoch, node)
                if replica.log.log_start_offset > replica.high_watermark:
                    raise Violation(f"{replica} starts above its high watermark on broker-{node}")
            marks = [replica.high_watermark for replica in replicas.values()]
            self._check_committed(partition_id, marks)
            sound = [(node, r) for node, r in replicas.items() if r.is_online]
            bounds = [(r.log, r.log.generation, r.high_watermark) for _, r in sound]
            if self._compared.get(partition_id) != bounds:
                self._compared[partition_id] = bounds
                for one, other in itertools.combinations(sound, 2):
                    _check_same_epochs(one, other)
            for node, replica in sound:
                if replica.settings.compacts:
                    self._inspect_compacted(node, replica)

    def stuck_partitions(self) -> list[str]:
        """Those on which some replica's last stable offset is below its high watermark."""
        return [
            self._cluster.name_of(partition_id)
            for partition_id in self._cluster.image.partitions
            if any(
                replica.log.last_stable_offset < replica.high_watermark
                for replica in self._cluster.replicas(partition_id).values()
            )
        ]

    def check_final_logs(
        self, partition_id: PartitionId, logs: Mapping[int, Sequence[Buffer]]
    ) -> None:
        """`logs` has each replica's batches, once the cluster has converged."""
        name, floor = self._cluster.name_of(partition_id), self.deletable_below(partition_id)
        for node, replica in self._cluster.replicas(partition_id).items():
            self._check_copy(node, replica, list(batches.split(b"".join(logs[node]))))
        if self.is_compacted(partition_id):
            return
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

    def _watch(self, replica: Partition) -> None:
        if replica.is_leader and replica not in self._witnesses:
            appended = self._appended.setdefault(replica.partition_id, {})
            self._witnesses[replica] = Witness(
                replica, appended, self._note_append, self._extend_history
            )

    def _watch_appends(self, replica: Partition) -> None:
        appended = self._appended.setdefault(replica.partition_id, {})
        Witness(replica, appended, lambda _: None, lambda _: None)

    def _note_append(self, leader: Partition) -> None:
        for listener in self._cluster.on_append:
            listener(leader)

    def _extend_history(self, leader: Partition) -> None:
        history, appended = self.history(leader.partition_id), self._appended[leader.partition_id]
        end_offset = history.end_offset
        with self.deferring():
            while (offset := history.end_offset) < leader.high_watermark and not self._is_forgiving:
                batch = appended.get((leader.log.epochs.span_at(offset)[0], offset))
                if batch is None:
                    raise Violation(f"{leader}: offset {offset} is committed, and nobody wrote it")
                written, ended = history.extend(batch)
                if delivery := self.deliveries.find(written):
                    self.deliveries.note_committed(history, delivery, offset)
                self.outcomes.note_committed(history, written, ended)
        for listener in self._cluster.on_commit if history.end_offset > end_offset else ():
            listener(leader)

    def _inspect_compacted(self, node: int, replica: Partition) -> None:
        """Read its files through when it joins the ISR, and whenever they have been rewritten."""
        log, disk = replica.log, self._cluster.machines[node].disk
        is_in_isr = node in self._cluster.image.partitions[replica.partition_id].isr
        if not is_in_isr or self._is_forgiving or disk.has_rotted or log.is_frozen:
            self._shapes.pop(log, None)
            return
        sealed_bytes = sum(
            s.size for s in log.segments if s.end_offset <= log.manifest.rewritten_offset
        )
        shape = log.generation, log.purged_offset, sealed_bytes
        if self._shapes.get(log) != shape and not any(s.replaced for s in log.segments):
            self._shapes[log] = shape
            data = contents.stored_bytes(disk, log)
            self._check_copy(node, replica, list(batches.split(data)))

    def _check_copy(self, node: int, replica: Partition, stored: Sequence[Batch]) -> None:
        history, who = self.history(replica.partition_id), f"{replica} on broker-{node}"
        floor = self.deletable_below(replica.partition_id)
        contents.check_copy(history, replica.log, stored, floor, who)
        offsets = {header.base_offset for header, _ in stored if header.producer_id >= 0}
        contents.check_producers(history, offsets, who)

    def _learn(self, partition_id: PartitionId, offset: int, key: bytes) -> None:
        earlier = self._known[partition_id].setdefault(offset, key)
        if earlier != key:
            name = self._cluster.name_of(partition_id)
            raise Violation(f"{name}: offset {offset} had {earlier!r}, and now has {key!r}")

    def _check_committed(self, partition_id: PartitionId, marks: Iterable[int]) -> None:
        self._check_electable(
            partition_id, max((self._committed[partition_id], *marks)), "was committed"
        )

    def _check_electable(self, partition_id: PartitionId, end_offset: int, why: str) -> None:
        if self._is_forgiving:
            return
        self._committed[partition_id] = max(self._committed[partition_id], end_offset)
        state = self._cluster.image.partitions[partition_id]
        electable = (*state.isr, *state.eligible)
        # A restore passes over a log with a tail that was never committed, until it is in sync.
        generation = cluster.generation if (cluster := self._cluster.image.cluster) else 0
        if len(state.isr) >= state.min_isr:
            self._whole_in[partition_id] = generation
        copies = _COPIES if self._whole_in.get(partition_id, 0) == generation else 1
        if end_offset and len(electable) + len(state.last_known) < min(state.min_isr, copies):
            raise Violation(f"only {electable} vouch for {self._cluster.name_of(partition_id)}")
        for node in electable:
            replica = self._cluster.machines[node].replica(partition_id)
            if replica and not replica.unreported_losses:
                log = replica.log
                has = log.log_end_offset if self.is_relaxed else log.durable_end_offset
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
        with self.deferring():
            if new.leader_epoch < old.leader_epoch + is_new:
                name = self._cluster.name_of(new.partition_id)
                raise Violation(f"{name}: epoch {new.leader_epoch} is reused")
            if any(node not in new.replicas for node in old.isr) and len(new.isr) < new.min_isr:
                name = self._cluster.name_of(new.partition_id)
                raise Violation(f"{name}: a reassignment took the ISR below its minimum")
            replicas = self._cluster.replicas(new.partition_id).values()
            self._check_committed(new.partition_id, (r.high_watermark for r in replicas))
        if is_new and new.leader != NO_LEADER:
            self._counts["elections"] += 1
            if new.leader not in old.isr:
                source = "eligible replicas" if new.leader in old.eligible else "longest log"
                self._counts[f"elections from the {source}"] += 1
        self._counts["reassignments finished"] += bool(old.target and not new.target)
        self._counts["ISR shrinks"] += len(new.isr) < len(old.isr)
        self._counts["ISR expansions"] += len(new.isr) > len(old.isr)


def _check_same_epochs(one: tuple[int, Partition], other: tuple[int, Partition]) -> None:
    """One leader writes an epoch, so logs whose offsets have the same epochs are the same."""
    logs = one[1].log, other[1].log
    start = max(log.log_start_offset for log in logs)
    end = min(log.high_watermark for log in logs)
    while start < end:
        (epoch, until), (other_epoch, other_until) = (log.epochs.span_at(start) for log in logs)
        if epoch != other_epoch:
            raise Violation(
                f"{one[1]}: offset {start} has epoch {epoch} on broker-{one[0]},"
                f" and {other_epoch} on broker-{other[0]}"
            )
        start = min(until, other_until)
