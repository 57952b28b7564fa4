"""The faults that wait for a request. Each happens once, on whichever broker gets it first."""

import itertools
import threading
from pathlib import Path

from floodmark.testing.control import Fault

#: Few enough to fit the socket's buffer of a broker that is paused.
PENDING_MAX = 64


class PendingFaults:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._faults: list[Fault] = []
        self._numbers = itertools.count()
        self._lock = threading.RLock()

    def add(self, api_key: int, error_code: int = 0, topic: str | None = None) -> None:
        with self._lock:
            if len(self.pending()) >= PENDING_MAX:
                raise RuntimeError(f"{PENDING_MAX} faults are waiting for their requests already.")
            fault = Fault(f"fault-{next(self._numbers)}", api_key, error_code, topic)
            (self.directory / fault.token).touch()
            self._faults.append(fault)

    def pending(self) -> list[Fault]:
        with self._lock:
            self._faults = [f for f in self._faults if (self.directory / f.token).exists()]
            return list(self._faults)
