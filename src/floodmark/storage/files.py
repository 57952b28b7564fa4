"""The segment files that the event loop holds open: a bounded number, however many there are.

Other threads open their own, so that a file is never closed under them.
"""

from floodmark.runtime.disk import Disk, File

OPEN_FILES_MAX = 256


class OpenFiles:
    def __init__(self, disk: Disk) -> None:
        self.disk = disk
        self._files: dict[str, File] = {}

    def get(self, path: str, *, create: bool = False) -> File:
        file = self._files.get(path)
        if file is None:
            if len(self._files) >= OPEN_FILES_MAX:
                self.close(next(iter(self._files)))
            file = self._files[path] = self.disk.open(path, create=create)
        return file

    def close(self, path: str) -> None:
        if file := self._files.pop(path, None):
            file.close()

    def close_all(self) -> None:
        for path in list(self._files):
            self.close(path)
