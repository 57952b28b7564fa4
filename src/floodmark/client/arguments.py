"""Checks on the arguments of the library's classes. Each raises ConfigError, and says what fits."""

import math
import re
from functools import lru_cache

from floodmark.client.errors import ConfigError


def check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ConfigError(f"{name} is a whole number of at least 1, and not {value!r}.")


def check_seconds(
    name: str, value: object, *, least: float | None = None, below: float = math.inf
) -> None:
    """Without `least`, anything above 0."""
    seconds = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if not (seconds < below and (seconds > 0 if least is None else seconds >= least)):
        low = "more than 0" if least is None else f"{least:g} or more"
        high = "" if below == math.inf else f" and less than {below:.0f}"
        raise ConfigError(f"{name} is a number of seconds, {low}{high}, and not {value!r}.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} is one of {', '.join(map(repr, choices))}, and not {value!r}.")


def check_group(name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise ConfigError("The group needs a name.")


def check_topic(name: object) -> None:
    if not isinstance(name, str) or not _is_topic_name(name):
        raise ConfigError(
            f"{name!r} is not a topic's name: use up to 249 ASCII letters, digits, '.', '_', '-'."
        )


@lru_cache(maxsize=1024)
def _is_topic_name(name: str) -> bool:
    return name not in (".", "..") and re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) is not None
