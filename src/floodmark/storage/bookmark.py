"""The `bookmark` file: how far this directory has followed the metadata store.

It has two slots, which are written in turn and in place. So a torn write leaves the previous
bookmark readable, and a full disk cannot prevent a write.
"""

import contextlib
import dataclasses
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from floodmark.runtime.disk import Disk, read_file
from floodmark.storage.layout import add_checksum, strip_checksum

BOOKMARK_FILE = "bookmark"

#: Room for about a thousand brokers.
_SLOT_BYTES = 32 << 10
_SIZE = struct.Struct(">I")


@dataclass(frozen=True, slots=True)
class SavedBookmark:
    #: Counts the writes to the file.
    sequence: int = 0
    #: The store has held this broker's `Bookmark` with this count, and must never hold less.
    count: int = 0
    #: Where the counting last began anew. It is saved before it is used, so none is used twice.
    first_count: int = 0
    #: False after a clean stop. A copy of a directory that was in use looks like a crash.
    is_running: bool = True
    wall_ms: int = 0
    #: The id and the count of each member, as the store had them along with `count`.
    seen: tuple[tuple[int, int], ...] = ()
    #: The brokers' run-time settings, by their record's key.
    overrides: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    #: The store's record of the feature levels, as it is stored. Empty if there was none.
    features: str = ""


def read(disk: Disk, data_dir: str) -> SavedBookmark:
    data = read_file(disk, f"{data_dir}/{BOOKMARK_FILE}") or b""
    slots = (_decode(data[start : start + _SLOT_BYTES]) for start in (0, _SLOT_BYTES))
    return max(slots, key=lambda bookmark: bookmark.sequence)


def prepare(disk: Disk, data_dir: str) -> SavedBookmark:
    """Make the file and what it holds durable: the last run may have died before a sync."""
    with contextlib.closing(disk.open(f"{data_dir}/{BOOKMARK_FILE}", create=True)) as file:
        file.allocate(2 * _SLOT_BYTES)
        file.sync()
    disk.sync_directory(data_dir)
    return read(disk, data_dir)


def write(disk: Disk, data_dir: str, bookmark: SavedBookmark) -> None:
    """`bookmark.sequence` must be one more than that of the last write."""
    data = _encode(bookmark)
    if len(data) > _SLOT_BYTES:
        # A restore then knows less, and sets more aside. The count is what must not be lost.
        data = _encode(dataclasses.replace(bookmark, seen=(), overrides={}))
    with contextlib.closing(disk.open(f"{data_dir}/{BOOKMARK_FILE}")) as file:
        file.write(bookmark.sequence % 2 * _SLOT_BYTES, data)
        file.sync()


def _encode(bookmark: SavedBookmark) -> bytes:
    wrapped = add_checksum(json.dumps(dataclasses.asdict(bookmark)).encode())
    return _SIZE.pack(len(wrapped)) + wrapped


def _decode(slot: bytes) -> SavedBookmark:
    size = int.from_bytes(slot[: _SIZE.size])
    text = strip_checksum(slot[_SIZE.size : _SIZE.size + size])
    if not text:
        return SavedBookmark()
    content = json.loads(text)
    return SavedBookmark(**content | {"seen": tuple(map(tuple, content["seen"]))})
