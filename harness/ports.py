"""Loopback ports that stay free until they are used, and between a broker's restarts.

The range lies below the ephemeral ports of Linux and macOS, so no client is given one by chance.
A process claims a TCP port by holding the UDP port of the same number until it exits, which keeps
parallel test runs apart without lock files.
"""

import atexit
import random
import socket

HOST = "127.0.0.1"
_RANGE = range(20_000, 30_000)


def free_port() -> int:
    """A TCP port that nothing listens on and that no other caller will be given."""
    for port in random.SystemRandom().sample(_RANGE, 1000):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            claim.close()
        else:
            atexit.register(claim.close)
            return port
    raise RuntimeError(f"no free port between {_RANGE.start} and {_RANGE.stop}")
