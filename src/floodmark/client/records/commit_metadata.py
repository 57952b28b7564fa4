"""What a worker keeps beside each offset that it commits, as a small JSON object. No I/O.

Other programs, release 0.1.0 and `groups reset` commit without it, so nothing may depend on it.
MirrorMaker copies it to another topic or offset, where it means nothing.
"""

import json
from typing import NamedTuple

from floodmark.client.records.samples import Samples
from floodmark.provenance.ids import hash_of


class Crashes(NamedTuple):
    """What the next owner is to conclude if this commit is the last. See `crashes`."""

    deaths: int = 0
    """The owners in a row that died without moving the commit."""
    offset: int = -1
    deaths_alone: int = 0
    """Those that died while only the message at `offset` was running."""


class CommitMetadata(NamedTuple):
    samples: Samples = Samples()
    has_sql_inbox: bool = False
    """Whether a database holds the partition's watermark, which is at least this offset."""
    crashes: Crashes = Crashes()

    def encode(self, topic: str, offset: int) -> str:
        fields: dict[str, object] = {
            "floodmark": _binding(topic, offset),
            "samples": self.samples.encode(),
            "sql_inbox": self.has_sql_inbox,
        }
        if self.crashes.deaths:
            fields["crashes"] = self.crashes
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str | None, topic: str, offset: int) -> "CommitMetadata":
        try:
            fields = json.loads(text or "")
        except (ValueError, RecursionError):
            return cls()
        if not isinstance(fields, dict) or fields.get("floodmark") != _binding(topic, offset):
            return cls()
        match fields:
            case {"samples": str(samples), "sql_inbox": bool(has_sql_inbox)}:
                match fields.get("crashes"):
                    case [int(deaths), int(offset), int(deaths_alone)]:
                        crashes = Crashes(deaths, offset, deaths_alone)
                    case _:
                        crashes = Crashes()
                return cls(Samples.decode(samples), has_sql_inbox, crashes)
        return cls()


def _binding(topic: str, offset: int) -> str:
    return hash_of(topic.encode(), b"%d" % offset)[:8]
