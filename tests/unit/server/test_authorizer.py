"""The decisions themselves, with no broker."""

import logging
from types import SimpleNamespace

import pytest

from floodmark.cluster.letter_topics import with_note
from floodmark.cluster.records import Acl, Topic
from floodmark.cluster.stores.interface import KeyValue, Update
from floodmark.cluster.view import ClusterView
from floodmark.config import StaticSettings
from floodmark.config.group import default_dead_letter_topic
from floodmark.config.topic import TAKES_DEAD_LETTERS
from floodmark.runtime.meters import Meters
from floodmark.runtime.system import system_environment
from floodmark.server.auth import authorizer as module
from floodmark.server.auth.acls import AclFilter, Operation, PatternType, ResourceType
from floodmark.server.auth.authorizer import Authorizer
from tests.integration.security.acls.scene import acl

TOPIC, PREFIXED = ResourceType.TOPIC, PatternType.PREFIXED
READ, WRITE, DESCRIBE, ALL = Operation.READ, Operation.WRITE, Operation.DESCRIBE, Operation.ALL


def allow(operation, name, **options):
    return Acl(*acl(operation, TOPIC, name, **options))


def deny(operation, name, **options):
    return allow(operation, name, allow=False, **options)


def authorizer_with(*acls, **settings):
    settings = {"authorizer.class.name": "standard", "super.users": "User:a; User:root"} | settings
    view = ClusterView(None, StaticSettings.load(flags=settings))
    view.image.apply(Update(1, [KeyValue(each.key, each.put().value, 1) for each in acls]))
    return Authorizer(system_environment(), view)


def may(authorizer, operation, user="alice", host="10.0.0.1", name="orders"):
    return authorizer.allows(f"User:{user}", host, operation, TOPIC, name)


@pytest.mark.parametrize(
    ("acls", "expected"),
    [
        ([], False),
        ([allow(READ, "orders")], True),
        ([allow(ALL, "orders")], True),
        ([allow(READ, "*")], True),
        ([allow(READ, "orders", user="*")], True),
        ([allow(READ, "orders", host="10.0.0.1")], True),
        ([allow(READ, "ord", pattern=PREFIXED)], True),
        ([allow(READ, "orders", pattern=PREFIXED)], True),
        ([allow(READ, "orders2", pattern=PREFIXED)], False),
        ([allow(READ, "*", pattern=PREFIXED)], False),
        ([allow(READ, "ord")], False),
        ([allow(READ, "Orders")], False),
        ([allow(WRITE, "orders")], False),
        ([allow(DESCRIBE, "orders")], False),
        ([allow(READ, "orders", user="Alice")], False),
        ([allow(READ, "orders", host="10.0.0.2")], False),
        ([Acl(*acl(READ, ResourceType.GROUP, "orders"))], False),
        ([allow(READ, "orders"), deny(READ, "o", pattern=PREFIXED)], False),
        ([allow(READ, "orders"), deny(ALL, "*", user="*")], False),
        ([allow(READ, "*"), deny(READ, "orders", user="bob")], True),
        ([allow(READ, "orders"), deny(DESCRIBE, "orders")], True),
    ],
)
def test_whether_alice_may_read_orders(acls, expected):
    authorizer = authorizer_with(*acls)
    assert [may(authorizer, READ), may(authorizer, READ)] == [expected, expected]
    assert may(authorizer, READ, "root")


def test_only_an_allow_implies_describe():
    def implying(operation):
        held = [each for each in Operation if may(authorizer_with(allow(each, "*")), operation)]
        return {each.name for each in held} - {"ALL", operation.name}

    assert implying(DESCRIBE) == {"READ", "WRITE", "DELETE", "ALTER"}
    assert implying(Operation.DESCRIBE_CONFIGS) == {"ALTER_CONFIGS"}
    assert may(authorizer_with(allow(DESCRIBE, "*"), deny(READ, "*")), DESCRIBE)


def test_any_acl_on_a_resource_closes_it_to_everyone_else():
    setting = {"allow.everyone.if.no.acl.found": "true"}
    authorizer = authorizer_with(deny(WRITE, "ord", user="bob", pattern=PREFIXED), **setting)
    assert (may(authorizer, READ), may(authorizer, READ, name="other")) == (False, True)


@pytest.mark.parametrize(
    ("written", "seen"),
    [("0:0:0:0:0:0:0:1", "::1"), ("FE80::1", "fe80::1%eth0"), ("10.0.0.1", "::ffff:10.0.0.1")],
)
def test_a_deny_holds_however_the_address_is_spelled(written, seen):
    assert not may(
        authorizer_with(allow(READ, "*"), deny(READ, "*", host=written)), READ, host=seen
    )


