"""Writes lines to standard output, and tells when they have arrived, so that a group may commit.

A line has arrived once nothing that happens to this process can lose it, and a write proves only
that the kernel has the bytes. They have arrived in a file once it is synced, and through a pipe or
a local socket once the reader has taken them.
"""

import fcntl
import os
import select
import socket
import stat
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress

from floodmark.admin.errors import BadInput, Failure

_BUFFER_BYTES = 64 * 1024
_IS_LINUX = sys.platform == "linux"
_SYNC_EVERY_S = 1.0
#: No event tells a writer that its pipe is empty. A quick reader is waited for without sleeping.
_EAGER_S = 0.0005
_SLEEP_MAX_S = 0.05


class Output:
    """As it stands, for a terminal or another device, which has the bytes once it takes them."""

    #: Whether each line must arrive before the next is added.
    is_one_by_one = False

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.is_terminal = os.isatty(descriptor)
        self.is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._buffer = bytearray()

    @property
    def is_full(self) -> bool:
        return len(self._buffer) >= _BUFFER_BYTES

    def add(self, line: bytes) -> None:
        self._buffer += line
        self._buffer += b"\n"

    def flush(self) -> None:
        """Returns once the system has taken every byte. Raises BrokenPipeError if nobody reads."""
        rest, self._buffer = memoryview(self._buffer), bytearray()
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except ConnectionError:
                raise BrokenPipeError from None
            except OSError as error:
                raise Failure(
                    f"Cannot write the output: {error.strerror}. Make room, or send it elsewhere."
                ) from None

    def is_abandoned(self) -> bool:
        """Whether nobody wants more, which no flush would show while the topic is quiet."""
        return bool(self._events() & (select.POLLERR | select.POLLHUP))

    def is_wait_due(self) -> bool:
        """Whether `wait_for_arrival` is worth its cost now."""
        return True

    def wait_for_arrival(self, is_cancelled: Callable[[], bool]) -> bool:
        """Whether all that was flushed has arrived. Raises BrokenPipeError if its reader left."""
        return True

    def _events(self) -> int:
        watch = select.poll()
        watch.register(self._descriptor, select.POLLOUT)
        return sum(events for _, events in watch.poll(0))


def open_output(*, tracks_arrival: bool) -> Output:
    if sys.stdout is None:
        raise BadInput("Standard output is closed. Send it to a file or a pipe.")
    descriptor = sys.stdout.fileno()
    return _tracking(descriptor) if tracks_arrival else Output(descriptor)


def _tracking(descriptor: int) -> Output:
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode):
        return _File(descriptor)
    if stat.S_ISCHR(status.st_mode):
        return Output(descriptor)
    if stat.S_ISSOCK(status.st_mode):
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            if _IS_LINUX and (copy.family, copy.type) == (socket.AF_UNIX, socket.SOCK_STREAM):
                return _Socket(descriptor)
    elif _IS_LINUX:
        return _LinuxPipe(descriptor)
    elif sys.platform == "darwin" and not status.st_nlink:  # A named one has a link.
        return _MacPipe(descriptor)
    raise BadInput(
        "A group or queue takes only what was read, which this kind of output does not tell.",
        "Send it to a file, or through a pipe as in `| cat`.",
    )


class _File(Output):
    _synced_at: float | None = None

    def is_wait_due(self) -> bool:
        return self._synced_at is None or time.monotonic() > self._synced_at + _SYNC_EVERY_S

    def wait_for_arrival(self, is_cancelled: Callable[[], bool]) -> bool:
        try:
            _sync(self._descriptor)
            if self._synced_at is None:
                self._sync_name()
        except OSError as error:
            raise Failure(
                f"Cannot sync the output: {error.strerror}. Its last records were not committed."
            ) from None
        self._synced_at = time.monotonic()
        return True

    def _sync_name(self) -> None:
        """The shell may have just made the file, and a power cut would take a new name away."""
        with suppress(FileNotFoundError, PermissionError):
            if sys.platform == "darwin":
                path = fcntl.fcntl(self._descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
            else:
                path = os.readlink(b"/proc/self/fd/%d" % self._descriptor)
            directory = os.open(os.path.dirname(path), os.O_RDONLY)
            try:
                _sync(directory)
            finally:
                os.close(directory)


class _Reader(Output):
    """A reader takes all that there is, though `head` uses one line and a crash loses the rest."""

    is_one_by_one = True

    def wait_for_arrival(self, is_cancelled: Callable[[], bool]) -> bool:
        began = time.monotonic()
        while True:
            # Asked first, since a reader may take the last bytes and then leave or send a signal.
            is_gone, is_given_up = self.is_abandoned(), is_cancelled()
            if self._is_taken():
                return True
            if is_gone:
                raise BrokenPipeError
            if is_given_up:
                return False
            if (waited_s := time.monotonic() - began) < _EAGER_S:
                os.sched_yield()
            else:
                time.sleep(min(waited_s / 4, _SLEEP_MAX_S))

    def _is_taken(self) -> bool:
        raise NotImplementedError

    def _is_zero(self, ioctl: int) -> bool:
        return not any(fcntl.ioctl(self._descriptor, ioctl, bytes(4)))


class _LinuxPipe(_Reader):
    def _is_taken(self) -> bool:
        return self._is_zero(termios.FIONREAD)


class _MacPipe(_Reader):
    def _is_taken(self) -> bool:
        # Its size is what the reader has yet to take, but 0 once the reader has gone.
        return not os.fstat(self._descriptor).st_size and not self.is_abandoned()


class _Socket(_Reader):
    def _is_taken(self) -> bool:
        # A close empties the queue too, but sets an error first if anything was in it.
        return self._is_zero(termios.TIOCOUTQ) and not self._events() & select.POLLERR


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        # Its fsync leaves the data in the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)
