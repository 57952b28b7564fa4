"""A process group that cannot outlive this process, however this process ends.

Its leader is a shell that reads a pipe from here. When the kernel closes the pipe, the shell kills
the group. That takes no help from the members, which may be stopped, and unlike Linux's
parent-death signal it is not tied to the thread that started them.
"""

import os
import threading

# A group that is orphaned while a member is stopped gets SIGHUP, which the shell must outlast.
_SCRIPT = "trap '' HUP INT TERM; echo; read _; kill -s KILL 0"


class _Guardian:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pid = 0
        self._lifeline: int | None = None

    def group(self) -> int:
        with self._lock:
            if self._lifeline is None or self._has_ended():
                self._let_go()
                self._spawn()
            return self._pid

    def disown(self) -> None:
        """In a fork, whose copy of the pipe would keep the group alive."""
        self._lock = threading.Lock()
        self._let_go()

    def _has_ended(self) -> bool:
        try:
            return os.waitpid(self._pid, os.WNOHANG)[0] != 0
        except ChildProcessError:
            return True

    def _let_go(self) -> None:
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None

    def _spawn(self) -> None:
        watched, lifeline = os.pipe()
        greeting, greeter = os.pipe()
        streams = [
            (os.POSIX_SPAWN_DUP2, watched, 0),
            (os.POSIX_SPAWN_DUP2, greeter, 1),
            (os.POSIX_SPAWN_DUP2, greeter, 2),
        ]
        with open(greeting, "rb", buffering=0) as ready:
            try:
                self._pid = os.posix_spawn(
                    "/bin/sh", ["sh", "-c", _SCRIPT], {}, file_actions=streams, setpgroup=0
                )
            except OSError:
                os.close(lifeline)
                raise
            finally:
                os.close(watched)
                os.close(greeter)
            self._lifeline = lifeline
            ready.read(1)


_guardian = _Guardian()
os.register_at_fork(after_in_child=_guardian.disown)


def guarded_group() -> int:
    """The id of the group, for `Popen(process_group=...)`."""
    return _guardian.group()
