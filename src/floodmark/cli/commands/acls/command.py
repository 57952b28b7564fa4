"""`floodmark acls`: add, list and remove ACLs.

`add` and `remove` take the same options and mean the same ACLs by them, so one undoes the other.
"""

import functools
import ipaddress
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from enum import IntEnum
from typing import Any, NamedTuple

import click
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from floodmark.cli.failures import BadInput, Failure, explain
from floodmark.cli.kafka import direct
from floodmark.cli.kafka.connection import REQUEST_TIMEOUT_S, Connection
from floodmark.cli.kafka.options import Name, cluster_command
from floodmark.cli.terminal import counted, note, print_json, print_table
from floodmark.protocol.messages.describe_acls import AclDescription, DescribeAclsRequest
from floodmark.security import acls as model
from floodmark.security.acls import CLUSTER_NAME, AclFilter

_DESCRIBE_VERSION = 1
_DESCRIBE_TIMEOUT_S = 4
_ON_GROUPS = ("all", "read", "delete", "describe", "describe-configs", "alter-configs")
#: What can be done to each kind of resource. An ACL for anything else would do nothing.
_OPERATIONS = {
    "topic": (*_ON_GROUPS, "write", "create", "alter"),
    "group": _ON_GROUPS,
    "transactional-id": ("all", "write", "describe"),
    "cluster": (
        *("all", "create", "delete", "alter", "describe", "describe-configs", "alter-configs"),
        *("cluster-action", "idempotent-write"),
    ),
}
_PRODUCER = {"topic": ("write",), "transactional-id": ("write",)}
_CONSUMER = {"topic": ("read",), "group": ("read",)}
_KINDS = {
    "topic": ResourceType.TOPIC,
    "group": ResourceType.GROUP,
    "transactional-id": ResourceType.TRANSACTIONAL_ID,
    "cluster": ResourceType.BROKER,
}

Resource = tuple[str, str]


class Entry(NamedTuple):
    principal: str
    permission: str
    operation: str
    resource: str
    name: str
    pattern: str
    host: str

    @classmethod
    def of(cls, kind: int, name: str, pattern: int, acl: AclDescription) -> "Entry":
        return cls(
            acl.principal,
            _word(model.Permission, acl.permission_type),
            _word(model.Operation, acl.operation),
            _word(model.ResourceType, kind),
            name,
            _word(model.PatternType, pattern),
            acl.host,
        )

    def fields(self) -> tuple[Any, ...]:
        """As librdkafka takes them."""
        return (
            *(_KINDS[self.resource], self.name, ResourcePatternType[self.pattern.upper()]),
            *(self.principal, self.host, AclOperation[self.operation.upper().replace("-", "_")]),
            AclPermissionType[self.permission.upper()],
        )


def _word(names: type[IntEnum], number: int) -> str:
    """A newer Kafka may have numbers that have no name here."""
    name = {member.value: member.name for member in names}.get(number, str(number))
    return name.lower().replace("_", "-")


def _principal(user: str) -> str:
    """A certificate's name may hold a colon, so only this prefix marks a whole principal."""
    name = user.strip()
    if name[:5].lower() == "user:":
        name = name[5:].strip()
    if not name:
        raise BadInput("--user needs a name. '*' stands for everyone.")
    return f"User:{name}"


def _host(text: str) -> str:
    """As Kafka spells an address, since it compares the text."""
    if text.strip() == "*":
        return "*"
    try:
        address = ipaddress.ip_address(text.strip())
    except ValueError:
        raise BadInput(f"--host takes one IP address or '*', and '{text}' is neither.") from None
    if address.version == 4:
        return str(address)
    return ":".join(f"{int(group, 16):x}" for group in address.exploded.split(":"))


def _resource_options(function: Callable[..., None]) -> Callable[..., None]:
    """The function takes them all as `resources`."""

    @click.option("--topic", type=Name(), multiple=True, help="May repeat. '*' is every topic.")
    @click.option("--group", type=Name(), multiple=True, help="Likewise, a group.")
    @click.option("--transactional-id", type=Name(), multiple=True, help="Likewise, an id.")
    @click.option("--cluster", is_flag=True, help="The cluster itself.")
    @functools.wraps(function)
    def command(**options: Any) -> None:
        resources = [
            (kind, name)
            for kind in ("topic", "group", "transactional-id")
            for name in options.pop(kind.replace("-", "_"))
        ]
        if options.pop("cluster"):
            resources.append(("cluster", CLUSTER_NAME))
        function(resources=resources, **options)

    return command


