"""Makes librdkafka's log, and its words for a failed connection, fit for a person to read."""

import logging
import re
import time

#: What to try when no broker has ever answered.
CHECK_THE_ADDRESS = "Check that a broker runs there, and that this is its Kafka port."

_REPEAT_AFTER_S = 10
_CAUSES_KEPT = 100


def connection_failure(text: str) -> str:
    """Without librdkafka's name for the connection, or its timings."""
    return re.sub(r"^\S+: | \(after \d+ms.*", "", text)


class _Digest(logging.Filter):
    """librdkafka logs each attempt to connect, many times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if not text.startswith("FAIL "):
            # Its notice about a setting of ours is nothing that the user can act on.
            return "gapless.guarantee is experi" not in text
        # The thread's name tells one broker from another.
        cause, now = re.sub(r"^FAIL \[.*?\] | \(after \d+ms.*", "", text), time.monotonic()
        if now < self._logged_at.get(cause, -_REPEAT_AFTER_S) + _REPEAT_AFTER_S:
            return False
        if len(self._logged_at) >= _CAUSES_KEPT:
            self._logged_at.clear()
        self._logged_at[cause] = now
        return True


librdkafka_log = logging.getLogger("floodmark.client.librdkafka")
librdkafka_log.addFilter(_Digest())