@pytest.mark.parametrize(
    ("acls", "expected"),
    [
        ([allow(READ, "a")], False),
        ([allow(WRITE, "a")], True),
        ([allow(ALL, "*"), deny(WRITE, "a")], True),
        ([allow(WRITE, "a"), deny(WRITE, "a")], False),
        ([allow(WRITE, "a"), deny(ALL, "*")], False),
        ([allow(WRITE, "ab", pattern=PREFIXED), deny(WRITE, "ab")], True),
        ([allow(WRITE, "ab", pattern=PREFIXED), deny(WRITE, "a", pattern=PREFIXED)], False),
        ([allow(WRITE, "a", pattern=PREFIXED), deny(WRITE, "ab", pattern=PREFIXED)], True),
    ],
)
def test_whether_alice_may_write_to_some_topic(acls, expected):
    assert authorizer_with(*acls).allows_some("User:alice", "", WRITE, TOPIC) == expected


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(module, "DECISIONS_MAX", 10)
    authorizer = authorizer_with(allow(READ, "*"))
    assert all(may(authorizer, READ, name="x" * length) for length in range(1, 400))
    assert len(authorizer._decisions) <= 10
    assert max(len(key[-1]) for key in authorizer._decisions) == module.CACHED_NAME_CHARS_MAX


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        (PatternType.MATCH, "orders", [0, 1, 2]),
        (PatternType.MATCH, None, [0, 1, 2, 3]),
        (PatternType.ANY, "ord", [2, 3]),
        (PatternType.LITERAL, "orders", [0]),
        (PatternType.LITERAL, "*", [1]),
        (PREFIXED, None, [2]),
    ],
)
def test_what_a_filter_selects(pattern, name, expected):
    acls = (
        allow(READ, "orders"),
        allow(READ, "*"),
        allow(READ, "ord", pattern=PREFIXED),
        allow(READ, "ord"),
    )
    assert [
        n for n, each in enumerate(acls) if AclFilter(TOPIC, name, pattern).selects(each)
    ] == expected


def test_denials_are_logged_escaped_and_at_a_bounded_rate(caplog):
    clock = SimpleNamespace(monotonic=lambda: 0)
    view = ClusterView(None, StaticSettings())
    report = Authorizer(SimpleNamespace(clock=clock, meters=Meters()), view).report_denial
    with caplog.at_level(logging.WARNING):
        for number in range(100):
            report("User:a\nb", "10.0.0.1", READ, TOPIC, f"\x1b[2J{number // 2}" + "x" * 9999)
        assert len(caplog.messages) == module.DENIAL_LINES_MAX
        clock.monotonic = lambda: module.DENIAL_WINDOW_S
        report("User:a", "10.0.0.1", READ, TOPIC, "orders")
    assert all(line.isprintable() and len(line) < 400 for line in caplog.messages)
    assert caplog.messages[-2:] == [
        "80 earlier denials were not logged",
        "Denied READ on TOPIC 'orders' to 'User:a' from 10.0.0.1",
    ]


def with_letters_of(authorizer, *names):
    """Give it these topics, each with its default dead-letter topic."""
    image = authorizer._view.image
    for source in names:
        for name in source, default_dead_letter_topic(source):
            if name not in image.topics:
                settings = with_note(image, name, {TAKES_DEAD_LETTERS: str(name != source)}, {})
                topic = Topic(name, b"%16d" % image.revision, (), settings)
                entry = KeyValue(topic.key, topic.put().value, image.revision + 1)
                image.apply(Update(entry.revision, [entry]))
    return authorizer


@pytest.mark.parametrize("source", ["orders", "o" * 249])
def test_where_all_else_is_open_the_letters_of_a_closed_topic_are_closed(source):
    letters = default_dead_letter_topic(source)
    is_open = {"allow.everyone.if.no.acl.found": "true"}
    authorizer = with_letters_of(authorizer_with(allow(READ, source), **is_open), source, letters)
    for name in letters, default_dead_letter_topic(letters):
        assert may(authorizer, READ, "alice", name=name)
        assert not may(authorizer, READ, "bob", name=name)


def test_a_denial_of_dead_letters_says_what_it_takes_to_read_them(caplog):
    authorizer = with_letters_of(authorizer_with(), "orders")
    authorizer.report_denial("User:alice", "10.0.0.1", READ, TOPIC, "orders.queue.dlq")
    assert "dead letters of 'orders', so that takes an ACL that gives its whole" in caplog.text
