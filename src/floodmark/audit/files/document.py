"""The form that every format is read into: keys with their texts and places, in order."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property


class Syntax(Enum):
    PROPERTIES = auto()
    DOTENV = auto()
    TREE = auto()
    #: The environment of a container.
    SERVICE = auto()


@dataclass(frozen=True)
class Leaf:
    path: tuple[str, ...]
    #: None for a null.
    text: str | None
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    @cached_property
    def words(self) -> tuple[str, ...]:
        """The same for `a.b-c`, `A_B_C`, `a[b.c]` and `a.bC`, at any depth of nesting."""
        return words_of(" ".join(self.path))


@dataclass(frozen=True, slots=True)
class Document:
    file: str
    syntax: Syntax
    leaves: list[Leaf] = field(default_factory=list)
    service: str = ""
    image: str = ""
    command: str = ""

    @property
    def label(self) -> str:
        return f"service {self.service} in {self.file}" if self.service else self.file


def words_of(key: str) -> tuple[str, ...]:
    return tuple(
        re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2})", " ", key).lower())
    )
