"""A response as plain data, less what two correct brokers could not agree on.

That is: the ids they invent, their addresses and disks, their clocks, their prose, and the order
of lists that clients treat as sets. An id becomes an alias and not a blank, so it still has to be
the same id wherever it recurs.
"""

import re
import time
from dataclasses import asdict, is_dataclass

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.fetch import FetchResponse
from floodmark.protocol.records import batches
from floodmark.protocol.schema import NO_UUID, fields_of
from tests.integration.wire.driver import whole_batches

#: What a play puts before the name of each topic, group and transactional id.
PREFIX = re.compile(r"play\d+-")
UNKNOWN_ID = b"no such topic id"

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PROSE = {"error_message", "batch_index_error_message", "acknowledge_error_message"}
_CLOCKS = {"log_append_time_ms", "timestamp", "max_timestamp", "base_timestamp", "last_timestamp"}
_CLOCKS |= {"transaction_start_time_ms"}
_COUNTERS = {"producer_id", "session_id"}
_MACHINE = {"cluster_id", "log_dir", "total_bytes", "usable_bytes", "documentation"}
#: The fields that tell the entries of a list apart. The first that an entry has a value for counts.
_KEYS = (
    *("name", "topic", "topic_name", "resource_name", "group_id", "transactional_id", "key"),
    *("topic_id", "feature", "partition_index", "partition", "partition_id", "index", "api_key"),
    *("member_id", "producer_id", "node_id", "broker_id", "user", "entity_type"),
)
_ORDERED = {"synonyms", "aborted_transactions", "record_errors"}


class Normalizer:
    """Keeps the aliases of one play on one broker."""

    def __init__(self, prefix, port, topic_ids):
        self._prefix = prefix
        self._port = port
        self._topic_ids = topic_ids
        self._started_ms = time.time_ns() // 1_000_000
        self._aliases = {}

    def answer(self, request, response):
        self._asked = repr(request)
        # Clients match a fetch's answers to its request by position.
        self._keeps_order = isinstance(response, FetchResponse) and request.session_epoch <= 0
        return self._value("", response)

    def _value(self, name, value):
        if value is None:
            return None
        if is_dataclass(value):
            fields = (field for field, _, _ in fields_of(type(value)) if field not in _PROSE)
            return {field: self._value(field, getattr(value, field)) for field in fields}
        if name == "records":
            return dict(enumerate(map(self._batch, whole_batches(value))))
        if isinstance(value, list | tuple):
            return self._list(name, value)
        if name in _MACHINE:
            return f"<{name}>" if value and value != -1 else value
        if isinstance(value, str):
            return _UUID.sub(lambda id: self._alias("member", id[0]), PREFIX.sub("", value))
        if isinstance(value, float):
            return value
        if name == "topic_id":
            return self._topic_id(value)
        return self._number(name, value) if isinstance(value, int) else bytes(value)

    def _number(self, name, value):
        if name.endswith("error_code"):
            return ErrorCode(value).name
        if name == "throttle_time_ms" and value > 0:
            return "<a wait>"
        if name == "port" and value == self._port:
            return "<port>"
        if name == "finalized_features_epoch" and value >= 0:
            return "<epoch>"
        if name in _CLOCKS and self._started_ms <= value <= time.time_ns() // 1_000_000:
            return "<now>"
        if name in _COUNTERS and value >= (name == "session_id"):
            return self._alias(name, value)
        return value

    def _topic_id(self, value):
        if value == NO_UUID:
            return ""
        names = {id: PREFIX.sub("", name) for name, id in self._topic_ids.items()}
        return "<unknown id>" if value == UNKNOWN_ID else f"<id of {names.get(value, 'a topic')}>"

    def _alias(self, kind, value):
        aliases = self._aliases.setdefault(kind, {})
        return aliases.setdefault(value, f"<{kind} {len(aliases) + 1}>")

    def _list(self, name, entries):
        if not all(map(is_dataclass, entries)):
            values = [self._value(name, entry) for entry in entries]
            return sorted(values) if name == "partitions" else values
        if self._keeps_order or name in _ORDERED:
            return {position: self._value(name, entry) for position, entry in enumerate(entries)}
        keyed = {}
        for entry in filter(self._belongs_to_play, entries):
            entry = self._value(name, entry)
            key = next((str(entry[k]) for k in _KEYS if entry.get(k) not in (None, "")), "")
            if "entity" in entry:
                parts = sorted(entry["entity"].items())
                key = ",".join(f"{kind}={part['entity_name']}" for kind, part in parts)
            if "resource_type" in entry:
                key = f"{entry['resource_type']}:{key}"
            while key in keyed:
                key += " again"
            keyed[key] = entry
        return keyed

    def _belongs_to_play(self, entry):
        """A list of everything also has what earlier plays left, and the broker's own topics."""
        names = [name for key in _KEYS if isinstance(name := getattr(entry, key, None), str)]
        if names and names[0].startswith("__"):
            return names[0] in self._asked
        return not names or not PREFIX.match(names[0]) or names[0].startswith(self._prefix)

    def _batch(self, batch):
        header = batches.read_header(batch)
        fields = {name: self._number(name, value) for name, value in asdict(header).items()}
        fields["crc"] = header.crc == batches.crc32c(batch[batches.CRC_START :])
        fields["records"] = {
            position: record._asdict() | {"timestamp": self._number("timestamp", record.timestamp)}
            for position, record in enumerate(batches.read_records(batch))
        }
        return fields
