"""What applications sent and were told, against what the log holds.

A batch is known by a number in its first record, since libraries reuse and change sequences.
"""

from dataclasses import dataclass

from floodmark.protocol.records.batches import Record
from tests.simulation.history import History, Violation, Written

_HEADER = b"n"


@dataclass(eq=False)
class Delivery:
    """Records that an application has handed to its library, and that go out as one batch."""

    number: int
    sender: str
    records: list[Record]
    #: Where the partition's committed log ended when they were handed over.
    sent_at_offset: int
    #: Where they are committed, or -1.
    offset: int = -1

    def __str__(self) -> str:
        return f"batch {self.number} of {self.sender}"


class Deliveries:
    def __init__(self) -> None:
        self._all: list[Delivery] = []
        #: By sender and partition.
        self._last_successes: dict[tuple[str, str], Delivery] = {}

    def add(self, sender: str, history: History, records: list[Record]) -> Delivery:
        number = len(self._all)
        first = records[0]._replace(headers=[(_HEADER, b"%d" % number)])
        self._all.append(new := Delivery(number, sender, [first, *records[1:]], history.end_offset))
        return new

    def find(self, written: Written) -> Delivery | None:
        # A dead letter has that header too, among others.
        match written.records[0].headers if written.records else ():
            case [(name, number)] if name == _HEADER and number:
                return self._all[int(number)]
        return None

    def note_committed(self, history: History, delivery: Delivery, offset: int) -> None:
        if delivery.offset >= history.deleted_below:
            raise Violation(
                f"{history.name}: {delivery} is at offset {delivery.offset}, and again at {offset}"
            )
        delivery.offset = offset

    def check_success(self, history: History, delivery: Delivery, offset: int | None) -> None:
        """The application is told that it is delivered, at `offset` if its library knows one."""
        if delivery.offset < 0:
            raise Violation(f"{history.name}: {delivery} succeeded, and is not in the log")
        if offset is not None:
            found = history.between(offset, offset + 1)
            if [(w.header.base_offset, self.find(w)) for w in found] != [(offset, delivery)]:
                raise Violation(
                    f"{history.name}: {delivery} succeeded at offset {offset}, and is at"
                    f" {delivery.offset}"
                )
        last = self._last_successes.get((delivery.sender, history.name), delivery)
        self._last_successes[delivery.sender, history.name] = delivery
        is_swapped = (last.number < delivery.number) != (last.offset < delivery.offset)
        if is_swapped and min(last.offset, delivery.offset) >= history.deleted_below:
            raise Violation(f"{history.name}: {delivery} and batch {last.number} changed places")
