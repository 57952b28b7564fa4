"""Reads a record's headers without crashing on a name that is not UTF-8, which Kafka accepts."""

import functools
from collections.abc import Callable
from typing import Any

from confluent_kafka import Message

#: What `read_headers` raises for such a name. Asking that record a second time would crash.
UNREADABLE = (SystemError, ValueError)

# confluent-kafka returns a broken list and sets an error. A call from C turns that into a
# SystemError. A plain call, once the interpreter has specialised it, does not.
read_headers: Callable[[Message], Any] = functools.partial(Message.headers)
