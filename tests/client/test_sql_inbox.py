"""SqlInbox on real databases, called as a worker calls it."""

import asyncio
import contextlib
import hashlib
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from floodmark.client import ConfigError, DoNotRetry, Message, SqlInbox
from floodmark.client.inbox import tables
from floodmark.client.inbox.interface import Fenced, InboxMismatch, InboxUnavailable
from floodmark.testing.ports import HOST
from harness import free_port

PAY = text("INSERT INTO payments (amount) VALUES (:amount)")
DAY_MS = 24 * 3600 * 1000


def only(*kinds):
    return pytest.mark.parametrize("database_url", kinds, indirect=True)


on_servers = only("postgres", "mariadb")


def message(offset, id=None, **fields):
    headers = [] if id is None else [("floodmark-id", id.encode())]
    return Message(topic="orders", offset=offset, headers=headers, **fields)


def pay(message, connection):
    connection.execute(PAY, {"amount": message.offset})


async def pay_async(message, connection):
    await connection.execute(PAY, {"amount": message.offset})


class Bank:
    def __init__(self, url):
        self.url = url
        self.engine = sqlalchemy.create_engine(url)
        self.inboxes = []
        self.execute("CREATE TABLE payments (amount INTEGER)")

    def execute(self, statement):
        with self.engine.begin() as connection:
            result = connection.execute(text(statement))
            return list(result.scalars()) if result.returns_rows else None

    def paid(self):
        return self.execute("SELECT amount FROM payments ORDER BY amount")

    def remembered(self):
        return self.execute("SELECT message_offset FROM floodmark_inbox_messages ORDER BY 1")

    def open(self, source=None, is_async=False, **options):
        self.inboxes.append(inbox := SqlInbox(source or self.url, **options))
        inbox.open(8, is_async)
        return inbox

    def owner(self, source=None, is_async=False, **options):
        inbox = self.open(source, is_async, **options)
        return inbox, inbox.claim("billing", "orders", 0)


@pytest.fixture
def bank(database_url):
    yield (bank := Bank(database_url))
    for inbox in bank.inboxes:
        inbox.close()
    bank.engine.dispose()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_work_and_key_commit_or_roll_back_together(bank):
    inbox, claim = bank.owner()

    def fail(message, connection):
        pay(message, connection)
        raise KeyError("no account")

    with pytest.raises(KeyError):
        inbox.run(claim, message(1), fail)
    assert (bank.paid(), bank.remembered()) == ([], [])
    assert [inbox.run(claim, message(1), pay) for _ in range(2)] == [True, False]
    assert [inbox.run(claim, message(n, "resent"), pay) for n in (2, 3)] == [True, False]
    assert bank.paid() == [1, 2]
    # Another group or topic has keys of its own.
    assert inbox.run(inbox.claim("Billing", "orders", 0), message(4, "resent"), pay)
    assert inbox.run(inbox.claim("billing", "Orders", 0), message(5, "resent"), pay)
    assert inbox.run(inbox.claim("счета 🧾" * 200, "orders", 0), message(6, "resent"), pay)


def test_keys_that_a_collation_would_merge_stay_distinct(bank):
    keys = ["a", "A", "a ", "á", "a\u0301", "ß", "ss", "😀", "😁", "a\0", "'; --", b"\xff", 0]
    keys += ["x" * 100_000 + "1", "x" * 100_000 + "2"]
    inbox, claim = bank.owner(key=lambda message: keys[message.offset % len(keys)])
    handled = [inbox.run(claim, message(n), pay) for n in range(2 * len(keys))]
    assert handled == [True] * len(keys) + [False] * len(keys)


@only("sqlite")
@pytest.mark.parametrize("key", [None, "", 1.5, True])
def test_a_missing_key_fails_the_message(bank, key):
    inbox, claim = bank.owner(key=lambda message: key)
    with pytest.raises(DoNotRetry, match="key is text, bytes or an integer"):
        inbox.run(claim, message(0), pay)


