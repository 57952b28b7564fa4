"""Finds the logs at a path, as the next start of a broker would find them.

The journal's appends are written to the disk that is given, so give an `OverlayDisk` to change
nothing. Where the checkpoint or journal is lost, the catalog is rebuilt from the logs' own files.
"""

import contextlib
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter

from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.disk import Disk
from floodmark.storage import directory, layout
from floodmark.storage.directory import CHECKPOINT_FILE, IDENTITY_FILE, JOURNAL_FILE
from floodmark.storage.errors import DirectoryError
from floodmark.storage.journal import checkpoint, rounds
from floodmark.storage.journal.rounds import JournalMark
from floodmark.storage.layout import LOG, file_name, parse_file_name
from floodmark.storage.log.journal_entry import EntryKind
from floodmark.storage.log.manifest import Catalog, LogManifest
from floodmark.storage.log.summary import read_summaries
from floodmark.storage.offline.checker import LogCheck, LogChecker, infer_manifest
from floodmark.storage.recovery import startup
from floodmark.storage.recovery.startup import Redo

#: Gives the id of the topic that has a name now, if that is known.
TopicIds = Callable[[str], bytes | None]


class NotALog(Exception):
    """The path is of a kind that the command cannot work on."""


@dataclass(frozen=True)
class Target:
    #: None for files that have been taken out of their data directory.
    data_dir: str | None
    #: None for every log.
    log_directory: str | None = None
    #: None for every segment.
    base_offset: int | None = None


@dataclass
class FoundLog:
    directory: str
    manifest: LogManifest
    bases: list[int]
    redo: Redo = field(default_factory=Redo)
    #: The catalog does not say how far the log was synced, or in which epochs it was written.
    is_guess: bool = False

    def check(self, disk: Disk) -> LogCheck:
        if self.is_guess:
            infer_manifest(disk, self.directory, self.manifest, self.bases)
        return LogChecker(disk, self.directory, self.manifest, self.is_guess).run(self.bases)


@dataclass
class DirectoryContents:
    catalog: Catalog = field(default_factory=Catalog)
    logs: list[FoundLog] = field(default_factory=list)
    #: Why the catalog is out of date or lost. A broker will not start while there is a reason.
    problem: str | None = None
    #: Directories with segments that belong to no log in the catalog.
    unlisted: list[str] = field(default_factory=list)


def locate(disk: Disk, path: str) -> Target:
    """`path` is absolute, and has no links in it."""
    parent, name = posixpath.split(path)
    try:
        names = disk.list_directory(path)
    except NotADirectoryError:
        parsed = parse_file_name(name)
        if parsed is None or parsed[1] != LOG:
            raise NotALog(f"{path} is not a segment, whose name is 20 digits and .log.") from None
        return Target(locate(disk, parent).data_dir, parent, parsed[0])
    if IDENTITY_FILE in names:
        return Target(path)
    if disk.exists(f"{parent}/{IDENTITY_FILE}"):
        return Target(parent, path)
    if layout.base_offsets(disk, path):
        return Target(None, path)
    raise NotALog(f"{path} holds no {IDENTITY_FILE} and no segments. Give a data directory.")


def select(contents: DirectoryContents, disk: Disk, target: Target) -> list[FoundLog]:
    """The logs that `target` names. For a single segment, a log that has only that one."""
    path, base = target.log_directory, target.base_offset
    if path is None:
        return contents.logs
    log = next((log for log in contents.logs if log.directory == path), None)
    if log is None or (base is not None and base not in log.bases):
        bases = layout.base_offsets(disk, path) if base is None else [base]
        if not bases:
            raise NotALog(f"{path} is not the directory of a partition.")
        name = posixpath.basename(path)
        manifest = LogManifest(0, PartitionId(b"", 0), name, name, bases[0], bases[0])
        return [FoundLog(path, manifest, bases, is_guess=True)]
    if base is None:
        return [log]
    damage = log.manifest.damage
    manifest = replace(
        log.manifest,
        first_segment=base,
        durable_offset=min([log.manifest.durable_offset, *(b for b in log.bases if b > base)]),
        damage=damage if damage and damage.file_name == file_name(base) else None,
    )
    return [replace(log, manifest=manifest, bases=[base])]


def read_contents(
    disk: Disk, data_dir: str, topic_ids: TopicIds = lambda name: None
) -> DirectoryContents:
    directory.read_identity(disk, data_dir)  # Refuses a newer format.
    contents = DirectoryContents()
    redos = _load_catalog(disk, data_dir, contents)
    catalog, is_guess = contents.catalog, contents.problem is not None
    if is_guess:
        _drop_superseded(disk, data_dir, catalog)
    listed = {manifest.directory_name for manifest in catalog.manifests.values()}
    for name in disk.list_directory(data_dir):
        if name in listed or not _holds_log(disk, f"{data_dir}/{name}"):
            continue
        if not (is_guess and _add_to_catalog(disk, data_dir, name, catalog, topic_ids)):
            contents.unlisted.append(f"{data_dir}/{name}")
    for number, manifest in catalog.manifests.items():
        if not manifest.deleted:
            path, redo = f"{data_dir}/{manifest.directory_name}", redos.get(number, Redo())
            layout.finish_swaps(disk, path)
            # They need no sync, since a real recovery writes them again.
            startup.write_appends(disk, path, manifest, redo, sync=False)
            bases = [b for b in layout.base_offsets(disk, path) if b >= manifest.first_segment]
            if is_guess:
                _update_from_files(disk, path, manifest, bases)
            contents.logs.append(FoundLog(path, manifest, bases, redo, is_guess))
    contents.logs.sort(key=attrgetter("manifest.topic_name", "manifest.partition_id.partition"))
    return contents


