"""Turns what a client asks to change in some settings into the record that is to be stored.

No record comes out that some broker of the cluster could not use.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from floodmark.cluster.image import MetadataImage
from floodmark.cluster.letter_topics import with_note, without_note
from floodmark.cluster.records import GroupOverrides, Overrides, Topic
from floodmark.cluster.view import ClusterView
from floodmark.config import TOPIC_SETTINGS, ConfigType, SettingError, validation
from floodmark.config.broker import BROKER_NAMES
from floodmark.config.declaration import shown, split_list
from floodmark.config.group import COPY_RECORD, DEAD_LETTER_TOPIC
from floodmark.protocol.errors import ErrorCode, KafkaError

#: Turns the present overrides into the new ones. It may be called again after a conflict.
SettingsEdit = Callable[[Mapping[str, str]], Mapping[str, str]]

#: Of the groups with settings of their own, which every broker holds in memory.
GROUPS_MAX = 20_000
GROUP_ID_LENGTH_MAX = 1024

_IN_FIRST_RELEASE = """
cleanup.policy delete.retention.ms durability flush.messages flush.ms
follower.replication.throttled.rate follower.replication.throttled.replicas index.interval.bytes
leader.replication.throttled.rate leader.replication.throttled.replicas max.broker.groups
max.broker.partitions max.broker.transactional.ids max.compaction.lag.ms max.message.bytes
message.timestamp.after.max.ms message.timestamp.before.max.ms message.timestamp.type
min.cleanable.dirty.ratio min.compaction.lag.ms min.insync.replicas retention.bytes retention.ms
segment.bytes segment.ms unclean.leader.election.enable
""".split()  # noqa: SIM905
#: The stored names of which release 0.1.0 knows every value. A name that is added later is not one.
_KNOWN_TO_ALL = frozenset(_IN_FIRST_RELEASE) | {
    setting.synonym for setting in TOPIC_SETTINGS.values() if setting.name in _IN_FIRST_RELEASE
}


class ResourceType(IntEnum):
    """Kafka's codes for the things that have settings. Loggers and metrics have none here."""

    TOPIC = 2
    BROKER = 4
    BROKER_LOGGER = 8
    CLIENT_METRICS = 16
    GROUP = 32


class Operation(IntEnum):
    SET = 0
    DELETE = 1
    APPEND = 2
    SUBTRACT = 3


class Alteration(NamedTuple):
    name: str
    value: str | None
    operation: int = Operation.SET


def replacing(alterations: Sequence[Alteration]) -> SettingsEdit:
    """An edit that keeps none of the present overrides."""
    edit = amending(alterations)
    return lambda _: edit({})


def amending(alterations: Sequence[Alteration]) -> SettingsEdit:
    """An edit that leaves alone what it does not name."""
    if len({alteration.name for alteration in alterations}) < len(alterations):
        raise _invalid_request("The request names a setting twice.")
    for name, value, operation in alterations:
        if not Operation.SET <= operation <= Operation.SUBTRACT:
            raise _invalid_request(f"Operation {operation} on {shown(name)} is unknown.")
        if value is None and operation != Operation.DELETE:
            raise _invalid_request(f"{shown(name)} needs a value.")

    def edit(present: Mapping[str, str]) -> Mapping[str, str]:
        edited = dict(present)
        for name, value, operation in alterations:
            if value is None or operation == Operation.DELETE:
                edited.pop(name, None)
            elif operation == Operation.SET:
                edited[name] = value
            else:
                edited[name] = _edit_list(name, present.get(name), operation, split_list(value))
        return edited

    return edit


def broker_named(resource_name: str) -> int | None:
    """The node that a broker resource stands for. None is all of them."""
    if not resource_name:
        return None
    if not (resource_name.isascii() and resource_name.isdigit() and len(resource_name) <= 10):
        raise _invalid_request(f"A broker is named by its id, and not by '{shown(resource_name)}'.")
    return int(resource_name)


def has_no_settings(resource_type: int) -> KafkaError:
    reason = f"Only topics, groups and brokers have settings, and not type {resource_type}."
    return _invalid_request(reason)


