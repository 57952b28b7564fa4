"""Stores and deletes ACLs. A change returns once this broker's image has it.

Each commit is guarded, so that one whose outcome was unknown cannot undo a later change. The
functions try for as long as the caller lets them.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from floodmark.cluster.records import Acl
from floodmark.cluster.stores.interface import (
    OPERATIONS_MAX,
    Applied,
    Change,
    Guard,
    StoreUnavailable,
)
from floodmark.cluster.view import RETRY_INTERVAL_S, ClusterView
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.server.auth import acls
from floodmark.server.auth.acls import AclFilter, Operation, Permission

#: Every broker holds them all. Requests that run at once may each take the last free places.
ACLS_MAX = 20_000
#: In the answer to one request, whose filters may all select the same ones.
MATCHES_MAX = 2 * ACLS_MAX
#: Is denied a resource whose last ACL went with its user, so that an ACL still covers it.
REMOVED_USER = "User:(removed)"
#: With names of the greatest length, and two operations for each, within what a store takes.
_REVOKED_PER_COMMIT = 16
#: Within what each store takes in one commit.
_COMMIT_BYTES_MAX = 256 << 10
_CHECKED_AT_ONCE = 128


async def create(view: ClusterView, wanted: Sequence[Acl]) -> list[KafkaError | None]:
    """What is wrong with each. One that exists already is no error."""
    stored = view.image.acls
    accepted: dict[str, Acl] = {}
    room = ACLS_MAX - len(stored)
    problems: list[KafkaError | None] = []
    for acl in wanted:
        if len(problems) % _CHECKED_AT_ONCE == _CHECKED_AT_ONCE - 1:
            await asyncio.sleep(0)
        try:
            acls.check(acl)
            if (key := acl.key) not in stored and key not in accepted:
                if room <= 0:
                    reason = (
                        f"A cluster holds {ACLS_MAX} ACLs. Let one prefix stand for many names."
                    )
                    raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)
                room -= 1
        except KafkaError as error:
            problems.append(error.with_traceback(None))
        else:
            accepted[key] = acl
            problems.append(None)
    # Also those that seem to exist: another broker may have just deleted them.
    await _commit(view, accepted.values(), Acl.put)
    return problems


async def delete(view: ClusterView, filters: Sequence[AclFilter]) -> list[list[Acl] | KafkaError]:
    """What each filter selected, or what is wrong with it."""
    await _catch_up(view)
    outcomes: list[list[Acl] | KafkaError] = []
    doomed: list[Acl] = []
    for each in filters:
        await asyncio.sleep(0)
        try:
            found = select(view, each)
            if len(doomed) + len(found) > MATCHES_MAX:
                reason = f"The filters select more than {MATCHES_MAX} ACLs. Send fewer at a time."
                raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
        except KafkaError as error:
            outcomes.append(error.with_traceback(None))
        else:
            doomed += found
            outcomes.append(found)
    await _commit(view, dict.fromkeys(doomed), Acl.delete)
    return outcomes


async def revoke(view: ClusterView, principal: str) -> None:
    """Delete what allows `principal` anything, and open nothing by that.

    Its DENY entries stay. So does some entry for each pattern, since a broker with
    `allow.everyone.if.no.acl.found` takes a resource without one to be open to all.
    """
    await _catch_up(view)
    allowing = AclFilter(principal=principal, permission=Permission.ALLOW)
    while doomed := select(view, allowing)[:_REVOKED_PER_COMMIT]:
        staying = {
            _pattern_of(acl): acl for acl in view.image.acls.values() if not allowing.selects(acl)
        }
        guards, changes = [acl.guard() for acl in doomed], [acl.delete() for acl in doomed]
        for pattern in dict.fromkeys(map(_pattern_of, doomed)):
            if pattern in staying:
                guards.append(staying[pattern].guard())  # Its user may be going at this moment too.
            else:
                denial = Acl(*pattern, REMOVED_USER, acls.WILDCARD, Operation.ALL, Permission.DENY)
                changes.append(denial.put())
        await view.commit(guards, changes)


def _pattern_of(acl: Acl) -> tuple[int, str, int]:
    return acl.resource_type, acl.resource_name, acl.pattern_type


def select(view: ClusterView, wanted: AclFilter) -> list[Acl]:
    acls.check_numbers(wanted)
    return list(filter(wanted.selects, view.image.acls.values()))


async def _catch_up(view: ClusterView) -> None:
    """A right that was just granted through another broker must not survive its revocation."""
    while True:
        try:
            return await view.reload()
        except StoreUnavailable:
            await asyncio.sleep(RETRY_INTERVAL_S)


async def _commit(
    view: ClusterView, records: Iterable[Acl], change: Callable[[Acl], Change]
) -> None:
    batches: list[dict[Acl, Change]] = []
    size = 0
    for acl in records:
        if not batches or len(batches[-1]) == OPERATIONS_MAX or size > _COMMIT_BYTES_MAX:
            await asyncio.sleep(0)
            batches.append({})
            size = 0
        made = batches[-1][acl] = change(acl)
        size += len(made.value or b"")
    for batch in batches:
        outcome = None
        while not isinstance(outcome, Applied):
            stored = view.image.acls
            guards = [
                stored[c.key].guard() if c.key in stored else Guard(c.key, 0)
                for c in batch.values()
            ]
            outcome = await view.commit(guards, list(batch.values()))
