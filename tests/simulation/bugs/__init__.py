"""Bugs to plant in the broker. Each takes one rule out, by rewriting the code that keeps it."""

import contextlib

import pytest

from floodmark.compiled import SWITCH, build_name
from tests.simulation.bugs.edits import Edit, rewritten


def known_bugs():
    if build_name() == "compiled":
        raise RuntimeError(
            f"A bug is planted in source: mark the test `interpreted`, or set {SWITCH}"
        )
    # Only here, since these name functions that a compiled class does not show.
    from tests.simulation.bugs import (
        cluster,
        coordinator,
        groups,
        partition,
        queues,
        server,
        storage,
    )

    modules = cluster, coordinator, groups, partition, queues, server, storage
    return {name: bug for module in modules for name, bug in module.BUGS.items()}


@contextlib.contextmanager
def planted(name):
    bug = known_bugs()[name]
    edits = [bug] if isinstance(bug, Edit) else bug
    with pytest.MonkeyPatch.context() as patch:
        for function in dict.fromkeys(edit.function for edit in edits):
            own = [edit for edit in edits if edit.function is function]
            patch.setattr(function, "__code__", rewritten(function, own))
        yield
