"""Loopback ports that stay free until they are used, and between a broker's restarts.

The range lies below the ephemeral ports of Linux and macOS, so no client is given one by chance.
A process claims a TCP port by holding the UDP port of the same number until it exits, which keeps
parallel test runs apart without lock files.
"""

import atexit
import contextlib
import random
import socket

HOST = "127.0.0.1"
_RANGE = range(20_000, 30_000)


def free_port(count: int = 1) -> int:
    """The first of `count` TCP ports that nothing listens on and no other caller will be given."""
    for first in random.SystemRandom().sample(_RANGE, 1000):
        with contextlib.ExitStack() as claims, contextlib.suppress(OSError):
            for port in range(first, first + count):
                claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((HOST, port))
                with socket.socket() as probe:
                    probe.bind((HOST, port))
            atexit.register(claims.pop_all().close)
            return first
    raise RuntimeError(f"no free port between {_RANGE.start} and {_RANGE.stop}")
