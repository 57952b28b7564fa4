"""A measurement that brings its own brokers and clients, in a few cases that are compared."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.loads import Sample, Target
from tests.support import Settings

#: Takes one measurement of the case that it is given.
Measure = Callable[[str], Sample]


@dataclass(frozen=True)
class Setup:
    #: Empty at first, and removed afterwards.
    directory: Path
    #: How long a timed stretch should be.
    seconds: float
    floodmark_settings: Settings
    #: The cases that will be asked for.
    cases: tuple[str, ...]


@dataclass(frozen=True)
class Study:
    name: str
    #: They take turns. A case named for a system is left out unless that system is chosen.
    cases: tuple[str, ...]
    #: The figures for the table. The chart shows the first.
    units: tuple[str, ...]
    targets: tuple[Target, ...]
    prepare: Callable[[Setup], AbstractContextManager[Measure]]
    #: Left out unless --load names it.
    on_request: bool = False
