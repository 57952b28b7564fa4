"""Changes to users, under Kafka's rules. One user's are made together or not at all.

A user who loses their last credential is removed. Their rights and quotas go first, so that a
removal which is cut short leaves none for a later user of that name.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from floodmark.cluster import quotas
from floodmark.cluster.records import User
from floodmark.cluster.stores.interface import Applied, Unknown
from floodmark.cluster.view import ClusterView
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.security import scram
from floodmark.security.scram import Credential
from floodmark.server.auth import acl_changes

ITERATIONS = 8192
NAME_BYTES_MAX = 255
SALT_BYTES_MAX = 256
USERS_MAX = 10_000
#: ACLs give these a meaning of their own, so no login or certificate may yield them.
RESERVED_NAMES = frozenset({"ANONYMOUS", "*"})
_STORE_TIMEOUT_S = 10.0

#: By mechanism. None removes the credential.
Changes = Mapping[str, Credential | None]


def hash_password(password: str, randbytes: scram.RandomBytes) -> dict[str, Credential]:
    """A credential for each mechanism."""
    credentials = {}
    for name, mechanism in scram.MECHANISMS.items():
        salt = randbytes(scram.SALT_BYTES)
        salted = mechanism.salted(password, salt, ITERATIONS)
        credentials[name] = mechanism.credential(salted, salt, ITERATIONS)
    return credentials


def mechanism_of(code: int) -> scram.Mechanism:
    for mechanism in scram.MECHANISMS.values():
        if mechanism.code == code:
            return mechanism
    raise KafkaError(ErrorCode.UNSUPPORTED_SASL_MECHANISM, "Use SCRAM-SHA-256 or SCRAM-SHA-512.")


def accept_credential(
    mechanism: scram.Mechanism, salted: bytes, salt: bytes, iterations: int
) -> Credential:
    """What to keep of a password that a client has hashed."""
    if not scram.ITERATIONS_MIN <= iterations <= scram.ITERATIONS_MAX:
        raise _unacceptable(f"Use {scram.ITERATIONS_MIN} to {scram.ITERATIONS_MAX} iterations.")
    if not 0 < len(salt) <= SALT_BYTES_MAX or len(salted) != mechanism.key_bytes:
        raise _unacceptable(
            f"Send a salt of 1 to {SALT_BYTES_MAX} bytes, and a hash of {mechanism.key_bytes}."
        )
    return mechanism.credential(salted, salt, iterations)


def check_name(name: str) -> None:
    if not 0 < len(name.encode(errors="replace")) <= NAME_BYTES_MAX or "\0" in name:
        raise _unacceptable(f"A user's name has 1 to {NAME_BYTES_MAX} bytes, and no NUL.")
    if name in RESERVED_NAMES:
        raise _unacceptable(
            f"The name {name} is reserved: in ACLs, * is everyone and ANONYMOUS is whoever has not"
            " logged in."
        )


async def change_user(view: ClusterView, name: str, changes: Changes) -> None:
    check_name(name)
    try:
        async with asyncio.timeout(_STORE_TIMEOUT_S):
            await _commit(view, name, changes)
    except TimeoutError:
        reason = "The metadata store did not answer. The user may or may not have been changed."
        raise KafkaError(ErrorCode.REQUEST_TIMED_OUT, reason) from None


async def _commit(view: ClusterView, name: str, changes: Changes) -> None:
    may_be_done = False
    while True:
        users = view.image.users
        old = users.get(name) or User(name, (), created_after=view.image.revision)
        held = {credential.mechanism: credential for credential in old.credentials}
        if not may_be_done and any(not new and key not in held for key, new in changes.items()):
            raise KafkaError(ErrorCode.RESOURCE_NOT_FOUND, "The user has no such credential.")
        if name not in users and len(users) >= USERS_MAX:
            raise KafkaError(
                ErrorCode.POLICY_VIOLATION, f"A cluster has {USERS_MAX} users at most."
            )
        kept = tuple(sorted(filter(None, {**held, **changes}.values())))
        if name in users and not kept:
            await acl_changes.revoke(view, f"User:{name}")
            await quotas.remove_for_user(view, name)
        change = replace(old, credentials=kept).put() if kept else old.delete()
        outcome = await view.commit([old.guard()], [change])
        if isinstance(outcome, Applied):
            return
        may_be_done = may_be_done or isinstance(outcome, Unknown)


def _unacceptable(message: str) -> KafkaError:
    return KafkaError(ErrorCode.UNACCEPTABLE_CREDENTIAL, message)
