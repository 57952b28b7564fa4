"""A worker's side of a `RedisInbox`: its keys, and a thread that keeps its leases alive.

A message is marked done only after its handler has returned, so a crash may repeat it but never
loses it.

`floodmark:inbox:1:{SCOPE}:owner:PARTITION` holds the owner's token. `...:message:DIGEST` holds
`lease TOKEN` while a handler runs, and then `done PARTITION OFFSET TIMESTAMP FINGERPRINT`. Another
message with the same digest has a key of its own, with a hyphen and its fingerprint's hashes added.
A later format has keys of other names, and puts its number in `floodmark:inbox:{SCOPE}:format`.
"""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from floodmark.client.errors import ConfigError
from floodmark.client.inbox.identity import (
    Identity,
    KeyFunction,
    fenced_error,
    identify,
    scope_of,
    timestamp_of,
)
from floodmark.client.inbox.interface import Claim, InboxUnavailable, ReadRecord, log
from floodmark.client.records.message import Message
from floodmark.client.records.samples import Samples

FORMAT = 1

_TIMEOUT_S = 5
# A call whose answer was lost may be sent again, and then finds its own lease.
_ACQUIRE = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 'fenced' end
if KEYS[3] and redis.call('EXISTS', KEYS[3]) == 1 then return 'apart' end
redis.call('SET', KEYS[2], ARGV[2], 'NX', 'PX', ARGV[3])
return redis.call('GET', KEYS[2])
"""
# A lease that has lapsed is taken up again, unless someone else has been quicker.
_RENEW = """
local held = redis.call('GET', KEYS[1])
if held and held ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


def connect(source: object) -> Any:
    """A client, which has not reached the server yet."""
    if isinstance(source, redis.Redis):
        return source
    if isinstance(source, str):
        # The library's own complaint could quote a part of the password.
        with suppress(ValueError, TypeError):
            client = redis.Redis.from_url(
                source.strip(),
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 1),
            )
            if "@" not in "/".join(source.split("/")[3:]):
                return client
    raise ConfigError(
        "RedisInbox takes a redis.Redis, or a URL such as redis://:PASSWORD@HOST:6379/0, "
        "with %2F for a / in the password."
    )


@dataclass(eq=False)
class Lease:
    key: str
    token: str
    done: str
    """What takes its place when the message is done."""
    finished: bool = False


class Leases:
    def __init__(self, client: Any, lease_s: float, keep_s: float) -> None:
        self._client = client
        self._lease_ms = round(lease_s * 1000)
        self._keep_ms = round(keep_s * 1000)
        self._held: set[Lease] = set()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._renew_until_closed, name="floodmark-inbox", daemon=True
        )

    def start(self) -> None:
        with self._translating_errors(starting=True):
            self._client.ping()
        self._thread.start()

    def claim(self, group: str, topic: str, partition: int) -> Claim:
        # Not a counter, which would repeat itself after Redis had lost it.
        claim = Claim(group, topic, partition, secrets.randbits(63), None)
        with self._translating_errors():
            self._check_format(group, topic)
            self._client.set(_owner_key(claim), claim.epoch)
        return claim

    def join(self, group: str, topic: str, partition: int) -> Claim:
        """The first worker's token serves all. It is the leases that keep them apart."""
        claim = Claim(group, topic, partition, secrets.randbits(63), None)
        with self._translating_errors():
            self._check_format(group, topic)
            self._client.set(_owner_key(claim), claim.epoch, nx=True)
            return replace(claim, epoch=int(self._client.get(_owner_key(claim)) or claim.epoch))

    def check_owner(self, claim: Claim) -> None:
        with self._translating_errors():
            owner = self._client.get(_owner_key(claim))
        if int(owner or -1) != claim.epoch:
            raise fenced_error(claim)

    def acquire(self, claim: Claim, identity: Identity) -> Lease | None:
        """None if the message was done before."""
        message, fingerprint = identity.message, identity.fingerprint
        where = f"{claim.partition} {message.offset} {timestamp_of(message)}"
        lease = Lease(
            f"{_prefix(claim.group, claim.topic)}:message:{identity.digest}",
            f"lease {secrets.token_hex(16)}",
            f"done {where} {fingerprint or ''}".strip(),
        )
        apart = [f"{lease.key}-{fingerprint[1:]}"] if fingerprint else []
        found = self._take(claim, lease, *apart)
        if found == "apart" or (found.startswith("done ") and not _is_same(claim, identity, found)):
            identity.assign_own_id()
            lease.key = apart[0]
            found = self._take(claim, lease)
        if found.startswith("done "):
            return None
        if found != lease.token:
            raise InboxUnavailable(
                f"Offset {message.offset} of partition {claim.partition} of {claim.topic!r} waits "
                "for a lease that another handler holds, or that a dead one left."
            )
        with self._lock:
            self._held.add(lease)
        return lease

    def _take(self, claim: Claim, lease: Lease, *unless: str) -> str:
        """What the lease's key holds after a try to take it, or "apart" if `unless` exists."""
        with self._lock:
            unmarked = [held for held in self._held if held.finished and held.key == lease.key]
        for held in unmarked:
            self.finish(held)
        keys = _owner_key(claim), lease.key, *unless
        with self._translating_errors():
            found = self._client.eval(
                _ACQUIRE, len(keys), *keys, claim.epoch, lease.token, self._lease_ms
            )
        text: str = found.decode() if isinstance(found, bytes) else found
        if text == "fenced":
            raise fenced_error(claim)
        return text

    def finish(self, lease: Lease) -> None:
        """If Redis is away, the thread goes on trying, and the handler need not run again."""
        lease.finished = True
        with self._translating_errors():
            self._client.set(lease.key, lease.done, px=self._keep_ms)
        self.drop(lease)

    def release(self, lease: Lease) -> None:
        self.drop(lease)
        with suppress(redis.RedisError):  # Then it lapses.
            self._client.eval(_RELEASE, 1, lease.key, lease.token)

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._held.discard(lease)

    def reset(self, group: str, topic: str) -> None:
        with self._translating_errors(starting=True):
            self._check_format(group, topic)
            cursor = None
            while cursor != 0:
                cursor, keys = self._client.scan(cursor or 0, f"{_prefix(group, topic)}:*", 1000)
                if keys:
                    self._client.unlink(*keys)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _check_format(self, group: str, topic: str) -> None:
        """Its keys would not be seen, and every message that it has done would be handled again."""
        found = int(self._client.get(f"floodmark:inbox:{{{scope_of(group, topic)}}}:format") or 1)
        if found > FORMAT:
            raise ConfigError(
                f"The inbox of group {group!r} for {topic!r} has format {found}, and this release "
                f"reads {FORMAT}. Upgrade Floodmark."
            )

    def _renew_until_closed(self) -> None:
        while not self._closing.wait(self._lease_ms / 3000):
            # The handlers' own calls report an outage.
            with suppress(redis.RedisError, InboxUnavailable):
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            held = list(self._held)
        pipeline = self._client.pipeline(transaction=False)
        for lease in held:
            pipeline.eval(_RENEW, 1, lease.key, lease.token, self._lease_ms)
        for lease, renewed in zip(held, pipeline.execute(), strict=True):
            if lease.finished:
                self.finish(lease)
            elif lease not in self._held:
                self.release(lease)  # It was given up meanwhile, and has just been revived.
            elif not renewed:
                self.drop(lease)
                log.warning("A lease lapsed while its handler ran, so it may be handled twice.")

    @contextmanager
    def _translating_errors(self, starting: bool = False) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            refused = starting and isinstance(error, redis.AuthenticationError)
            kind = ConfigError if refused else InboxUnavailable
            raise kind(f"The inbox cannot use Redis: {str(error).rstrip('.')}.") from None


