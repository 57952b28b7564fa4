"""One run: starts everything, pays under chaos, waits until nothing is on its way, and audits."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from floodmark.testing.child_process import ChildProcess
from floodmark.testing.waiting import wait_until
from harness.clients import committed_offsets, create_topic, end_offsets, read_all
from harness.clusters import FloodmarkCluster
from harness.databases import PostgresProcess
from soak.payments import bank
from soak.payments.audit import audit
from soak.payments.bank import GROUP, PARTITIONS, TOPIC, Payment
from soak.payments.chaos import Chaos
from soak.payments.processes import RelayProcess, WorkerProcess, with_last_words

_PAYERS = 3
_BATCH = 10
_ABANDON_EVERY = 20
_PATIENCE_S = 90


@dataclass
class Outcome:
    kills: dict[str, int]
    faults: dict[str, int]
    #: What kept the run from ending as it should.
    trouble: list[str]
    #: The copies in the topic beyond each payment's first.
    resent: int
    absorbed: int
    seconds: float

    @property
    def passed(self) -> bool:
        return all(self.kills.values()) and not any(self.faults.values()) and not self.trouble


class Payers:
    """Threads with accounts of their own, so the outbox's rows commit out of their ids' order."""

    def __init__(self, engine: sa.Engine, payments: Sequence[Payment]) -> None:
        #: They begin no batch past this many payments.
        self.allowed = 0
        self._engine = engine
        self._payments = payments
        self._closed = threading.Event()
        self._pool = ThreadPoolExecutor(_PAYERS)
        self._futures = [self._pool.submit(self._pay, payer) for payer in range(_PAYERS)]

    def are_done(self) -> bool:
        return sum(each.result() for each in self._futures if each.done()) == _PAYERS

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown()

    def _pay(self, payer: int) -> bool:
        own = (pair for pair in enumerate(self._payments) if pair[1].account % _PAYERS == payer)
        for number in itertools.count():
            if not (batch := list(itertools.islice(own, _BATCH))):
                break
            places, payments = zip(*batch, strict=True)
            while places[0] >= self.allowed or not self._try(payments, number):
                if self._closed.wait(0.02):
                    return False
        return True

    def _try(self, payments: Sequence[Payment], number: int) -> bool:
        try:
            if number % _ABANDON_EVERY == 0:
                bank.abandon(self._engine, payments[0].account)
            bank.accept(self._engine, payments)
        except sa.exc.OperationalError:
            return False
        return True


def run(
    directory: Path,
    *,
    seed: int,
    count: int,
    kills: int,
    inbox: bool = True,
    say: Callable[[str], None] = print,
) -> Outcome:
    """`kills` is the number for each kind of process. `directory` takes every process's output."""
    started = time.monotonic()
    accounts = max(10, count // 100)
    payments = bank.draw_payments(seed, count, accounts)
    window = min(2000, count // 4)
    database = PostgresProcess(directory)
    cluster = FloodmarkCluster(directory, {"group.min.session.timeout.ms": 1000})
    places = cluster.bootstrap, database.url
    target = f"{bank.__name__}:{'worker' if inbox else 'worker_without_inbox'}"
    relays = [RelayProcess(directory, f"relay-{n}", *places) for n in (1, 2)]
    workers = [WorkerProcess(directory, f"worker-{n}", *places, target) for n in (1, 2, 3)]
    victims: dict[str, Sequence[ChildProcess]] = {
        "relay": relays,
        "worker": workers,
        "broker": cluster.brokers,
        "database": [database],
    }
    chaos = Chaos(victims, seed, kills, last_payment=count - window)
    engine = sa.create_engine(database.url, pool_pre_ping=True)

    with ExitStack() as stack:
        stack.callback(cluster.kill)
        for process in (database, *relays, *workers):
            stack.callback(process.kill)
        stack.callback(engine.dispose)
        database.launch()
        cluster.start()
        create_topic(cluster.bootstrap, TOPIC, PARTITIONS)
        database.wait_until_ready()
        bank.create_tables(engine, accounts)
        for process in (*workers, *relays):
            process.launch()
        for process in (*workers, *relays):
            process.wait_until_ready()
        payers = Payers(engine, payments)
        stack.callback(payers.close)

        trouble = []
        try:
            _pay_under_chaos(engine, payers, chaos, window, started, say)
            for server in (database, *cluster.brokers):
                server.wait_until_ready()
            cluster.wait_until_in_sync()
            wait_until(lambda: _is_drained(engine, cluster), _PATIENCE_S, "no lag", interval=0.1)
            chaos.step(count)
            for process in (*workers, *relays):
                process.wait_until_ready()
            with ThreadPoolExecutor(len(workers + relays)) as pool:
                codes = {each: pool.submit(each.stop) for each in (*workers, *relays)}
            trouble += [
                with_last_words(each, "failed to stop")
                for each, code in codes.items()
                if code.result()
            ]
        except (ChildProcessError, TimeoutError) as error:
            trouble.append(str(error))
            for server in (database, *cluster.brokers):
                if not server.running:
                    server.launch()
            database.wait_until_ready()
        values = [record.value() for record in read_all(cluster.bootstrap, TOPIC, PARTITIONS)]
        return Outcome(
            kills=chaos.kills,
            faults=audit(engine, payments),
            trouble=trouble,
            resent=len(values) - len(set(values)),
            absorbed=sum(worker.duplicates for worker in workers),
            seconds=time.monotonic() - started,
        )


def _pay_under_chaos(
    engine: sa.Engine,
    payers: Payers,
    chaos: Chaos,
    window: int,
    started: float,
    say: Callable[[str], None],
) -> None:
    applied, moved_at = 0, time.monotonic()
    while not (payers.are_done() and chaos.is_over):
        with suppress(sa.exc.OperationalError):
            if (now := _number(engine, "SELECT sum(applied) FROM accounts")) != applied:
                applied, moved_at = now, time.monotonic()
        if time.monotonic() > moved_at + _PATIENCE_S:
            raise TimeoutError(f"nothing was applied for {_PATIENCE_S} s, after {applied:,}")
        if killed := chaos.step(applied):
            elapsed = time.monotonic() - started
            say(f"{elapsed:5.0f} s {applied:9,} applied  kill {', '.join(killed)}")
        # The payers stay just ahead, so that the relay has work until the last kill.
        payers.allowed = min(applied, chaos.next_point or applied) + window
        time.sleep(0.05)


def _is_drained(engine: sa.Engine, cluster: FloodmarkCluster) -> bool:
    """By the lag and not by the count of payments, so that a late duplicate is waited for too."""
    if _number(engine, "SELECT count(*) FROM floodmark_outbox"):
        return False
    ends = end_offsets(cluster.bootstrap, TOPIC, PARTITIONS)
    committed = committed_offsets(cluster.bootstrap, GROUP, TOPIC, PARTITIONS)
    return all(max(at, 0) >= end for at, end in zip(committed, ends, strict=True))


def _number(engine: sa.Engine, query: str) -> int:
    with engine.connect() as connection:
        return int(connection.exec_driver_sql(query).scalar_one())
