"""Finds reads of an attribute that mypy takes for None, in the compiled modules.

After `if self.failure is None`, mypy holds on to that across calls and awaits. mypyc believes it,
and raises TypeError if the attribute has been set meanwhile. A read that can only give None has no
other use, so each is reported.
"""

import ast
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from mypy import build
from mypy.main import process_options
from mypy.nodes import MemberExpr, MypyFile, Var
from mypy.server.subexpr import get_subexpressions
from mypy.types import Instance, NoneType, get_proper_type

from tools.compile import MYPY_OPTIONS, SOURCES, compiled_paths


def stale_reads(file: MypyFile, types: dict) -> Iterator[MemberExpr]:
    stores = {
        (node.end_lineno, node.end_col_offset)
        for node in ast.walk(ast.parse(Path(file.path).read_bytes()))
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
    }
    for read in get_subexpressions(file):
        if not isinstance(read, MemberExpr) or (read.end_line, read.end_column) in stores:
            continue
        owner = get_proper_type(types.get(read.expr))
        member = owner.type.get(read.name) if isinstance(owner, Instance) else None
        is_variable = member is not None and isinstance(member.node, Var)
        if is_variable and isinstance(get_proper_type(types.get(read)), NoneType):
            yield read


def main() -> None:
    with contextlib.chdir(SOURCES):
        sources, options = process_options([*MYPY_OPTIONS, *compiled_paths()])
        options.export_types = options.preserve_asts = True
        options.incremental = False
        result = build.build(sources, options)
        problems = result.errors + [
            f"{source.path}:{read.line}: error: mypy takes `{read.name}` for None here, whatever"
            " has set it since. Read it in a method of its own."
            for source in sources
            for read in stale_reads(result.files[source.module], result.types)
        ]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
