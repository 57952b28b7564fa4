"""Scripts of storage operations, and the means to crash them before every change to the disk."""

import asyncio
import contextlib
from random import Random

from floodmark.protocol.errors import KafkaError
from floodmark.runtime.disk import SyncError
from tests.simulation.disk import FakeDisk
from tests.unit.storage.rig import LARGE, Rig, simulated


async def appending(rig):
    await rig.create("a", "b")
    for sizes in ([200], [3000, 50, 700], [LARGE], [90, LARGE, 400, 5000], [LARGE, LARGE], [60]):
        for size in sizes:
            rig.produce("a", size, new_epoch=rig.random.random() < 0.3)
            rig.produce("b", 300)
            await asyncio.sleep(rig.random.random() / 1000)
        await rig.stable()


async def wrapping_the_journal(rig):
    await rig.create("a")
    for _ in range(14):
        rig.produce("a", rig.random.randrange(5000, 14_000))
        await rig.stable()


async def _filled(rig):
    await rig.create("a")
    for size in (LARGE, 900, LARGE, 9000, LARGE, 600, LARGE, 300):
        rig.produce("a", size, new_epoch=size < 1000)
    await rig.stable()


async def truncating(rig):
    await _filled(rig)
    await rig.storage.checkpoint()
    for offset in (22, 9, 4, 0):
        rig.produce("a", 500)
        await rig.stable()
        rig.produce("a", LARGE)
        await asyncio.sleep(0)
        await rig.truncate("a", offset)
        rig.produce("a", 700, new_epoch=True)
        await rig.stable()


async def moving_the_start(rig):
    await _filled(rig)
    for offset in (4, 10, 24):
        await rig.advance_log_start_offset("a", offset)
    rig.produce("a")
    await rig.stable()
    await rig.truncate_fully_and_start_at("a", 100)
    rig.produce("a")
    await rig.stable()


async def deleting_and_closing(rig):
    await rig.create("a", "b")
    for _ in range(2):
        rig.produce("a")
        rig.produce("b", LARGE)
        await rig.stable()
        await rig.delete("a")
        await rig.create("a")
    rig.produce("a")
    await rig.storage.close()


async def starting(rig):
    """Every script begins with the first start, and only this one is crashed in it."""


SCRIPTS = [appending, wrapping_the_journal, truncating, moving_the_start, deleting_and_closing]


@simulated
async def record_steps(script, seed):
    """The disk and the promises before each step of `script`, and after the last."""
    rig, moments = Rig(seed=seed), []
    rig.disk.step = lambda *_: moments.append((rig.disk.after_process_death(), rig.promises()))
    await rig.open({})
    if script is not starting:
        moments.clear()
    await script(rig)
    rig.disk.step()
    assert not rig.failures
    return moments


@simulated
async def recover(disk, promises, seed, on_step=None):
    """Check a recovery, and return what it reported."""
    if on_step:
        disk.step = lambda *_: on_step(disk)
    rig = await Rig(disk, seed=seed).open(promises)
    assert not rig.failures
    return rig.promises()


def cut_power_at_every_step(script, seed):
    random, moments = Random(seed), record_steps(script, seed)
    for disk, promises in moments:
        for _ in range(2):
            recover(disk.after_power_loss(random), promises, random.getrandbits(32))
    return len(moments)


def kill_then_cut_power_at_every_step(script, seed):
    random, moments = Random(seed), record_steps(script, seed)
    for disk, promises in moments:
        reported = recover(disk, promises, random.getrandbits(32))
        recover(disk.after_power_loss(random), reported, random.getrandbits(32))
    return len(moments)


def crash_every_step_of_recovery(script, seed, stride):
    random, again = Random(seed), []

    def crash(disk):
        is_killed = random.random() < 0.3
        again.append(disk.after_process_death() if is_killed else disk.after_power_loss(random))

    count = 0
    for disk, promises in record_steps(script, seed)[seed % stride :: stride]:
        first = disk if random.random() < 0.5 else disk.after_power_loss(random)
        recover(first, promises, random.getrandbits(32), crash)
        count += len(again)
        while again:
            recover(again.pop(), promises, random.getrandbits(32))
    return count


def run_at_random(seed, *, lives=4):
    """Overlapping operations on a faulty disk, over several crashes. Counts the appends."""
    random, promises, appends = Random(seed), {}, 0
    disk = FakeDisk(random)
    disk.cold_read_chance = 0.3
    for _ in range(lives):
        if random.random() < 0.3:
            disk.fails_sync = lambda path: random.random() < 0.15
            with contextlib.suppress(SyncError):
                recover(disk, promises, seed)
            disk = disk.after_process_death()
        disk, promises, count = _live(disk, promises, random)
        appends += count
        disk.capacity = None
        if random.random() < 0.5:
            disk = disk.after_power_loss(random)
    reported = recover(disk, promises, seed)
    recover(disk.after_power_loss(random), reported, seed)
    return appends


@simulated
async def _live(disk, promises, random):
    rig = Rig(disk, seed=random.getrandbits(32), journal_bytes=random.choice((64, 128, 256)) << 10)
    rig.policy = rig.policy._replace(strict=random.random() < 0.8, flush_messages=10)
    await rig.open(promises)
    if random.random() < 0.3:
        disk.fails_sync = lambda path: random.random() < 0.03
    if random.random() < 0.3:
        disk.capacity = disk.used_bytes() + random.randrange(100_000)
    changing, tasks, appends = {}, [], 0
    for _ in range(random.randrange(20, 120)):
        name, dice = random.choice("abc"), random.random()
        if name in changing and not changing[name].done():
            pass
        elif name not in rig.logs or dice < 0.1:
            tasks.append(asyncio.ensure_future(_change_log(rig, name, random)))
            changing[name] = tasks[-1]
        elif dice < 0.2:
            offset = random.randint(0, rig.logs[name].stored_end_offset)
            tasks.append(asyncio.ensure_future(rig.advance_log_start_offset(name, offset)))
        elif dice < 0.23:
            await rig.storage.forget_idle_indexes()
            tasks.append(asyncio.ensure_future(rig.storage.checkpoint()))
        else:
            size = random.choice((50, 50, 900, 6000, LARGE))
            try:
                rig.produce(name, size, new_epoch=random.random() < 0.1)
                appends += 1
            except KafkaError:
                assert rig.storage.is_full
        await asyncio.sleep(random.choice((0, 0.0003, 0.003)))
        if rig.failures:
            break
    if random.random() < 0.3:
        await asyncio.gather(*tasks, return_exceptions=True)
        await rig.stable()
    errors = [task.exception() for task in tasks if task.done() and task.exception()]
    for error in (*rig.failures, *errors):
        assert isinstance(error, SyncError), repr(error)
    return disk.after_process_death(), rig.promises(), appends


async def _change_log(rig, name, random):
    dice = random.random()
    if name not in rig.logs:
        await rig.create(name)
    elif dice < 0.15:
        await rig.delete(name)
    elif dice < 0.3:
        await rig.truncate_fully_and_start_at(
            name, rig.logs[name].log_end_offset + random.randint(1, 9)
        )
    else:
        await rig.truncate(name, random.randint(rig.model[name].start_asked, rig.model[name].end))
