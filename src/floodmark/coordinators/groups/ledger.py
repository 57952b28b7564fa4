"""What a shard's log says: each group's last settled generation, and its offsets.

It changes by `replay` and in no other way, so a new leader arrives at the same ledger.
"""

from dataclasses import dataclass, field

from floodmark.coordinators.groups import records
from floodmark.coordinators.groups.records import GroupKey, GroupValue, OffsetKey, OffsetValue
from floodmark.coordinators.machine import Entry


@dataclass(slots=True)
class Ledger:
    groups: dict[str, GroupValue] = field(default_factory=dict)
    #: By group, then by topic name and partition.
    offsets: dict[str, dict[tuple[str, int], OffsetValue]] = field(default_factory=dict)

    def replay(self, entry: Entry) -> None:
        key = records.read_key(entry.key)
        if isinstance(key, OffsetKey):
            self._replay_offset(key, entry.value)
        elif isinstance(key, GroupKey):
            if entry.value is None:
                self.groups.pop(key.group_id, None)
            else:
                self.groups[key.group_id] = records.read_value(GroupValue, entry.value)

    def _replay_offset(self, key: OffsetKey, value: bytes | None) -> None:
        offsets = self.offsets.setdefault(key.group_id, {})
        if value is not None:
            offsets[key.topic, key.partition] = records.read_value(OffsetValue, value)
            return
        offsets.pop((key.topic, key.partition), None)
        if not offsets:
            del self.offsets[key.group_id]
