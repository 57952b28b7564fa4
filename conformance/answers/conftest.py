"""The two brokers whose answers are compared, and the figure at the end of the run.

They are not the ones that other suites share, since stories change the brokers' own settings.
"""

import shutil

import pytest

from conformance.answers.comparison import Comparison, advertised
from conformance.answers.talk import BARRIER_TOPIC, Talk
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.list_groups import ListGroupsRequest
from floodmark.protocol.messages.list_transactions import ListTransactionsRequest
from harness import run_java_tool, wait_until
from tests.conftest import new_broker

SETTINGS = {
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 3,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 200,
}
COORDINATED_TOPICS = ["__consumer_offsets", "__transaction_state"]

measured = pytest.StashKey[Comparison]()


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


@pytest.fixture(scope="package")
def brokers(tmp_path_factory):
    with (
        new_broker("floodmark", tmp_path_factory.mktemp("floodmark"), SETTINGS) as floodmark,
        new_broker("kafka", tmp_path_factory.mktemp("kafka"), SETTINGS) as kafka,
    ):
        # Floodmark has the first version of the transaction protocol.
        feature = ("downgrade", "--feature", "transaction.version=1")
        run_java_tool("FeatureCommand", "--bootstrap-server", kafka.bootstrap, *feature)
        _wake_coordinators(floodmark)
        _wake_coordinators(kafka)
        yield floodmark, kafka
    shutil.rmtree(floodmark.data_dir)
    shutil.rmtree(kafka.data_dir)


@pytest.fixture(scope="package")
def comparison(brokers, pytestconfig):
    return pytestconfig.stash.setdefault(measured, Comparison(*brokers))


def pytest_terminal_summary(terminalreporter, config):
    if measured in config.stash:
        terminalreporter.section("Floodmark's answers beside Kafka's")
        terminalreporter.line("\n".join(config.stash[measured].figure()))
