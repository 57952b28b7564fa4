"""A message as a handler sees it. Its id stays the same across resends and replays."""

from dataclasses import dataclass, field
from typing import Any

from floodmark.client.dead_letters import Headers, read_origin

ID_HEADER = "floodmark-id"


@dataclass(slots=True, kw_only=True)
class Message:
    topic: str = ""
    partition: int = 0
    offset: int = 0
    key: bytes | None = None
    value: Any = None
    """Bytes, or what a worker's `decode` made of them. None is a tombstone."""
    headers: Headers = field(default_factory=list)
    timestamp: int = 0
    """Milliseconds since the epoch."""

    @property
    def id(self) -> str:
        """The id header, else the place where the message was first written."""
        if given := dict(self.headers).get(ID_HEADER):
            return given.decode(errors="backslashreplace")
        origin = read_origin(self.headers) or self
        return f"{origin.topic}:{origin.partition}:{origin.offset}"
