"""Runs the shop through a double click, a time-out and an empty wallet, and checks its books."""

import logging
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import shop
import sqlalchemy as sa
import stage

from floodmark.client import Producer, Worker

WALLETS = {"ada": 100, "ben": 50, "cleo": 10}
ORDERS = [(1, "ada", 30), (2, "ben", 20), (3, "cleo", 45), (4, "ada", 25), (5, "ben", 15)]
TOP_UP = 40


@click.command()
@click.option("--database", metavar="URL", help="An empty database.  [default: a SQLite file]")
def main(database: str | None) -> None:
    """Run an order and payment pipeline on a broker of its own."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no child is left behind.
    logging.basicConfig(stream=sys.stdout, format="   worker: %(message)s")
    log = logging.getLogger("floodmark.client.worker")
    log.setLevel(logging.INFO)
    # Shows the retries, but not the partitions' comings and goings.
    log.addFilter(lambda line: line.levelno > logging.INFO or "Attempt" in line.getMessage())
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="orders-")))
        url = database or f"sqlite:///{directory / 'shop.db'}"
        engine = open_shop(url)
        stack.callback(engine.dispose)
        bootstrap = stack.enter_context(stage.broker(directory))
        stack.enter_context(stage.relay(directory, bootstrap, url))
        for topic in ("orders", "payments"):
            stage.floodmark("topics", "create", topic, "--partitions", "3", "-b", bootstrap)
        ordering = stack.enter_context(stage.running(shop.order_worker(bootstrap, url)))
        billing = stack.enter_context(stage.running(shop.payment_worker(bootstrap, url)))

        print("1. Five orders are placed, and order 1 is sent twice.")
        with Producer(bootstrap) as producer:
            for order in [ORDERS[0], *ORDERS]:
                shop.place_order(producer, *order)
        stage.wait_until(
            lambda: count(billing, "handled") + count(billing, "dead_lettered") == len(ORDERS),
            "the payments",
        )

        print("2. One payment is a dead letter: floodmark dlq list payments.dlq")
        print(stage.floodmark("dlq", "list", "payments.dlq", "-b", bootstrap))

        print(f"3. cleo adds {TOP_UP} to the wallet: floodmark dlq replay payments.dlq")
        with engine.begin() as connection:
            wallet = shop.wallets.update().where(shop.wallets.c.customer == "cleo")
            connection.execute(wallet.values(balance=shop.wallets.c.balance + TOP_UP))
        print(stage.floodmark("dlq", "replay", "payments.dlq", "-b", bootstrap))
        stage.wait_until(lambda: count(billing, "handled") == len(ORDERS), "the replay")

        summarize(engine, ordering, billing)


def open_shop(url: str) -> sa.Engine:
    try:
        engine = sa.create_engine(url)
        used = sa.inspect(engine).get_table_names()
    except (sa.exc.SQLAlchemyError, ImportError, ValueError) as error:
        raise click.UsageError(f"Cannot open the database: {str(error).splitlines()[0]}") from None
    if used:
        raise click.UsageError("The database has tables already. Give an empty one.")
    with engine.begin() as connection:
        shop.tables.create_all(connection)
        shop.outbox.create_tables(connection)
        for customer, balance in WALLETS.items():
            connection.execute(shop.wallets.insert().values(customer=customer, balance=balance))
    return engine


def count(worker: Worker, outcome: str) -> int:
    """From its Prometheus metrics: the messages that ended so, or else its retries."""
    samples = [sample for family in worker.metrics.collect() for sample in family.samples]
    if outcome == "retries":
        return int(sum(s.value for s in samples if s.name == "floodmark_worker_retries_total"))
    return int(sum(s.value for s in samples if s.labels.get("outcome") == outcome))


def summarize(engine: sa.Engine, ordering: Worker, billing: Worker) -> None:
    with engine.connect() as connection:
        paid = connection.execute(shop.orders.select().where(shop.orders.c.paid)).all()
        balances = {row.customer: row.balance for row in connection.execute(shop.wallets.select())}
    print(f"\nOrders paid:         {len(paid)} of {len(ORDERS)}")
    print(f"Duplicates skipped:  {count(ordering, 'duplicate') + count(billing, 'duplicate')}")
    print(f"Retries:             {count(billing, 'retries')}")
    print(f"Dead letters:        {count(billing, 'dead_lettered')}")
    print("Wallets:            ", ", ".join(f"{who} {balances[who]}" for who in WALLETS))

    due = WALLETS | {"cleo": WALLETS["cleo"] + TOP_UP}
    for _, customer, price in ORDERS:
        due[customer] -= price
    if balances != due or len(paid) != len(ORDERS):
        sys.exit(f"The books are wrong: the wallets should hold {due}.")
    print("Every order was paid exactly once.")


main(prog_name="python examples/orders")
