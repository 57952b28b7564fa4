"""Files for OpenSSL, which needs the real file system. A simulated broker has no TLS."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

_BYTES_MAX = 4 << 20


def read_key_file(path: str) -> bytes:
    with open(os.path.expanduser(path), "rb") as file:
        return file.read(_BYTES_MAX)


@contextlib.contextmanager
def as_file(content: bytes) -> Iterator[str]:
    """Python loads a key only from a path. Where it can, this keeps the key off the disk."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("key"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name
