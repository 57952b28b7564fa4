"""A share group's members come and go, while replies, writes and coordinators are lost."""

import contextlib
from random import Random

from floodmark.coordinator.group.consumer import backlog, planner
from floodmark.protocol.errors import ErrorCode, KafkaError
from tests.unit.coordinator.group.consumer.members import SESSION_MS, partitions, refused
from tests.unit.coordinator.group.share.workers import ShareWorld, Worker

SUBSCRIPTIONS = ["t"], ["t"], ["t", "u"], ["u"]


def test_a_newcomer_gets_partitions_that_another_has_yet_to_hear_about():
    world = ShareWorld()
    a, b = (Worker(world, name).step() for name in "ab")
    assert a.owned == partitions(0, 1, 2, 3) and len(b.owned) == 2
    assert a.step().owned == partitions(0, 1, 2, 3) - b.owned
    assert a.send().assignment is None


def test_a_member_that_missed_a_reply_gets_its_assignment_again():
    world = ShareWorld()
    a, b = (Worker(world, name).step() for name in "ab")
    a.send()
    assert a.step().owned == partitions(0, 1, 2, 3) - b.owned
    with refused("FENCED_MEMBER_EPOCH"):
        a.send(epoch=a.epoch + 1)


def test_a_late_heartbeat_does_not_bring_back_an_older_subscription():
    world = ShareWorld()
    world.put_topic("u", 1)
    a = Worker(world, "a").step().step(["u"], connection=2)
    with refused("COORDINATOR_LOAD_IN_PROGRESS"):
        a.send(["t"], connection=1)
    assert a.step(connection=2).owned == partitions(0, topic="u")


def test_a_silent_member_is_removed_by_the_next_coordinator_too():
    world = ShareWorld()
    a, b = (Worker(world, name).step() for name in "ab")
    world.fail_over()
    world.advance(SESSION_MS - 1)
    a.step()
    world.advance(1)
    assert a.step().owned == partitions(0, 1, 2, 3)
    with refused("UNKNOWN_MEMBER_ID"):
        b.step()


def test_a_full_group_takes_back_its_own_members_only():
    world = ShareWorld(group_share_max_size=1)
    a = Worker(world, "a").step()
    with refused("GROUP_MAX_SIZE_REACHED"):
        Worker(world, "b").step()
    assert a.step(epoch=0).owned


def test_members_count_in_the_brokers_memory_until_they_leave():
    world = ShareWorld(max_broker_group_member_bytes=4000)
    a = Worker(world, "a").step()
    with refused("GROUP_MAX_SIZE_REACHED"):
        Worker(world, "b").step()
    a.leave()
    assert world.shard.groups.memory.used == 0


def test_a_member_has_only_topics_that_it_may_describe():
    world = ShareWorld(
        authorizer_class_name="org.apache.kafka.metadata.authorizer.StandardAuthorizer"
    )
    a, b = Worker(world, "a").step(), Worker(world, "b", principal="User:b").step()
    world.set_hidden(("User:b", "t"))
    assert (b.step().owned, a.step().owned) == (set(), partitions(0, 1, 2, 3))


def test_a_dropped_topic_is_taken_away_before_the_next_assignment_is_due():
    world = ShareWorld()
    world.put_topic("u", 1)
    world.set_interval(1000)
    a = Worker(world, "a", ["t", "u"]).step()
    assert a.step(["u"]).owned == partitions(0, topic="u")


def play(seed):
    """The world and its workers, after random steps."""
    random, world = Random(seed), ShareWorld()
    world.set_interval(random.choice([0, 100]))
    world.put_topic("u", 1)
    workers = [Worker(world, f"m{n}", random.choice(SUBSCRIPTIONS)) for n in range(6)]
    for _ in range(120):
        worker = random.choice(workers)
        world.refusal = ErrorCode.COORDINATOR_NOT_AVAILABLE if random.random() < 0.1 else None
        grown = len(world.view.image.topics["u"].assignment) + 1
        actions = [
            *[lambda worker=worker: beat(worker)] * 6,
            lambda worker=worker: beat(worker, random.choice(SUBSCRIPTIONS)),
            *(worker.send, worker.leave, world.fail_over, world.planning.backlog.take_turn),
            lambda: world.advance(random.choice([100, 20_000])),
            lambda grown=grown: world.put_topic("u", grown),
            lambda: world.shard.delete_group("g"),
        ]
        with contextlib.suppress(KafkaError):
            random.choice(actions)()
    world.refusal = None
    return world, workers


def beat(worker, names=None):
    try:
        worker.step(names)
    except KafkaError:
        worker.epoch = 0


def test_every_run_ends_with_each_partition_read_and_each_member_busy(monkeypatch):
    for seed in range(40):
        if seed == 20:  # From here on, plans are cut into the smallest slices.
            monkeypatch.setattr(backlog, "_FIRST_SLICE_US", 1)
            monkeypatch.setattr(backlog, "_SLICE_US", 40)
            monkeypatch.setattr(planner, "_WRITE_US", 1)
        world, workers = play(seed)
        for _ in range(5):
            world.advance(5000)
            for worker in workers:
                beat(worker)
            world.work_off_backlog()
        topics = world.view.image.topics
        wanted = [
            {(t, i) for t in w.names for i in range(len(topics[t].assignment))} for w in workers
        ]
        assert all(set() < w.owned <= own for w, own in zip(workers, wanted, strict=True)), seed
        assert set().union(*(w.owned for w in workers)) == set().union(*wanted), seed


def test_a_log_loads_to_the_same_state_however_much_of_it_is_compacted():
    for seed in range(15):
        world, random = play(seed)[0], Random(seed)
        log = world.log
        live = {name: vars(each) for name, each in world.shard.share.stored.items()}
        for _ in range(6):
            # Records before `cleaned` give way to later ones before `end`. Old tombstones go too.
            end = random.randint(0, len(log))
            cleaned = random.randint(0, end)
            last = {record.key: position for position, record in enumerate(log[:end])}
            tombstones_from = random.randint(0, cleaned)
            shard = world.new_shard()
            for position, record in enumerate(log):
                is_kept = position >= cleaned or (
                    last[record.key] == position and (record.value or position >= tombstones_from)
                )
                if is_kept:
                    shard.replay(record)
            assert {name: vars(each) for name, each in shard.share.stored.items()} == live, seed
            assert shard.groups.memory.used == world.shard.groups.memory.used, seed
