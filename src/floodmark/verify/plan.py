"""What a run is to do, and why one may not start."""

from collections.abc import Mapping
from dataclasses import dataclass, field


class CannotStart(Exception):
    """The cluster did not get ready for the run. No message was sent."""


class BadPlan(CannotStart):
    """The client settings cannot be used."""


@dataclass(frozen=True)
class Plan:
    bootstrap: str
    #: Messages a second, of all producers together.
    rate: int = 1000
    message_bytes: int = 100
    producers: int = 3
    transactions: bool = False
    partitions: int = 3
    #: None leaves it to the cluster.
    replicas: int | None = None
    topic_settings: Mapping[str, str] = field(default_factory=dict)
    #: librdkafka's, for the producers and the consumers.
    client_settings: Mapping[str, str] = field(default_factory=dict)
    #: Starts the names of the topic, the group and the transactional ids.
    prefix: str = "floodmark-verify"
    #: How long the last sends may take, and how long the final read or a queue may stand still.
    timeout_s: float = 60
    #: Of the share group of a `QueueRun`.
    consumers: int = 4
    group_settings: Mapping[str, str] = field(default_factory=dict)
