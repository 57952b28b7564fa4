"""Checks what a test passes to a `Cluster`, so that a slip fails at once and says what to write."""

import difflib
from collections.abc import Mapping
from typing import TypeVar

from floodmark.config import SettingError, StaticSettings
from floodmark.protocol.errors import ErrorCode
from floodmark.testing.broker_process import Settings, as_texts

T = TypeVar("T")

_OWN_SETTINGS = (
    *("node.id", "broker.id", "log.dirs", "log.dir", "listeners", "advertised.listeners"),
    *("metadata.store", "http.listener"),
)


def whole_number(name: str, value: object, lowest: int, highest: int = 2**31 - 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, not {value}.")
    return value


def name_of(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"A {what} is named by a string, not by {value!r}.")
    if not value:
        raise ValueError(f"The {what}'s name is empty.")
    return value


def setting_texts(settings: Settings | None) -> dict[str, str]:
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise TypeError('settings must map names to values, as in {"durability": "relaxed"}.')
    return {name.strip().lower(): text for name, text in as_texts(settings).items()}


def broker_settings(settings: Settings | None, over: Settings) -> dict[str, str]:
    texts = as_texts(over) | setting_texts(settings)
    if fixed := [name for name in _OWN_SETTINGS if name in texts]:
        raise ValueError(f"{fixed[0]} cannot be set, because the cluster chooses it.")
    try:
        StaticSettings.load(flags=texts)
    except SettingError as error:
        raise ValueError(str(error).replace("command line", "settings")) from None
    return texts


def api_key(api: str) -> int:
    # The registry brings in the whole server, which only this fault needs.
    from floodmark.server.registry import APIS

    return _choose("API", api, {each.name: key for key, each in APIS.items()})


def error_code(error: str | int) -> ErrorCode:
    errors = {code.name: code for code in ErrorCode if code}
    if isinstance(error, int) and not isinstance(error, bool):
        error = next((name for name, code in errors.items() if code == error), str(error))
    return _choose("error", error, errors)


def _choose(what: str, given: object, choices: Mapping[str, T]) -> T:
    def folded(name: str) -> str:
        return name.strip().replace("_", "").lower()

    if not isinstance(given, str):
        raise TypeError(f"An {what} is named by a string, not by {given!r}.")
    names = {folded(name): name for name in choices}
    if folded(given) in names:
        return choices[names[folded(given)]]
    close = difflib.get_close_matches(folded(given), names, n=1)
    hint = f" Did you mean {names[close[0]]}?" if close else ""
    listed = ", ".join(sorted(choices))
    raise ValueError(f"There is no {what} named {given!r}.{hint} Choose from: {listed}.")
