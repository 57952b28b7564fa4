"""How long the worst that one client does holds up another, which sends a request every 2 ms.

The broker has 100,000 partitions. The long requests are encoded beforehand, and their replies are
not decoded, so that this process does not hold up its own measurement.
"""

import resource
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import psutil

from benchmarks import wire_traffic
from benchmarks.loads import SECONDS, Sample, Target
from benchmarks.restarts import limited_floodmark
from benchmarks.study import Measure, Setup, Study
from floodmark.partition.offsets import LATEST
from floodmark.protocol import framing
from floodmark.protocol.messages import describe_configs, list_offsets, offset_commit, offset_fetch
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.create_topics import CreatableTopic, CreateTopicsRequest
from floodmark.protocol.messages.delete_topics import DeleteTopicsRequest
from floodmark.protocol.messages.describe_groups import DescribeGroupsRequest
from floodmark.protocol.messages.describe_log_dirs import DescribeLogDirsRequest
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.metadata import MetadataRequest, MetadataRequestTopic
from floodmark.protocol.schema import Request
from floodmark.testing.ports import HOST
from floodmark.testing.wire import Connection
from tests.support import BrokerProcess
from tests.support.security import SecuredFloodmark

HOLD_UP = "ms held up"
HOLD_UP_MAX_MS = 50
MEMORY_EACH = "KB a connection"

#: With the offsets topic and the topic that comes and goes, about 100,000.
PARTITIONS = 89_900
NEW_PARTITIONS = 10_000
#: Nearly as many as a request may have.
ITEMS = 199_000
COMMITTED = 2_000
TLS_CONNECTIONS = 1000
OPEN_FILES = 1024

_PING_INTERVAL_S = 0.002
_QUIET_PERCENT = 30

Prepare = Callable[[Setup], AbstractContextManager[Measure]]


class Stalls:
    """The longest that any of the brokers takes over a request that needs no work."""

    def __init__(self, brokers: Iterable[BrokerProcess]) -> None:
        self._waits_s = [0.0]
        self._ended = threading.Event()
        self._threads = [
            threading.Thread(target=self._ping, args=[each.connect()]) for each in brokers
        ]

    @property
    def longest_ms(self) -> float:
        return max(self._waits_s) * 1000

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        for thread in self._threads:
            thread.join()

    def _ping(self, connection: Connection) -> None:
        with connection:
            while not self._ended.wait(_PING_INTERVAL_S):
                sent_at = time.perf_counter()
                try:
                    connection.call(ApiVersionsRequest(), 0)
                finally:
                    self._waits_s.append(time.perf_counter() - sent_at)


def _names() -> list[str]:
    return [f"n{number}" for number in range(ITEMS)]


def _topics() -> list[str]:
    return [f"topic{first}" for first in range(0, PARTITIONS, 100)]


def _list_offsets() -> Request:
    wanted = [list_offsets.ListOffsetsPartition(n, timestamp=LATEST) for n in range(100)]
    topics = [list_offsets.ListOffsetsTopic(name, wanted) for name in _topics()]
    return list_offsets.ListOffsetsRequest(-1, topics=topics)


