"""Finds the logs at a path, as the next start of a broker would find them.

The journal's appends are written to the disk that is given, so give an `OverlayDisk` to change
nothing. Where the checkpoint or journal is lost, the ledger is made up from the logs' own files.
"""

import contextlib
import dataclasses
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field

from floodmark.protocol.identifiers import PartitionId
from floodmark.runtime.disk import Disk
from floodmark.storage import checkpoint, directory, layout, recovery, rounds, survey
from floodmark.storage.checkpoint import JournalMark
from floodmark.storage.directory import CHECKPOINT_FILE, IDENTITY_FILE, JOURNAL_FILE
from floodmark.storage.errors import DirectoryError
from floodmark.storage.ledger import Kind, Ledger, LogRecord
from floodmark.storage.recovery import Redo
from floodmark.storage.segment import LOG, file_name, parse_file_name
from floodmark.storage.swaps import finish_swaps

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
    record: LogRecord
    bases: list[int]
    redo: Redo = field(default_factory=Redo)
    #: The ledger does not say how far the log was synced, or in which epochs it was written.
    is_guess: bool = False

    def survey(self, disk: Disk) -> survey.Survey:
        if self.is_guess:
            survey.infer(disk, self.directory, self.record, self.bases)
        return survey.survey(disk, self.directory, self.record, self.bases, is_guess=self.is_guess)


@dataclass
class Inventory:
    ledger: Ledger = field(default_factory=Ledger)
    logs: list[FoundLog] = field(default_factory=list)
    #: Why the ledger is out of date or lost. A broker will not start while there is a reason.
    problem: str | None = None
    #: Directories with segments that belong to no log in the ledger.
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
        return dataclasses.replace(
            locate(disk, parent), log_directory=parent, base_offset=parsed[0]
        )
    if IDENTITY_FILE in names:
        return Target(path)
    if disk.exists(f"{parent}/{IDENTITY_FILE}"):
        return Target(parent, path)
    if layout.bases_of(disk, path):
        return Target(None, path)
    raise NotALog(f"{path} holds no {IDENTITY_FILE} and no segments. Give a data directory.")


def select(inventory: Inventory, disk: Disk, target: Target) -> list[FoundLog]:
    """The logs that `target` names. For a single segment, a log that has only that one."""
    path, base = target.log_directory, target.base_offset
    if path is None:
        return inventory.logs
    log = next((log for log in inventory.logs if log.directory == path), None)
    if log is None or (base is not None and base not in log.bases):
        bases = layout.bases_of(disk, path) if base is None else [base]
        if not bases:
            raise NotALog(f"{path} is not the directory of a partition.")
        name = posixpath.basename(path)
        record = LogRecord(0, PartitionId(b"", 0), name, name, bases[0], bases[0])
        return [FoundLog(path, record, bases, is_guess=True)]
    if base is None:
        return [log]
    damage = log.record.damage
    record = dataclasses.replace(
        log.record,
        first_segment=base,
        durable_offset=min([log.record.durable_offset, *(b for b in log.bases if b > base)]),
        damage=damage if damage and damage.file_name == file_name(base) else None,
    )
    return [dataclasses.replace(log, record=record, bases=[base])]


def take_inventory(disk: Disk, data_dir: str, topic_ids: TopicIds = lambda name: None) -> Inventory:
    directory.read_identity(disk, data_dir)  # Refuses a newer format.
    inventory = Inventory()
    redos = _load_ledger(disk, data_dir, inventory)
    ledger, is_guess = inventory.ledger, inventory.problem is not None
    if is_guess:
        _drop_superseded(disk, data_dir, ledger)
    listed = {record.directory_name for record in ledger.records.values()}
    for name in disk.list_directory(data_dir):
        is_stray = name not in listed and _holds_log(disk, f"{data_dir}/{name}")
        if is_stray and not (is_guess and _adopt(disk, data_dir, name, ledger, topic_ids)):
            inventory.unlisted.append(f"{data_dir}/{name}")
    for number, record in ledger.records.items():
        if not record.deleted:
            path, redo = f"{data_dir}/{record.directory_name}", redos.get(number, Redo())
            finish_swaps(disk, path)
            # Not synced: recovery proper writes them again.
            recovery.write_appends(disk, path, record, redo, sync=False)
            bases = [base for base in layout.bases_of(disk, path) if base >= record.first_segment]
            if is_guess:
                _catch_up(disk, path, record, bases)
            inventory.logs.append(FoundLog(path, record, bases, redo, is_guess))
    inventory.logs.sort(key=lambda log: (log.record.topic_name, log.record.partition_id.partition))
    return inventory


