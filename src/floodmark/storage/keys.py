"""The latest offset of each key, in a table whose size is fixed before the first key goes in.

Keys are known by 128 bits of a salted BLAKE2 hash, so that nobody can make two of them collide.
"""

import hashlib
import mmap
import struct

from floodmark.protocol.schema import Buffer

BYTES_PER_KEY = 32

_DIGEST = struct.Struct("QQ")
#: A slot is the two halves of a digest, and the offset plus one. A quarter of them stay free.
_SLOT_WORDS = 3


class LatestOffsets:
    def __init__(self, keys_max: int, salt: bytes) -> None:
        self._room = keys_max
        self._slots = keys_max * 4 // 3 + 1
        # Mapped, because then only the pages in use cost anything, and all go back at the end.
        self._words = memoryview(mmap.mmap(-1, 8 * _SLOT_WORDS * self._slots)).cast("Q")
        self._hash = hashlib.blake2b(digest_size=_DIGEST.size, salt=salt)

    def put(self, key: Buffer, offset: int) -> bool:
        """False if the key is new and there is no room for it."""
        at, low, high = self._find(key)
        words = self._words
        if not words[at + 2]:
            if not self._room:
                return False
            self._room -= 1
            words[at], words[at + 1] = low, high
        words[at + 2] = offset + 1
        return True

    def get(self, key: Buffer) -> int:
        """-1 for a key that was never put."""
        return self._words[self._find(key)[0] + 2] - 1

    def _find(self, key: Buffer) -> tuple[int, int, int]:
        hashed = self._hash.copy()
        hashed.update(key)
        low, high = _DIGEST.unpack(hashed.digest())
        words = self._words
        at = low % self._slots * _SLOT_WORDS
        while words[at + 2] and (words[at] != low or words[at + 1] != high):
            at = (at or len(words)) - _SLOT_WORDS
        return at, low, high