def _offset_commit() -> Request:
    offsets = [offset_commit.OffsetCommitRequestPartition(n, 0) for n in range(100)]
    names = _topics()[: COMMITTED // 100]
    topics = [offset_commit.OffsetCommitRequestTopic(n, partitions=offsets) for n in names]
    return offset_commit.OffsetCommitRequest("group", -1, topics=topics)


def _offset_fetch() -> Request:
    topics = [offset_fetch.OffsetFetchRequestTopic(name, range(100)) for name in _topics()]
    return offset_fetch.OffsetFetchRequest("group", topics=topics)


def _describe_configs() -> Request:
    resources = [describe_configs.DescribeConfigsResource(2, name, None) for name in _topics()]
    return describe_configs.DescribeConfigsRequest(resources, True, True)


#: Each makes a request and its version. The last two undo each other.
REQUESTS: dict[str, Callable[[], tuple[Request, int]]] = {
    "Metadata, all": lambda: (MetadataRequest(None), 12),
    "Metadata, unknown topics": lambda: (
        MetadataRequest([MetadataRequestTopic(name=name) for name in _names()], False),
        12,
    ),
    "ListOffsets, all": lambda: (_list_offsets(), 7),
    "DescribeConfigs, all": lambda: (_describe_configs(), 4),
    "DescribeLogDirs, all": lambda: (DescribeLogDirsRequest(None), 4),
    "OffsetCommit": lambda: (_offset_commit(), 8),
    "OffsetFetch, all": lambda: (_offset_fetch(), 7),
    "FindCoordinator, unknown groups": lambda: (
        FindCoordinatorRequest(coordinator_keys=_names()),
        4,
    ),
    "DescribeGroups, unknown groups": lambda: (DescribeGroupsRequest(_names()), 5),
    "CreateTopics": lambda: (
        CreateTopicsRequest([CreatableTopic("wide", NEW_PARTITIONS, 1)], 60_000),
        7,
    ),
    "DeleteTopics": lambda: (DeleteTopicsRequest(topic_names=["wide"], timeout_ms=60_000), 5),
}


def wait_until_quiet(broker: BrokerProcess) -> None:
    process = psutil.Process(broker.pid)
    while process.cpu_percent(0.2) > _QUIET_PERCENT:
        pass


@contextmanager
def prepare_requests(setup: Setup) -> Iterator[Measure]:
    frames = {case: framing.write_request(*REQUESTS[case](), 0, "heavy") for case in setup.cases}

    def measure(case: str) -> Sample:
        with wire_traffic.connect(broker) as connection, Stalls([broker]) as stalls:
            began = time.perf_counter()
            connection.send_bytes(frames[case])
            connection.receive_frame()
            seconds = time.perf_counter() - began
            wait_until_quiet(broker)
        return {HOLD_UP: stalls.longest_ms, SECONDS: seconds}

    with limited_floodmark(setup.directory, setup.floodmark_settings, OPEN_FILES) as broker:
        partitions = wire_traffic.create_partitions(broker, PARTITIONS)
        wire_traffic.wait_until_served(broker, partitions)
        with wire_traffic.connect(broker) as connection:
            connection.call(FindCoordinatorRequest("group"), 2)
        wait_until_quiet(broker)
        yield measure


def _shake_hands(broker: SecuredFloodmark, held: ExitStack) -> None:
    """Every client sends its first message before any reads the answer."""
    context, clients = broker.authority.context("admin"), []
    for _ in range(TLS_CONNECTIONS):
        plain = socket.create_connection((broker.host, broker.port))
        client = context.wrap_socket(plain, server_hostname=HOST, do_handshake_on_connect=False)
        clients.append(held.enter_context(client))
    for client in clients:
        client.setblocking(False)
        with suppress(ssl.SSLWantReadError):
            client.do_handshake()
    for client in clients:
        client.settimeout(wire_traffic.PATIENCE_S)
        client.do_handshake()
        client.sendall(framing.write_request(ApiVersionsRequest(), 0, 0, "crowd"))
    for client in clients:
        if not client.recv(1):
            raise RuntimeError("the broker closed a connection")


@contextmanager
def prepare_handshakes(setup: Setup) -> Iterator[Measure]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * TLS_CONNECTIONS), hard))

    def measure(case: str) -> Sample:
        with ExitStack() as held:
            directory = Path(held.enter_context(TemporaryDirectory(dir=setup.directory)))
            secured = SecuredFloodmark(directory, setup.floodmark_settings, protocols=["SSL"])
            broker = held.enter_context(secured)
            process = psutil.Process(broker.pid)
            resident_bytes, began = process.memory_info().rss, time.perf_counter()
            with Stalls([broker]) as stalls:
                _shake_hands(broker, held)
            return {
                HOLD_UP: stalls.longest_ms,
                SECONDS: time.perf_counter() - began,
                MEMORY_EACH: (process.memory_info().rss - resident_bytes) / 1000 / TLS_CONNECTIONS,
            }

    yield measure


def _study(name: str, cases: tuple[str, ...], units: tuple[str, ...], prepare: Prepare) -> Study:
    targets = tuple(Target(HOLD_UP, None, HOLD_UP_MAX_MS, case) for case in cases)
    return Study(name, cases, (HOLD_UP, SECONDS, *units), targets, prepare)


STUDIES = (
    _study("long-requests", tuple(REQUESTS), (), prepare_requests),
    _study("tls-handshakes", (f"{TLS_CONNECTIONS:,} at once",), (MEMORY_EACH,), prepare_handshakes),
)
