"""`floodmark groups`: list, describe, alter, reset and delete consumer groups and queues."""

from collections.abc import Callable

import click

from floodmark.admin import groups as admin
from floodmark.admin import jobs
from floodmark.admin.errors import BadInput
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.lag import GroupOffsets, Lag, Logs, total
from floodmark.admin.membership import Member, Membership, find_epochs, list_groups
from floodmark.admin.offsets import Partition, by_topic
from floodmark.admin.positions import Position
from floodmark.admin.wording import counted, duration, label
from floodmark.cli.options import POSITION, cluster_command
from floodmark.cli.parameters import ID, NAME, PAIR, example, flag, option, repeated
from floodmark.cli.terminal import (
    Row,
    confirm,
    note,
    partition_row,
    print_listing,
    print_outcome,
    yes_option,
)


@click.group()
@example("floodmark groups describe billing")
def groups() -> None:
    """List, describe, alter, reset and delete consumer groups and queues."""


@groups.command("list")
@cluster_command
@example("floodmark groups list --json")
def list_(connection: Connection) -> None:
    """List the consumer groups and queues.

    A group's type is its protocol: classic, consumer (KIP-848), or share, which is a queue.
    """
    rows: list[Row] = [group._asdict() for group in list_groups(connection)]
    if_empty = "There are no groups. `floodmark consume --group` starts one."
    print_listing("groups", rows, None if rows else if_empty)


@groups.command()
@click.argument("name", type=NAME)
@cluster_command
@example("floodmark groups describe billing")
def describe(connection: Connection, name: str) -> None:
    """Show a group's members, offsets and lag.

    Lag is the number of offsets from the group's position to the high watermark, in every partition
    of its topics. Where it has no offset, the whole partition counts. Offsets that were deleted
    unread are shown apart. Both are unknown if a partition has no leader, or the group is past its
    end.

    In a group of the consumer type, a member has caught up once it has the assignment's epoch and
    owns its target. One that stays behind is holding up partitions that others wait for. In
    JSON, an assignment or a target maps each topic to its partitions.

    A queue's lag is its unfinished jobs. Each is waiting, in flight, or archiving, which means that
    it awaits its dead letter. Those that were delivered before and wait or are out again also count
    as redelivered. The oldest is the job at the start offset, whose age goes by its timestamp and
    needs the right to read the topic. Apache Kafka tells only the lag and the start offset.
    """
    group, offsets, own_settings = admin.describe_group(connection, name)
    group = find_epochs(connection, name, group)
    logs = connection.logs(offsets.topics)
    for partition, committed in offsets.committed.items():
        if committed > logs.ends.get(partition, committed):
            note(
                f"The group's offset in {label(partition)} is past the end, as after a "
                "restore. Move it with `floodmark groups reset`."
            )
    lag = total(logs.by_topic(offsets).values())
    facts = f"{group.state}, {counted(len(group.members), 'member')}, {admin.lag_in_words(lag)}"
    about: Row = {
        "type": group.type,
        "assignor": group.assignor,
        "epoch": group.epoch,
        "assignment_epoch": group.assignment_epoch,
    }
    known = [
        f"{key.replace('_', ' ')} {value}" for key, value in about.items() if value is not None
    ]
    parts: list[str | list[Row]] = [f"Group {name}: {facts}", "Of " + ", ".join(known)]
    summary = {"name": name, "state": group.state, **about, **_lag_fields(lag)}
    if offsets.queue is None:
        rows = partitions = _offset_rows(group, offsets, logs)
    else:
        counts = admin.count_jobs(connection, offsets, logs)
        # A topic that may not be described has no rows, and its jobs are unknown.
        whole = jobs.total(counts.values()) if lag else jobs.Jobs()
        overrides = None if own_settings is None else admin.overrides_in(own_settings)
        summary |= {**_job_fields(whole), "overrides": overrides}
        parts.append(f"Jobs: {_jobs_in_words(whole)}")
        if overrides:
            parts.append("With " + ", ".join(f"{key}={value}" for key, value in overrides.items()))
        rows = [_job_row(offsets, logs, *each) for each in counts.items()]
        partitions = [_with_age_in_words(row) for row in rows]
    shown = [_member_row(member, _in_short) for member in group.members]
    for table in filter(None, (partitions, _without_empty_columns(shown))):
        parts += "", table
    members = [_member_row(member, by_topic) for member in group.members]
    print_outcome(*parts, as_json={**summary, "members": members, "partitions": rows})


def _offset_rows(group: Membership, offsets: GroupOffsets, logs: Logs) -> list[Row]:
    owners = group.owners
    return [
        partition_row(
            at,
            committed_offset=offsets.committed.get(at),
            high_watermark=logs.ends.get(at),
            **_lag_fields(logs.lag_in(offsets, at)),
            member=owners.get(at),
        )
        for at in logs.partitions(offsets.topics)
    ]


def _job_row(offsets: GroupOffsets, logs: Logs, at: Partition, counts: jobs.Jobs) -> Row:
    start, end = offsets.committed.get(at), logs.ends.get(at)
    return partition_row(at, start_offset=start, high_watermark=end, **_job_fields(counts))


