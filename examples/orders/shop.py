"""A shop's two services: one records orders, and the other takes payment for them."""

import json

import sqlalchemy as sa

from floodmark.client import DoNotRetry, Message, Outbox, Producer, Retry, SqlInbox, Worker

tables = sa.MetaData()
wallets = sa.Table(
    "wallets",
    tables,
    sa.Column("customer", sa.String(40), primary_key=True),
    sa.Column("balance", sa.Integer, nullable=False),
)
orders = sa.Table(
    "orders",
    tables,
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("customer", sa.String(40), nullable=False),
    sa.Column("price", sa.Integer, nullable=False),
    sa.Column("paid", sa.Boolean, nullable=False, default=False),
)
outbox = Outbox()


class NotEnoughMoney(DoNotRetry):
    """Another attempt cannot help, so the message becomes a dead letter at once."""


def place_order(producer: Producer, number: int, customer: str, price: int) -> None:
    order = json.dumps({"number": number, "customer": customer, "price": price})
    # The key keeps a customer's orders in turn. The id makes a second click the same message.
    producer.send("orders", order, key=customer, id=f"order-{number}").result()


def record_order(message: Message, connection: sa.Connection) -> None:
    """The row, the request for payment and the inbox's mark commit together, or not at all."""
    order = message.value
    connection.execute(orders.insert().values(order))
    outbox.send(connection, "payments", json.dumps(order), key=order["customer"])


def take_payment(message: Message, connection: sa.Connection) -> None:
    order = message.value
    customer, price = order["customer"], order["price"]
    debit = wallets.update().where(wallets.c.customer == customer, wallets.c.balance >= price)
    if not connection.execute(debit.values(balance=wallets.c.balance - price)).rowcount:
        raise NotEnoughMoney(f"{customer} cannot pay {price} for order {order['number']}")
    check_for_fraud(order["number"])  # If this raises, the debit is rolled back and tried again.
    connection.execute(orders.update().where(orders.c.number == order["number"]).values(paid=True))


_times_out_once = {2}


def check_for_fraud(number: int) -> None:
    """Stands for a remote service that sometimes does not answer."""
    if number in _times_out_once:
        _times_out_once.remove(number)
        raise TimeoutError(f"the fraud check of order {number} timed out")


def order_worker(bootstrap: str, database_url: str) -> Worker:
    """It has no dead-letter topic, so an order that keeps failing would stop it."""
    return Worker(
        bootstrap,
        group="ordering",
        topics=["orders"],
        decode=json.loads,
        handler=record_order,
        inbox=SqlInbox(database_url),
    )


def payment_worker(bootstrap: str, database_url: str) -> Worker:
    return Worker(
        bootstrap,
        group="billing",
        topics=["payments"],
        decode=json.loads,
        handler=take_payment,
        inbox=SqlInbox(database_url),
        retry=Retry(attempts=3, backoff=0.1),
        dead_letters="payments.dlq",
    )
