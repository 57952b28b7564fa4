"""Which leader epoch wrote which offsets of a log. Kafka's `LeaderEpochFileCache` (KIP-101).

Only epochs that wrote something are listed, and both the epochs and their start offsets rise.
"""

import bisect
import sys
from collections.abc import Iterable, Sequence
from typing import Final

NO_EPOCH: Final = -1


class LeaderEpochCache:
    __slots__ = ("_epochs", "_starts", "latest_epoch")

    def __init__(self, entries: Iterable[Sequence[int]] = ()) -> None:
        self._epochs: list[int] = []
        self._starts: list[int] = []
        self.latest_epoch = NO_EPOCH
        for epoch, start_offset in entries:
            self.assign(epoch, start_offset)

    def entries(self) -> list[tuple[int, int]]:
        return list(zip(self._epochs, self._starts, strict=True))

    def copy(self) -> "LeaderEpochCache":
        copy = LeaderEpochCache()
        copy._epochs, copy._starts = self._epochs[:], self._starts[:]
        copy.latest_epoch = self.latest_epoch
        return copy

    def assign(self, epoch: int, start_offset: int) -> None:
        self.truncate_from_end(start_offset)
        assert epoch > self.latest_epoch, f"leader epoch {epoch} follows {self.latest_epoch}"
        self._epochs.append(epoch)
        self._starts.append(start_offset)
        self.latest_epoch = epoch

    def truncate_from_end(self, end_offset: int) -> None:
        kept = bisect.bisect_left(self._starts, end_offset)
        del self._epochs[kept:], self._starts[kept:]
        self.latest_epoch = self._epochs[-1] if self._epochs else NO_EPOCH

    def truncate_from_start(self, offset: int) -> None:
        """Keep the epoch that wrote the offset before `offset`: it may be the latest."""
        dropped = max(bisect.bisect_left(self._starts, offset) - 1, 0)
        del self._epochs[:dropped], self._starts[:dropped]

    def expected_epoch(self, epoch: int, offset: int, *, is_synced: bool) -> int:
        """The epoch that a stored batch must have. An unsynced batch may begin a new one."""
        if not is_synced and epoch > self.latest_epoch:
            self.assign(epoch, offset)
        return self.span_at(offset)[0]

    def span_at(self, offset: int) -> tuple[int, int]:
        """The epoch that wrote `offset`, and the offset at which the next one begins."""
        after = bisect.bisect_right(self._starts, offset)
        end = self._starts[after] if after < len(self._starts) else sys.maxsize
        return self._epochs[after - 1] if after else NO_EPOCH, end

    def end_offset_for(self, epoch: int, log_end_offset: int) -> tuple[int, int]:
        """The largest epoch at or below `epoch`, and where it ends (KIP-279).

        If there is none, `epoch` itself and the start of the first epoch.
        """
        after = bisect.bisect_right(self._epochs, epoch)
        end = self._starts[after] if after < len(self._starts) else log_end_offset
        return self._epochs[after - 1] if after else epoch, end

    def to_text(self) -> str:
        """Kafka's `leader-epoch-checkpoint` format."""
        lines = [f"{epoch} {start}\n" for epoch, start in self.entries()]
        return f"0\n{len(lines)}\n" + "".join(lines)
