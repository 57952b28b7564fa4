"""Storage on a fake disk, with a model beside it that follows every operation."""

import asyncio
import dataclasses
import functools
from random import Random

from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import Record
from floodmark.storage.log.log import LogConfig
from floodmark.storage.log.reader import TimestampAndOffset
from floodmark.storage.log_manager import StorageOptions, open_storage
from tests.simulation import loop
from tests.simulation.disk import FakeDisk
from tests.simulation.environment import FakeClock, Latency, fake_environment
from tests.unit.storage.model import Batch, Expected, read_from, verify

DATA_DIR = "/var/data"
JOURNAL = f"{DATA_DIR}/journal"
JOURNAL_BYTES = 64 << 10
#: More than a round of this journal takes, so it is synced in its segment.
LARGE = 17_000
POLICY = LogConfig(segment_bytes=40_000, index_interval_bytes=512)


def simulated(test):
    """Run an async test on the virtual loop, with a limit on virtual time."""

    async def limited(*args, **kwargs):
        async with asyncio.timeout(3600):
            return await test(*args, **kwargs)

    @functools.wraps(test)
    def run(*args, **kwargs):
        return loop.run(limited(*args, **kwargs))

    return run


def partition(name):
    return PartitionId(name.encode().ljust(16, b"."), 0)


def segment_path(name, base_offset=0, extension=".log"):
    return f"{DATA_DIR}/{name}-0/{base_offset:020d}{extension}"


