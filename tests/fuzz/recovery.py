"""A start on a damaged data directory, on the simulated disk.

An input's first byte picks a moment of `histories`, and each six bytes after it harm one file. The
outcome must be a `DirectoryError`, or logs that are each reported as damaged or are sound: they
serve only batches that were written, in order, take another, and are the same after a restart.
No acknowledged batch may be missing without a report, as long as the journal is whole.
"""

import asyncio
import struct
from collections.abc import Iterator
from random import Random

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import Record
from floodmark.runtime.disk import read_file, write_file
from floodmark.storage.directory import CHECKPOINT_FILE, JOURNAL_FILE, RESERVE_FILE
from floodmark.storage.errors import DirectoryError
from floodmark.storage.log.log import Log
from floodmark.storage.log_manager import LogManager
from tests.fuzz.histories import append, history, open_on, read_all
from tests.simulation import loop
from tests.simulation.disk import FakeDisk
from tests.simulation.environment import EPOCH_MS

#: What to do, to which file, where, and two numbers whose meaning depends on what.
_HARM = struct.Struct(">BBHBB")
_FLIP, _FILL, _CUT, _REMOVE, _EXTEND, _SHIFT, _AGE = range(7)


def seeds() -> Iterator[bytes]:
    random = Random(0)
    for moment in range(len(history().moments)):
        yield bytes([moment])
        for harm in range(_AGE + 1):
            yield bytes([moment, harm]) + random.randbytes(_HARM.size - 1)


def check(data: bytes) -> object:
    if not data:
        return None
    moments = history().moments
    moment = moments[data[0] % len(moments)]
    disk = moment.disk.after_process_death()
    paths = [path for path, _ in disk.files() if not path.endswith(RESERVE_FILE)]
    promised = moment.promised
    for at in range(1, len(data) - _HARM.size + 1, _HARM.size):
        harm, file, *numbers = _HARM.unpack_from(data, at)
        harm, path = harm % (_AGE + 1), paths[file % len(paths)]
        _do_harm(disk, path, harm, *numbers)
        if path.endswith(JOURNAL_FILE) or (harm == _AGE and path.endswith(CHECKPOINT_FILE)):
            promised = {}  # Nothing tells rounds that are gone from rounds that never were.
    return loop.run(_start(disk, promised)), disk.digest


def _do_harm(disk: FakeDisk, path: str, harm: int, place: int, first: int, second: int) -> None:
    if (found := read_file(disk, path)) is None:
        return
    content = bytearray(found)
    at = place % (len(content) or 1)
    if harm == _FLIP and content:
        content[at] ^= first or 1
    elif harm == _FILL:
        content[at : at + first * 8] = bytes([second]) * len(content[at : at + first * 8])
    elif harm == _CUT:
        del content[at:]
    elif harm == _EXTEND:
        content += content[at : at + first * 8] if second & 1 else bytes([second]) * first
    elif harm == _SHIFT:
        piece = content[at : at + first * 8]
        target = second * len(content) // 256
        content[target : target + len(piece)] = piece[: len(content) - target]
    elif harm == _AGE:  # The file as it was at another moment, as a careless restore leaves it.
        moments = history().moments
        content[:] = read_file(moments[first % len(moments)].disk, path) or content
    disk.remove(path)
    if harm != _REMOVE:
        write_file(disk, path, bytes(content))


async def _start(disk: FakeDisk, promised: dict[str, int]) -> object:
    failures: list[BaseException] = []
    async with asyncio.timeout(3600):
        try:
            storage = await open_on(disk, failures)
        except DirectoryError as error:
            return str(error)
        sound = {}
        for partition, log in storage.logs.items():
            if (held := await _held(storage, log)) is not None:
                assert history().written.issuperset(held), "a log serves what was never written"
                is_whole = log.log_end_offset >= promised.get(log.manifest.topic_name, 0)
                assert is_whole or log.manifest.suspect, "acknowledged batches are silently gone"
                batch = batches.build([Record(b"new", b"", EPOCH_MS)])
                sound[partition] = [*held, append(log, batch, max(log.epochs.latest_epoch, 0))]
        assert promised.keys() <= {log.manifest.topic_name for log in storage.logs.values()}
        await storage.close()

        storage = await open_on(disk, failures)
        for partition, held in sound.items():
            assert await _held(storage, storage.logs[partition]) == held, "a restart changed a log"
        await storage.abandon()
    if failures:
        raise failures[0]
    return list(sound.values())


async def _held(storage: LogManager, log: Log) -> list[bytes] | None:
    """None if the log is reported as damaged."""
    if log.damage:
        return None
    try:
        await storage.reader.offset_of_max_timestamp(log, log.log_end_offset)
        return await read_all(storage, log)
    except KafkaError as error:
        assert error.code == ErrorCode.KAFKA_STORAGE_ERROR and log.damage, error
        return None
