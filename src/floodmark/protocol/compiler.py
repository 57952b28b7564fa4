"""Turns a message's layout at one version into straight-line Python.

Runs of fixed-width fields become one `struct` call, and nested structures are inlined. Only
declared names reach the generated source, never data from the wire.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from floodmark.protocol import varints
from floodmark.protocol.schema import Buffer, Kind, Layout, Message, Request, fields_of

#: A few bytes on the wire can stand for an object, so the objects need their own bound.
ELEMENTS_MAX = 1_000_000
#: Anybody may send a request, and each of its elements costs the handler more than the decoder.
REQUEST_ELEMENTS_MAX = 200_000

#: A stepwise function is a generator, which yields after this many elements.
ELEMENTS_PER_STEP = 500

STRING_BYTES_MAX = 2**15 - 1

_FIXED = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "int64": "q",
    "float64": "d",
    "uuid": "16s",
}


class OverBudget(ValueError):
    def __init__(self, elements_max: int) -> None:
        super().__init__(f"it has too many elements: its arrays may hold {elements_max} in all")


def check_string(data: Buffer) -> None:
    """A byte that is not UTF-8 is read as three, and what is read must fit when sent back."""
    if (
        len(data) > STRING_BYTES_MAX
        or len(str(data, "utf-8", "replace").encode()) > STRING_BYTES_MAX
    ):
        raise ValueError("a string is too long")


class _Source:
    """One function in the making."""

    def __init__(
        self, message: type[Message], version: int, signature: str, is_stepwise: bool
    ) -> None:
        if version not in message.VERSIONS:
            raise ValueError(f"{message.__name__} has no version {version}")
        self.version = version
        self.flexible = version >= message.FLEXIBLE_SINCE
        self._title = f"<{message.__name__} v{version}>"
        self._lines = [f"def compiled({signature}):"]
        self._depth = 1
        self._variables = 0
        self._scope: dict[str, Any] = {
            "OverBudget": OverBudget,
            "check_string": check_string,
            "one_byte": varints.ONE_BYTE,
            "read_unsigned": varints.read_unsigned,
            "unsigned": varints.write_unsigned,
        }
        self._run: list[tuple[str, str]] = []
        self.is_stepwise = is_stepwise
        if is_stepwise:
            self.line(f"left = {ELEMENTS_PER_STEP}; yield from ()")

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def constant(self, value: object) -> str:
        name = self.variable()
        self._scope[name] = value
        return name

    def fixed(self, code: str, expression: str) -> None:
        self._run.append((code, expression))

    def line(self, text: str) -> None:
        self._end_run()
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(opening)
        self._depth += 1
        yield
        self._end_run()
        self._depth -= 1

    def count_element(self) -> None:
        if self.is_stepwise:
            self.line(f"if not (left := left - 1): left = {ELEMENTS_PER_STEP}; yield")

    def has(self, layout: Layout) -> bool:
        return layout.since <= self.version <= layout.until

    def finish(self) -> Callable[..., Any]:
        self._end_run()
        exec(compile("\n".join(self._lines), self._title, "exec"), self._scope)
        function: Callable[..., Any] = self._scope["compiled"]
        return function

    def _end_run(self) -> None:
        run, self._run = self._run, []
        if run:
            packing = struct.Struct(">" + "".join(code for code, _ in run))
            self.line(self._transfer(packing, ", ".join(expression for _, expression in run)))

    def _transfer(self, packing: struct.Struct, expressions: str) -> str:
        raise NotImplementedError


class _Reader(_Source):
    def __init__(self, message: type[Message], version: int, is_stepwise: bool) -> None:
        budget = REQUEST_ELEMENTS_MAX if issubclass(message, Request) else ELEMENTS_MAX
        super().__init__(message, version, f"data, at, budget={budget}", is_stepwise)
        self._elements_max = budget

    def _transfer(self, packing: struct.Struct, expressions: str) -> str:
        if packing.format == ">B":
            return f"{expressions} = data[at]; at += 1"
        unpack = self.constant(packing.unpack_from)
        return f"{expressions}, = {unpack}(data, at); at += {packing.size}"

    def unsigned(self) -> str:
        self.fixed("B", value := self.variable())
        self._rest_of_unsigned(value)
        return value

    def _rest_of_unsigned(self, value: str) -> None:
        self.line(f"if {value} > 127: {value}, at = read_unsigned(data, at - 1)")

    def value(self, kind: Kind, nullable: bool, target: str) -> None:
        if isinstance(kind, type):
            self._optional_structure(kind, target) if nullable else self.structure(kind, target)
        elif isinstance(kind, str) and kind in _FIXED:
            self.fixed(_FIXED[kind], target)
        else:
            self._sized(kind, nullable, target)

    def _optional_structure(self, kind: type, target: str) -> None:
        self.fixed("b", target)
        self.line(f"if {target} < 0: {target} = None")
        with self.block("else:"):
            self.structure(kind, target)

    def _sized(self, kind: str | list[Any], nullable: bool, target: str) -> None:
        if self.flexible:
            length = self.unsigned()
            self.line(f"{length} -= 1")
        else:
            length = self.variable()
            self.fixed("h" if kind == "string" else "i", length)
        null = f"{target} = None" if nullable else "raise ValueError('a required field is null')"
        self.line(f"if {length} < 0: {null}")
        with self.block("else:"):
            if isinstance(kind, list):
                self._elements(kind[0], length, target)
                return
            piece = f"data[at:at + {length}]"
            if kind == "string":
                self.line(f"if {length} > {STRING_BYTES_MAX // 3}: check_string({piece})")
                piece = f"str({piece}, 'utf-8', 'replace')"
            elif kind == "bytes":
                piece = f"bytes({piece})"
            self.line(f"{target} = {piece}; at += {length}")

    def _elements(self, kind: Kind, length: str, target: str) -> None:
        self.spend(length)
        self.line(f"{target} = []")
        with self.block(f"for _ in range({length}):"):
            element = self.variable()
            self.value(kind, False, element)
            self.line(f"{target}.append({element})")
            self.count_element()

    def spend(self, count: str) -> None:
        self.line(f"budget -= {count}")
        self.line(f"if budget < 0: raise OverBudget({self._elements_max})")

    def structure(self, kind: type, target: str) -> None:
        arguments = []
        tagged = []
        for _, layout, default in fields_of(kind):
            if not self.has(layout):
                arguments.append(self.constant(default))
                continue
            arguments.append(name := self.variable())
            if layout.tag is None:
                self.value(layout.kind, self.version >= layout.null_since, name)
            else:
                tagged.append((name, layout, default))
        if self.flexible:
            self._tagged_fields(tagged)
        self.line(f"{target} = {self.constant(kind)}({', '.join(arguments)})")

    def _tagged_fields(self, known: list[tuple[str, Layout, object]]) -> None:
        self.fixed("B", count := self.variable())
        for name, _, default in known:
            self.line(f"{name} = {self.constant(default)}")
        with self.block(f"if {count}:"):
            self._rest_of_unsigned(count)
            self.spend(count)
            with self.block(f"for _ in range({count}):"):
                self._tagged_field(known)
                self.count_element()

    def _tagged_field(self, known: list[tuple[str, Layout, object]]) -> None:
        tag, end = self.unsigned(), self.unsigned()
        self.line(f"{end} += at")
        for name, layout, _ in known:
            with self.block(f"if {tag} == {layout.tag}:"):
                self.value(layout.kind, self.version >= layout.null_since, name)
                # Or each of many fields could have the same long stretch decoded again.
                self.line(f"if at > {end}: raise ValueError('a tagged field is too long')")
        self.line(f"at = {end}")


class _Writer(_Source):
    def _transfer(self, packing: struct.Struct, expressions: str) -> str:
        if expressions.isdigit():
            return f"put({packing.pack(int(expressions))!r})"
        return f"put({self.constant(packing.pack)}({expressions}))"

    def value(self, kind: Kind, nullable: bool, expression: str) -> None:
        if isinstance(kind, str) and kind in _FIXED:
            self.fixed(_FIXED[kind], expression)
            return
        name = self.variable()
        self.line(f"{name} = {expression}")
        if not nullable:
            self._present(kind, name)
            return
        with self.block(f"if {name} is None:"):
            self.fixed("b", "-1") if isinstance(kind, type) else self._length(kind, "-1")
        with self.block("else:"):
            if isinstance(kind, type):
                self.fixed("b", "1")
            self._present(kind, name)

    def _present(self, kind: Kind, name: str) -> None:
        if isinstance(kind, type):
            self.structure(kind, name)
            return
        if kind == "string":
            self.line(f"{name} = {name}.encode()")
        self._length(kind, f"len({name})")
        if isinstance(kind, list):
            element = self.variable()
            with self.block(f"for {element} in {name}:"):
                self.value(kind[0], False, element)
                self.count_element()
        else:
            self.line(f"put({name})")

    def _length(self, kind: Kind, expression: str) -> None:
        if not self.flexible:
            self.fixed("h" if kind == "string" else "i", expression)
        elif expression == "-1":
            self.fixed("B", "0")
        else:
            self.line(f"n = {expression} + 1; put(one_byte[n] if n < 128 else unsigned(n))")

    def structure(self, kind: type, name: str) -> None:
        tagged = []
        for field, layout, default in fields_of(kind):
            if not self.has(layout):
                continue
            if layout.tag is None:
                self.value(layout.kind, self.version >= layout.null_since, f"{name}.{field}")
            else:
                tagged.append((f"{name}.{field}", layout, default))
        if tagged:
            # A tagged field's length is put before its parts, so those must stay in the list.
            was_stepwise, self.is_stepwise = self.is_stepwise, False
            self._tagged_fields(sorted(tagged, key=lambda entry: entry[1].tag or 0))
            self.is_stepwise = was_stepwise
        elif self.flexible:
            self.fixed("B", "0")

    def _tagged_fields(self, tagged: list[tuple[str, Layout, object]]) -> None:
        tests = [self._differs(field, default) for field, _, default in tagged]
        with self.block(f"if not ({' or '.join(tests)}):"):
            self.fixed("B", "0")
        with self.block("else:"):
            # No structure has more than a one-byte varint's worth.
            self.fixed("B", " + ".join(f"bool({test})" for test in tests))
            for test, (field, layout, _) in zip(tests, tagged, strict=True):
                with self.block(f"if {test}:"):
                    start = self.variable()
                    self.line(f"put(unsigned({layout.tag})); {start} = len(parts)")
                    self.value(layout.kind, self.version >= layout.null_since, field)
                    self.line(f"parts.insert({start}, unsigned(sum(map(len, parts[{start}:]))))")

    def _differs(self, field: str, default: object) -> str:
        if default is None:
            return f"{field} is not None"
        return field if default == () else f"{field} != {self.constant(default)}"


def compile_reader(
    message: type[Message], version: int, is_stepwise: bool = False
) -> Callable[..., Any]:
    """A function `(data, position) -> (message, position)`. The caller checks the position."""
    source = _Reader(message, version, is_stepwise)
    source.structure(message, "message")
    source.line("return message, at")
    return source.finish()


def compile_writer(
    message: type[Message], version: int, is_stepwise: bool = False
) -> Callable[..., Any]:
    """A function `(message, parts)` that appends the encoding to `parts`, copying no records."""
    source = _Writer(message, version, "message, parts", is_stepwise)
    source.line("put = parts.append")
    source.structure(message, "message")
    return source.finish()