def _is_same(claim: Claim, identity: Identity, done: str) -> bool:
    _, partition, offset, timestamp, *fingerprint = done.split()
    if fingerprint and identity.fingerprint:
        return fingerprint[0].startswith(identity.matches)
    return identity.is_same_as(claim, int(partition), int(offset), int(timestamp))


def _prefix(group: str, topic: str) -> str:
    return f"floodmark:inbox:{FORMAT}:{{{scope_of(group, topic)}}}"


def _owner_key(claim: Claim) -> str:
    return f"{_prefix(claim.group, claim.topic)}:owner:{claim.partition}"


class RedisBackend:
    passes_connection = False

    def __init__(self, redis: object, key: KeyFunction | None, keep: float, lease: float) -> None:
        self._client = connect(redis)
        self._borrowed = self._client is redis
        self._key = key
        self._read: ReadRecord | None = None
        self._new_leases = partial(Leases, self._client, lease, keep)
        self._leases: Leases | None = None
        self._skipped_in: dict[tuple[str, int], int] = {}
        """For each partition, the last epoch in which a skip was logged."""

    def reset(self, group: str, topic: str) -> None:
        self._new_leases().reset(group, topic)

    def open(self, concurrency: int, is_async: bool, read: ReadRecord | None = None) -> None:
        if self._leases is not None:
            raise ConfigError("This inbox is in use. Give each worker a RedisInbox of its own.")
        self._read = read
        leases = self._new_leases()
        leases.start()
        self._leases = leases

    def claim(self, group: str, topic: str, partition: int, **evidence: object) -> Claim:
        """Redis keeps no offset, so it has nothing to compare the evidence with."""
        return self._opened().claim(group, topic, partition)

    def join(self, group: str, topic: str, partition: int, **evidence: object) -> Claim:
        return self._opened().join(group, topic, partition)

    def pass_over(self, claim: Claim, offset: int) -> None:
        pass

    def begin_at(self, claim: Claim, offset: int, samples: Samples) -> Claim:
        return claim

    def run(self, claim: Claim, message: Message, handler: Callable[..., Any]) -> bool:
        leases = self._opened()
        if (lease := self._acquire(claim, message)) is None:
            return False
        try:
            handler(message)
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

    def advance(self, claim: Claim, offset: int, samples: Samples | None = None) -> None:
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

    def _opened(self) -> Leases:
        if (leases := self._leases) is None:
            raise InboxUnavailable("The inbox is closed.")
        return leases

    def _acquire(self, claim: Claim, message: Message) -> Lease | None:
        lease = self._opened().acquire(claim, identify(claim, message, self._key, self._read))
        if lease is None and self._skipped_in.get((claim.topic, claim.partition)) != claim.epoch:
            self._skipped_in[claim.topic, claim.partition] = claim.epoch
            log.warning(
                "Partition %d of %r has messages that were handled before, from offset %d. They "
                "are skipped. If the group was rewound on purpose, call inbox.reset(%r, %r) first.",
                *(claim.partition, claim.topic, message.offset, claim.group, claim.topic),
            )
        return lease
