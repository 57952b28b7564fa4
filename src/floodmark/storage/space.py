"""Keeps a little of the disk in reserve, for the work that frees a full one.

When the disk fills, appends are refused and the reserve is given up, so that checkpoints, retention
and the embedded metadata store can go on. Appends resume once the reserve can be taken back.
"""

import contextlib
import logging

from floodmark.runtime.disk import Disk, is_shortage, remove_if_present
from floodmark.storage.directory import RESERVE_FILE

logger = logging.getLogger(__name__)

RESERVE_BYTES = 8 << 20
_MARGIN_BYTES = 1 << 20
_AMPLE_BYTES = 4 << 30


class SpaceReserve:
    def __init__(self, disk: Disk, data_dir: str) -> None:
        self._disk = disk
        self._data_dir = data_dir
        self._path = f"{data_dir}/{RESERVE_FILE}"
        self._is_held = False
        self.is_full = False
        #: Whether a write may be promised before it is made: the disk is far from full, and if it
        #: fills all at once, the reserve is there.
        self.is_ample = False

    def give_up(self) -> None:
        self._is_held = self.is_ample = False
        remove_if_present(self._disk, self._path)

    def give_up_if_needed(self) -> None:
        if self._disk.space(self._data_dir)[1] < _MARGIN_BYTES:
            self.give_up()

    def ran_out(self) -> None:
        if not self.is_full:
            logger.error("The disk of %s is full. Writes are refused for now", self._data_dir)
        self.is_full = True
        self.give_up()

    def check(self) -> None:
        """Notice that something else has filled the disk, or that there is room again."""
        _, free = self._disk.space(self._data_dir)
        if free < (_MARGIN_BYTES if self._is_held else RESERVE_BYTES + 2 * _MARGIN_BYTES):
            self.ran_out()
        elif not self._is_held:
            self._take()
        self.is_ample = self._is_held and free >= _AMPLE_BYTES

    def _take(self) -> None:
        try:
            with contextlib.closing(self._disk.open(self._path, create=True)) as file:
                file.allocate(RESERVE_BYTES)
        except OSError as error:
            if not is_shortage(error):
                raise
            self.ran_out()
            return
        if self.is_full:
            logger.warning("The disk of %s has room again. Writes resume", self._data_dir)
        self._is_held, self.is_full = True, False
