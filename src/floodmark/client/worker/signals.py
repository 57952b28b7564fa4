"""Turns the first SIGTERM or Ctrl-C into a request that every running worker stop.

A handler that the application installed is left alone, and a second signal acts as it would have.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_UNCLAIMED = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
_stops: list[Callable[[], None]] = []
_on_main_thread: list[Callable[[], None]] = []


@contextlib.contextmanager
def stopping_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    _stops.append(stop)
    if is_main:
        _on_main_thread.append(stop)
        for number, default in _UNCLAIMED.items():
            if signal.getsignal(number) == default:
                signal.signal(number, _request)
    try:
        yield
    finally:
        _stops.remove(stop)
        if is_main:
            _on_main_thread.remove(stop)
            if not _on_main_thread:
                _restore()


def _request(number: int, frame: Any) -> None:
    _restore()
    for stop in list(_stops):
        stop()


def _restore() -> None:
    for number, default in _UNCLAIMED.items():
        if signal.getsignal(number) is _request:
            signal.signal(number, default)  # type: ignore[arg-type]