def test_copies_that_race_are_applied_once(bank, threads):
    inbox, claim = bank.owner()
    copies = [message(n, f"payment-{n // 8}") for n in range(80)]
    assert sum(threads.map(lambda copy: inbox.run(claim, copy, pay), copies)) == 10
    assert [amount // 8 for amount in bank.paid()] == list(range(10))


def test_a_new_owner_resumes_at_the_watermark_and_fences_the_former(bank):
    former, stale = bank.owner()
    assert stale.offset is None
    for offset in (0, 1, 3):
        former.run(stale, message(offset), pay)
    former.advance(stale, 2)
    former.advance(stale, 1)
    inbox, claim = bank.owner()
    assert claim.offset == 2
    with pytest.raises(Fenced):
        former.run(stale, message(2), pay)
    with pytest.raises(Fenced):  # Or its failure would become a dead letter.
        former.run(stale, message(2), lambda message, connection: 1 / 0)
    with pytest.raises(Fenced):
        former.advance(stale, 4)
    assert [inbox.run(claim, message(n), pay) for n in (2, 3)] == [True, False]
    assert bank.paid() == [0, 1, 2, 3]


@on_servers
def test_handlers_overlap_and_a_claim_fences_them_without_waiting(bank, threads):
    former, stale = bank.owner()
    together = threading.Barrier(4, timeout=20)

    def slow(message, connection):
        pay(message, connection)
        together.wait()
        together.wait()

    running = [threads.submit(former.run, stale, message(n), slow) for n in (1, 2, 3)]
    together.wait()
    former.advance(stale, 1)
    assert bank.owner()[1].offset == 1
    together.wait()
    assert [type(run.exception()) for run in running] == [Fenced] * 3
    assert bank.paid() == []


def paid_after_a_claim_that_races_a_commit(bank, threads):
    """What the new owner could see when its claim returned, and what there was in the end."""
    (former, stale), inbox = bank.owner(bank.engine), bank.open()
    claims = []

    def claim():
        inbox.claim("billing", "orders", 0)
        return bank.paid()

    def before_commit(connection):
        claims.append(threads.submit(claim))
        with contextlib.suppress(TimeoutError):
            claims[0].result(0.3)

    def handler(message, connection):
        pay(message, connection)
        sqlalchemy.event.listen(connection, "commit", before_commit)

    former.run(stale, message(7), handler)
    return claims[0].result(), bank.paid()


def test_a_claim_waits_out_a_transaction_that_is_committing(bank, threads):
    assert paid_after_a_claim_that_races_a_commit(bank, threads) == ([7], [7])


@only("postgres")
def test_without_the_lock_a_former_owner_commits_after_the_claim(bank, threads, monkeypatch):
    unlocked = sqlalchemy.update(tables.messages).where(tables._OWNER.exists()).values(done=True)
    monkeypatch.setattr(tables, "_FINISH", unlocked)
    assert paid_after_a_claim_that_races_a_commit(bank, threads) == ([], [7])


@on_servers
def test_the_server_frees_the_locks_of_a_frozen_owner(bank, threads):
    former, stale = bank.owner(idle_limit=1)
    started, thaw = threading.Event(), threading.Event()

    def frozen(message, connection):
        pay(message, connection)
        started.set()
        thaw.wait(60)

    run = threads.submit(former.run, stale, message(1), frozen)
    started.wait(20)
    inbox, claim = bank.owner()
    assert inbox.run(claim, message(1), pay)
    thaw.set()
    assert isinstance(run.exception(), InboxUnavailable)
    assert bank.paid() == [1]


@contextlib.contextmanager
def link_that_loses_an_answer(port, armed):
    """Passes bytes on. Once `armed` is set, it hangs up in place of the answer to one COMMIT."""

    def carry(source, sink, cut, upstream):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(65536)) and (upstream or not cut.is_set()):
                if upstream and armed.is_set() and b"COMMIT" in data:
                    armed.clear()
                    cut.set()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                server, cut = socket.create_connection((HOST, port)), threading.Event()
                for way in ((client, server, cut, True), (server, client, cut, False)):
                    threading.Thread(target=carry, args=way, daemon=True).start()

    with socket.create_server((HOST, free_port())) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]


@on_servers
def test_a_commit_whose_answer_is_lost_is_not_applied_again(bank):
    url, armed = sqlalchemy.make_url(bank.url), threading.Event()
    with link_that_loses_an_answer(url.port, armed) as port:
        inbox, claim = bank.owner(url.set(port=port))
        with pytest.raises(InboxUnavailable):
            inbox.run(claim, message(1), lambda *arguments: (pay(*arguments), armed.set()))
        assert inbox.run(claim, message(1), pay) is False
    assert bank.paid() == [1]