class Rig:
    """One life of a broker's storage. Logs go by their topic's name."""

    #: Set it to 1, and checkpoints and recoveries sync the filesystem in place of each file.
    many_logs = 128

    def __init__(self, disk=None, *, seed=0, policy=POLICY, journal_bytes=JOURNAL_BYTES):
        self.random = Random(seed)
        self.disk = disk or FakeDisk(Random(seed))
        self.policy = policy
        self.journal_bytes = journal_bytes
        self.clock = FakeClock()
        self.latency = Latency(self.random)
        self.failures = []
        self.model = {}
        self.logs = {}

    async def open(self, expected=None):
        """Recover, and check the outcome if there is an expectation."""
        environment = fake_environment(
            self.disk, self.random, clock=self.clock, latency=self.latency
        )
        options = StorageOptions(DATA_DIR, 1, self.journal_bytes, many_logs=self.many_logs)
        self.storage = await open_storage(environment, options, self.failures.append)
        self.storage._flusher.tails.busy_appends = 0  # So that the shortest test has tails.
        self.logs = {log.manifest.topic_name: log for log in self.storage.logs.values()}
        for log in self.logs.values():
            log.configure(self.policy)
        if expected is not None:
            assert self.logs.keys() <= expected.keys(), "a deleted log came back"
            for name, wanted in expected.items():
                assert name in self.logs or wanted.may_be_absent, f"log {name} is gone"
                if log := self.logs.get(name):
                    self.model[name] = await verify(self.storage, log, wanted, self.random)
        return self

    def promises(self):
        """What must be true after a crash at this moment."""
        promised = {name: dataclasses.replace(wanted) for name, wanted in self.model.items()}
        for name, wanted in promised.items():
            log = self.logs.get(name)
            if log and not log.is_frozen:
                end = log.stored_end_offset if log.config.strict else log.durable_end_offset
                wanted.stable = max(wanted.stable, end)
        return promised

    async def restart(self, disk, *, check=True):
        seed = self.random.getrandbits(32)
        rig = Rig(disk, seed=seed, policy=self.policy, journal_bytes=self.journal_bytes)
        return await rig.open(self.promises() if check else None)

    async def power_cut(self, *, check=True):
        return await self.restart(self.disk.after_power_loss(), check=check)

    async def stop_and_start(self):
        await self.storage.close()
        return await self.power_cut()

    async def create(self, *names):
        self.model |= {name: Expected() for name in names}
        await self.storage.create([(partition(name), name) for name in names])
        for name in names:
            self.model[name].may_be_absent = False
            self.logs[name] = self.storage.logs[partition(name)]
            self.logs[name].configure(self.policy)

    def batch(self, offset, size=100, *, epoch=0, count=3, timestamp=None, **producer):
        records = [
            Record(
                None,
                self.random.randbytes(size // count),
                timestamp or self.clock.wall_ms() + self.random.randrange(-20, 20),
            )
            for _ in range(count)
        ]
        data = batches.build(records, **producer)
        header = batches.place(data, offset, epoch)
        stamps = (TimestampAndOffset(r.timestamp, offset + n, epoch) for n, r in enumerate(records))
        return Batch(header, bytes(data), tuple(stamps))

    def append(self, name, size=100, *, new_epoch=False, **options):
        log = self.logs[name]
        epoch = max(log.epochs.latest_epoch, 0) + new_epoch
        batch = self.batch(log.log_end_offset, size, epoch=epoch, **options)
        wanted = self.model[name]
        wanted.batches += (batch,)
        try:
            log.append(batch.data, [batch.header], self.clock.wall_ms())
        except Exception:
            wanted.batches = wanted.batches[:-1]
            raise
        return batch

    def produce(self, name, size=100, **options):
        """Append as one of a few idempotent producers, or as a plain one."""
        producer_id, sequence = self.random.randrange(-1, 3), self.logs[name].log_end_offset
        producer = {"producer_id": producer_id, "producer_epoch": 0, "base_sequence": sequence}
        return self.append(name, size, **producer, **options)

    async def stable(self):
        """Wait until every append so far could be acknowledged."""
        async with asyncio.timeout(30):
            while not self.failures and any(
                log.stored_end_offset < log.log_end_offset for log in self.logs.values()
            ):
                await asyncio.sleep(0.0005)

    async def write(self, name, size=100, **options):
        batch = self.append(name, size, **options)
        await self.stable()
        return batch

    async def read(self, name, offset=0):
        return await read_from(self.storage, self.logs[name], offset)

    async def truncate(self, name, offset):
        wanted = self.model[name]
        kept = self.promises()[name]
        kept.cut(offset)
        wanted.stable = min(kept.stable, kept.end)
        wanted.start = min(wanted.start, kept.end)
        await self.storage.truncate_to(self.logs[name], offset)
        wanted.cut(offset)
        wanted.start_asked = min(wanted.start_asked, wanted.end)

    async def advance_log_start_offset(self, name, offset):
        log, wanted = self.logs[name], self.model[name]
        log.high_watermark = max(log.high_watermark, offset)
        wanted.start_asked = max(wanted.start_asked, offset)
        await self.storage.advance_log_start_offset(log, offset)
        if not log.is_frozen:
            wanted.start = max(wanted.start, log.log_start_offset)

    async def truncate_fully_and_start_at(self, name, offset):
        self.model[name].restarting_at = offset
        await self.storage.truncate_fully_and_start_at(self.logs[name], offset)
        self.model[name] = Expected((), offset, offset, offset, offset, may_be_absent=False)

    async def delete(self, name):
        self.model[name] = self.promises()[name]
        self.model[name].may_be_absent = True
        await self.storage.delete([self.logs.pop(name)])
        del self.model[name]


async def started(*names, **options):
    rig = await Rig(**options).open({})
    await rig.create(*names)
    return rig


async def survivors(rig, count=12):
    """Recoveries from several outcomes of a power cut, each checked against the model."""
    promises = rig.promises()
    disks = [rig.disk.after_power_loss(Random(seed)) for seed in range(count)]
    return [await Rig(disk).open(promises) for disk in disks]


def on_next(disk, call, path, action):
    """Have the loop run `action` after that call, but before its completion is reported."""

    def step(*current):
        if current == (call, path):
            disk.step = lambda *_: None
            asyncio.get_running_loop().call_soon(action)

    disk.step = step
