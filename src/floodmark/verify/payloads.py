"""A message's bytes. They follow from its name alone, so a read can check every one of them."""

import hashlib
import re

from floodmark.verify.history import FOREIGN, MESSAGES_MAX, PRODUCERS_MAX, identity

#: The key and value of the record at which the final read of a partition stops.
END = b"end"

_KEY = re.compile(rb"(\d{1,2})-(\d{1,8})")


class Payloads:
    def __init__(self, topic: str, size: int) -> None:
        self._topic = topic.encode()
        self._size = size

    def key(self, producer: int, sequence: int) -> bytes:
        """Unique in its partition, so that compaction removes nothing."""
        return b"%d-%d" % (producer, sequence)

    def value(self, partition: int, key: bytes) -> bytes:
        digest = hashlib.shake_128(b"%s %d %s" % (self._topic, partition, key))
        return digest.hexdigest((self._size + 1) // 2)[: self._size].encode()

    def identify(self, partition: int, key: bytes | None, value: bytes | None) -> int:
        match = _KEY.fullmatch(key or b"")
        if match is None or value != self.value(partition, match[0]):
            return FOREIGN
        producer, sequence = int(match[1]), int(match[2])
        if producer >= PRODUCERS_MAX or sequence > 2 * MESSAGES_MAX:
            return FOREIGN
        return identity(producer, sequence)
