"""Loopback ports that stay free until they are used, and between a broker's restarts.

The range lies below the ephemeral ports of Linux and macOS, so no client is given one by chance.
A process claims a TCP port by holding the UDP port of the same number, which keeps parallel test
runs apart without lock files.
"""

import atexit
import contextlib
import random
import socket

HOST = "127.0.0.1"
_RANGE = range(20_000, 30_000)


def free_port(count: int = 1, holder: contextlib.ExitStack | None = None) -> int:
    """The first of `count` TCP ports that nothing listens on and no other caller will be given.

    The claim lasts until `holder` is closed, or else until this process ends.
    """
    for first in random.SystemRandom().sample(_RANGE, 1000):
        with contextlib.ExitStack() as claims, contextlib.suppress(OSError):
            for port in range(first, first + count):
                claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((HOST, port))
                with socket.socket() as probe:
                    probe.bind((HOST, port))
            if holder is None:
                atexit.register(claims.pop_all().close)
            else:
                holder.push(claims.pop_all())
            return first
    raise RuntimeError(f"no free port between {_RANGE.start} and {_RANGE.stop}")