@on_servers
def test_a_database_that_dies_is_not_the_messages_fault(bank, request):
    server = request.getfixturevalue(request.node.callspec.params["database_url"])
    inbox, claim = bank.owner()
    inbox.run(claim, message(0), pay)

    def wraps_the_error(message, connection):
        pay(message, connection)
        server.kill()
        try:
            pay(message, connection)
        except Exception:
            raise DoNotRetry("bad payment") from None

    try:
        for call in (
            lambda: inbox.run(claim, message(1), wraps_the_error),
            lambda: inbox.run(claim, message(1), pay),
            lambda: inbox.advance(claim, 1),
            lambda: inbox.claim("billing", "orders", 1),
            lambda: SqlInbox(bank.url).open(1, False),
        ):
            with pytest.raises(InboxUnavailable, match=f"cannot use .*{server.port}"):
                call()
    finally:
        server.kill()
        server.start()
    bank.engine.dispose()
    assert [inbox.run(claim, message(n), pay) for n in (0, 1)] == [False, True]
    assert bank.paid() == [0, 1]


@on_servers
@pytest.mark.parametrize("swallow", [False, True])
def test_a_deadlock_costs_no_effect_and_doubles_none(bank, threads, swallow):
    bank.execute("CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER)")
    bank.execute("INSERT INTO accounts VALUES (0, 0), (1, 0)")
    inbox, claim = bank.owner()
    both_hold_one, calls = threading.Barrier(2, timeout=20), []
    credit = text("UPDATE accounts SET balance = balance + 1 WHERE id = :id")

    def transfer(message, connection):
        calls.append(message.offset)
        if connection.dialect.name == "postgresql":
            connection.execute(text("SET LOCAL deadlock_timeout = 50"))
        connection.execute(credit, {"id": message.offset})
        if len(calls) <= 2:
            both_hold_one.wait()
        with contextlib.suppress(sqlalchemy.exc.DBAPIError if swallow else ()):
            connection.execute(credit, {"id": 1 - message.offset})

    runs = [threads.submit(inbox.run, claim, message(n), transfer) for n in (0, 1)]
    failed = [n for n, run in enumerate(runs) if run.exception()]
    assert len(failed) == swallow
    for offset in failed:
        assert "swallowed" in str(runs[offset].exception())
        assert inbox.run(claim, message(offset), transfer)
    assert len(calls) >= 3
    assert bank.execute("SELECT balance FROM accounts") == [2, 2]


def test_a_handler_cannot_end_the_transaction_unnoticed(bank):
    inbox, claim = bank.owner()

    def swallow_refusal(connection):
        with contextlib.suppress(Exception):
            connection.rollback()

    for meddle in (
        lambda connection: connection.commit(),
        lambda connection: connection.rollback(),
        lambda connection: connection.close(),
        swallow_refusal,
        lambda connection: connection.get_transaction().rollback(),
        lambda connection: connection.connection.rollback(),
        lambda connection: connection.execute(text("ROLLBACK")),
    ):

        def handler(message, connection, meddle=meddle):
            pay(message, connection)
            meddle(connection)
            pay(message, connection)

        with pytest.raises(Exception, match=r"must not commit|rolled back under the handler"):
            inbox.run(claim, message(1), handler)
        assert (bank.paid(), bank.remembered()) == ([], [])


def test_work_that_a_raw_commit_left_half_done_is_never_taken_for_done(bank):
    inbox, claim = bank.owner()

    def half(message, connection):
        pay(message, connection)
        connection.execute(text("COMMIT"))
        raise KeyError("the other half")

    for handler in (half, pay):
        with pytest.raises(DoNotRetry, match="committed part of this message's work"):
            inbox.run(claim, message(1), handler)
    assert bank.paid() == [1]


def test_savepoints_and_orm_sessions_stay_inside_the_transaction(bank):
    inbox, claim = bank.owner()

    def handler(message, connection):
        with contextlib.suppress(sqlalchemy.exc.DBAPIError), connection.begin_nested():
            connection.execute(PAY, {"amount": 99})
            connection.execute(text("SELECT * FROM absent"))
        with Session(connection) as session:
            pay(message, session)
            session.commit()
        assert message.offset == 1

    assert inbox.run(claim, message(1), handler)
    with pytest.raises(AssertionError):
        inbox.run(claim, message(2), handler)
    assert bank.paid() == [1]


