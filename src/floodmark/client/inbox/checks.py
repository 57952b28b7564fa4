"""Checks on what an application gives to either inbox."""

import inspect
import math

from floodmark.client.errors import ConfigError, DoNotRetry


def check_key(key: object) -> None:
    if key is not None and not callable(key):
        raise ConfigError("key is a function that takes a message and returns its unique key.")


def check_seconds(name: str, value: object, least: float) -> None:
    if not isinstance(value, int | float) or not math.isfinite(value) or value < least:
        raise ConfigError(f"{name} is a number of seconds, {least:g} or more, and not {value!r}.")


def check_not_awaitable(result: object) -> None:
    """Given what a plain handler returned. A coroutine's work has not been done."""
    if inspect.iscoroutine(result):
        result.close()
        raise DoNotRetry("The handler returned a coroutine. Declare it with async def.")
