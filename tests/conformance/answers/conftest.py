"""The pairs of brokers whose answers are compared, and the figure at the end of the run.

They are not the ones that other suites share, since stories change the brokers' own settings.
"""

import contextlib
import shutil

import pytest

from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.list_groups import ListGroupsRequest
from floodmark.protocol.messages.list_transactions import ListTransactionsRequest
from tests.conformance.answers.comparison import Comparison, Findings, advertised
from tests.conformance.answers.guarded.talk import GuardedTalk, SaslListener
from tests.conformance.answers.guarded.tokens import listener_settings
from tests.conformance.answers.talk import BARRIER_TOPIC, Talk
from tests.conftest import new_broker
from tests.support import free_port, wait_until
from tests.support.java import QUICK_START_FLAGS
from tests.support.security import ACLS, add_users, password_of

SETTINGS = {
    "offsets.topic.num.partitions": 3,
    "group.consumer.assignment.interval.ms": 0,
    "group.share.assignment.interval.ms": 0,
    "group.share.min.record.lock.duration.ms": 1000,
    "share.coordinator.state.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 3,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 200,
}
GUARDED = ACLS | {
    "super.users": "User:ANONYMOUS",
    "sasl.enabled.mechanisms": "PLAIN",
    "group.initial.rebalance.delay.ms": 0,
}
KINDS = ("floodmark", "kafka")
COORDINATED_TOPICS = ["__consumer_offsets", "__transaction_state"]

measured = pytest.StashKey[list[Comparison]]()


def _wake_coordinators(broker):
    """So that no story meets one that is still loading."""
    with Talk(broker, "", {key: v[-1] for key, v in advertised(broker).items()}) as talk:
        talk.create(BARRIER_TOPIC)
        for key_type, topic in enumerate(COORDINATED_TOPICS):
            request = FindCoordinatorRequest("key", key_type)
            wait_until(lambda request=request: not talk.call(request, 3).error_code)
            talk.wait_until_served(topic, len(talk.describe(topic).partitions))
        talk.settle()
        wait_until(lambda: not talk.init_producer().error_code)
        for listing in (ListGroupsRequest(), ListTransactionsRequest()):
            wait_until(lambda listing=listing: not talk.call(listing, 0).error_code)


@contextlib.contextmanager
def _running(floodmark, kafka):
    with floodmark, kafka:
        _wake_coordinators(floodmark)
        _wake_coordinators(kafka)
        yield floodmark, kafka
    shutil.rmtree(floodmark.data_dir)
    shutil.rmtree(kafka.data_dir)


@pytest.fixture(scope="package")
def brokers(tmp_path_factory):
    pair = [new_broker(kind, tmp_path_factory.mktemp(kind), SETTINGS) for kind in KINDS]
    with _running(*pair) as running:
        yield running


def _guarded(kind, directory):
    keys, port, token_port = directory / "keys.json", free_port(), free_port()
    allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls=file://{keys}"
    options = {"jvm_flags": [*QUICK_START_FLAGS, allowed]} if kind == "kafka" else {}
    broker = new_broker(kind, directory, SETTINGS | GUARDED | listener_settings(keys), **options)
    listeners = [f"PLAINTEXT://{broker.bootstrap}", f"SASL_PLAINTEXT://{broker.host}:{port}"]
    listeners.append(f"TOKENS://{broker.host}:{token_port}")
    protocols = "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,TOKENS:SASL_PLAINTEXT"
    if kind == "kafka":
        listeners.append(f"CONTROLLER://{broker.controller_address}")
        protocols += ",CONTROLLER:PLAINTEXT"
        for name in "sasl_plaintext", "tokens":
            broker.settings[f"listener.name.{name}.plain.sasl.jaas.config"] = (
                "org.apache.kafka.common.security.plain.PlainLoginModule required"
                f' user_alice="{password_of("alice")}";'
            )
    else:
        add_users(f"sqlite://{broker.data_dir}/metadata.db", ["alice"])
    broker.settings |= {"listeners": listeners, "listener.security.protocol.map": protocols}
    return SaslListener(broker, port, token_port)


@pytest.fixture(scope="package")
def guarded_brokers(tmp_path_factory):
    listeners = [_guarded(kind, tmp_path_factory.mktemp(f"guarded-{kind}")) for kind in KINDS]
    with _running(*(listener.broker for listener in listeners)):
        yield listeners


def _measure(config, comparison):
    config.stash.setdefault(measured, []).append(comparison)
    return comparison


@pytest.fixture(scope="package")
def comparison(brokers, pytestconfig):
    return _measure(pytestconfig, Comparison(*brokers))


@pytest.fixture(scope="package")
def guarded_comparison(guarded_brokers, pytestconfig):
    return _measure(pytestconfig, Comparison(*guarded_brokers, talk=GuardedTalk))


def pytest_terminal_summary(terminalreporter, config):
    if measured in config.stash:
        terminalreporter.section("Floodmark's answers beside Kafka's")
        terminalreporter.line("\n".join(Findings(*config.stash[measured]).figure()))
