"""The segment files that the event loop holds open: a bounded number, however many logs there are.

Other threads open their own, so that a file is never closed under them.
"""

from collections.abc import Iterable

from floodmark.runtime.disk import Disk, File
from floodmark.storage.log.segment import Segment

OPEN_FILES_MAX = 256

#: One in so many files that are opened takes the place of the oldest, and the rest the newest's.
_AGING = 8


class OpenFiles:
    def __init__(self, disk: Disk) -> None:
        self.disk = disk
        #: Oldest first.
        self._files: dict[str, File] = {}
        self._opened = 0

    def get(self, path: str, *, create: bool = False) -> File:
        file = self._files.get(path)
        if file is None:
            if len(self._files) >= OPEN_FILES_MAX:
                # Logs are written in turn. Were the oldest always closed, one log more than there
                # is room for would make every write open its file.
                self._opened += 1
                self.close(
                    next(reversed(self._files) if self._opened % _AGING else iter(self._files))
                )
            file = self._files[path] = self.disk.open(path, create=create)
        return file

    def close(self, path: str) -> None:
        if file := self._files.pop(path, None):
            file.close()

    def close_segments(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            self.close(segment.path)

    def close_all(self) -> None:
        for path in list(self._files):
            self.close(path)
