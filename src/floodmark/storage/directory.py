"""The data directory: its lock, and the file that says whose it is and in what format.

`identity.json` is the counterpart of Kafka's `meta.properties`. These functions block.
"""

import contextlib
import dataclasses
import errno
import itertools
import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from floodmark.runtime.disk import Disk, File, make_directories, read_file, replace_file
from floodmark.storage import layout
from floodmark.storage.errors import DirectoryError

FORMAT_VERSION = 2

IDENTITY_FILE = "identity.json"
CHECKPOINT_FILE = "checkpoint"
JOURNAL_FILE = "journal"
RESERVE_FILE = "reserve"
LOCK_FILE = ".lock"
SET_ASIDE_SUFFIX = ".set-aside"
_COPY_BYTES = 1 << 20
#: Any of these marks one of Apache Kafka's log directories.
_KAFKA_FILES = (
    "meta.properties",
    "__cluster_metadata-0",
    "recovery-point-offset-checkpoint",
    "replication-offset-checkpoint",
)


@dataclass(frozen=True, slots=True)
class Identity:
    node_id: int
    directory_id: str
    #: None until the broker has first reached its metadata store.
    cluster_id: str | None = None
    starts: int = 0
    #: The generation of the cluster's metadata store that this directory last ran on.
    store_generation: int = 0
    format_version: int = FORMAT_VERSION


class FilePart(NamedTuple):
    """A segment's file from `position` on, where the batch with `offset` begins."""

    segment: int
    position: int
    offset: int


def lock(disk: Disk, path: str) -> File:
    try:
        return disk.lock(f"{path}/{LOCK_FILE}")
    except BlockingIOError:
        raise DirectoryError(
            f"The data directory {path} is locked by another Floodmark process."
            " Stop that process, or choose another directory."
        ) from None


def read_identity(disk: Disk, path: str) -> Identity | None:
    data = read_file(disk, f"{path}/{IDENTITY_FILE}")
    if data is None:
        return None
    try:
        content = json.loads(data)
        if content["format_version"] > FORMAT_VERSION:
            raise DirectoryError(
                f"The data directory {path} has format {content['format_version']}, and this"
                f" release reads up to format {FORMAT_VERSION}. Upgrade Floodmark."
            )
        identity = Identity(**content)
        if not isinstance(identity.node_id, int) or not isinstance(identity.starts, int):
            raise TypeError("node_id and starts must be numbers")
    except (ValueError, TypeError, KeyError) as error:
        raise DirectoryError(
            f"{path}/{IDENTITY_FILE} is damaged ({error}). Mend it, or restore it from a backup."
        ) from None
    return identity


def write_identity(disk: Disk, path: str, identity: Identity) -> None:
    text = json.dumps(dataclasses.asdict(identity), indent=2) + "\n"
    replace_file(disk, f"{path}/{IDENTITY_FILE}", text.encode())


def upgrade_format(disk: Disk, path: str, identity: Identity) -> Identity:
    """Call before writing anything else, so that an earlier release never misreads a newer file."""
    if identity.format_version < FORMAT_VERSION:
        identity = dataclasses.replace(identity, format_version=FORMAT_VERSION)
        write_identity(disk, path, identity)
    return identity


def set_aside(disk: Disk, log_directory: str) -> None:
    """Give a log's directory a name that no broker touches. It can be repeated."""
    if disk.exists(log_directory):
        disk.rename(log_directory, _place_aside(disk, log_directory))
    disk.sync_directory(posixpath.dirname(log_directory))


def copy_aside(
    disk: Disk, log_directory: str, parts: Sequence[FilePart], spare_bytes: int
) -> str | None:
    """Copy these to a directory that no broker touches, and return that, unless they are empty.

    It gets its name once it is whole. This raises as a full disk does, unless `spare_bytes` stay.
    """
    sizes = {}
    for part in parts:
        with contextlib.closing(_open_segment(disk, log_directory, part)) as source:
            if (size := source.size() - part.position) > 0:
                sizes[part] = size
    if not sizes:
        return None
    data_dir, place = posixpath.dirname(log_directory), _place_aside(disk, log_directory)
    layout.remove_log(disk, draft := f"{place}.tmp")
    if disk.space(data_dir)[1] < sum(sizes.values()) + spare_bytes:
        raise OSError(errno.ENOSPC, "No space left on device", place)
    try:
        disk.make_directory(draft)
        for part, size in sizes.items():
            path = f"{draft}/{layout.file_name(part.offset)}"
            with (
                contextlib.closing(_open_segment(disk, log_directory, part)) as source,
                contextlib.closing(disk.open(path, create=True)) as target,
            ):
                for at in range(0, size, _COPY_BYTES):
                    target.write(at, source.read(part.position + at, _COPY_BYTES))
                target.sync()
        disk.sync_directory(draft)
        disk.rename(draft, place)
    except OSError:
        layout.remove_log(disk, draft)
        raise
    disk.sync_directory(data_dir)
    return place


def _open_segment(disk: Disk, log_directory: str, part: FilePart) -> File:
    return disk.open(f"{log_directory}/{layout.file_name(part.segment)}")


def _place_aside(disk: Disk, log_directory: str) -> str:
    data_dir, name = posixpath.split(log_directory)
    places = (f"{data_dir}/{name[-220:]}.{n}{SET_ASIDE_SUFFIX}" for n in itertools.count(1))
    return next(place for place in places if not disk.exists(place))


def check_not_kafkas(disk: Disk, path: str) -> None:
    """Kafka takes each directory within its own for a partition, so none may be made there."""
    place = path
    while not any(disk.exists(posixpath.join(place, name)) for name in _KAFKA_FILES):
        if (parent := posixpath.dirname(place)) in (place, ""):
            return
        place = parent
    subject = path if place == path else f"{path} lies within {place}, which"
    raise DirectoryError(
        f"{subject} is a data directory of Apache Kafka. Floodmark cannot take it over, and has not"
        " touched it. Choose another with --data-dir; docs/guides/cluster.md shows how to copy"
        " the data."
    )


def claim(disk: Disk, path: str, fresh: Identity) -> tuple[File, Identity]:
    """Lock the directory for the node `fresh` names. If it is new, give it that identity."""
    check_not_kafkas(disk, path)
    make_directories(disk, path)
    held = lock(disk, path)
    try:
        identity = read_identity(disk, path)
        if identity is None:
            for name in (CHECKPOINT_FILE, JOURNAL_FILE, RESERVE_FILE):
                if disk.exists(f"{path}/{name}"):
                    raise DirectoryError(
                        f"{path} has a file named {name} but no {IDENTITY_FILE}."
                        f" Restore {IDENTITY_FILE}, or choose another directory."
                    )
            _sync_ancestors(disk, path)
            write_identity(disk, path, identity := fresh)
        else:
            disk.sync_directory(path)  # A start that died may not have synced its rename.
        if identity.node_id != fresh.node_id:
            raise DirectoryError(
                f"The data directory {path} belongs to node {identity.node_id}, not to node"
                f" {fresh.node_id}. Use --node-id {identity.node_id}, or another directory."
            )
    except BaseException:
        held.close()
        raise
    return held, identity


def _sync_ancestors(disk: Disk, path: str) -> None:
    """Whoever made the directories, an operator or a start that died, may not have synced them."""
    while (parent := posixpath.dirname(path)) not in (path, ""):
        try:
            disk.sync_directory(path := parent)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EROFS):
                raise