@only("postgres", "sqlite")
def test_a_constraint_that_fails_at_commit_is_the_messages_fault(bank):
    bank.execute(
        "CREATE TABLE tree (id INTEGER PRIMARY KEY,"
        " parent INTEGER REFERENCES tree DEFERRABLE INITIALLY DEFERRED)"
    )
    engine = sqlalchemy.create_engine(bank.url)
    if engine.name == "sqlite":
        sqlalchemy.event.listen(engine, "connect", lambda c, _: c.execute("PRAGMA foreign_keys=1"))
    inbox, claim = bank.owner(engine)
    with pytest.raises(sqlalchemy.exc.IntegrityError):
        inbox.run(claim, message(1), lambda _, c: c.execute(text("INSERT INTO tree VALUES (1, 2)")))
    assert inbox.run(claim, message(1), pay)
    assert bank.execute("SELECT id FROM tree") == []
    engine.dispose()


@pytest.mark.parametrize("given", ["url", "engine"])
def test_async_handlers_get_the_same_guarantee(bank, given):
    url = bank.url.replace("pymysql", "aiomysql").replace("sqlite:", "sqlite+aiosqlite:")
    engine = create_async_engine(url)
    inbox, claim = bank.owner(engine if given == "engine" else bank.url, is_async=True)

    async def commits(message, connection):
        await pay_async(message, connection)
        await connection.commit()

    async def hangs(message, connection):
        await pay_async(message, connection)
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async def story():
        runs = [inbox.run_async(claim, message(n % 10), pay_async) for n in range(20)]
        assert sum(await asyncio.gather(*runs)) == 10
        with pytest.raises(DoNotRetry, match="must not commit"):
            await inbox.run_async(claim, message(10), commits)
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(inbox.run_async(claim, message(10), hangs))
        await asyncio.to_thread(inbox.advance, claim, 10)
        assert (await asyncio.to_thread(inbox.claim, "billing", "orders", 0)).offset == 10
        with pytest.raises(Fenced):
            await inbox.run_async(claim, message(10), pay_async)
        await inbox.aclose()
        await engine.dispose()

    asyncio.run(story())
    assert bank.paid() == list(range(10))


def test_workers_that_start_together_share_the_tables_and_get_epochs_of_their_own(bank, threads):
    claims = threads.map(lambda _: bank.owner()[1], range(8))
    assert sorted(claim.epoch for claim in claims) == list(range(1, 9))


def test_pruning_goes_in_steps_and_stays_below_the_watermark(bank, monkeypatch):
    monkeypatch.setattr(tables, "PRUNE_ROWS", 2)
    inbox, claim = bank.owner(keep=0)
    for offset in range(50):
        inbox.run(claim, message(offset), pay)
    inbox.run(inbox.claim("billing", "orders", 1), message(0, partition=1), pay)
    inbox.advance(claim, 45)
    assert bank.remembered() == [0, *range(40, 50)]
    inbox.advance(claim, 45)
    assert bank.remembered() == [0, *range(45, 50)]


def test_a_key_is_kept_until_the_log_itself_has_moved_on(bank):
    inbox, claim = bank.owner(keep=24 * 3600)
    now = time.time_ns() // 1_000_000
    inbox.run(claim, message(0, "resent", timestamp=now - 3 * DAY_MS), pay)
    inbox.advance(claim, 1)
    # The worker then stood still for three days, with the resend next in line.
    bank.execute(f"UPDATE floodmark_inbox_messages SET handled_ms = {now - 3 * DAY_MS}")
    inbox.advance(claim, 1)
    assert not inbox.run(claim, message(1, "resent", timestamp=now - 3 * DAY_MS), pay)
    inbox.run(claim, message(2, timestamp=now), pay)
    inbox.advance(claim, 3)
    assert bank.remembered() == [2]


def test_a_topic_that_was_made_again_is_refused_until_a_reset(bank):
    inbox = bank.open()
    claim = inbox.claim("billing", "orders", 0, topic_id="first")
    for offset in (0, 1):
        inbox.run(claim, message(offset, timestamp=1000), pay)
    inbox.advance(claim, 1)
    for call in (
        lambda: inbox.run(claim, message(0, timestamp=2000), pay),
        lambda: inbox.run(claim, message(1, timestamp=2000), pay),
        lambda: inbox.claim("billing", "orders", 0, topic_id="second"),
    ):
        with pytest.raises(InboxMismatch, match=r"inbox\.reset\('billing', 'orders'\)"):
            call()
    SqlInbox(bank.url).reset("billing", "orders")
    with pytest.raises(Fenced):
        inbox.advance(claim, 2)
    claim = inbox.claim("billing", "orders", 0, topic_id="second")
    assert claim.offset is None
    assert inbox.run(claim, message(0, timestamp=2000), pay)


