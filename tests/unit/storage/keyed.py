"""A log of keyed records and transactions, and what any compacted form of it must still say."""

import copy

from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import CONTROL, TRANSACTIONAL, Record
from floodmark.protocol.records.compression import Compression
from floodmark.protocol.records.markers import Marker, build_marker
from floodmark.storage.compaction.cleanable import CompactionPolicy
from floodmark.storage.log.log import NEVER, LogConfig
from floodmark.storage.log.producers import ProducerStateManager
from floodmark.storage.log.reader import ReadRange
from floodmark.storage.log.transaction_index import TransactionIndex
from tests.unit.storage.rig import started

SMALL_SEGMENTS = LogConfig(segment_bytes=1500, index_interval_bytes=200)
AT_ONCE = CompactionPolicy(delete_retention_ms=0)


class Keyed:
    def __init__(self, rig):
        self.rig = rig
        #: Every record that is committed or outside a transaction, by offset.
        self.committed = {}
        self.pending = {}
        self.sequences = {}

    @classmethod
    async def start(cls, seed=0, policy=SMALL_SEGMENTS):
        return cls(await started("k", seed=seed, policy=policy))

    @property
    def log(self):
        return self.rig.logs["k"]

    def on(self, rig):
        other = copy.copy(self)
        other.rig = rig
        return other

    def put(self, *pairs, producer=-1, transactional=False, codec=Compression.NONE, epoch=None):
        sequence = self.sequences.get(producer, 0) if producer >= 0 else -1
        self.sequences[producer] = sequence + len(pairs)
        now_ms = self.rig.clock.wall_ms()
        batch = batches.build(
            [Record(key, value, now_ms + n) for n, (key, value) in enumerate(pairs)],
            codec=codec,
            attributes=TRANSACTIONAL if transactional else 0,
            producer_id=producer,
            producer_epoch=min(producer, 0),
            base_sequence=sequence,
        )
        self._append(batch, epoch)
        records = {record.offset: record for record in batches.read_records(batch)}
        (self.pending.setdefault(producer, {}) if transactional else self.committed).update(records)

    def end(self, producer, *, commit):
        self._append(build_marker(Marker(producer, 0, commit, 0), self.rig.clock.wall_ms()), None)
        records = self.pending.pop(producer, {})
        self.committed |= records if commit else {}

    async def settle(self):
        await self.rig.stable()
        self.log.high_watermark = self.log.log_end_offset

    async def compact(self, policy=AT_ONCE, *, purge_limit=NEVER, roll=True):
        await self.settle()
        if roll and self.log.segments[-1].size:
            self.log.roll()
        return await self.rig.storage.compact(self.log, policy, purge_limit)

    async def batches(self):
        data = await self.rig.read("k", self.log.log_start_offset)
        return list(batches.split(data))

    async def read_committed(self, bytes_max=400):
        """As a client does: each answer's list of aborted transactions stands by itself."""
        log, records = self.log, []
        offset, end_offset = log.log_start_offset, log.last_stable_offset
        while offset < end_offset:
            span = ReadRange(offset, log.last_stable_offset, bytes_max)
            found = await self.rig.storage.reader.read(log, span)
            data, after = found.records, found.next_offset
            waiting = sorted(log.aborted.overlapping(offset, after), key=lambda a: a.first_offset)
            aborting = set()
            for header, batch in batches.split(data):
                while waiting and waiting[0].first_offset < header.end_offset:
                    aborting.add(waiting.pop(0).producer_id)
                if header.attributes & CONTROL:
                    aborting.discard(header.producer_id)
                elif not (header.attributes & TRANSACTIONAL and header.producer_id in aborting):
                    records += (r for r in batches.read_records(batch) if r.offset >= offset)
            # Compaction may have made one filler that reaches past an end that is out of date.
            assert after > offset or log.last_stable_offset > span.end_offset
            offset = after
        return records

    async def values(self):
        return [(record.key, record.value) for record in await self.read_committed()]

    async def verify(self):
        log = self.log
        assert log.damage is None, f"false corruption: {log.damage}"
        log.high_watermark = log.log_end_offset
        firsts = [min(records) for records in self.pending.values()]
        assert log.last_stable_offset == min(firsts, default=log.log_end_offset)
        found = await self.read_committed()
        for record in found:
            assert self.committed.get(record.offset) == record, "an aborted or changed record"
        stable = [r for o, r in sorted(self.committed.items()) if o < log.last_stable_offset]
        assert _table(found) == _table(stable)

        copied, aborted = ProducerStateManager(), TransactionIndex()  # As a new follower would.
        for header, batch in await self.batches():
            if header.producer_id >= 0:
                copied.replay(header, batch, 0, aborted)
        assert copied.open == log.producers.open
        live = {facts.producer_id: facts.last_sequence for facts in log.producers.describe()}
        assert live.items() <= {f.producer_id: f.last_sequence for f in copied.describe()}.items()

    def _append(self, batch, epoch):
        log = self.log
        header = batches.place(batch, log.log_end_offset, epoch or max(log.epochs.latest_epoch, 0))
        log.append(batch, [header], self.rig.clock.wall_ms())


def write_at_random(keyed, random, count):
    for _ in range(count):
        producer, dice = random.randrange(-1, 4), random.random()
        if producer in keyed.pending and dice < 0.5:
            keyed.end(producer, commit=dice < 0.25)
            continue
        pairs = [
            (b"key%d" % random.randrange(12), random.choice([None, b"", random.randbytes(150)]))
            for _ in range(random.choice([1, 1, 2, 7]))
        ]
        epoch = keyed.log.epochs.latest_epoch + 1 if random.random() < 0.05 else None
        codec = random.choice(list(Compression))
        keyed.put(*pairs, producer=producer, transactional=producer > 0, codec=codec, epoch=epoch)


def _table(records):
    latest = {record.key: record for record in records}
    return {key: record for key, record in latest.items() if record.value is not None}
