"""The `checkpoint` file: the ledger as of one journal position, from which recovery replays.

It holds two copies, so that one flipped bit does not cost the whole data directory.
"""

import json
from dataclasses import dataclass
from typing import Any

from floodmark.runtime.disk import Disk, read_file, replace_file
from floodmark.storage import envelope
from floodmark.storage.directory import CHECKPOINT_FILE
from floodmark.storage.errors import DirectoryError
from floodmark.storage.ledger import Ledger, LogRecord


@dataclass(frozen=True, slots=True)
class JournalMark:
    #: New at each start, so that no round of an earlier run can pass for one of this run.
    salt: int
    #: The size of the journal file, or 0 if it holds nothing and may have any size.
    capacity: int
    #: Counts bytes since the start, and so also numbers the rounds.
    position: int


def capture(ledger: Ledger, mark: JournalMark, *, clean: bool) -> dict[str, Any]:
    return {
        "clean": clean,
        "journal": [mark.salt, mark.capacity, mark.position],
        "next_number": ledger.next_number,
        "logs": [record.to_json() for record in ledger.records.values()],
    }


def write(disk: Disk, data_dir: str, captured: dict[str, Any]) -> None:
    copy = envelope.wrap(json.dumps(captured, separators=(",", ":")).encode())
    replace_file(disk, f"{data_dir}/{CHECKPOINT_FILE}", copy + copy)


def read(disk: Disk, data_dir: str) -> tuple[Ledger, JournalMark, bool] | None:
    """The ledger, the place in the journal, and whether the broker then stopped cleanly."""
    path = f"{data_dir}/{CHECKPOINT_FILE}"
    data = read_file(disk, path)
    if data is None:
        return None
    half = len(data) // 2
    content = envelope.unwrap(data[:half]) or envelope.unwrap(data[half:])
    if content is None:
        raise beyond_recovery(data_dir, f"{path} is damaged")
    captured = json.loads(content)
    ledger = Ledger()
    ledger.next_number = captured["next_number"]
    ledger.records = {log["number"]: LogRecord.from_json(log) for log in captured["logs"]}
    return ledger, JournalMark(*captured["journal"]), captured["clean"]


def beyond_recovery(data_dir: str, problem: str) -> DirectoryError:
    return DirectoryError(
        f"{problem}, so acknowledged data may be missing from any partition here."
        f" To go on with what is left, run: floodmark log repair {data_dir}"
    )
