"""What members read follows their names and patterns, the topics, and their rights."""

from floodmark.coordinator.group.consumer import modern_group, planner, subscriptions
from tests.unit.coordinator.group.consumer.members import Consumer, World, partitions, refused


def matcher(world, member_id, pattern, **options):
    return Consumer(world, member_id, [], subscribed_topic_regex=pattern, **options)


def topics_of(member):
    return {name for name, _ in member.owned}


def test_a_group_follows_topics_that_appear_grow_and_are_deleted():
    world = World()
    a = Consumer(world, "a", ["u"]).step()
    for count in (1, 3):
        world.put_topic("u", count)
        assert a.step().owned == partitions(*range(count), topic="u")
    world.delete_topic("u")
    world.put_topic("u", 3)
    world.fail_over()
    assert not a.step().owned
    assert {topic_id for topic_id, _ in a.step().held} == {world.view.image.topics["u"].topic_id}


def test_neither_another_topic_nor_a_new_coordinator_begins_an_epoch():
    world = World()
    members = matcher(world, "a", "t+"), Consumer(world, "b")
    world.settle(*members)
    length = len(world.log)
    world.put_topic("other", 1)
    world.settle(*members)
    world.fail_over()
    world.settle(*members)
    assert len(world.log) == length


def test_a_pattern_must_match_a_whole_name_and_takes_in_new_topics():
    world = World()
    a = matcher(world, "a", "t|u[0-9]").step()
    for name in ("u1", "u12", "tt"):
        world.put_topic(name, 1)
    assert topics_of(a.step()) == {"t", "u1"}
    world.delete_topic("u1")
    assert topics_of(a.step()) == {"t"}


def test_a_pattern_that_has_missed_many_changes_is_matched_afresh(monkeypatch):
    monkeypatch.setattr(subscriptions, "_CHANGES_MAX", 2)
    world = World()
    a = matcher(world, "a", "u.").step()
    for name in ("u1", "u2", "u3"):
        world.put_topic(name, 1)
    assert topics_of(a.step()) == {"u1", "u2", "u3"}


def test_a_member_that_changes_its_pattern_keeps_only_what_still_matches():
    world = World()
    world.set_interval(1000)
    a = matcher(world, "a", "t|refunds").step()
    assert topics_of(a.step(subscribed_topic_regex="t|x")) == {"t"}
    assert world.group.state == "Assigning"


def test_a_bad_pattern_is_refused_and_makes_no_group():
    world = World()
    with refused("INVALID_REGULAR_EXPRESSION"):
        matcher(world, "a", "(").step()
    assert not world.shard.keys()


def with_acls():
    world = World(authorizer_class_name="org.apache.kafka.metadata.authorizer.StandardAuthorizer")
    world.put_topic("secret", 2)
    world.set_hidden(("User:a", "secret"))
    return world


def test_a_topic_that_a_member_may_not_describe_goes_only_to_others():
    world = with_acls()
    a, b = matcher(world, "a", "t|secret"), matcher(world, "b", "t|secret", principal="User:b")
    assert topics_of(a.step()) == {"t"}
    world.settle(a, b)
    assert topics_of(a) == {"t"} and b.owned >= partitions(0, 1, topic="secret")
    world.set_hidden(("User:b", "secret"))
    world.settle(a, b)
    assert topics_of(b) == {"t"} and a.owned >= partitions(0, 1, topic="secret")


def test_a_client_that_takes_a_members_place_does_not_see_its_topics():
    world = with_acls()
    world.set_interval(1000)
    b = matcher(world, "b", "t|secret", principal="User:b", instance_id="i").step()
    assert topics_of(b) == {"t", "secret"}
    b.leave(-2)
    assert topics_of(matcher(world, "a", "t|secret", instance_id="i").step()) == {"t"}


def test_a_pattern_meets_many_topics_on_a_thread_and_then_only_new_ones():
    world = World()
    for number in range(3000):
        world.put_topic(f"topic-{number}", 1)
    a = matcher(world, "a", "topic-.*777").step()
    assert not a.step().owned and len(world.scans) == 1
    world.work_off_backlog()
    assert len(a.step().owned) == 3
    world.put_topic("topic-new-777", 1)
    assert len(a.step().owned) == 4 and not world.scans


