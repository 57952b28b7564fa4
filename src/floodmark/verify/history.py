"""What the clients of a run did and saw, in flat arrays: about 40 bytes for each message.

A message is named by its partition, its producer, and its sequence number among that producer's
messages for that partition. Nothing here judges; see `checker`.
"""

from array import array
from collections.abc import Iterator
from enum import IntEnum

PRODUCERS_MAX = 64
MESSAGES_MAX = 10_000_000
# Leaves room for duplicates, and for what a consumer reads again after a rebalance.
READS_MAX = 2 * MESSAGES_MAX

NO_OFFSET = -1
NO_TRANSACTION = -1
#: The identity of a record that is none of the run's messages.
FOREIGN = -1


class Outcome(IntEnum):
    UNKNOWN = 0
    ACKNOWLEDGED = 1
    #: Certainly not written.
    FAILED = 2
    #: Of a transaction whose commit was never asked for.
    ABORTED = 3


class CommitEvent(IntEnum):
    #: A commit that may take effect at any later time.
    UNKNOWN = 0
    ACKNOWLEDGED = 1
    #: The group's position, as the cluster gave it after all earlier events.
    FETCHED = 2


def identity(producer: int, sequence: int) -> int:
    """One number for a message, unique in its partition."""
    return sequence * PRODUCERS_MAX + producer


def producer_and_sequence(message: int) -> tuple[int, int]:
    return message % PRODUCERS_MAX, message // PRODUCERS_MAX


class Sends:
    """One producer's messages for one partition, by sequence number."""

    def __init__(self) -> None:
        self.outcomes = bytearray()
        self.offsets = array("q")
        self.times_s = array("f")
        self.transactions = array("i")

    def __len__(self) -> int:
        return len(self.outcomes)

    def add(self, at_s: float, transaction: int = NO_TRANSACTION) -> int:
        """Returns the sequence number. The outcome is unknown until it is settled."""
        self.offsets.append(NO_OFFSET)
        self.times_s.append(at_s)
        self.transactions.append(transaction)
        self.outcomes.append(Outcome.UNKNOWN)
        return len(self) - 1

    def settle(self, sequence: int, outcome: Outcome, offset: int = NO_OFFSET) -> None:
        self.outcomes[sequence] = outcome
        self.offsets[sequence] = offset


class Reads:
    """What one consumer got from one partition, in order."""

    def __init__(self) -> None:
        self._offsets = array("q")
        self._messages = array("i")

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._offsets, self._messages, strict=True)

    def add(self, offset: int, message: int) -> None:
        self._offsets.append(offset)
        self._messages.append(message)

    def clear(self) -> None:
        del self._offsets[:], self._messages[:]


class Commits:
    """The live group's dealings with its position in one partition, in order."""

    def __init__(self) -> None:
        self._events = bytearray()
        self._offsets = array("q")
        self._times_s = array("f")

    def __iter__(self) -> Iterator[tuple[int, int, float]]:
        return zip(self._events, self._offsets, self._times_s, strict=True)

    def add(self, event: CommitEvent, offset: int, at_s: float) -> None:
        self._events.append(event)
        self._offsets.append(offset)
        self._times_s.append(at_s)


class PartitionHistory:
    def __init__(self, producers: int) -> None:
        self.sends = [Sends() for _ in range(producers)]
        self.live = Reads()
        self.final = Reads()
        self.commits = Commits()
        #: The final read passed everything that was written during the load.
        self.read_to_end = False
        #: The offset of the record at which it stopped.
        self.closed_at: int | None = None

    def name_of(self, message: int) -> tuple[int, int] | None:
        """Its producer and its sequence number, if it was sent."""
        producer, sequence = name = producer_and_sequence(message)
        is_known = message != FOREIGN and producer < len(self.sends)
        return name if is_known and sequence < len(self.sends[producer]) else None


class History:
    def __init__(self, partitions: int, producers: int) -> None:
        if producers > PRODUCERS_MAX:
            raise ValueError(f"A history holds up to {PRODUCERS_MAX} producers.")
        self.partitions = [PartitionHistory(producers) for _ in range(partitions)]
        #: Each one's outcome, which is also that of its messages.
        self.transactions = bytearray()

    def begin_transaction(self) -> int:
        self.transactions.append(Outcome.ABORTED)
        return len(self.transactions) - 1

    def outcome(self, sends: Sends, sequence: int) -> int:
        transaction = sends.transactions[sequence]
        if transaction == NO_TRANSACTION:
            return sends.outcomes[sequence]
        return self.transactions[transaction]
