"""`RedisInbox`: skips the duplicates that Redis remembers."""

from typing import TYPE_CHECKING

from floodmark.client.errors import require_extra
from floodmark.client.inbox import checks, identity

if TYPE_CHECKING:
    from redis import Redis


class RedisInbox:
    """Weaker than `SqlInbox`: a crash between the work and its mark repeats the work.

    `key` returns a message's unique key, in place of `message.id`. Keys are remembered for `keep`
    seconds. A dead worker's messages wait for up to `lease` seconds.
    Give each worker an inbox of its own.
    """

    def __init__(
        self,
        redis: "str | Redis",
        *,
        key: identity.KeyFunction | None = None,
        keep: float = identity.WEEK_S,
        lease: float = 30,
    ) -> None:
        require_extra("redis", "redis")
        from floodmark.client.inbox.redis_backend import RedisBackend

        checks.check_key(key)
        checks.check_seconds("keep", keep, 0.1)
        checks.check_seconds("lease", lease, 0.1)
        self._backend = RedisBackend(redis, key, keep, lease)

    def reset(self, group: str, topic: str) -> None:
        """Forgets the group's keys for a topic. Stop the group's workers first."""
        self._backend.reset(group, topic)
