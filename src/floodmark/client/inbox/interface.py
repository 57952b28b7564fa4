"""What a worker needs from an inbox, which keeps it out of sight as its `_backend`.

The worker claims a partition before it starts any of its messages, and passes that claim with every
later call. Whatever `run` raises, other than the three errors here, is the message's own failure.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from floodmark.client.errors import ClientError
from floodmark.client.records.message import Message
from floodmark.client.records.samples import Samples
from floodmark.provenance.ids import ConsumerRecord

log = logging.getLogger("floodmark.client.inbox")


class Fenced(Exception):
    """Another owner has claimed the partition, or the store was restored. Nothing was applied."""


class InboxUnavailable(ClientError):
    """The store cannot serve now, or someone else holds the message. Any call may be made again.

    It is not the message's fault, so it uses up no attempt and never makes a dead letter.
    """


class InboxMismatch(ClientError):
    """What the inbox holds does not describe this topic, so going on could skip messages.

    The worker stops with this error. It neither tries again nor makes a dead letter.
    """


class TopicIdChanged(InboxMismatch):
    """The topic was made again, unless its log still has the samples."""

    samples = Samples()


#: The record at a topic, partition and offset, if the log has one. It blocks.
ReadRecord = Callable[[str, int, int], ConsumerRecord | None]


@dataclass(frozen=True)
class Claim:
    group: str
    topic: str
    partition: int
    epoch: int
    offset: int | None
    """Where to resume. With None, the group's offset in the cluster decides."""
    samples: Samples = field(default_factory=Samples)
    """What the log held below that offset."""
    keys_from: int | None = None
    """Keys below this offset may be gone. None if the inbox does not promise exactly once."""


class Finished(NamedTuple):
    """What a queue had finished of a partition at one moment."""

    below: range
    """The log's offsets below the group's first unfinished job."""
    end: int | None
    """None is finished from here on. None if the group may yet begin by skipping jobs."""
    has_job_from: Callable[[int], bool]
    """Whether a job at or above an offset is finished. It may read the log."""
    may_have_skipped: bool = False
    """Whether the worker was told to skip the backlog."""


class Backend(Protocol):
    """All but the two coroutines block, and may be called from any thread."""

    passes_connection: bool
    """Whether the handler takes (message, connection)."""

    def open(self, concurrency: int, is_async: bool, read: ReadRecord | None = None) -> None:
        """Create tables and size the pool. Any ClientError but InboxUnavailable is final."""

    def claim(
        self,
        group: str,
        topic: str,
        partition: int,
        *,
        topic_id: str | None = None,
        committed: int | None = None,
        was_claimed: bool = False,
        has_moved: bool = False,
    ) -> Claim:
        """Fence the former owner.

        The worker passes `topic_id` (from `AdminClient.describe_topics`; None if the cluster has no
        ids) and `committed` (the group's offset in the cluster; None if it has none). They are how
        the inbox notices a topic that was made again, and a group that somebody rewound.
        `was_claimed` says that the group had an SQL inbox here, whose rows must still be there.
        `has_moved` says that the topic is the same one, whatever its id was.
        """

    def join(
        self,
        group: str,
        topic: str,
        partition: int,
        *,
        topic_id: str | None,
        finished: Callable[[], Finished],
        has_moved: bool = False,
    ) -> Claim:
        """For a queue: share the partition's claim with its other workers. No `begin_at` follows.

        `finished` asks the cluster. After Fenced, a worker joins again, and learns whether it may
        go on.
        """

    def pass_over(self, claim: Claim, offset: int) -> None:
        """For a queue: call it before a job is given up, so that it is not taken for a lost one."""

    def begin_at(self, claim: Claim, offset: int, samples: Samples) -> Claim:
        """Before any message runs. The offset is below the claim's if the log has lost records."""

    def run(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        """Call the handler and record the message as done. False if it was done before."""

    async def run_async(
        self, claim: Claim, message: Message, handler: Callable[..., Any]
    ) -> bool: ...

    def advance(self, claim: Claim, offset: int, samples: Samples | None = None) -> None:
        """Everything below `offset` is finished or dead-lettered. May prune, or raise Fenced."""

    def close(self) -> None: ...

    async def aclose(self) -> None:
        """Called before `close`, on the loop that `run_async` used."""
