"""What a broker is started with: its flags, its environment and its file, in that order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from floodmark.metadata.settings import kafka_names
from floodmark.metadata.settings.broker import BROKER_NAMES, BROKER_SETTINGS, BrokerSettings
from floodmark.metadata.settings.declaration import Setting, SettingError, closest, refusal, shown
from floodmark.metadata.settings.endpoints import only_client_listener, parse_listeners
from floodmark.metadata.settings.layers import (
    ConfigSource,
    Description,
    Entry,
    Layer,
    describe,
    layer_of,
    resolve,
)
from floodmark.metadata.settings.overrides import broker_hint
from floodmark.metadata.settings.properties import plain_name, read_properties
from floodmark.metadata.settings.topic import TOPIC_SETTINGS, TopicSettings

Texts = Mapping[str, str]

_NONE: Texts = MappingProxyType({})
_PREFIX = "FLOODMARK_"
_DYNAMIC = frozenset(name for name, setting in BROKER_SETTINGS.items() if setting.dynamic)


@dataclass(frozen=True, slots=True)
class StaticSettings:
    """Resolves settings. `cluster`, `node` and `overrides` are what clients have stored.

    A stored name that is unknown is passed over, since a newer broker may have written it. A stored
    value that is unknown raises: to guess at `cleanup.policy`, for one, could delete records.
    """

    _written: Layer = field(default_factory=dict, repr=False)
    notices: list[str] = field(default_factory=list)

    @classmethod
    def load(
        cls,
        file: bytes | None = None,
        file_name: str = "",
        environment: Texts = _NONE,
        flags: Texts = _NONE,
    ) -> "StaticSettings":
        notices: list[str] = []
        sources = [
            [] if file is None else read_properties(file, file_name or "the settings file"),
            _from_environment(environment, notices),
            [Entry(plain_name(name), text, "command line") for name, text in flags.items()],
        ]
        written: dict[str, Entry] = {}
        for source in sources:
            _apply(source, written, notices)
        _check_names(written.values())
        unused = sorted(written.keys() - BROKER_NAMES.keys() - {"listener.security.protocol.map"})
        unused += _keep_client_listener(written)
        if unused:
            notices.append(f"These Kafka settings have no effect here: {', '.join(unused)}.")
        static = cls({name: written[name] for name in written if name in BROKER_NAMES}, notices)
        _check_together(static.broker(), written)
        return static

    def broker(self, cluster: Texts = _NONE, node: Texts = _NONE) -> BrokerSettings:
        return BrokerSettings(**_values(BROKER_SETTINGS, self._layers(_NONE, cluster, node)))

    def topic(self, overrides: Texts, cluster: Texts = _NONE, node: Texts = _NONE) -> TopicSettings:
        return TopicSettings(**_values(TOPIC_SETTINGS, self._layers(overrides, cluster, node)))

    def describe_broker(self, cluster: Texts = _NONE, node: Texts = _NONE) -> list[Description]:
        layers = self._layers(_NONE, cluster, node)
        descriptions = []
        for setting in BROKER_SETTINGS.values():
            description = describe(setting, layers)
            descriptions.append(description)
            descriptions += (_describe_alias(setting, description, a) for a in setting.aliases)
        return descriptions

    def describe_topic(
        self, overrides: Texts, cluster: Texts = _NONE, node: Texts = _NONE
    ) -> list[Description]:
        layers = self._layers(overrides, cluster, node)
        return [describe(setting, layers) for setting in TOPIC_SETTINGS.values()]

    def _layers(self, topic: Texts, cluster: Texts, node: Texts) -> list[Layer]:
        stored = (
            (topic, TOPIC_SETTINGS, "stored for the topic", ConfigSource.TOPIC),
            (node, _DYNAMIC, "stored for this broker", ConfigSource.NODE),
            (cluster, _DYNAMIC, "stored for the cluster", ConfigSource.CLUSTER),
        )
        layers = [
            layer_of({name: texts[name] for name in texts if name in known}, origin, source)
            for texts, known, origin, source in stored
            if texts
        ]
        return [*layers, self._written]


def _values(settings: Mapping[str, Setting], layers: list[Layer]) -> dict[str, Any]:
    return {setting.attribute: resolve(setting, layers) for setting in settings.values()}


def _describe_alias(setting: Setting, main: Description, alias: str) -> Description:
    """Tools look for names such as log.retention.hours. It has a value if it can be exact."""
    value, factor = main.value, setting.aliases[alias]
    if value is not None and factor != 1 and value != "-1":
        value = None if int(value) % factor else str(int(value) // factor)
    source = main.source
    if source not in (ConfigSource.STATIC, ConfigSource.DEFAULT):
        # Tools take a dynamic source to mean that they may send the name back in AlterConfigs.
        value, source = None, ConfigSource.DEFAULT
    return replace(main, name=alias, value=value, source=source, read_only=True)


def _from_environment(environment: Texts, notices: list[str]) -> list[Entry]:
    entries, unknown = [], []
    for variable, text in sorted(environment.items()):
        if not variable.startswith(_PREFIX) or not text.strip():
            continue
        name = variable.removeprefix(_PREFIX).lower().replace("_", ".")
        if _is_known(name):
            entries.append(Entry(name, text, f"environment, {shown(variable)}"))
            continue
        # Not an error: Kubernetes sets FLOODMARK_PORT and more for a service of that name.
        topic_setting = TOPIC_SETTINGS.get(name)
        meant = topic_setting.synonym if topic_setting else closest(name, BROKER_NAMES)
        hint = f" (did you mean {_PREFIX}{meant.upper().replace('.', '_')}?)" if meant else ""
        unknown.append(shown(variable) + hint)
    if unknown:
        notices.append(f"These environment variables name no setting: {', '.join(unknown)}.")
    return entries


def _apply(source: list[Entry], written: dict[str, Entry], notices: list[str]) -> None:
    """Puts a stronger source over `written`. A setting replaces the old under all its names."""
    layer: dict[str, Entry] = {}
    for entry in source:
        earlier = layer.get(entry.name)
        if earlier and earlier.text != entry.text and entry.name in BROKER_NAMES:
            notices.append(f"{entry.name} is set twice; the later one counts ({entry.origin}).")
        layer[entry.name] = entry
    for name in layer.keys() & BROKER_NAMES.keys():
        for other in (BROKER_NAMES[name].name, *BROKER_NAMES[name].aliases):
            written.pop(other, None)
    written.update(layer)


def _is_known(name: str) -> bool:
    return (
        name in BROKER_NAMES or name in kafka_names.BROKER or kafka_names.is_security_setting(name)
    )


def _check_names(entries: Iterable[Entry]) -> None:
    """Names a setting but never its value, which may be a secret, even under a mistyped name."""
    for name, text, origin, _ in entries:
        if name not in BROKER_NAMES and kafka_names.asks_for_security(name, text):
            raise SettingError(
                f"The security setting {shown(name)} ({origin}) is not supported yet. Remove it "
                "only if this broker may run without encryption and access control."
            )
        if not _is_known(name):
            raise SettingError(f"Unknown setting {shown(name)} ({origin}){broker_hint(name)}")


def _keep_client_listener(written: dict[str, Entry]) -> list[str]:
    """Cuts both lists of listeners down to the one for clients, and names what was dropped."""
    controllers, protocols = (
        written[name].text if name in written else ""
        for name in ("controller.listener.names", "listener.security.protocol.map")
    )
    dropped: set[str] = set()
    for name in ("listeners", "advertised.listeners"):
        entry = written.get(name)
        if entry is None:
            continue
        text = str(entry.value(BROKER_SETTINGS[name]) or "")
        try:
            kept = only_client_listener(text, controllers, protocols) or ""
            if name == "listeners" and not kept:
                raise SettingError("add a listener for clients, as PLAINTEXT://HOST:PORT")
            if name == "advertised.listeners" and kept:
                endpoint = parse_listeners(kept)[0][1]
                if (endpoint.host and endpoint.is_wildcard) or endpoint.port == 0:
                    raise SettingError("advertise a host and port that clients can connect to")
                if not endpoint.host:
                    raise SettingError("name the host that clients should connect to")
        except SettingError as error:
            raise refusal(name, entry.text, entry.origin, error) from None
        dropped.update(n for n, _ in parse_listeners(text) if not kept.startswith(f"{n}://"))
        written[name] = entry._replace(text=kept)
    return [f"the {name} listener" for name in sorted(dropped)]


def _check_together(broker: BrokerSettings, written: Layer) -> None:
    alias = written.get("broker.id")
    if alias and alias.value(BROKER_SETTINGS["node.id"]) != broker.node_id:
        remedy = f"it differs from node.id={broker.node_id}; keep one of them"
        raise refusal(alias.name, alias.text, alias.origin, remedy)
    shortest, longest = broker.group_min_session_timeout_ms, broker.group_max_session_timeout_ms
    if shortest > longest:
        raise SettingError(
            f"group.min.session.timeout.ms={shortest} is above "
            f"group.max.session.timeout.ms={longest}, so no consumer could join; change one."
        )
