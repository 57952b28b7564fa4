"""Reads what a broker is started with: a Java properties file, the environment and flags."""

import re
import unicodedata
from collections.abc import Mapping

from floodmark.compiled import SWITCH
from floodmark.config import kafka_names
from floodmark.config.broker import BROKER_NAMES
from floodmark.config.declaration import Problems, SettingError, closest, shown
from floodmark.config.layers import RawSetting
from floodmark.config.topic import TOPIC_SETTINGS
from floodmark.config.validation import is_known

_PREFIX = "FLOODMARK_"
_ACL_NAMES = ("authorizer.class.name", "super.users")
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060"


def read_properties(content: bytes, file_name: str) -> list[RawSetting]:
    import javaproperties

    text = re.sub(r"\r\n?", "\n", decode_text(content, file_name))
    # Text pasted from a page or a chat brings spaces and marks that Java's format does not know.
    text = re.sub(rf"(?m)^(?:[^\S\n]|[{_INVISIBLE}])+", "", text).removesuffix("\x1a")
    entries = []
    line = 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                value = element.value.strip().strip(_INVISIBLE)
                origin = f"{file_name}, line {line}"
                entries.append(RawSetting(plain_name(element.key), value, origin))
            line += element.source.count("\n")
    except javaproperties.InvalidUEscapeError:
        raise SettingError(
            f"Cannot read {file_name}, line {line}: \\u needs four hexadecimal digits; "
            "write a backslash twice."
        ) from None
    return entries


def plain_name(name: str) -> str:
    """A setting's name in lower case, without the characters that pasting can add."""
    return unicodedata.normalize("NFKC", name).strip().strip(_INVISIBLE).lower()


def decode_text(content: bytes, file_name: str) -> str:
    """The text of a file, which is UTF-8 unless its byte order mark says UTF-16."""
    import webencodings

    try:
        text: str = webencodings.decode(content, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SettingError(
            f"Cannot read {file_name}, line {line}: it is not UTF-8; save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise SettingError(
            f"Cannot read {file_name}: it is not text in UTF-8, since it holds NUL bytes; save it"
            " as UTF-8, with KEY=VALUE lines."
        )
    return text


def read_environment(
    environment: Mapping[str, str], notices: list[str], problems: Problems
) -> list[RawSetting]:
    entries, unknown, for_kafka = [], [], []
    for variable, text in sorted(environment.items()):
        found = re.fullmatch(rf"({_PREFIX}|KAFKA_(?:CFG_)?)(.*)", variable)
        if not found or not text.strip() or variable == SWITCH:
            continue
        name = found[2].lower().replace("_", ".")
        if found[1] != _PREFIX:
            if name in BROKER_NAMES and _variable(name) not in environment:
                for_kafka.append(variable)
        elif is_known(name):
            entries.append(RawSetting(name, text, f"environment, {shown(variable)}"))
        else:
            topic_setting = TOPIC_SETTINGS.get(name)
            meant = topic_setting.synonym if topic_setting else closest(name, BROKER_NAMES)
            named = shown(variable) + (f" (did you mean {_variable(meant)}?)" if meant else "")
            if meant and (meant in _ACL_NAMES or kafka_names.is_security_setting(meant)):
                problems.add(f"Unknown security setting {named}.")
            else:
                # Not an error: Kubernetes sets FLOODMARK_PORT and more for a service of that name.
                unknown.append(named)
    if unknown:
        notices.append(f"These environment variables name no setting: {', '.join(unknown)}.")
    if for_kafka:
        notices.append(
            f"These environment variables are Kafka's, and are not read: {', '.join(for_kafka)}."
            f" If they are meant for this broker, begin them with {_PREFIX}."
        )
    return entries


def overlay(source: list[RawSetting], written: dict[str, RawSetting], notices: list[str]) -> None:
    """Put a stronger source over `written`. A setting replaces the old under all its names."""
    layer: dict[str, RawSetting] = {}
    for entry in source:
        earlier = layer.get(entry.name)
        if earlier and earlier.text != entry.text and entry.name in BROKER_NAMES:
            notices.append(f"{entry.name} is set twice; the later one counts ({entry.origin}).")
        layer[entry.name] = entry
    for name in layer.keys() & BROKER_NAMES.keys():
        for other in (BROKER_NAMES[name].name, *BROKER_NAMES[name].aliases):
            written.pop(other, None)
    for name in layer:
        written.pop(name, None)  # So that the order of `written` is that of strength.
    written.update(layer)


def _variable(name: str) -> str:
    return _PREFIX + name.upper().replace(".", "_")
