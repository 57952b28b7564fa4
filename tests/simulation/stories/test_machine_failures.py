"""One plain story for each way in which a machine fails: what was acknowledged is kept."""

from floodmark.runtime.disk import SyncError
from tests.simulation.clients import Client
from tests.simulation.stories.driver import TOPIC, A, B, C, batch, story
from tests.simulation.tables import Place, produce_request


@story("skipped sync")
async def test_power_cut_of_every_machine_loses_nothing(play):
    for machine in play.machines.values():
        machine.latency.typical_s = 0.05
    await play.write("m1", "m2", timeout_ms=10_000)
    for machine in play.machines.values():
        machine.cut_power()
    await play.ends_with("m1", "m2")


@story()
async def test_leader_that_loses_power_is_replaced_when_its_lease_ends(play):
    await play.write("m1")
    play.machines[A].cut_power()
    await play.until_leads(B)
    assert not play.times_logged("refuses connections")
    await play.write("m2")
    await play.ends_with("m1", "m2")


@story()
async def test_leader_whose_sync_fails_acknowledges_nothing_and_stops(play):
    await play.write("m1")
    machine, failures = play.machines[A], []
    machine.on_exit = lambda _, error: failures.append(error)
    machine.disk.fails_sync = lambda path: True
    request = produce_request(Place(TOPIC), batch("in doubt"), None)
    response = await Client(play.cluster, "producer").call(A, request, 11)
    assert response is None or response.responses[0].partition_responses[0].error_code
    await play.until(lambda: failures)
    assert isinstance(failures[0], SyncError)

    await play.until_leads(B)
    await play.write("m2")
    machine.disk.fails_sync = lambda path: False
    await play.ends_with("m1", *play.stored(B)[1:-1], "m2")


@story()
async def test_leader_whose_disk_stays_full_gives_way_and_catches_up_when_there_is_room(play):
    await play.write("m1")
    disk = play.machines[A].disk
    disk.capacity = disk.used_bytes() // 2
    await play.elapse(2)
    assert await play.send(A, "refused") == "KAFKA_STORAGE_ERROR"
    assert await play.read(A) == ["m1"]

    await play.until_leads(B)
    # A lacks nothing yet, so it may be back in the ISR, and hold up one write until it lags.
    assert await play.send(B, "m2") in (1, "REQUEST_TIMED_OUT")
    await play.until_isr(B, C)
    await play.write("m3")
    disk.capacity = None
    await play.ends_with("m1", "m2", "m3")


@story()
async def test_follower_that_hears_nothing_holds_writes_up_until_it_leaves_the_isr(play):
    play.block(A, C)
    await play.write_uncommitted(A, "m1")
    assert await play.read() == []
    await play.until_isr(A, B)
    await play.write("m2")
    await play.ends_with("m1", "m2")


@story()
async def test_follower_that_dies_while_the_store_is_down_stops_writes_until_it_is_back(play):
    await play.write("m1")
    play.cluster.store.set_down(True)
    play.kill(C)
    await play.elapse(10)
    await play.write_uncommitted(A, "m2")
    assert await play.read() == ["m1"]

    play.cluster.store.set_down(False)
    await play.until(lambda: C not in play.state.isr)
    await play.ends_with("m1", "m2")
