"""A planted fault: compiled code reads as many bytes past an object as the input has.

Nothing but AddressSanitizer notices. `floodmark.canary` exists in the sanitized copy alone.
"""

import ctypes
import importlib


def check(data: bytes) -> None:
    victim = bytes(range(100))
    size = ctypes.c_ssize_t.from_address(id(victim) + object.__basicsize__)
    size.value += len(data)
    importlib.import_module("floodmark.canary").last_byte(victim)
    size.value -= len(data)
