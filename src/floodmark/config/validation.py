"""Checks the settings that a broker is started with, and those that clients change at run time.

A name is Floodmark's, or Kafka's and without effect here, or a mistake. The message about a name
never shows its value, which may be a secret even under a mistyped name.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from floodmark.config import kafka_names, listeners
from floodmark.config.broker import BROKER_NAMES, BROKER_SETTINGS, BrokerSettings
from floodmark.config.declaration import Problems, SettingError, closest, shown, split_list
from floodmark.config.group import (
    BOUNDED,
    GROUP_SETTINGS,
    HEARTBEATS_AND_SESSIONS,
    GroupSettings,
    bound_names,
)
from floodmark.config.layers import Layer, RawSetting, resolve
from floodmark.config.topic import TOPIC_SETTINGS


def with_known_names(entries: Iterable[RawSetting], problems: Problems) -> dict[str, RawSetting]:
    """Keep the settings that this broker has or may pass over, and report the others.

    What looks like a bad name may be a line of a secret that lacks its backslash, and is not shown.
    """
    accepted = {}
    may_be_secret = is_reported = False
    for entry in entries:
        name, text, origin, _ = entry
        if may_be_secret and not is_known(name) and not re.fullmatch(r"[a-z]+(\.[a-z]+)+", name):
            if not is_reported:
                problems.add(
                    f"Cannot read a setting ({origin}). If it continues the value above, end"
                    " each line before it with a backslash."
                )
            is_reported = True
            continue
        is_reported = False
        may_be_secret = "-----begin" in f"{name}{text}".lower() or bool(
            re.search(r"(password|secret|jaas\.config|store\.key)$", name)
        )
        is_taken = name in BROKER_NAMES or name.startswith(listeners.PREFIX)
        if not is_known(name):
            problems.add(_unknown(entry))
        elif not is_taken and kafka_names.asks_for_security(name, text):
            problems.add(listeners.unsupported(entry))
        else:
            accepted[name] = entry
    return accepted


def take_unusable(written: dict[str, RawSetting], problems: Problems) -> set[str]:
    """Take the settings whose values cannot be used out of `written`, and return their names."""
    unusable = set()
    for name, entry in written.items():
        try:
            if "config.providers" in written and re.search(r"\$\{[^}]*:[^}]*\}", entry.text):
                raise SettingError(
                    f"{entry.label} takes its value from a config provider, and"
                    " there are none here. Write the value itself, or use a FLOODMARK_ variable."
                )
            if name in BROKER_NAMES:
                entry.value(BROKER_NAMES[name])
        except SettingError as error:
            problems.add(error)
            unusable.add(name)
    for name in unusable:
        del written[name]
    return unusable


def check_together(
    broker: BrokerSettings, written: Layer, unusable: set[str], problems: Problems
) -> None:
    """Report the settings that contradict each other."""
    alias = written.get("broker.id")
    if alias and alias.value(BROKER_SETTINGS["node.id"]) != broker.node_id:
        remedy = f"it differs from node.id={broker.node_id}; keep one of them"
        problems.add(alias.refusal(remedy))
    shortest, longest = broker.group_min_session_timeout_ms, broker.group_max_session_timeout_ms
    if shortest > longest:
        problems.add(
            f"group.min.session.timeout.ms={shortest} is above "
            f"group.max.session.timeout.ms={longest}, so no consumer could join; change one."
        )
    roles = written.get("process.roles")
    if roles and roles.text.strip().lower() == "controller":
        remedy = "there are no controller nodes here; start from the file of one of Kafka's brokers"
        problems.add(roles.refusal(remedy))
    if not broker.has_acls and "authorizer.class.name" not in unusable:
        restricts = {
            "super.users": broker.super_users,
            "allow.everyone.if.no.acl.found": not broker.allow_everyone_if_no_acl_found,
        }
        for entry in (written[name] for name in restricts if name in written and restricts[name]):
            problems.add(
                f"{entry.label} would restrict nobody, since ACLs are off. Set"
                " authorizer.class.name=standard, or remove it."
            )


def check_group_defaults(
    broker: BrokerSettings, layers: Sequence[Layer], problems: Problems
) -> None:
    """Report what this broker would give to groups, but would not let a group have."""
    values = {name: resolve(setting, layers) for name, setting in GROUP_SETTINGS.items()}
    for problem in _group_problems(broker, values, "group."):
        problems.add(problem)


def _group_problems(
    broker: BrokerSettings, values: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for name in BOUNDED:
        value = values[name]
        (least, most), (least_name, most_name) = broker.group_bounds(name), bound_names(name)
        if value < least:
            yield f"{prefix}{name}={value} is below {least_name}={least}; change one."
        if value > most:
            yield f"{prefix}{name}={value} is above {most_name}={most}; change one."
    for heartbeat, session in HEARTBEATS_AND_SESSIONS:
        if values[heartbeat] >= values[session]:
            yield (
                f"{prefix}{heartbeat}={values[heartbeat]} is not below {prefix}{session}="
                f"{values[session]}, so every member would time out; change one."
            )


def notice_of_unused(names: Iterable[str], controller_listeners: Sequence[str]) -> list[str]:
    """One notice, if any, of the Kafka settings that are passed over, with the reasons."""
    by_reason: dict[str, list[str]] = {}
    for name in sorted(names):
        by_reason.setdefault(kafka_names.why_unused(name), []).append(shown(name))
    for listener in controller_listeners:
        by_reason.setdefault(kafka_names.NO_CONTROLLERS, []).append(f"the {listener} listener")
    groups = [f"{', '.join(unused)} ({reason})" for reason, unused in by_reason.items()]
    notice = f"These Kafka settings have no effect here, and may stay: {'; '.join(groups)}."
    return [notice] if groups else []


def is_from_a_cluster(written: Layer) -> bool:
    """Whether Kafka, with these settings, would have depended on other nodes."""

    def items(name: str) -> list[str]:
        return split_list(written[name].text.lower()) if name in written else []

    quorum = items("controller.quorum.voters") or items("controller.quorum.bootstrap.servers")
    is_broker_only = items("process.roles") == ["broker"]
    return len(quorum) > 1 or is_broker_only or bool(items("zookeeper.connect"))


def is_known(name: str) -> bool:
    """Whether a broker setting of this name exists, here or in Kafka."""
    return (
        name in BROKER_NAMES
        or kafka_names.is_broker_setting(name)
        or kafka_names.is_security_setting(name)
    )


def validate_topic_overrides(overrides: Mapping[str, str]) -> None:
    for name, text in overrides.items():
        if name in TOPIC_SETTINGS:
            RawSetting(name, text, origin="").value(TOPIC_SETTINGS[name])
        elif name in kafka_names.TOPIC:
            raise SettingError(f"Cannot use the topic setting {name}: {kafka_names.TOPIC[name]}.")
        else:
            raise SettingError(f"Unknown topic setting {shown(name)}{_topic_hint(name)}")
    lag_min, lag_max = (overrides.get(f"{end}.compaction.lag.ms") for end in ("min", "max"))
    if lag_min and lag_max and int(lag_min) > int(lag_max):
        raise SettingError("min.compaction.lag.ms may not be above max.compaction.lag.ms.")


def validate_group_overrides(
    overrides: Mapping[str, str], broker: BrokerSettings, defaults: GroupSettings
) -> None:
    values = {name: getattr(defaults, each.attribute) for name, each in GROUP_SETTINGS.items()}
    for name, text in overrides.items():
        if name in GROUP_SETTINGS:
            values[name] = RawSetting(name, text, origin="").value(GROUP_SETTINGS[name])
        elif reason := kafka_names.why_no_group_setting(name):
            raise SettingError(f"Cannot use the group setting {shown(name)}: {reason}.")
        else:
            hint = _hint(closest(name, GROUP_SETTINGS))
            raise SettingError(f"Unknown group setting {shown(name)}{hint}")
    for problem in _group_problems(broker, values):
        raise SettingError(problem)


def validate_group_defaults(
    overrides: Mapping[str, str], broker: BrokerSettings, defaults: GroupSettings
) -> None:
    """Check what valid overrides of a broker would give to groups."""
    given = {n: overrides[s.synonym] for n, s in GROUP_SETTINGS.items() if s.synonym in overrides}
    validate_group_overrides(given, broker, defaults)


def validate_broker_overrides(overrides: Mapping[str, str]) -> None:
    for name, text in overrides.items():
        if listeners.is_connection_rate(name):
            RawSetting(name, text, origin="").value(BROKER_SETTINGS[listeners.CONNECTION_RATE])
            continue
        setting = BROKER_NAMES.get(name)
        if setting is None and is_known(name):
            raise SettingError(f"The broker setting {shown(name)} is not supported; leave it out.")
        if setting is None:
            raise SettingError(f"Unknown broker setting {shown(name)}{_broker_hint(name)}")
        if not setting.dynamic:
            raise SettingError(f"{name} cannot change at run time; set it when the broker starts.")
        if name != setting.name:
            raise SettingError(f"{name} cannot change at run time; use {setting.name}.")
        RawSetting(name, text, origin="").value(setting)


def _unknown(entry: RawSetting) -> str:
    word = re.split(r"[\s:]", entry.name)[0]
    if successor := kafka_names.SUCCESSORS.get(word):
        return f"{word} ({entry.origin}) is from an older Kafka; remove it, and use {successor}."
    return f"Unknown setting {shown(word)} ({entry.origin}){_broker_hint(word)}"


def _broker_hint(name: str) -> str:
    """The end of a sentence about an unknown broker setting."""
    if name in TOPIC_SETTINGS:
        synonym = TOPIC_SETTINGS[name].synonym
        return _hint(synonym) if synonym else "; it can only be set on a topic."
    if name in GROUP_SETTINGS:
        synonym = GROUP_SETTINGS[name].synonym
        return _hint(synonym) if synonym else "; it can only be set on a group."
    return _hint(closest(name, [*BROKER_NAMES, *kafka_names.BROKER]))


def _topic_hint(name: str) -> str:
    for setting in TOPIC_SETTINGS.values():
        if name == setting.synonym or name in setting.aliases:
            return _hint(setting.name)
    return _hint(closest(name, TOPIC_SETTINGS))


def _hint(name: str | None) -> str:
    return f"; did you mean {name}?" if name else "; docs/reference/settings.md lists them all."
