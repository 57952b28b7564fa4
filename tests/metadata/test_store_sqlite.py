"""The SQLite store, shared between real processes."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys

import pytest

from floodmark.metadata.stores import sqlite
from floodmark.metadata.stores.interface import StoreUnavailable
from tests.metadata.stores import asynchronous, contents, opened, put, read_until

CHILD = """
import asyncio, sys
from floodmark.metadata.stores.interface import Applied, Change, Conflict, Guard
from floodmark.metadata.stores.sqlite import SqliteStore
from floodmark.runtime import system

async def count(store):
    while True:
        entries = (await store.snapshot()).entries
        value, revision = entries[0][1:] if entries else (b"0", 0)
        change = Change("n", b"%d" % (int(value) + 1))
        outcome = await store.commit([Guard("n", revision)], [change])
        if outcome != Conflict():
            assert isinstance(outcome, Applied), outcome
            return

async def hold(store):
    session = await store.session(1)
    await store.commit([], [Change("held", b"", session.session_id)])
    while await session.renew():
        await asyncio.sleep(0.05)

async def main():
    for line in sys.stdin:
        action, path = line.strip().split(" ", 1)
        store = SqliteStore(system.system_environment(), path)
        await globals()[action](store)
        await store.close()
        print("done", flush=True)

system.run(main())
"""


@pytest.fixture
def start_child():
    with contextlib.ExitStack() as stack:

        def start():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = subprocess.Popen([sys.executable, "-c", CHILD], text=True, bufsize=1, **pipes)
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield start


@asynchronous
async def test_processes_that_open_a_new_file_at_once_lose_no_update(tmp_path, start_child):
    children = [start_child() for _ in range(4)]
    for attempt in range(25):
        path = tmp_path / f"{attempt}.db"
        for child in children:
            child.stdin.write(f"count {path}\n")
        assert [child.stdout.readline() for child in children] == ["done\n"] * 4
        assert await contents(opened(f"sqlite://{path}")) == {"n": b"4"}


@asynchronous
async def test_session_of_a_killed_process_expires(tmp_path, start_child):
    store, child = opened(f"sqlite://{tmp_path}/m.db"), start_child()
    child.stdin.write(f"hold {tmp_path}/m.db\n")
    [held] = await read_until(store, 0, "held")
    expiry = asyncio.create_task(read_until(store, held.revision, "held"))
    assert not (await asyncio.wait([expiry], timeout=1.3))[0]
    child.kill()
    assert [entry[:2] for entry in await expiry] == [("held", None)]


@asynchronous
async def test_watch_from_forgotten_history_breaks(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "HISTORY_REVISIONS", 3)
    store = opened(f"sqlite://{tmp_path}/m.db")
    revisions = [await put(store, {"a": b""}) for _ in range(5)]
    assert len(await read_until(store, revisions[1], "a")) == 3
    with pytest.raises(StoreUnavailable, match="no longer has"):
        await anext(store.watch(revisions[0]))


@asynchronous
async def test_database_of_another_program_is_left_alone(tmp_path):
    path = tmp_path / "other.db"
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TABLE orders (id)")
    before = path.read_bytes()
    with pytest.raises(StoreUnavailable, match="not a Floodmark"):
        await opened(f"sqlite://{path}").snapshot()
    assert path.read_bytes() == before