def test_matches_that_were_forgotten_for_lack_of_room_are_found_again(monkeypatch):
    monkeypatch.setattr(subscriptions, "MATCHES_MAX", 1)
    monkeypatch.setattr(subscriptions, "_NAMES_AT_ONCE", 0)
    world = World()
    a, b = matcher(world, "a", "t"), matcher(world, "b", "ref.*")
    world.settle(a, b)
    assert (topics_of(a), topics_of(b)) == ({"t"}, {"refunds"})


def test_a_scan_ends_when_its_group_has_no_members_left(monkeypatch):
    monkeypatch.setattr(subscriptions, "_NAMES_AT_ONCE", 0)
    world = World()
    matcher(world, "a", "t").step().leave()
    assert world.scans[0][1].cancelled()
    world.work_off_backlog()
    assert world.group.state == "Empty"


def test_a_share_that_no_record_could_hold_waits_for_more_members(monkeypatch, caplog):
    monkeypatch.setattr(planner, "SHARE_BYTES_MAX", 50)
    world = World()
    a = Consumer(world, "a").step()
    assert not a.owned and "more members" in caplog.text
    world.advance(5000)
    world.settle(Consumer(world, "b"), a)
    assert len(a.owned) == 2


def test_a_large_group_is_assigned_in_slices_while_its_members_change():
    world = World()
    world.put_topic("t", 10_000)
    world.set_interval(1000)
    members = [Consumer(world, f"m{n}", instance_id=f"i{n}").step() for n in range(200)]
    world.work_off_backlog()
    world.advance(1000)
    members[0].step()
    assert world.group.state == "Assigning"
    members[1].leave(-2)
    members[1] = Consumer(world, "restarted", instance_id="i1").step()
    assert world.work_off_backlog() > 5
    world.settle(*members)
    assert {len(member.held) for member in members} == {50}


def test_a_group_past_the_limit_on_subscriptions_keeps_its_assignment(monkeypatch, caplog):
    monkeypatch.setattr(planner, "SUBSCRIBED_TOPICS_MAX", 2)
    world = World()
    a, b = Consumer(world, "a").step(), Consumer(world, "b", ["t", "refunds"]).step()
    assert len(a.step().owned) == 4 and "add up to over 2 topics" in caplog.text
    a.leave()
    world.advance(5000)
    assert len(b.step().owned) == 5


def test_a_group_holds_only_so_many_names_and_equal_lists_count_once(monkeypatch):
    monkeypatch.setattr(modern_group, "NAMES_BYTES_MAX", 200)
    world = World()
    a, b = (Consumer(world, name, ["t", "u"]).step() for name in "ab")
    c = Consumer(world, "c", ["v"]).step()
    world.fail_over()
    with refused("GROUP_MAX_SIZE_REACHED"):
        Consumer(world, "d", ["w"]).step()
    with refused("GROUP_MAX_SIZE_REACHED"):
        a.step(subscribed_topic_names=["t"])
    c.step(subscribed_topic_names=["w"]).leave()
    b.step(subscribed_topic_names=["t"])
    assert set(world.group.subscribed_topics()) == {"t", "u"}


def test_names_that_no_record_could_hold_are_refused_and_make_no_group():
    world = World()
    with refused("INVALID_REQUEST"):
        Consumer(world, "a", [f"{number:0249}" for number in range(5000)]).step()
    assert not world.shard.keys()


def test_a_name_that_a_pattern_may_take_long_over_is_matched_only_on_the_thread():
    world, name = World(), "ab" * 124
    world.put_topic(name, 1)
    a = Consumer(world, "a", [name]).step()
    a.fields |= {"subscribed_topic_names": [], "subscribed_topic_regex": "(.*|a*)" * 4000}
    assert not a.step().owned and len(world.scans) == 1
    world.settle(a)
    assert name in topics_of(a)
