"""`RedisInbox`: skips the duplicates that Redis remembers."""

from typing import TYPE_CHECKING

from floodmark.client.arguments import check_group, check_seconds, check_topic
from floodmark.client.errors import require_extra
from floodmark.client.inbox import identity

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

        identity.check_key(key)
        check_seconds("keep", keep, least=0.1)
        check_seconds("lease", lease, least=0.1)
        self._backend = RedisBackend(redis, key, keep, lease)

    def reset(self, group: str, topic: str) -> None:
        """Forgets the group's keys for a topic. Stop the group's workers first."""
        check_group(group)
        check_topic(topic)
        self._backend.reset(group, topic)
