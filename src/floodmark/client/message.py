"""A message as a handler sees it. Its id stays the same across resends and replays."""

from dataclasses import dataclass, field

ID_HEADER = "floodmark-id"

Headers = list[tuple[str, bytes | None]]


@dataclass(slots=True, kw_only=True)
class Message:
    topic: str = ""
    partition: int = 0
    offset: int = 0
    key: bytes | None = None
    value: bytes | None = None
    headers: Headers = field(default_factory=list)
    timestamp: int = 0
    """Milliseconds since the epoch."""

    @property
    def id(self) -> str:
        """The id header, else the place where the message was first written."""
        headers = dict(self.headers)
        if given := headers.get(ID_HEADER):
            return given.decode(errors="backslashreplace")
        topic = headers.get("kafka_dlt-original-topic")
        partition = headers.get("kafka_dlt-original-partition")
        offset = headers.get("kafka_dlt-original-offset")
        if topic and partition and offset and (len(partition), len(offset)) == (4, 8):
            name = topic.decode(errors="backslashreplace")
            return f"{name}:{int.from_bytes(partition)}:{int.from_bytes(offset)}"
        return f"{self.topic}:{self.partition}:{self.offset}"