def _job_fields(counts: jobs.Jobs) -> Row:
    return {**counts._asdict(), **_lag_fields(counts.lag)}


def _with_age_in_words(row: Row) -> Row:
    shown = dict(row)
    age_s = shown.pop("oldest_age_s")
    return {**shown, "oldest": duration(age_s) if isinstance(age_s, float) and age_s else None}


def _jobs_in_words(counts: jobs.Jobs) -> str:
    named = {
        "waiting": counts.waiting,
        "in flight": counts.in_flight,
        "redelivered": counts.redelivered,
        "awaiting a dead letter": counts.archiving,
    }
    words = [f"{key} {'unknown' if count is None else count}" for key, count in named.items()]
    if counts.oldest_age_s is None:
        words.append("the oldest of unknown age")
    elif counts.oldest_age_s:
        words.append(f"the oldest {duration(counts.oldest_age_s)} old")
    return ", ".join(words)


def _member_row(member: Member, show: Callable[[list[Partition]], object]) -> Row:
    target = None if member.target is None else show(member.target)
    return {**member._asdict(), "assignment": show(member.assignment), "target": target}


def _in_short(partitions: list[Partition]) -> str:
    topics = by_topic(partitions).items()
    return " ".join(f"{topic}:{','.join(map(str, indexes))}" for topic, indexes in topics)


def _without_empty_columns(rows: list[Row]) -> list[Row]:
    used = {key for row in rows for key, value in row.items() if value is not None}
    return [{key: value for key, value in row.items() if key in used} for row in rows]


def _lag_fields(lag: Lag | None) -> dict[str, int | None]:
    return {"lag": lag.waiting if lag else None, "deleted": lag.deleted if lag else None}


@groups.command()
@click.argument("name", type=NAME)
@cluster_command
@example("floodmark groups settings mailers")
def settings(connection: Connection, name: str) -> None:
    """Show a group's settings, and which of them it was given."""
    found = admin.group_settings(connection, name)
    table: list[Row] = [
        {"setting": key, "value": each.value, "set_by": "group" if each.is_override else "brokers"}
        for key, each in found.items()
    ]
    values = {key: each.value for key, each in found.items()}
    result = {"name": name, "overrides": admin.overrides_in(found), "settings": values}
    print_outcome(table, as_json=result)


@groups.command()
@click.argument("name", type=NAME)
@repeated("--set given", "A group setting.", type=PAIR)
@repeated("--unset", "Return a setting to its default.", type=NAME, metavar="KEY")
@cluster_command
@example("floodmark groups alter mailers --set share.delivery.count.limit=10")
def alter(
    connection: Connection, name: str, given: list[tuple[str, str]], unset: list[str]
) -> None:
    """Change a group's settings.

    The group need not exist, so a queue can have its settings before its first member joins.
    """
    values, unset = dict(given), list(dict.fromkeys(unset))
    if not (values or unset):
        raise BadInput("Nothing to change. Give --set or --unset.")
    if both := values.keys() & unset:
        raise BadInput(f"{min(both)} is both set and unset. Keep one.")
    admin.alter_settings(connection, name, {**values, **dict.fromkeys(unset)})
    print_outcome(f"Altered group {name}.", as_json={"name": name, "set": values, "unset": unset})


@groups.command()
@click.argument("name", type=NAME)
@option("--to position", "Where to move.", type=POSITION, required=True)
@repeated("--topic topics", "This topic, and not all that the group has read.", type=NAME)
@repeated("--partition indexes", "Only this one of the --topic.", type=ID, metavar="N")
@flag("--queue is_queue", "If the group does not exist, create it as a queue.")
@flag("--dry-run", "Show the new offsets and change nothing.")
@yes_option
@cluster_command
@example("floodmark groups reset billing --to 2025-01-31T09:30 --dry-run")
def reset(
    connection: Connection,
    name: str,
    position: Position,
    topics: list[str],
    indexes: list[int],
    is_queue: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Move the offsets of a group that has no running members.

    A queue gets every job from its new offsets on as if for the first time, finished or not.
    """
    if indexes and not topics:
        raise BadInput("--partition needs --topic.")
    plan = admin.plan_reset(connection, name, position, topics, indexes, is_queue=is_queue)
    if not dry_run:
        confirm(f"Reset group {name}?", lambda: admin.cost_of_reset(connection, plan), yes)
        admin.apply_reset(connection, plan)
    old = plan.old or {}
    rows = [
        partition_row(p, old_offset=old.get(p), new_offset=at) for p, at in sorted(plan.new.items())
    ]
    sentence = "Dry run: nothing was changed." if dry_run else f"Reset group {name}."
    print_outcome(
        rows, "", sentence, as_json={"name": name, "dry_run": dry_run, "partitions": rows}
    )


@groups.command()
@click.argument("name", type=NAME)
@yes_option
@cluster_command
@example("floodmark groups delete billing")
def delete(connection: Connection, name: str, yes: bool) -> None:
    """Delete a group that has no running members, and its offsets."""
    confirm(f"Delete group {name}?", lambda: admin.cost_of_deletion(connection, name), yes)
    admin.delete_group(connection, name)
    print_outcome(f"Deleted group {name}.", as_json={"deleted": name})
