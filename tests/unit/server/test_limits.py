"""Past each limit comes a refusal that names it, and other clients carry on.

Whatever depends on time runs on the virtual loop.
"""

import asyncio
import logging
from unittest import mock

import pytest

from floodmark.config.syntax import parse_address_limits
from floodmark.protocol.messages.fetch import FetchRequest, FetchResponse
from floodmark.protocol.messages.heartbeat import HeartbeatRequest, HeartbeatResponse
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataRequestTopic,
    MetadataResponse,
    MetadataResponseTopic,
)
from floodmark.protocol.messages.produce import (
    ProduceRequest,
    ProduceResponse,
)
from floodmark.server.network.budgets import TIGHT_GRACE_S, ReplyBudget
from floodmark.server.network.limits import KEPT_FOR_BROKERS_PER_ADDRESS
from floodmark.server.network.slow_queue import SlowQueue
from tests.simulation.environment import FakeClock
from tests.unit.server.bare import BareBroker, frames, produce
from tests.unit.storage.rig import simulated

MIB = 1 << 20
PING = frames(HeartbeatRequest())
PING_OF_A_BROKER = frames(HeartbeatRequest(), client_id="floodmark-2")


async def describe(call, request):
    """A reply of about a MiB for each topic that is asked for."""
    topics = [MetadataResponseTopic(name="n" * 32_000)] * 32 * len(request.topics)
    return MetadataResponse(topics=topics)


async def poll_for_ever(call, request):
    await asyncio.Event().wait()
    return FetchResponse()


@pytest.fixture
def start():
    def start(on_produce=lambda *_: ProduceResponse(), **settings):
        handlers = {
            HeartbeatRequest: lambda *_: HeartbeatResponse(),
            ProduceRequest: on_produce,
            MetadataRequest: describe,
            FetchRequest: poll_for_ever,
        }
        return BareBroker(handlers, **settings)

    return start


async def answers(socket, request=PING):
    socket.replies.clear()
    socket.send(request)
    await asyncio.sleep(0.01)
    return bool(socket.replies)


async def peak_use(budget, seconds):
    with mock.patch.object(budget, "_on_pressure", wraps=budget._on_pressure) as spy:
        seen = [0]
        spy.side_effect = lambda _: seen.append(budget.used) or mock.DEFAULT
        await asyncio.sleep(seconds)
    return max(seen)


@pytest.mark.parametrize(
    ("setting", "limit"),
    [("max_connections", "connections"), ("max_connections_per_ip", "connections_per_address")],
)
@simulated
async def test_connection_beyond_a_limit_is_closed_unless_it_is_a_brokers(
    start, caplog, setting, limit
):
    broker = start(**{setting: 2})
    first, second, *extra = (broker.connect() for _ in range(5))
    assert [await answers(s) for s in (first, second, *extra)] == [True] * 2 + [False] * 3
    assert all(socket.is_closed for socket in extra)
    assert broker.connect("10.0.0.1", "OUTER") is None
    assert broker.refusals[limit] == 4
    assert caplog.text.count(setting.replace("_", ".")) == 1

    first.close()
    await asyncio.sleep(0)
    assert await answers(broker.connect())
    peer = broker.connect()
    assert await answers(peer, PING_OF_A_BROKER)
    await asyncio.sleep(60)
    assert await answers(peer)


@simulated
async def test_silent_crowd_cannot_keep_the_places_of_brokers(start):
    broker = start(max_connections=1)
    crowd = []
    for _ in range(10 * KEPT_FOR_BROKERS_PER_ADDRESS):
        crowd.append(broker.connect())
        await asyncio.sleep(0)
    assert await answers(broker.connect(), PING_OF_A_BROKER)
    await asyncio.sleep(4)
    assert [socket.is_closed for socket in crowd].count(False) == 1


@simulated
async def test_client_without_cluster_rights_cannot_pass_for_a_broker(start):
    broker = start(max_connections=0)
    broker.authorizer.allows = lambda *_: False
    assert not await answers(broker.connect(), PING_OF_A_BROKER)


@simulated
async def test_override_sets_the_limit_of_one_address(start):
    broker = start(max_connections_per_ip=1, max_connections_per_ip_overrides="10.0.0.7:3, [::1]:0")
    for host, allowed in {"10.0.0.1": 1, "10.0.0.7": 3, "::1": 0}.items():
        assert sum(bool(broker.connect(host, "OUTER")) for _ in range(5)) == allowed


@pytest.mark.parametrize("text", ["example.org:5", "10.0.0.1", "10.0.0.1:-1", "10.0.0.1:٣"])
def test_override_that_could_not_work_is_refused(text):
    with pytest.raises(ValueError, match="IP addresses with counts"):
        parse_address_limits(text)


@simulated
async def test_idle_trickling_and_deaf_clients_are_closed_and_busy_or_waiting_ones_are_not(
    start, caplog
):
    caplog.set_level(logging.INFO)
    broker = start(connections_max_idle_ms=10_000)
    idle, trickling, deaf, busy, waiting = sockets = [broker.connect() for _ in range(5)]
    waiting.send(frames(FetchRequest()))
    deaf.client_reads = False
    for second, byte in enumerate(produce(100)[:14]):
        assert second > 9 or not any(socket.is_closed for socket in sockets)
        trickling.send(bytes([byte]))
        deaf.send(PING)
        assert await answers(busy)
        await asyncio.sleep(1)
    assert [socket for socket in sockets if socket.is_closed] == [idle, trickling, deaf]
    assert broker.refusals["idle_time"] == 3
    assert "connections.max.idle.ms=10000" in caplog.text