@pytest.mark.parametrize("seed", range(2))
def test_owners_that_crash_linger_and_prune_apply_each_message_once(bank, seed):
    chance, inbox, assignments = random.Random(seed), bank.open(keep=0), []
    while not assignments or assignments[-1][1]:
        if not assignments or chance.random() < 0.1:
            claim = inbox.claim("billing", "orders", 0)
            assignments.append((claim, list(range(claim.offset or 0, 25))))
        claim, waiting = chance.choice(assignments[-2:])
        with contextlib.suppress(Fenced):
            if waiting:
                offset = chance.choice(waiting[:4])
                inbox.run(claim, message(offset), pay)
                waiting.remove(offset)
            if chance.random() < 0.3:
                inbox.advance(claim, min(waiting, default=25))
    assert bank.paid() == list(range(25))


@only("sqlite")
def test_the_stored_format_stays_as_documented(bank):
    inbox, claim = bank.owner()
    inbox.run(claim, message(5, "payment-1"), pay)
    scope = hashlib.sha256(b"\0\0\0\x07billingorders").hexdigest()[:32]
    digest = hashlib.sha256(f"{scope}payment-1".encode()).hexdigest()
    assert bank.execute("SELECT digest FROM floodmark_inbox_messages") == [digest]
    columns = {
        name: " ".join(
            bank.execute(f"SELECT name FROM pragma_table_info('floodmark_inbox_{name}')")
        )
        for name in ("owners", "offsets", "messages")
    }
    assert columns == {
        "owners": "scope partition_index format epoch group_name topic_name",
        "offsets": "scope partition_index watermark topic_id",
        "messages": "digest scope partition_index message_offset timestamp_ms handled_ms done",
    }
    bank.execute("UPDATE floodmark_inbox_owners SET format = 2")
    with pytest.raises(InboxMismatch, match="format 2"):
        bank.owner()


def test_an_engine_that_commits_each_statement_is_refused(bank):
    with pytest.raises(ConfigError, match="AUTOCOMMIT"):
        bank.open(bank.engine.execution_options(isolation_level="AUTOCOMMIT"))
    assert bank.owner(bank.engine)[1].offset is None


def test_a_wrong_login_or_name_is_final_and_shows_no_password(postgres, mariadb, tmp_path):
    for url, cause in (
        (postgres.url.replace(postgres.password, "hunter2"), "authentication failed"),
        (postgres.url_of("absent"), "does not exist"),
        (mariadb.url_of("absent").replace("test@", "test:hunter2@"), "Unknown database"),
        (f"sqlite:///{tmp_path}/absent/test.db", "unable to open"),
    ):
        with pytest.raises(ConfigError, match=cause) as caught:
            SqlInbox(url).open(1, False)
        assert "hunter2" not in str(caught.value)
        assert postgres.password not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("postgresql//app:hunter2@127.0.0.1/shop", {}, "Cannot read"),
        ("postgresql://app:a@hunter2@127.0.0.1/shop", {}, "%40"),
        ("postgresql://app:hunter2/shop", {}, "Cannot read"),
        ("oracle://app:hunter2@127.0.0.1/shop", {}, "not supported"),
        ("sqlite://", {}, "in memory"),
        (None, {}, "URL, or a SQLAlchemy engine"),
        ("sqlite:///shop.db", {"keep": "7d"}, "keep is a number"),
        ("sqlite:///shop.db", {"key": "order"}, "key is a function"),
        ("sqlite:///shop.db", {"max_connections": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused(url, options, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        SqlInbox(url, **options)
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_is_named_only_when_it_is_used():
    script = """
import sys
sys.modules.update(sqlalchemy=None, redis=None)
from floodmark.client import MissingExtra, RedisInbox, SqlInbox
for kind in (SqlInbox, RedisInbox):
    try:
        kind("")
    except MissingExtra as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert [line.partition("run: ")[2] for line in lines] == [
        "pip install '.[sql]'",
        "pip install '.[redis]'",
    ]
