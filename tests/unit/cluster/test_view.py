"""A view applies a long update in parts, and a wait for many things looks at each only rarely."""

import asyncio
from types import SimpleNamespace

from floodmark.cluster.records import Overrides, PartitionState, Topic, User
from floodmark.cluster.stores.interface import KeyValue, Update
from floodmark.cluster.view import ClusterView
from floodmark.config import StaticSettings
from tests.unit.storage.rig import simulated

PER_COMMIT = 100


def entry(record, revision):
    return KeyValue(record.key, record.put().value, revision)


def states(commits):
    indexes = range(commits * PER_COMMIT)
    return [entry(PartitionState(bytes(16), n, (1,), 1), 2 + n // PER_COMMIT) for n in indexes]


async def follow(entries, view=None):
    """The view, and what its listeners were given each time."""

    async def watch(_after_revision):
        yield Update(entries[-1].revision, entries)
        await asyncio.Event().wait()

    view, heard = view or ClusterView(None, StaticSettings()), []
    view.store = SimpleNamespace(watch=watch)
    view.listeners.append(heard.append)
    following = asyncio.create_task(view.follow())
    await view.until(lambda: view.image.revision == entries[-1].revision)
    following.cancel()
    return view, heard


@simulated
async def test_long_update_is_applied_a_few_whole_commits_at_a_time():
    view, heard = await follow(states(20))
    assert len(view.image.partitions) == 20 * PER_COMMIT
    assert {len(changed) for changed in heard} <= {PER_COMMIT, 2 * PER_COMMIT}


@simulated
async def test_erased_password_is_never_parted_from_the_one_that_replaced_it():
    user = User("alice", ())
    _, heard = await follow([KeyValue(user.key, None, 1), *states(5), entry(user, 9)])
    assert len(heard) == 1


@simulated
async def test_topics_share_their_settings_until_a_default_of_theirs_changes():
    one, other = (Topic(name, name.encode() * 16, ((1,),)) for name in "ab")
    view, _ = await follow([entry(one, 1), entry(other, 2)])
    settings = view.topic_settings(one)
    await follow([entry(Overrides(None, {"leader.replication.throttled.rate": "9"}), 3)], view)
    assert view.topic_settings(other) is view.topic_settings(one) is settings
    await follow([entry(Overrides(None, {"log.retention.ms": "9"}), 4)], view)
    assert view.topic_settings(one).retention_ms == 9


@simulated
async def test_wait_for_many_looks_at_each_a_few_times_and_ends_only_when_all_hold():
    view, looks = ClusterView(None, StaticSettings()), []
    items = dict.fromkeys(range(200), False)
    waiting = asyncio.create_task(view.until_all(items, lambda done: looks.append(0) or done))
    for key in reversed(items):
        await asyncio.sleep(0.01)
        items[key], items[199] = True, key == 199 or key > 100
        view.recheck()
    assert not await asyncio.shield(view.until(waiting.done, 1))
    items[199] = True
    view.recheck()
    assert await waiting and len(looks) < 10 * len(items)