@simulated
async def test_request_that_is_too_large_or_too_long_is_counted_and_named(start, caplog):
    broker = start(socket_request_max_bytes=1000)
    assert not await answers(broker.connect(), produce(1000))
    many = frames(MetadataRequest([]))[:-4] + b"\xff\xff\x7f\0"
    assert not await answers(broker.connect(), many)
    assert broker.refusals["request_bytes"] == broker.refusals["array_length"] == 1
    assert "socket.request.max.bytes" in caplog.text and "too many elements" in caplog.text


@pytest.mark.interpreted
@simulated
async def test_requests_that_never_end_lose_their_memory_to_those_that_do(start, caplog):
    broker = start(queued_max_request_bytes=8 * MIB, socket_request_max_bytes=4 * MIB)
    budget = broker.limits.for_clients.requests
    stalled = [broker.connect() for _ in range(400)]
    beginning = produce(3 * MIB)[: 100 << 10]
    for socket in stalled:
        socket.send(beginning)
    assert 8 * MIB < await peak_use(budget, 0.1) <= 12 * MIB + (64 << 10)
    assert await answers(broker.connect())
    assert await answers(peer := broker.connect(), PING_OF_A_BROKER)
    assert await answers(peer, produce(3 * MIB))

    (patient := broker.connect()).send(produce(3 * MIB))
    await asyncio.sleep(TIGHT_GRACE_S + 1)
    assert patient.replies and not patient.is_closed
    assert broker.refusals["buffered_bytes"] == sum(socket.is_closed for socket in stalled) > 300
    assert caplog.text.count("queued.max.request.bytes") == 1


@pytest.mark.interpreted
@simulated
async def test_more_producers_than_fit_are_slowed_and_none_is_closed(start):
    disk = asyncio.Lock()

    async def commit():
        async with disk:
            await asyncio.sleep(0.5)
        return ProduceResponse()

    def on_produce(*_):
        return asyncio.ensure_future(commit())

    broker = start(on_produce, queued_max_request_bytes=8 * MIB, socket_request_max_bytes=4 * MIB)
    producers = [broker.connect() for _ in range(30)]
    for socket in producers:
        socket.send(produce(3 * MIB))
    budget = broker.limits.for_clients.requests
    assert await peak_use(budget, 20) <= 12 * MIB
    assert all(socket.replies and not socket.is_closed for socket in producers)
    assert budget.used == 0


@pytest.mark.interpreted
@simulated
async def test_long_replies_that_nobody_reads_stay_within_the_budget(start):
    broker = start(queued_max_response_bytes=8 * MIB, socket_request_max_bytes=MIB)
    budget = broker.limits.for_clients.replies
    ask = frames(MetadataRequest([MetadataRequestTopic(name="t")]))
    deaf = [broker.connect() for _ in range(100)]
    for socket in deaf:
        socket.client_reads = False
        socket.send(ask * 10)
    assert 8 * MIB < await peak_use(budget, 0.5) <= 9 * MIB

    (reader := broker.connect()).send(ask)
    assert await peak_use(budget, 1) <= 9 * MIB
    assert reader.replies and not all(socket.is_closed for socket in deaf)
    await asyncio.sleep(60)
    assert budget.used <= 4 * MIB

    assert not await answers(reader, frames(MetadataRequest([MetadataRequestTopic(name="t")] * 9)))
    assert reader.is_closed


@simulated
async def test_clients_with_slow_requests_take_one_turn_between_two_of_the_others(start):
    served = []

    def on_produce(*_):
        clock.skipped_s += 1
        served.append("slow")

    class Clock:
        skipped_s = 0

        def monotonic(self):
            return self.skipped_s

    clock = Clock()
    with mock.patch("tests.simulation.environment.FakeClock", lambda: clock):
        broker = start(on_produce)
    for _ in range(5):
        broker.connect().send(produce(1, count=10))
    while len(served) < 5:
        await asyncio.sleep(0)
    for _ in range(20):
        before = len(served)
        await asyncio.sleep(0)
        assert len(served) - before <= 1
    await asyncio.sleep(60)
    assert len(served) == 50


@simulated
async def test_work_that_was_a_little_slow_passes_work_that_was_very_slow(start):
    queue, served = SlowQueue(start().environment.clock), []
    for name, took_s in [("very", 1.0), ("very", 1.0), ("a little", 0.03)]:
        queue.add(lambda name=name: served.append(name), took_s)
    await asyncio.sleep(1)
    assert served == ["a little", "very", "very"]


@simulated
async def test_oldest_connection_and_newest_waiter_pass_a_crowd_that_waits_for_room():
    budget, holder = ReplyBudget(FakeClock(), 1 << 20, lambda _: None), object()
    budget.hold(holder, 2 << 20)
    passed = []

    async def fetch(connection):
        await budget.wait_for_room(connection)
        passed.append(connection)

    arrivals = [*range(100, 200), 1, *range(200, 300), 150_000]
    waiting = asyncio.gather(*map(fetch, arrivals))
    await asyncio.sleep(0.01)
    assert not passed
    budget.hold(holder, 0)
    await waiting
    assert set(passed[:2]) == {1, 150_000} and sorted(passed) == sorted(arrivals)


@simulated
async def test_releasing_a_connection_twice_fails_an_invariant(start):
    limits = start().limits
    assert limits.reserve("10.0.0.1", "OUTER")
    limits.release("10.0.0.1")
    with pytest.raises(AssertionError, match="not counted"):
        limits.release("10.0.0.1")
