"""Recovers a data directory as a broker would, then salvages its corrupt logs. Blocks.

It may stop at any step. A log is marked as damaged before its files change, and until they are all
sound and synced. The journal is retired first, for its positions are those of the old files. A
segment is replaced by a rename, once a copy of the original is durable.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from floodmark.protocol.identifiers import id_to_text
from floodmark.protocol.records import batches
from floodmark.runtime.disk import Disk, File, remove_if_present
from floodmark.storage import directory, layout
from floodmark.storage.directory import CHECKPOINT_FILE, JOURNAL_FILE, LOCK_FILE, RESERVE_FILE
from floodmark.storage.errors import DirectoryError
from floodmark.storage.journal import checkpoint
from floodmark.storage.journal.rounds import JournalMark
from floodmark.storage.layout import OFFSET_INDEX, SUMMARY, TIME_INDEX, file_name
from floodmark.storage.log.cursor import CHUNK_BYTES
from floodmark.storage.log.manifest import Catalog
from floodmark.storage.offline import inspection
from floodmark.storage.offline.checker import Gap, LogCheck, SegmentPlan, SoundBatches
from floodmark.storage.offline.inspection import FoundLog, NotALog, Target, TopicIds
from floodmark.storage.offline.overlay import OverlayDisk
from floodmark.storage.offline.walker import read_around_errors
from floodmark.storage.recovery import startup

KEPT_SUFFIX = ".damaged"

_DRAFT_FILE = "repair.tmp"
_NO_JOURNAL = JournalMark(0, 0, 0)


@dataclass
class LogRepair:
    log: FoundLog
    check: LogCheck
    #: The paths of the copies of damaged files.
    kept: list[str] = field(default_factory=list)


@dataclass
class Repair:
    contents: inspection.DirectoryContents
    logs: list[LogRepair] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)


def repair(
    disk: Disk,
    target: Target,
    now_ms: int,
    *,
    dry_run: bool = False,
    topic_ids: TopicIds = lambda name: None,
) -> Repair:
    data_dir = target.data_dir
    if data_dir is None or target.base_offset is not None:
        raise NotALog("A repair takes a data directory, or a partition's directory within one.")
    directory.read_identity(disk, data_dir)
    if is_in_use(disk, data_dir):
        raise DirectoryError(f"The data directory {data_dir} is in use. Stop its broker first.")
    if dry_run:
        return _plan(OverlayDisk(disk), data_dir, target, topic_ids)
    with contextlib.closing(directory.lock(disk, data_dir)):
        remove_if_present(disk, f"{data_dir}/{RESERVE_FILE}")  # The broker takes it again.
        if identity := directory.read_identity(disk, data_dir):
            directory.upgrade_format(disk, data_dir, identity)
        plan = _plan(disk, data_dir, target, topic_ids)
        if plan.contents.problem:
            for name in (CHECKPOINT_FILE, JOURNAL_FILE):
                plan.kept += _keep_copy(disk, data_dir, name)
            _renew_identity(disk, data_dir, now_ms)
        _recover(disk, data_dir, plan, now_ms)
        for job in plan.logs:
            _salvage(disk, data_dir, job, now_ms)
        _save_catalog(disk, data_dir, plan.contents.catalog)
        return plan


def is_in_use(disk: Disk, data_dir: str) -> bool:
    if not disk.exists(f"{data_dir}/{LOCK_FILE}"):
        return False
    try:
        directory.lock(disk, data_dir).close()
    except DirectoryError:
        return True
    return False


def _plan(disk: Disk, data_dir: str, target: Target, topic_ids: TopicIds) -> Repair:
    plan = Repair(inspection.read_contents(disk, data_dir, topic_ids))
    if plan.contents.problem and target.log_directory:
        raise DirectoryError(
            f"{plan.contents.problem}, which concerns every partition."
            f" Run: floodmark log repair {data_dir}"
        )
    for log in inspection.select(plan.contents, disk, target):
        if log.manifest.number not in plan.contents.catalog.manifests:
            raise NotALog(f"{log.directory} is not among the logs of {data_dir}.")
        found = log.check(disk)
        if found.faults or log.manifest.damage:
            log.manifest.damage = min(found.faults, default=log.manifest.damage)
            log.manifest.suspect = True
            gaps = [log.manifest.first_gap, *(start for start, _ in found.lost)]
            log.manifest.first_gap = min((gap for gap in gaps if gap is not None), default=None)
            plan.logs.append(LogRepair(log, found))
    return plan


def _renew_identity(disk: Disk, data_dir: str, now_ms: int) -> None:
    """Whole logs may be gone, which a cluster learns by finding this to be another directory."""
    if identity := directory.read_identity(disk, data_dir):
        seed = f"{identity.directory_id} {now_ms}".encode()
        renewed = id_to_text(hashlib.sha256(seed).digest()[:16])
        directory.write_identity(disk, data_dir, replace(identity, directory_id=renewed))


def _recover(disk: Disk, data_dir: str, plan: Repair, now_ms: int) -> None:
    """Logs that are deleted stay in the catalog, for the broker to remove."""
    for log in plan.contents.logs:
        log.manifest.relaxed = False
        startup.restore_log(disk, data_dir, log.manifest, log.redo, now_ms)
    disk.sync_directory(data_dir)
    _save_catalog(disk, data_dir, plan.contents.catalog)


def _save_catalog(disk: Disk, data_dir: str, catalog: Catalog) -> None:
    checkpoint.write(disk, data_dir, checkpoint.capture(catalog, _NO_JOURNAL, clean=False))


def _salvage(disk: Disk, data_dir: str, job: LogRepair, now_ms: int) -> None:
    path, manifest = job.log.directory, job.log.manifest
    changed = [plan for plan in job.check.segments if plan.differs]
    disk.make_directory(path)
    disk.sync_directory(data_dir)
    if changed:
        # Later summaries go too, since their producer state counts the lost batches.
        for base in layout.base_offsets(disk, path, SUMMARY):
            if base >= changed[0].base_offset:
                disk.remove(f"{path}/{file_name(base, SUMMARY)}")
        for plan in changed:
            for extension in (OFFSET_INDEX, TIME_INDEX):
                remove_if_present(disk, f"{path}/{file_name(plan.base_offset, extension)}")
        disk.sync_directory(path)
    for plan in changed:
        name = file_name(plan.base_offset)
        job.kept += _keep_copy(disk, path, name)
        if plan.pieces:
            _put(disk, path, name, _content(disk, f"{path}/{name}", plan))
        else:
            disk.remove(f"{path}/{name}")
            disk.sync_directory(path)
    manifest.damage = None
    if left := startup.restore_log(disk, data_dir, manifest, startup.Redo(), now_ms).damage:
        raise DirectoryError(f"The repair did not hold: {left.describe(path)}. Check the disk.")
    topic_id = manifest.partition_id.topic_id
    layout.write_metadata_files(disk, path, topic_id, manifest.epochs.to_text())
    disk.sync_directory(path)


def _content(disk: Disk, path: str, plan: SegmentPlan) -> Iterator[bytes]:
    for piece in plan.pieces:
        if isinstance(piece, Gap):
            yield bytes(batches.build_empty(*piece))
            continue
        with contextlib.closing(disk.open(path)) as file:
            if isinstance(piece, SoundBatches):
                yield from _chunks(file, piece.position, piece.position + piece.size)
            else:
                yield piece.header.pack()
                start = piece.position + batches.HEADER_BYTES
                yield from _chunks(file, start, piece.position + piece.header.size)


def _keep_copy(disk: Disk, parent: str, name: str) -> list[str]:
    """Copy a file, if it exists, to a name that nothing has. Returns the copy's path."""
    if not disk.exists(f"{parent}/{name}"):
        return []
    copy, attempt = f"{name}{KEPT_SUFFIX}", 1
    while disk.exists(f"{parent}/{copy}"):
        attempt += 1
        copy = f"{name}{KEPT_SUFFIX}.{attempt}"
    with contextlib.closing(disk.open(f"{parent}/{name}")) as file:
        _put(disk, parent, copy, _chunks(file, 0, file.size()))
    return [f"{parent}/{copy}"]


def _chunks(file: File, start: int, end: int) -> Iterator[bytes]:
    for position in range(start, end, CHUNK_BYTES):
        yield read_around_errors(file, position, min(CHUNK_BYTES, end - position))


def _put(disk: Disk, parent: str, name: str, content: Iterable[bytes]) -> None:
    draft = f"{parent}/{_DRAFT_FILE}"
    remove_if_present(disk, draft)
    try:
        with contextlib.closing(disk.open(draft, create=True)) as file:
            position = 0
            for chunk in content:
                file.write(position, chunk)
                position += len(chunk)
            file.sync()
    except OSError:
        remove_if_present(disk, draft)  # It may be what filled the disk.
        raise
    disk.rename(draft, f"{parent}/{name}")
    disk.sync_directory(parent)
