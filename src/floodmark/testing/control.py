"""What a `Cluster` says to its brokers: lines of JSON, on a socket pair that each one inherits.

The pair has no address, so nothing but the process that started a broker can reach its controls.
"""

import itertools
import json
import socket
import threading
from pathlib import Path
from typing import Any, NamedTuple

#: The client id of the cluster's own requests, which no fault touches.
OWN_CLIENT_ID = "floodmark.testing"

#: Few enough to fit the socket's buffer of a broker that is paused.
PENDING_MAX = 64
_READ_BYTES = 1 << 16


class Fault(NamedTuple):
    """Every broker hears of it, and the one that removes the file `token` carries it out."""

    token: str
    api_key: int
    #: The error to refuse a request with. Without one, its reply is lost.
    error_code: int = 0
    #: Of a Produce, the topic that the lost reply must acknowledge.
    topic: str | None = None


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._unfinished = b""

    def send(self, *message: object) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, flags: int = 0) -> list[list[Any]]:
        """The messages that one read completes."""
        data = self.socket.recv(_READ_BYTES, flags)
        if not data:
            raise ConnectionError("the other process has ended")
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return [json.loads(line) for line in lines]


class PendingFaults:
    """The faults that wait for a request. Each happens once, on the broker that gets it first."""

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
