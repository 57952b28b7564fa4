"""What a `Cluster` says to its brokers: lines of JSON, on a socket pair that each one inherits.

The pair has no address, so nothing but the process that started a broker can reach its controls.
"""

import json
import socket
from typing import Any, NamedTuple

#: The client id of the cluster's own requests, which no fault touches.
OWN_CLIENT_ID = "floodmark.testing"

_READ_BYTES = 1 << 16


class Fault(NamedTuple):
    """Every broker hears of it, and the one that removes the file `token` carries it out."""

    token: str
    api_key: int
    #: The error to refuse a request with, or else the topic whose acknowledgement is lost.
    error_code: int = 0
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
