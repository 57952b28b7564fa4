"""How a difference from Kafka is declared, and which mismatches it covers."""

from fnmatch import fnmatchcase
from typing import NamedTuple

ABSENT = "<absent>"


class Place(NamedTuple):
    """Patterns as in the shell, with `|` between alternatives. Values are matched as text."""

    api: str
    case: str
    field: str
    floodmark: object = "*"
    kafka: object = "*"
    #: Whether the answer's other fields differ in consequence.
    decides_answer: bool = False

    def covers(self, mismatch):
        found = mismatch.exchange.api, mismatch.exchange.case, *mismatch[1:]
        return all(
            any(fnmatchcase(str(value), choice) for choice in str(pattern).split("|"))
            for value, pattern in zip(found, self, strict=False)
        )


class Difference(NamedTuple):
    case: str
    floodmark: str
    kafka: str
    reason: str
    places: list[Place]


def outcome(api, case, floodmark, kafka):
    """The error codes differ, and with them the rest of the answer."""
    return Place(api, case, "*error_code", floodmark, kafka, decides_answer=True)