def _entry_options(function: Callable[..., None]) -> Callable[..., None]:
    """The function takes the ACLs that they spell out as `entries`."""

    @click.option(
        "--user",
        "users",
        type=Name(),
        multiple=True,
        required=True,
        help="May repeat. '*' is everyone.",
    )
    @_resource_options
    @click.option("--prefix", is_flag=True, help="Cover every name that begins with those given.")
    @click.option(
        "--operation",
        "operations",
        type=click.Choice(sorted({o for each in _OPERATIONS.values() for o in each}), False),
        multiple=True,
        metavar="NAME",
        help="Such as read, write, create, delete, alter, describe or all; may repeat.",
    )
    @click.option("--producer", is_flag=True, help="Write to the topics and transactional ids.")
    @click.option("--consumer", is_flag=True, help="Read the topics, in the groups.")
    @click.option("--deny", is_flag=True, help="Forbid it, whatever else allows it.")
    @click.option(
        "--host", "hosts", multiple=True, metavar="IP", help="Only from there; may repeat."
    )
    @functools.wraps(function)
    def command(
        users: Sequence[str],
        resources: Sequence[Resource],
        prefix: bool,
        operations: Sequence[str],
        producer: bool,
        consumer: bool,
        deny: bool,
        hosts: Sequence[str],
        **options: Any,
    ) -> None:
        if prefix and any(name.endswith("*") for _, name in resources):
            raise BadInput("With --prefix, a '*' would be matched as it stands. Leave it out.")
        entries = {
            Entry(
                _principal(user),
                "deny" if deny else "allow",
                operation,
                kind,
                name,
                "prefixed" if prefix and kind != "cluster" else "literal",
                _host(host),
            )
            for kind, name, operation in _rights(resources, operations, producer, consumer)
            for user in users
            for host in hosts or ["*"]
        }
        function(entries=sorted(entries), **options)

    return command


def _rights(
    resources: Sequence[Resource], operations: Sequence[str], producer: bool, consumer: bool
) -> list[tuple[str, str, str]]:
    kinds = {kind for kind, _ in resources}
    if not kinds:
        raise BadInput("Name a resource: --topic, --group, --transactional-id or --cluster.")
    if not (operations or producer or consumer):
        raise BadInput("Say what it is about: --operation, --producer or --consumer.")
    if producer and "topic" not in kinds:
        raise BadInput("--producer needs a --topic.")
    if consumer and not kinds.issuperset(_CONSUMER):
        raise BadInput(
            "--consumer needs a --topic and a --group. Without a group, use --operation read."
        )
    rights = []
    for kind, name in resources:
        if name != "*" and "*" in name and kind == "topic":
            raise BadInput(
                f"No topic can be called '{name}'. For names that begin alike, use --prefix."
            )
        wanted = [*operations]
        wanted += _PRODUCER.get(kind, ()) if producer else ()
        wanted += _CONSUMER.get(kind, ()) if consumer else ()
        if not wanted or not set(wanted).issubset(_OPERATIONS[kind]):
            raise BadInput(f"With --{kind}, --operation is one of: {', '.join(_OPERATIONS[kind])}.")
        rights += [(kind, name, operation) for operation in wanted]
    return rights


@click.group()
def acls() -> None:
    """Add, list and remove ACLs, which say who may do what.

    \b
    Example:
      floodmark acls add --user billing --consumer --topic orders --group billing
    """


@acls.command()
@_entry_options
@cluster_command
def add(connection: Connection, entries: list[Entry], as_json: bool) -> None:
    """Allow something, or deny it.

    \b
    Example:
      floodmark acls add --user shop --producer --topic shop. --prefix
    """
    bindings = [AclBinding(*entry.fields()) for entry in entries]
    answers = connection.admin.create_acls(bindings, request_timeout=REQUEST_TIMEOUT_S)
    for answer in answers.values():
        _result(answer)
    _wait_until(connection, lambda listed: listed.issuperset(entries))
    _show(entries, as_json, f"Added {counted(len(entries), 'ACL')}.")