def check_group_id(group_id: str) -> None:
    if not group_id:
        raise _invalid_request(
            "Name a group. The defaults of all groups are settings of the brokers."
        )


def check_topic_settings(
    image: MetadataImage, settings: Mapping[str, str], present: Mapping[str, str]
) -> None:
    with _refused_as(ErrorCode.INVALID_CONFIG):
        validation.validate_topic_overrides(settings)
    _check_known_to_all(image, settings, present)


def edited_topic(view: ClusterView, topic: Topic, edit: SettingsEdit) -> Topic:
    settings = edit(without_note(topic.settings))
    check_topic_settings(view.image, settings, topic.settings)
    return replace(topic, settings=with_note(view.image, topic.name, settings, topic.settings))


def edited_broker(view: ClusterView, resource_name: str, edit: SettingsEdit) -> Overrides:
    node_id = broker_named(resource_name)
    if node_id is not None and node_id not in view.image.members:
        raise _invalid_request(f"Broker {node_id} is not in the cluster.")
    present = view.image.overrides(node_id)
    settings = dict(edit(present.settings))
    with _refused_as(ErrorCode.INVALID_REQUEST):
        validation.validate_broker_overrides(settings)
        validation.validate_group_defaults(settings, view.settings, view.group_settings(""))
    _check_known_to_all(view.image, settings, present.settings)
    return replace(present, settings=settings)


def edited_group(
    view: ClusterView, group_id: str, edit: SettingsEdit, editor: tuple[str, ...]
) -> GroupOverrides:
    """If it has no settings left, it is to be deleted."""
    check_group_id(group_id)
    stored = view.image.group_overrides
    present = stored.get(group_id) or GroupOverrides(group_id)
    # Without their padding, valid values are short.
    settings = {name: text.strip() for name, text in edit(present.settings).items()}
    with _refused_as(ErrorCode.INVALID_CONFIG):
        validation.validate_group_overrides(settings, view.settings, view.group_settings(""))
    if settings and not present.settings:
        view.image.check_upgraded("The settings of groups")
        if len(stored) >= GROUPS_MAX or len(group_id) > GROUP_ID_LENGTH_MAX:
            reason = (
                f"At most {GROUPS_MAX} groups, with ids of up to {GROUP_ID_LENGTH_MAX} characters,"
                " can have settings of their own."
            )
            raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)
    # To name the same topic again counts, so that someone with the right can take the choice over.
    is_copy_changed = settings.get(COPY_RECORD) != present.settings.get(COPY_RECORD)
    if DEAD_LETTER_TOPIC in edit({}) or is_copy_changed:
        present = replace(present, letters_routed_by=editor)
    return replace(present, settings=settings)


@contextlib.contextmanager
def _refused_as(code: ErrorCode) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise KafkaError(code, str(error)) from None


def _check_known_to_all(
    image: MetadataImage, settings: Mapping[str, str], present: Mapping[str, str]
) -> None:
    """Release 0.1.0 would pass over a name that it does not know, and stop at such a value."""
    for name, text in settings.items():
        is_known = name in _KNOWN_TO_ALL or (name, text.lower()) == ("compression.type", "producer")
        if not is_known and text != present.get(name):
            image.check_upgraded(f"{name}={shown(text)}")


def _edit_list(name: str, text: str | None, operation: int, operands: list[str]) -> str:
    setting = TOPIC_SETTINGS.get(name) or BROKER_NAMES.get(name)
    if setting is None or setting.type is not ConfigType.LIST:
        reason = f"{shown(name)} is not a list, so it can only be set or deleted."
        raise KafkaError(ErrorCode.INVALID_CONFIG, reason)
    items = split_list(str(setting.default or "") if text is None else text)
    if operation == Operation.APPEND:
        return ",".join(dict.fromkeys(items + operands))
    return ",".join(item for item in items if item not in operands)


def _invalid_request(reason: str) -> KafkaError:
    return KafkaError(ErrorCode.INVALID_REQUEST, reason)