def _load_catalog(disk: Disk, data_dir: str, contents: DirectoryContents) -> dict[int, Redo]:
    try:
        found = checkpoint.read(disk, data_dir)
    except DirectoryError:
        contents.problem = f"{data_dir}/{CHECKPOINT_FILE} is damaged"
        return {}
    if found is None:
        contents.problem = f"{data_dir}/{CHECKPOINT_FILE} is missing"
        return {}
    contents.catalog, mark, clean = found
    if clean:
        return {}
    redos = startup.replay(disk, data_dir, contents.catalog, mark, salvage=True)
    if mark.capacity:
        contents.problem = _replay_rest(disk, data_dir, contents.catalog, mark, redos)
    for manifest in contents.catalog.manifests.values():
        manifest.suspect |= manifest.relaxed
    return redos


def _replay_rest(
    disk: Disk, data_dir: str, catalog: Catalog, mark: JournalMark, redos: dict[int, Redo]
) -> str | None:
    """Take what can be had from the rounds after an unreadable one. Returns what is wrong."""
    path = f"{data_dir}/{JOURNAL_FILE}"
    if not disk.exists(path):
        return f"{path} is missing"
    problem = hole = None
    with contextlib.closing(disk.open(path)) as file:
        if file.size() != mark.capacity:
            return f"{path} has the wrong size"
        for current in rounds.scan(file, mark):
            if hole is None:
                hole = current.position % mark.capacity if current.entries is None else None
                continue
            problem = f"{path} at position {hole} is damaged"
            for index, entry in enumerate(current.entries or ()):
                is_known = entry.kind == EntryKind.CREATE or entry.log_number in catalog.manifests
                if is_known and entry.kind != EntryKind.EPOCH:  # Those are taken from the batches.
                    catalog.apply(entry)
                    redo = redos.setdefault(entry.log_number, Redo())
                    if entry.kind == EntryKind.APPEND and index not in current.damaged:
                        redo.appends.append(entry)
                    elif entry.kind in (EntryKind.TRUNCATE, EntryKind.TRUNCATED):
                        redo.appends = []
                    elif entry.kind == EntryKind.COMPACTING:
                        redo.appends = [a for a in redo.appends if a.offset > entry.offset]
    return problem


def _drop_superseded(disk: Disk, data_dir: str, catalog: Catalog) -> None:
    """Forget each log whose directory has since gone to another topic of the same name."""
    newest = {log.directory_name: number for number, log in sorted(catalog.manifests.items())}
    for number, manifest in list(catalog.manifests.items()):
        named = layout.identify(disk, data_dir, manifest.directory_name)
        is_replaced = named is not None and named[1] != manifest.partition_id
        if is_replaced or newest[manifest.directory_name] != number:
            del catalog.manifests[number]


def _holds_log(disk: Disk, path: str) -> bool:
    try:
        return any(map(parse_file_name, disk.list_directory(path)))
    except (NotADirectoryError, PermissionError):  # Such as lost+found.
        return False


def _add_to_catalog(
    disk: Disk, data_dir: str, name: str, catalog: Catalog, topic_ids: TopicIds
) -> bool:
    named = layout.identify(disk, data_dir, name)
    topic_name, _, partition = name.rpartition("-")
    # A log gets its partition.metadata only when its own files are first synced.
    if named is None and partition.isdecimal() and (topic_id := topic_ids(topic_name)):
        named = topic_name, PartitionId(topic_id, int(partition))
    if named is None or any(named[1] == r.partition_id for r in catalog.manifests.values()):
        return False
    number, catalog.next_number = catalog.next_number, catalog.next_number + 1
    catalog.manifests[number] = LogManifest(number, named[1], named[0], name)
    return True


def _update_from_files(disk: Disk, path: str, manifest: LogManifest, bases: list[int]) -> None:
    """Allow for retention and syncs that the catalog has not heard of."""
    manifest.suspect, manifest.truncating_to = True, None
    # A summary is written after a sync, and outlives the last segment that retention removes.
    summarized = max((found.end_offset for found in read_summaries(disk, path).values()), default=0)
    manifest.first_segment = bases[0] if bases else max(manifest.first_segment, summarized)
    manifest.start_offset = max(manifest.start_offset, manifest.first_segment)
    manifest.durable_offset = max(manifest.durable_offset, manifest.start_offset, summarized)