@acls.command("list")
@click.option("--user", type=Name(), help="Only those that apply to this user.")
@_resource_options
@cluster_command
def list_acls(
    connection: Connection, user: str | None, resources: Sequence[Resource], as_json: bool
) -> None:
    """List the ACLs, or those that apply to a user or resource.

    Wildcards and prefixes that cover it are listed too.

    \b
    Example:
      floodmark acls list --topic orders
    """
    filters = [
        AclFilter(_KINDS[kind].value, name, model.PatternType.MATCH) for kind, name in resources
    ]
    found = {entry for each in filters or [AclFilter()] for entry in _describe(connection, each)[0]}
    if user is not None:
        principals = _principal(user), "User:*"
        found = {entry for entry in found if entry.principal in principals}
    _show(sorted(found), as_json, None if found else "There are no such ACLs.")


@acls.command()
@_entry_options
@cluster_command
def remove(connection: Connection, entries: list[Entry], as_json: bool) -> None:
    """Remove exactly the ACLs that `add` makes from the same options.

    \b
    Example:
      floodmark acls remove --user shop --producer --topic shop. --prefix
    """
    filters = [AclBindingFilter(*entry.fields()) for entry in entries]
    answers = connection.admin.delete_acls(filters, request_timeout=REQUEST_TIMEOUT_S)
    removed = [
        entry for entry, each in zip(entries, filters, strict=True) if _result(answers[each])
    ]
    if not removed:
        raise Failure("There is no such ACL, so nothing changed. See `floodmark acls list`.")
    _wait_until(connection, lambda listed: listed.isdisjoint(removed))
    _show(removed, as_json, f"Removed {len(removed):,} of {counted(len(entries), 'ACL')}.")


def _describe(connection: Connection, wanted: AclFilter) -> list[set[Entry]]:
    """What each broker has. librdkafka would give a refusal as an empty list, so it is not used."""
    request = DescribeAclsRequest(*wanted)
    nodes = connection.ask(connection.admin.describe_cluster).nodes
    asked = {node.id: ((node.host, node.port), request) for node in nodes}
    identity = direct.identity_of(connection.settings)
    answers = direct.ask_each(identity, asked, _DESCRIBE_VERSION, _DESCRIBE_TIMEOUT_S).values()
    responses = [answer for answer in answers if not isinstance(answer, OSError)]
    if not responses:
        raise Failure(
            "No broker answered DescribeAcls.",
            "Check that the brokers are up at the addresses that they advertise.",
        )
    for response in responses:
        if response.error_code:
            raise _failure(KafkaError(response.error_code))
    return [
        {
            Entry.of(resource.resource_type, resource.resource_name, resource.pattern_type, acl)
            for resource in response.resources
            for acl in resource.acls
        }
        for response in responses
    ]


def _failure(error: KafkaError) -> Failure:
    if error.code() == KafkaError.SECURITY_DISABLED:
        remedy = "Set authorizer.class.name on the brokers, with yourself among super.users."
        return Failure(f"ACLs are off in this cluster. {remedy}")
    return Failure(explain(error))


def _result(answer: Future[Any]) -> Any:
    try:
        return answer.result()
    except KafkaException as error:
        raise _failure(error.args[0]) from None


def _wait_until(connection: Connection, shows: Callable[[set[Entry]], bool]) -> None:
    """Brokers hear of a change after its reply, and the user's next command should find it."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            if all(map(shows, _describe(connection, AclFilter()))):
                return
        except Failure:
            return  # The change is stored, and may have taken this user's right to look.
        time.sleep(0.05)
    note("The change was accepted, but does not show yet.")


def _show(entries: Sequence[Entry], as_json: bool, summary: str | None) -> None:
    rows: list[dict[str, object]] = [dict(entry._asdict()) for entry in entries]
    if as_json:
        print_json({"acls": rows})
        return
    print_table(rows)
    if summary:
        note(summary)
