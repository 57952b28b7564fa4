"""Fixtures for black-box tests, which run against Floodmark or, with --broker=kafka, its peer."""

import logging
import re
import shutil
import signal
import uuid

import pytest

from tests.support import FloodmarkProcess, KafkaProcess, require_kafka

pytest_plugins = ["tests.support.builds"]

SHORT_SESSIONS = {"group.min.session.timeout.ms": 500}
#: In share groups and under the consumer protocol, the broker sets the members' pace.
BRISK_GROUPS = {
    "group.consumer.heartbeat.interval.ms": 100,
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.min.session.timeout.ms": 500,
    "group.share.heartbeat.interval.ms": 100,
    "group.share.min.heartbeat.interval.ms": 100,
    "group.share.assignment.interval.ms": 0,
    "group.share.min.session.timeout.ms": 500,
    "group.share.min.record.lock.duration.ms": 1000,
    "offsets.topic.num.partitions": 3,
}
SMALL_JOURNAL = {"journal.bytes": 16 * 1024 * 1024}
OUTPUT_SHOWN_CHARACTERS = 8000

private_brokers = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption(
        "--broker",
        choices=["floodmark", "kafka"],
        default="floodmark",
        help="the broker that black-box tests run against",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "floodmark_only: skipped under --broker=kafka")
    # A shell ignores Ctrl-C in a background job, and the tests' processes would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--broker") == "kafka":
        for item in items:
            if item.get_closest_marker("floodmark_only"):
                item.add_marker(pytest.mark.skip(reason="tests Floodmark's own behaviour"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        shared = getattr(item, "funcargs", {}).get("broker")
        for process in [shared, *item.stash.get(private_brokers, [])]:
            if isinstance(process, FloodmarkProcess | KafkaProcess):
                title = f"Output of {process.kind} at {process.bootstrap}"
                report.sections.append((title, process.output()[-OUTPUT_SHOWN_CHARACTERS:]))
    return report


@pytest.fixture(autouse=True)
def logging_restored():
    """A command that runs in the test's process sets up logging as if it had one of its own."""
    loggers = map(logging.getLogger, ("", "floodmark", "floodmark.client"))
    before = [(logger, logger.level, logger.handlers[:]) for logger in loggers]
    yield
    for logger, level, handlers in before:
        logger.setLevel(level)
        for handler in set(logger.handlers) - set(handlers):
            if not type(handler).__module__.startswith("_pytest"):
                logger.removeHandler(handler)


def new_broker(kind, directory, settings, **options):
    if kind == "kafka":
        require_kafka()
        return KafkaProcess(directory, SHORT_SESSIONS | settings, **options)
    return FloodmarkProcess(directory, SHORT_SESSIONS | SMALL_JOURNAL | settings, **options)


@pytest.fixture(scope="session")
def broker_kind(request):
    return request.config.getoption("--broker")


@pytest.fixture(scope="session")
def broker(broker_kind, tmp_path_factory):
    """A running broker that tests share. Use `start_broker` for one to stop or reconfigure."""
    with new_broker(broker_kind, tmp_path_factory.mktemp("broker"), {}) as process:
        yield process
    shutil.rmtree(process.data_dir)


@pytest.fixture(scope="session")
def brisk_broker(broker_kind, tmp_path_factory):
    """As `broker`, but groups rebalance in a moment, and locks may be short."""
    with new_broker(broker_kind, tmp_path_factory.mktemp("broker"), BRISK_GROUPS) as process:
        yield process
    shutil.rmtree(process.data_dir)


@pytest.fixture
def bootstrap(broker):
    return broker.bootstrap


@pytest.fixture
def topic_name(request):
    """A name that no other test uses, for a topic or a group."""
    test = re.sub(r"[^a-z0-9]+", "-", request.node.name.removeprefix("test_").lower())
    return f"{test[:40].strip('-')}-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def start_broker(request, broker_kind, tmp_path_factory):
    """Start a broker of the test's own. Keywords go to the process's constructor."""
    processes = request.node.stash.setdefault(private_brokers, [])

    def start(settings=None, **options):
        directory = tmp_path_factory.mktemp("broker")
        processes.append(new_broker(broker_kind, directory, settings or {}, **options))
        return processes[-1].start()

    yield start
    for process in processes:
        process.kill()
        shutil.rmtree(process.directory / "data", ignore_errors=True)
