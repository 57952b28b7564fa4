"""How a message declares its layout: one dataclass covers all of its versions."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, TypeVar

Buffer: TypeAlias = bytes | bytearray | memoryview

#: A primitive's name, a nested structure, or a one-item list for an array of either.
Kind: TypeAlias = str | type | list[Any]

NEVER = 2**15
NO_UUID = bytes(16)

_ZERO: dict[str, object] = {
    "bool": False,
    "string": "",
    "bytes": b"",
    "records": b"",
    "uuid": NO_UUID,
}
_IMPLICIT = object()


@dataclass(frozen=True, slots=True)
class Layout:
    """Where and how one field appears on the wire."""

    kind: Kind
    since: int
    until: int
    null_since: int
    tag: int | None


class Message:
    """A top-level structure. From `FLEXIBLE_SINCE` on it has compact lengths and tagged fields."""

    __slots__ = ()
    VERSIONS: ClassVar[range]
    FLEXIBLE_SINCE: ClassVar[int] = NEVER


class Response(Message):
    __slots__ = ()
    API_KEY: ClassVar[int]


class Request(Message):
    __slots__ = ()
    API_KEY: ClassVar[int]
    RESPONSE: ClassVar[type[Response]]


R = TypeVar("R", bound=Request)
S = TypeVar("S", bound=Response)


def api(
    key: int, versions: range, response: type[Response], *, flexible_since: int = NEVER
) -> Callable[[type[R]], type[R]]:
    """Pairs a request with its response. The two have the same key and versions."""

    def declare(request: type[R]) -> type[R]:
        request.RESPONSE = response
        for kind in (request, response):
            kind.API_KEY, kind.VERSIONS, kind.FLEXIBLE_SINCE = key, versions, flexible_since
        return request

    return declare


def interpreted(response: type[S]) -> type[S]:
    """Keeps a class of a compiled module interpreted, as any decorator does, since its base is."""
    return response


def wire(
    kind: Kind,
    *,
    since: int = 0,
    until: int = NEVER,
    null_since: int = NEVER,
    tag: int | None = None,
    default: object = _IMPLICIT,
) -> Any:
    """Declare a field. In versions that lack it, it reads as its default and is not written."""
    if default is _IMPLICIT:
        default = implicit_default(kind)
    layout = Layout(kind, since, until, null_since, tag)
    return dataclasses.field(default=default, metadata={"wire": layout})


def implicit_default(kind: Kind) -> object:
    if isinstance(kind, list):
        return ()
    return _ZERO.get(kind, 0) if isinstance(kind, str) else None


def fields_of(structure: type) -> list[tuple[str, Layout, object]]:
    """The name, layout and default of each field, in wire order."""
    return [(f.name, f.metadata["wire"], f.default) for f in dataclasses.fields(structure)]
