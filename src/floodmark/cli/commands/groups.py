"""`floodmark groups`: list, describe, reset and delete consumer groups."""

from typing import Any

import click
from confluent_kafka import (
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from floodmark.cli.failures import Failure
from floodmark.cli.kafka.connection import Connection, Partition, retried
from floodmark.cli.kafka.errors import explain
from floodmark.cli.kafka.options import Name, cluster_command
from floodmark.cli.kafka.positions import Position, PositionType
from floodmark.cli.terminal import (
    counted,
    print_json,
    print_listing,
    print_outcome,
    print_table,
    visible,
)


@click.group()
def groups() -> None:
    """List, describe, reset and delete consumer groups.

    \b
    Example:
      floodmark groups describe billing
    """


@groups.command("list")
@cluster_command
def list_groups(connection: Connection, as_json: bool) -> None:
    """List the consumer groups.

    \b
    Example:
      floodmark groups list --json
    """

    def complete_listing() -> Any:
        listing = connection.ask(connection.admin.list_consumer_groups)
        for error in listing.errors:
            raise error if isinstance(error, KafkaException) else KafkaException(error)
        return listing.valid

    rows: list[dict[str, object]] = [
        {"name": group.group_id, "state": group.state.name.lower()}
        for group in sorted(retried(complete_listing), key=lambda group: group.group_id)
    ]
    if_empty = "There are no groups. `floodmark consume --group` starts one."
    print_listing("groups", rows, if_empty, as_json)


@groups.command()
@click.argument("name", type=Name())
@cluster_command
def describe(connection: Connection, name: str, as_json: bool) -> None:
    """Show a group's members, offsets and lag.

    \b
    Example:
      floodmark groups describe billing
    """
    group = _find_group(connection, name)
    if group is None:
        raise _no_such_group(connection, name)
    committed = _committed_offsets(connection, name)
    owners = {
        (partition.topic, partition.partition): member.member_id
        for member in group.members
        for partition in (member.assignment.topic_partitions if member.assignment else ())
    }
    partitions = sorted(committed.keys() | owners.keys())
    ends = connection.end_offsets(_with_leaders(connection, partitions))
    lags = {p: max(0, ends[p] - committed[p]) for p in committed if p in ends}
    rows: list[dict[str, object]] = [
        {
            "topic": partition[0],
            "partition": partition[1],
            "committed_offset": committed.get(partition),
            "high_watermark": ends.get(partition),
            "lag": lags.get(partition),
            "member": owners.get(partition),
        }
        for partition in partitions
    ]
    members: list[dict[str, object]] = [
        {"id": member.member_id, "client_id": member.client_id, "host": member.host}
        for member in group.members
    ]
    state, lag = group.state.name.lower(), sum(lags.values())
    if as_json:
        print_json(
            {"name": name, "state": state, "lag": lag, "members": members, "partitions": rows}
        )
        return
    click.echo(visible(f"Group {name}: {state}, {counted(len(members), 'member')}, lag {lag}"))
    for table in filter(None, (rows, members)):
        click.echo()
        print_table(table)


@groups.command()
@click.argument("name", type=Name())
@click.option("--to", "position", type=PositionType(), required=True, help="Where to move.")
@click.option(
    "--topic",
    "topics",
    type=Name(),
    multiple=True,
    help="Move only in this topic; may repeat. Default: every topic that the group has read.",
)
@click.option("--dry-run", is_flag=True, help="Show the new offsets and change nothing.")
@cluster_command
def reset(
    connection: Connection,
    name: str,
    position: Position,
    topics: list[str],
    dry_run: bool,
    as_json: bool,
) -> None:
    """Move the offsets of a group that has no running members.

    \b
    Example:
      floodmark groups reset billing --to 2025-01-31T09:30 --dry-run
    """
    group = _find_group(connection, name)
    if group is None and not topics:
        raise _no_such_group(connection, name)
    if group is not None and group.members:
        raise _in_use(name)
    committed = {} if group is None else _committed_offsets(connection, name)
    topics = topics or [t for t in {topic for topic, _ in committed} if connection.find_topic(t)]
    if not topics:
        raise Failure(f"The group '{name}' has no offsets. Name a topic with --topic.")
    partitions = [p for topic in sorted(set(topics)) for p in connection.partitions(topic)]
    offsets = position.offsets(connection, partitions)
    if not dry_run:
        retried(lambda: _commit(connection, name, offsets))
    rows: list[dict[str, object]] = [
        {"topic": p[0], "partition": p[1], "old_offset": committed.get(p), "new_offset": offsets[p]}
        for p in partitions
    ]
    if as_json:
        print_json({"name": name, "dry_run": dry_run, "partitions": rows})
        return
    print_table(rows)
    click.echo("\nDry run: nothing was changed." if dry_run else f"\nReset group {visible(name)}.")


@groups.command()
@click.argument("name", type=Name())
@cluster_command
def delete(connection: Connection, name: str, as_json: bool) -> None:
    """Delete a group that has no running members, and its offsets.

    \b
    Example:
      floodmark groups delete billing
    """
    try:
        connection.ask(connection.admin.delete_consumer_groups, [name])
    except KafkaException as error:
        if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            raise _no_such_group(connection, name) from None
        if error.args[0].code() == KafkaError.NON_EMPTY_GROUP:
            raise _in_use(name) from None
        raise
    print_outcome(f"Deleted group {name}.", {"deleted": name}, as_json)


def _find_group(connection: Connection, name: str) -> Any | None:
    try:
        group = connection.ask(connection.admin.describe_consumer_groups, [name])
    except KafkaException as error:
        if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return None
        raise
    return None if group.state == ConsumerGroupState.DEAD else group


def _committed_offsets(connection: Connection, name: str) -> dict[Partition, int]:
    request = [ConsumerGroupTopicPartitions(name)]
    answer = connection.ask(connection.admin.list_consumer_group_offsets, request)
    partitions = answer.topic_partitions or []
    for partition in partitions:
        if partition.error:
            raise Failure(f"Cannot read offsets in '{partition.topic}': {explain(partition.error)}")
    return {(p.topic, p.partition): p.offset for p in partitions if p.offset >= 0}


def _with_leaders(connection: Connection, partitions: list[Partition]) -> set[Partition]:
    """Those that can be asked for their end: not deleted, and not offline."""
    topics = map(connection.find_topic, {topic for topic, _ in partitions})
    return {
        (topic.name, partition.id)
        for topic in filter(None, topics)
        for partition in topic.partitions
        if partition.leader and partition.leader.id >= 0
    }.intersection(partitions)


def _commit(connection: Connection, name: str, offsets: dict[Partition, int]) -> None:
    partitions = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
    request = [ConsumerGroupTopicPartitions(name, partitions)]
    try:
        answer = connection.ask(connection.admin.alter_consumer_group_offsets, request)
        for partition in answer.topic_partitions:
            if partition.error:
                raise KafkaException(partition.error)
    except KafkaException as error:
        # The broker's answer when a member has joined since we looked.
        if error.args[0].code() == KafkaError.UNKNOWN_MEMBER_ID:
            raise _in_use(name) from None
        raise


def _no_such_group(connection: Connection, name: str) -> Failure:
    return Failure(
        f"There is no group '{name}' at {connection.bootstrap}. See `floodmark groups list`."
    )


def _in_use(name: str) -> Failure:
    return Failure(
        f"The group '{name}' has running members. Stop them first; "
        "one that was killed counts until its session times out."
    )