def _load_ledger(disk: Disk, data_dir: str, inventory: Inventory) -> dict[int, Redo]:
    try:
        found = checkpoint.read(disk, data_dir)
    except DirectoryError:
        inventory.problem = f"{data_dir}/{CHECKPOINT_FILE} is damaged"
        return {}
    if found is None:
        inventory.problem = f"{data_dir}/{CHECKPOINT_FILE} is missing"
        return {}
    inventory.ledger, mark, clean = found
    if clean:
        return {}
    redos = recovery.replay(disk, data_dir, inventory.ledger, mark, salvage=True)
    if mark.capacity:
        inventory.problem = _replay_rest(disk, data_dir, inventory.ledger, mark, redos)
    for record in inventory.ledger.records.values():
        record.suspect |= record.relaxed
    return redos


def _replay_rest(
    disk: Disk, data_dir: str, ledger: Ledger, mark: JournalMark, redos: dict[int, Redo]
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
                is_known = entry.kind == Kind.CREATE or entry.log_number in ledger.records
                if is_known and entry.kind != Kind.EPOCH:  # Those are taken from the batches.
                    ledger.apply(entry)
                    redo = redos.setdefault(entry.log_number, Redo())
                    if entry.kind == Kind.APPEND and index not in current.damaged:
                        redo.appends.append(entry)
                    elif entry.kind in (Kind.TRUNCATE, Kind.TRUNCATED):
                        redo.appends = []
                    elif entry.kind == Kind.COMPACTING:
                        redo.appends = [a for a in redo.appends if a.offset > entry.offset]
    return problem


def _drop_superseded(disk: Disk, data_dir: str, ledger: Ledger) -> None:
    """Forget each log whose directory has since gone to another topic of the same name."""
    newest = {record.directory_name: number for number, record in sorted(ledger.records.items())}
    for number, record in list(ledger.records.items()):
        named = layout.identify(disk, data_dir, record.directory_name)
        is_replaced = named is not None and named[1] != record.partition_id
        if is_replaced or newest[record.directory_name] != number:
            del ledger.records[number]


def _holds_log(disk: Disk, path: str) -> bool:
    try:
        return any(map(parse_file_name, disk.list_directory(path)))
    except (NotADirectoryError, PermissionError):  # Such as lost+found.
        return False


def _adopt(disk: Disk, data_dir: str, name: str, ledger: Ledger, topic_ids: TopicIds) -> bool:
    named = layout.identify(disk, data_dir, name)
    topic_name, _, partition = name.rpartition("-")
    # A log gets its partition.metadata only when its own files are first synced.
    if named is None and partition.isdecimal() and (topic_id := topic_ids(topic_name)):
        named = topic_name, PartitionId(topic_id, int(partition))
    if named is None or any(named[1] == r.partition_id for r in ledger.records.values()):
        return False
    ledger.records[ledger.next_number] = LogRecord(ledger.next_number, named[1], named[0], name)
    ledger.next_number += 1
    return True


def _catch_up(disk: Disk, path: str, record: LogRecord, bases: list[int]) -> None:
    """Allow for retention and syncs that the ledger has not heard of."""
    record.suspect, record.truncating_to = True, None
    summarized = survey.summarized_end(disk, path)
    record.first_segment = bases[0] if bases else max(record.first_segment, summarized)
    record.start_offset = max(record.start_offset, record.first_segment)
    record.durable_offset = max(record.durable_offset, record.start_offset, summarized)
