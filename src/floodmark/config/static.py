"""The settings that a broker is started with, and how stored overrides combine with them.

Flags are stronger than the environment, and that is stronger than the file. Stronger than all
three are the overrides stored for the cluster, then for one broker, and then for a topic or
a group.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, cast

from floodmark.config import listeners, sources, validation
from floodmark.config.broker import BROKER_NAMES, BROKER_SETTINGS, BrokerSettings
from floodmark.config.declaration import Problems, Setting, split_list
from floodmark.config.group import BOUNDED, GROUP_SETTINGS, HEARTBEATS_AND_SESSIONS, GroupSettings
from floodmark.config.layers import (
    ConfigSource,
    Description,
    Layer,
    RawSetting,
    describe,
    entries_for,
    resolve,
)
from floodmark.config.listeners import ListenerSettings
from floodmark.config.syntax import parse_listeners
from floodmark.config.topic import (
    LETTER_DEFAULTS,
    LETTER_LIMITS,
    TOPIC_SETTINGS,
    TopicSettings,
    takes_dead_letters,
)

Texts = Mapping[str, str]

_NONE: Texts = MappingProxyType({})
_DYNAMIC = frozenset(name for name, setting in BROKER_SETTINGS.items() if setting.dynamic)


@dataclass(frozen=True, slots=True)
class StaticSettings:
    """Resolves settings. `cluster`, `node` and `overrides` are what clients have stored.

    A stored name that is unknown is passed over, since a newer broker may have written it. A stored
    value that is unknown raises: to guess at `cleanup.policy`, for one, could delete records.
    """

    _written: Layer = field(default_factory=dict, repr=False)
    notices: list[str] = field(default_factory=list)
    #: For each listener, the settings that were written under `listener.name.NAME.`.
    _by_listener: Mapping[str, Layer] = field(default_factory=dict, repr=False)

    @classmethod
    def load(
        cls,
        file: bytes | None = None,
        file_name: str = "",
        environment: Texts = _NONE,
        flags: Texts = _NONE,
    ) -> "StaticSettings":
        """Raise one `SettingError` that lists every problem."""
        notices: list[str] = []
        problems = Problems()
        written: dict[str, RawSetting] = {}
        file_name = file_name or "the settings file"
        from_file = [] if file is None else sources.read_properties(file, file_name)
        from_environment = sources.read_environment(environment, notices, problems)
        from_flags = [RawSetting(sources.plain_name(n), flags[n], "command line") for n in flags]
        for source in from_file, from_environment, from_flags:
            sources.overlay(source, written, notices)
        written = validation.with_known_names(written.values(), problems)
        unusable = validation.take_unusable(written, problems)
        controllers = listeners.drop_controller_listeners(written)
        known = {name: written[name] for name in written if name in BROKER_NAMES}
        broker = cls(known).broker()
        validation.check_together(broker, written, unusable, problems)
        if not any(name.startswith("group.consumer.") for name in unusable):
            validation.check_group_defaults(broker, [known], problems)
        overrides: dict[str, dict[str, RawSetting]] = {}
        # With a default in place of one of these, the checks would find faults that are not there.
        if unusable.isdisjoint(listeners.DEFINING_SETTINGS):
            with problems.gathered():
                listed = list(listeners.protocols_of(broker, written))
                overrides = listeners.take_overrides(written, listed, controllers, problems)
                resolved = cls(known, notices, overrides).listeners()
                listeners.check_listeners(resolved, broker, written, problems)
                listeners.check_in_use(resolved, broker, known, overrides, problems)
        problems.raise_if_any()
        unused = [name for name in written if name not in known or BROKER_NAMES[name].is_inert]
        notices += validation.notice_of_unused(unused, controllers)
        if (stock := known.get("log.retention.hours")) and stock.text.strip() == "168":
            notices.append(
                f"log.retention.hours=168 ({stock.origin}) deletes messages after seven days, read"
                " or not. Kafka's sample file has that line; remove it to keep what a group has"
                " yet to read"
            )
        if not broker.metadata_store and validation.is_from_a_cluster(written):
            notices.append(
                "These settings come from a Kafka cluster, but name no metadata store, so this"
                " broker is a cluster of its own. To join others, give each the same --metadata;"
                " see docs/guides/cluster.md"
            )
        return cls(known, notices, overrides)

    def place_in_file(self, name: str) -> str | None:
        """The file and line that decide a setting, or None if something else does."""
        entry = next(entries_for(BROKER_SETTINGS[name], [self._written]), None)
        return entry.origin if entry and re.search(r", line [0-9]+$", entry.origin) else None

    def listeners(self) -> list[ListenerSettings]:
        broker = self.broker()
        protocols = listeners.protocols_of(broker, self._written)
        inter_broker = listeners.inter_broker_name(broker, protocols)
        advertised = dict(parse_listeners(broker.advertised_listeners or ""))
        resolved = []
        for name, endpoint in parse_listeners(broker.listeners):
            protocol, overrides = protocols[name], self._by_listener.get(name, {})
            own = listeners.listener_layer(overrides, protocol, broker)
            settings = _broker_settings([own, self._written]) if own else broker
            offered = settings.sasl_enabled_mechanisms if protocol.startswith("SASL") else ""
            by_mechanism = dict.fromkeys(split_list(offered), settings)
            for mechanism in by_mechanism:
                if (layer := listeners.mechanism_layer(overrides, own, mechanism)) != own:
                    by_mechanism[mechanism] = _broker_settings([layer, self._written])
            addresses = endpoint, advertised.get(name)
            resolved.append(
                ListenerSettings(
                    name, protocol, *addresses, settings, name == inter_broker, by_mechanism
                )
            )
        return resolved

    def listener_connection_rate(self, listener: str, cluster: Texts, node: Texts) -> int:
        """The listener's own `max.connection.creation.rate`. It does not inherit the broker's."""
        key = listeners.CONNECTION_RATE
        layers = self._listener_rate_layers(listener, cluster, node)
        return cast(int, resolve(BROKER_SETTINGS[key], layers))

    def broker(self, cluster: Texts = _NONE, node: Texts = _NONE) -> BrokerSettings:
        return _broker_settings(self._layers(_NONE, cluster, node))

    def topic(self, overrides: Texts, cluster: Texts = _NONE, node: Texts = _NONE) -> TopicSettings:
        return TopicSettings(**_values(TOPIC_SETTINGS, self._layers(overrides, cluster, node)))

    def group(self, overrides: Texts, cluster: Texts = _NONE, node: Texts = _NONE) -> GroupSettings:
        """A group's settings, each brought within this broker's bounds."""
        broker, layers = self.broker(cluster, node), self._group_layers(overrides, cluster, node)
        values = _values(GROUP_SETTINGS, layers)
        for name in BOUNDED:
            (least, most), attribute = broker.group_bounds(name), GROUP_SETTINGS[name].attribute
            values[attribute] = min(max(values[attribute], least), most)
        for pair in HEARTBEATS_AND_SESSIONS:
            heartbeat, session = (GROUP_SETTINGS[name].attribute for name in pair)
            if values[heartbeat] >= values[session]:
                # Every member would time out. The broker's own pair was checked when it started.
                defaults = _values(GROUP_SETTINGS, layers[1:])
                values |= {heartbeat: defaults[heartbeat], session: defaults[session]}
        return GroupSettings(**values)

    def describe_broker(self, cluster: Texts = _NONE, node: Texts = _NONE) -> list[Description]:
        layers = self._layers(_NONE, cluster, node)
        descriptions = []
        for setting in BROKER_SETTINGS.values():
            description = describe(setting, layers)
            descriptions.append(description)
            descriptions += (_describe_alias(setting, description, a) for a in setting.aliases)
        for listener, own in self._by_listener.items():
            for key, entry in own.items():
                setting = BROKER_SETTINGS[listeners.OVERRIDABLE[key]]
                description = describe(setting, [{setting.name: entry}])
                name = f"{listeners.PREFIX}{listener.lower()}.{key}"
                if key != listeners.CONNECTION_RATE:
                    descriptions.append(description._replace(name=name))
        for listener in self._by_listener:
            if rates := self._listener_rate_layers(listener, cluster, node):
                description = describe(BROKER_SETTINGS[listeners.CONNECTION_RATE], rates)
                descriptions.append(description._replace(name=_listener_rate_name(listener)))
        return descriptions

    def describe_topic(
        self, overrides: Texts, cluster: Texts = _NONE, node: Texts = _NONE
    ) -> list[Description]:
        layers = self._layers(overrides, cluster, node)
        return [describe(setting, layers) for setting in TOPIC_SETTINGS.values()]

    def describe_group(
        self, overrides: Texts, cluster: Texts = _NONE, node: Texts = _NONE
    ) -> list[Description]:
        layers = self._group_layers(overrides, cluster, node)
        return [describe(setting, layers) for setting in GROUP_SETTINGS.values()]

    def _group_layers(self, group: Texts, cluster: Texts, node: Texts) -> list[Layer]:
        own = _layer(group, GROUP_SETTINGS, "stored for the group", ConfigSource.GROUP)
        return [own, *self._layers(_NONE, cluster, node)]

    def _listener_rate_layers(self, listener: str, cluster: Texts, node: Texts) -> list[Layer]:
        key, name = listeners.CONNECTION_RATE, _listener_rate_name(listener)
        stored = (node, ConfigSource.NODE), (cluster, ConfigSource.CLUSTER)
        entries = [RawSetting(name, texts[name], "", at) for texts, at in stored if name in texts]
        if written := self._by_listener.get(listener, {}).get(key):
            entries.append(written)
        return [{key: entry} for entry in entries]

    def _layers(self, topic: Texts, cluster: Texts, node: Texts) -> list[Layer]:
        limits, defaults = (
            (LETTER_LIMITS, LETTER_DEFAULTS) if takes_dead_letters(topic) else ({}, {})
        )
        stored = (
            (topic, TOPIC_SETTINGS, "stored for the topic", ConfigSource.TOPIC),
            (limits, TOPIC_SETTINGS, "for dead letters", ConfigSource.DEFAULT),
            (node, _DYNAMIC, "stored for this broker", ConfigSource.NODE),
            (cluster, _DYNAMIC, "stored for the cluster", ConfigSource.CLUSTER),
        )
        last = _layer(defaults, TOPIC_SETTINGS, "for dead letters", ConfigSource.DEFAULT)
        return [*(_layer(*each) for each in stored if each[0]), self._written, last]


def _layer(texts: Texts, known: Container[str], origin: str, source: ConfigSource) -> Layer:
    return {name: RawSetting(name, texts[name], origin, source) for name in texts if name in known}


def _listener_rate_name(listener: str) -> str:
    return f"{listeners.PREFIX}{listener.lower()}.{listeners.CONNECTION_RATE}"


def _broker_settings(layers: list[Layer]) -> BrokerSettings:
    values = _values(BROKER_SETTINGS, layers)  # The topics' defaults too, so a bad one raises here.
    return BrokerSettings(**{field.name: values[field.name] for field in fields(BrokerSettings)})


def _values(settings: Mapping[str, Setting], layers: list[Layer]) -> dict[str, Any]:
    return {setting.attribute: resolve(setting, layers) for setting in settings.values()}


def _describe_alias(setting: Setting, main: Description, alias: str) -> Description:
    """Tools look for aliases such as log.retention.hours. One has a value only if that is exact."""
    value, factor = main.value, setting.aliases[alias]
    if value is not None and factor != 1 and value != "-1":
        value = None if int(value) % factor else str(int(value) // factor)
    source = main.source
    if source not in (ConfigSource.STATIC, ConfigSource.DEFAULT):
        # Tools take a dynamic source to mean that they may send the name back in AlterConfigs.
        value, source = None, ConfigSource.DEFAULT
    return main._replace(name=alias, value=value, source=source, read_only=True)
