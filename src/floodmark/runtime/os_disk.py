"""The real disk, on Linux and macOS. What it creates is private to its owner."""

import errno
import fcntl
import os
import sys
from collections.abc import Sequence

from floodmark.runtime.disk import Bytes, Filesystem, SyncError
from floodmark.runtime.os_filesystem import open_filesystem
from floodmark.runtime.private_files import DIRECTORY_MODE, FILE_MODE

_ZEROS_BYTES = 1 << 20

if sys.platform == "darwin":

    def _sync(descriptor: int) -> None:
        # fsync on macOS leaves the data in the drive's own cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)

    _sync_directory = _sync
else:
    _sync = os.fdatasync
    _sync_directory = os.fsync


class OsFile:
    __slots__ = ("_descriptor", "_path")

    def __init__(self, path: str, flags: int) -> None:
        self._path = path
        self._descriptor = os.open(path, flags | os.O_CLOEXEC, FILE_MODE)

    def read(self, position: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, position)
        while len(data) < size:
            more = os.pread(self._descriptor, size - len(data), position + len(data))
            if not more:
                break
            data += more
        return data

    def read_cached(self, position: int, size: int) -> Bytes | None:
        if not hasattr(os, "RWF_NOWAIT"):
            return None
        buffer = bytearray(size)
        try:
            count = os.preadv(self._descriptor, [buffer], position, os.RWF_NOWAIT)
        except OSError:
            return None  # Not cached, or not supported here. A plain read reports real errors.
        return buffer if count == size else None

    def write(self, position: int, data: Bytes) -> None:
        try:
            written = os.pwrite(self._descriptor, data, position)
            while written < len(data):
                rest = memoryview(data)[written:]
                written += os.pwrite(self._descriptor, rest, position + written)
        except OSError as error:
            error.filename = self._path
            raise

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def allocate(self, size: int) -> None:
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._descriptor, 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    error.filename = self._path
                    raise
        for position in range(self.size(), size, _ZEROS_BYTES):
            self.write(position, bytes(min(_ZEROS_BYTES, size - position)))

    def sync(self) -> None:
        try:
            _sync(self._descriptor)
        except OSError as error:
            raise SyncError(error.errno, error.strerror, self._path) from None

    def lock(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class _JournalFile(OsFile):
    """One call writes and syncs, so a round asks for the interpreter's lock once less."""

    __slots__ = ()

    def write(self, position: int, data: Bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                written = os.pwritev(self._descriptor, [rest], position, os.RWF_DSYNC)
                position, rest = position + written, rest[written:]
        except OSError as error:
            raise SyncError(error.errno, error.strerror, self._path) from None

    def sync(self) -> None:
        """Every write has been synced."""


class OsDisk:
    def __init__(self, *, read_only: bool = False) -> None:
        self._access = os.O_RDONLY if read_only else os.O_RDWR

    def open(self, path: str, *, create: bool = False) -> OsFile:
        return OsFile(path, self._access | (os.O_CREAT if create else 0))

    def open_journal(self, path: str) -> OsFile:
        return _JournalFile(path, self._access) if hasattr(os, "RWF_DSYNC") else self.open(path)

    def lock(self, path: str) -> OsFile:
        file = self.open(path, create=self._access == os.O_RDWR)
        try:
            file.lock()
        except OSError:
            file.close()
            raise
        return file

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def list_directory(self, path: str) -> Sequence[str]:
        return sorted(os.listdir(path))

    def make_directory(self, path: str) -> None:
        try:
            os.mkdir(path, DIRECTORY_MODE)
        except FileExistsError:
            if not os.path.isdir(path):
                raise

    def remove_directory(self, path: str) -> None:
        os.rmdir(path)

    def sync_directory(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
        try:
            _sync_directory(descriptor)
        except OSError as error:
            raise SyncError(error.errno, error.strerror, path) from None
        finally:
            os.close(descriptor)

    def open_filesystem(self, path: str) -> Filesystem | None:
        return open_filesystem(path)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def space(self, path: str) -> tuple[int, int]:
        status = os.statvfs(path)
        return status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize

    def inodes(self, path: str) -> tuple[int, int]:
        status = os.statvfs(path)
        return status.f_files, status.f_favail
