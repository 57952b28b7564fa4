"""Keeps a little of the disk in reserve, for the work that frees a full one.

When the disk fills, appends are refused and the reserve is given up, so that checkpoints, retention
and the embedded metadata store can go on. Appends resume once the reserve can be taken back.
A disk with few inodes left is full too, and the last of them are left for the same work.
"""

import contextlib
import errno
import logging
from typing import NamedTuple

from floodmark.runtime.disk import Disk, is_shortage, remove_if_present
from floodmark.storage.directory import RESERVE_FILE
from floodmark.storage.layout import OFFSET_INDEX, TIME_INDEX, parse_file_name

logger = logging.getLogger(__name__)

RESERVE_BYTES = 8 << 20
#: The most that the logs' tails may hold: at first, and once the reserve has grown to cover it.
FEW_TAILS_BYTES, MANY_TAILS_BYTES = 2 << 20, 32 << 20
_MARGIN_BYTES = 1 << 20
_AMPLE_BYTES = 4 << 30
#: With fewer free inodes the disk is full, and it stays so until it has twice as many.
INODES_MIN = 32
#: Not even indexes and summaries may take these.
_INODES_RESERVED = 16
#: From here on, data is not kept past its time for a group that has yet to read it.
CROWDED_PERCENT = 80


class Surplus(NamedTuple):
    """How far a disk is above `CROWDED_PERCENT`. It is crowded if either number is above 0."""

    size_bytes: int
    files: int


def require_inodes(disk: Disk, path: str, count: int = _INODES_RESERVED) -> None:
    """Call before making a file. Raises as a full disk does, unless so many inodes are free."""
    if _lacks_inodes(disk, path, count):
        raise OSError(errno.ENOSPC, "No inodes left on device", path)


def _lacks_inodes(disk: Disk, path: str, count: int) -> bool:
    total, free = disk.inodes(path)
    return total > 0 and free < count


class SpaceReserve:
    def __init__(self, disk: Disk, data_dir: str) -> None:
        self._disk = disk
        self.data_dir = data_dir
        self._path = f"{data_dir}/{RESERVE_FILE}"
        self._is_held = False
        self.is_full = False
        #: Whether an append may wait in memory, after which it cannot be refused: the disk is far
        #: from full, and if it fills all at once, the reserve is there.
        self.is_ample = False
        self.tail_bytes_max = FEW_TAILS_BYTES
        #: Set when the tails reach that bound, so that the next check makes room for more.
        self.is_short_of_tails = False

    def give_up(self) -> None:
        self._is_held = self.is_ample = self.is_short_of_tails = False
        self.tail_bytes_max = FEW_TAILS_BYTES
        remove_if_present(self._disk, self._path)

    def give_up_if_needed(self) -> None:
        """Make room for a start. Call it before recovery, while no log is open."""
        disk, data_dir = self._disk, self.data_dir
        if _lacks_inodes(disk, data_dir, _INODES_RESERVED):
            self.give_up()
            self._give_up_indexes()
        elif disk.space(data_dir)[1] < _MARGIN_BYTES:
            self.give_up()

    def surplus(self) -> Surplus:
        counts = self._disk.space(self.data_dir), self._disk.inodes(self.data_dir)
        return Surplus(*(total * (100 - CROWDED_PERCENT) // 100 - free for total, free in counts))

    def ran_out(self) -> None:
        if not self.is_full:
            lacks_inodes = _lacks_inodes(self._disk, self.data_dir, 2 * INODES_MIN)
            message = "The disk of %s is full%s. Writes are refused for now"
            logger.error(message, self.data_dir, ", as it is out of inodes" * lacks_inodes)
        self.is_full = True
        self.give_up()

    def check(self) -> None:
        """Notice that something else has filled the disk, or that there is room again."""
        _, free = self._disk.space(self.data_dir)
        bytes_min = _MARGIN_BYTES if self._is_held else RESERVE_BYTES + 2 * _MARGIN_BYTES
        inodes_min = 2 * INODES_MIN if self.is_full else INODES_MIN
        if free < bytes_min or _lacks_inodes(self._disk, self.data_dir, inodes_min):
            self.ran_out()
        elif not self._is_held:
            self._take(RESERVE_BYTES)
        elif (
            self.is_short_of_tails
            and free >= _AMPLE_BYTES
            and self.tail_bytes_max < MANY_TAILS_BYTES
        ):
            self.tail_bytes_max = MANY_TAILS_BYTES
            self._take(RESERVE_BYTES + MANY_TAILS_BYTES)
        self.is_ample = self._is_held and free >= _AMPLE_BYTES

    def _give_up_indexes(self) -> None:
        """Something else has taken the inodes that a start needs. An index can be built again."""
        disk, data_dir = self._disk, self.data_dir
        for directory in disk.list_directory(data_dir):
            with contextlib.suppress(NotADirectoryError, PermissionError):
                for name in disk.list_directory(f"{data_dir}/{directory}"):
                    if not _lacks_inodes(disk, data_dir, _INODES_RESERVED):
                        return
                    if parse_file_name(name) and name.endswith((OFFSET_INDEX, TIME_INDEX)):
                        disk.remove(f"{data_dir}/{directory}/{name}")

    def _take(self, size: int) -> None:
        try:
            with contextlib.closing(self._disk.open(self._path, create=True)) as file:
                file.allocate(size)
        except OSError as error:
            if not is_shortage(error):
                raise
            self.ran_out()
            return
        if self.is_full:
            logger.warning("The disk of %s has room again. Writes resume", self.data_dir)
        self._is_held, self.is_full = True, False
