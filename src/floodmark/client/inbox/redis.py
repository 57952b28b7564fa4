"""`RedisInbox`: skips the duplicates that Redis remembers.

A message is marked done only after its handler has returned, so a crash may repeat it but never
loses it.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from floodmark.client.errors import ConfigError, require_extra
from floodmark.client.inbox import checks, identity
from floodmark.client.inbox.interface import Claim, InboxUnavailable
from floodmark.client.message import Message

if TYPE_CHECKING:
    from redis import Redis

    from floodmark.client.inbox.leases import Lease, Leases

log = logging.getLogger("floodmark.client.inbox")


class RedisInbox:
    """Weaker than `SqlInbox`: a crash between the work and its mark repeats the work.

    `key` returns a message's unique key, in place of `message.id`. Keys are remembered for `keep`
    seconds. A dead worker's messages wait for up to `lease` seconds.

    `reset` is for applications. The other methods are for the one worker that uses this inbox.
    """

    passes_connection = False

    def __init__(
        self,
        redis: "str | Redis",
        *,
        key: identity.KeyFunction | None = None,
        keep: float = identity.WEEK_S,
        lease: float = 30,
    ) -> None:
        require_extra("redis", "redis")
        from floodmark.client.inbox import leases

        checks.check_key(key)
        checks.check_seconds("keep", keep, 0.1)
        checks.check_seconds("lease", lease, 0.1)
        self._client = leases.connect(redis)
        self._borrowed = self._client is redis
        self._key = key
        self._new_leases = partial(leases.Leases, self._client, lease, keep)
        self._leases: Leases | None = None
        self._skipped_in: dict[tuple[str, int], int] = {}
        """For each partition, the last epoch in which a skip was logged."""

    def reset(self, group: str, topic: str) -> None:
        """Forgets the group's keys for a topic. Stop the group's workers first."""
        self._new_leases().reset(group, topic)

    def open(self, concurrency: int, is_async: bool) -> None:
        if self._leases is not None:
            raise ConfigError("This inbox is in use. Give each worker a RedisInbox of its own.")
        leases = self._new_leases()
        leases.start()
        self._leases = leases

    def claim(
        self,
        group: str,
        topic: str,
        partition: int,
        *,
        topic_id: str | None = None,
        committed: int | None = None,
    ) -> Claim:
        return self._opened().claim(group, topic, partition)

    def run(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        leases = self._opened()
        if (lease := self._acquire(claim, message)) is None:
            return False
        try:
            checks.check_not_awaitable(handler(message))
        except BaseException:
            leases.release(lease)
            raise
        leases.finish(lease)
        return True

    async def run_async(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        leases, loop = self._opened(), asyncio.get_running_loop()

        def abandon(acquired: "asyncio.Future[Lease | None]") -> None:
            if not acquired.exception() and (unwanted := acquired.result()):
                leases.drop(unwanted)

        acquiring = loop.run_in_executor(None, self._acquire, claim, message)
        try:
            lease = await asyncio.shield(acquiring)
        except asyncio.CancelledError:
            acquiring.add_done_callback(abandon)  # Or it would be renewed for ever.
            raise
        if lease is None:
            return False
        try:
            await handler(message)
        except BaseException:
            leases.drop(lease)
            await asyncio.to_thread(leases.release, lease)
            raise
        lease.finished = True
        await asyncio.to_thread(leases.finish, lease)
        return True

    def advance(self, claim: Claim, offset: int) -> None:
        """Offsets stay in the cluster, and keys expire by themselves."""
        self._opened().check_owner(claim)

    async def aclose(self) -> None:
        """Nothing belongs to the loop."""

    def close(self) -> None:
        leases, self._leases = self._leases, None
        if leases is not None:
            leases.close()
        if not self._borrowed:
            self._client.close()

    def _opened(self) -> "Leases":
        if (leases := self._leases) is None:
            raise InboxUnavailable("The inbox is closed.")
        return leases

    def _acquire(self, claim: Claim, message: Message) -> "Lease | None":
        digest = identity.digest_of(identity.scope_of(claim.group, claim.topic), message, self._key)
        lease = self._opened().acquire(claim, message, digest)
        if lease is None and self._skipped_in.get((claim.topic, claim.partition)) != claim.epoch:
            self._skipped_in[claim.topic, claim.partition] = claim.epoch
            log.warning(
                "Partition %d of %r has messages that were handled before, from offset %d. They "
                "are skipped. If the group was rewound on purpose, call inbox.reset(%r, %r) first.",
                *(claim.partition, claim.topic, message.offset, claim.group, claim.topic),
            )
        return lease
