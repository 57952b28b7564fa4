"""Who gets what from the HTTP routes of a broker with users, ACLs and TLS."""

import contextlib
import re
import socket

import pytest

from floodmark.cli.stores import StoredUsers
from floodmark.console.connections import CONNECTIONS_MAX
from floodmark.console.site import PAGES
from floodmark.protocol.messages import alter_share_group_offsets as altering
from floodmark.protocol.messages.create_acls import AclCreation, CreateAclsRequest
from floodmark.protocol.messages.create_topics import CreateTopicsRequest
from floodmark.protocol.messages.delete_groups import DeleteGroupsRequest
from floodmark.server.auth.acls import CLUSTER_NAME, Operation, Permission, ResourceType
from floodmark.testing.ports import free_port
from floodmark.testing.waiting import wait_until
from tests.integration.console import browsing
from tests.integration.console.browsing import SAMPLING_QUICKLY
from tests.integration.wire.driver import new_topic
from tests.support.clients import produce
from tests.support.security import ACLS, SecuredFloodmark, password_of

pytestmark = pytest.mark.floodmark_only

GUARDED = [*(path.format(topic="open") for path in PAGES), "/metrics", "/assets/console.css", "/x"]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Alice may read `open`, and see `closed` and the group `ours`. Bob may see the cluster."""
    settings = ACLS | {
        "http.tls": True,
        "http.allowed.hosts": "Console.Example",
        "offsets.topic.num.partitions": 1,
        "journal.bytes": 16 << 20,
    }
    directory = tmp_path_factory.mktemp("secured")
    with SecuredFloodmark(
        directory, settings, protocols=["SASL_SSL"], http=True, **SAMPLING_QUICKLY
    ) as broker:
        yield broker


def get(broker, path, user=None, **options):
    options.setdefault("login", user and (user, password_of(user)))
    return browsing.get(broker, path, tls=broker.authority.context(), **options)


@pytest.fixture(scope="module", autouse=True)
def furnished(secured):
    rights = [
        ("alice", Operation.READ, ResourceType.TOPIC, "open"),
        ("alice", Operation.DESCRIBE, ResourceType.TOPIC, "closed"),
        ("alice", Operation.DESCRIBE, ResourceType.GROUP, "ours"),
        ("bob", Operation.DESCRIBE, ResourceType.CLUSTER, CLUSTER_NAME),
    ]
    acls = [
        AclCreation(kind, name, 3, f"User:{user}", "*", operation, Permission.ALLOW)
        for user, operation, kind, name in rights
    ]
    relaxed = {"durability": "relaxed"}
    topics = [new_topic("open"), new_topic("closed", settings=relaxed), new_topic("hidden-t", 7)]
    get(secured, "/", "admin")  # Once it answers, the console samples, and can count the traffic.
    with secured.connect() as admin:
        assert not any(r.error_code for r in admin.call(CreateAclsRequest(acls), 2).results)
        admin.call(CreateTopicsRequest(topics, 30_000), 7)
        for topic, count in ("open", 5), ("closed", 1), ("hidden-t", 4321):
            records = [{"value": f"in-{topic}", "partition": 0}] * count
            produce(secured.bootstrap, topic, records, secured.client_settings())
        browsing.commit(admin, "ours", "open", 2)
        browsing.commit(admin, "ours", "hidden-t", 0)
        browsing.commit(admin, "hidden-g", "open", 0)
    wait_until(lambda: "4,324" in get(secured, "/", "admin").text, 90, "a sample", interval=0.1)


@pytest.mark.parametrize("path", GUARDED)
def test_every_route_but_the_probes_needs_a_user(secured, path):
    for login in None, ("admin", "wrong"), ("nobody", password_of("admin")):
        answer = get(secured, path, login=login)
        assert (answer.status, answer.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    assert get(secured, path, "admin").status == (404 if path in ("/x", "/group") else 200)
    assert get(secured, path, "admin", method="POST").status == 405


@pytest.mark.parametrize("header", ["Basic", "Basic !!", "Basic /w==", "Basic \xe9", "Bearer abc"])
def test_a_malformed_login_is_only_refused(secured, header):
    assert get(secured, "/", headers={"Authorization": header}).status == 401


def test_a_foreign_host_name_gets_only_the_probes(secured):
    foreign = {"Host": "rebound.example:9080"}
    for path in GUARDED:
        answer = get(secured, path, "admin", headers=foreign)
        assert (answer.status, "http.allowed.hosts" in answer.body) == (403, True)
    assert [get(secured, p, headers=foreign).status for p in ("/healthz", "/readyz")] == [200, 200]
    allowed = get(secured, "/", "admin", headers={"Host": "console.example."})
    assert allowed.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert allowed.status == 200


def test_what_is_hidden_shows_in_no_name_count_or_finding(secured):
    paths = ["/", "/topics", "/topics?finding=no-sync", "/topics/closed", "/groups"]
    paths += ["/group?name=ours", "/topics/open/messages"]
    for_admin, for_alice = (
        {path: get(secured, path, user) for path in paths} for user in ("admin", "alice")
    )
    for secret in "hidden-t", "hidden-g", "__consumer_offsets", "4,324", "relaxed", "free of":
        assert not any(secret in answer.body for answer in for_alice.values())
    for secret in "hidden-t", "hidden-g", "__consumer_offsets", "4,324", "relaxed":
        assert any(secret in answer.body for answer in for_admin.values())
    assert "Topics 2 that you may see Partitions 2 " in for_alice["/"].text
    assert "Group Lag ours 3 " in for_alice["/"].text
    assert for_alice["/topics?finding=no-sync"].text.startswith("Topics 0 topics")
    assert "Lag 3 " in for_alice["/group?name=ours"].text
    assert "in-open" in for_alice["/topics/open/messages"].text
    assert " 0 of 0 " in get(secured, "/brokers", "bob").text


def test_what_is_hidden_shows_in_no_rate(secured):
    def admin_sees_traffic():
        """A rate lacks what came before the first sample, and what is over a minute old."""
        if re.search(r"Messages in [1-9]", get(secured, "/", "admin").text):
            return True
        records = [{"value": "more", "partition": 1}] * 100
        produce(secured.bootstrap, "hidden-t", records, secured.client_settings())
        return False

    wait_until(admin_sees_traffic, 90, "traffic", interval=0.1)
    assert "Messages in 0 /s" in get(secured, "/", "bob").text


@pytest.mark.parametrize("path", ["/topics/{}-t", "/topics/{}-t/messages", "/group?name={}-g"])
def test_what_is_hidden_looks_like_what_does_not_exist(secured, path):
    hidden, absent = (get(secured, path.format(name), "alice") for name in ("hidden", "absent"))
    assert (hidden.status, hidden.text) == (absent.status, absent.text)
    assert hidden.status == 404


def test_messages_need_read_and_brokers_and_metrics_need_the_cluster(secured):
    refused = get(secured, "/topics/closed/messages", "alice")
    assert (refused.status, "in-closed" in refused.body) == (403, False)
    for path in "/brokers", "/metrics":
        assert [get(secured, path, user).status for user in ("alice", "bob")] == [403, 200]


def test_findings_in_the_brokers_defaults_need_describe_configs_on_the_cluster(secured):
    finding = "for topics yet to be created"
    wait_until(lambda: finding in get(secured, "/", "admin").text)
    assert "No findings" in get(secured, "/", "bob").text
    who = "User:bob", "*", Operation.DESCRIBE_CONFIGS, Permission.ALLOW
    acl = AclCreation(ResourceType.CLUSTER, CLUSTER_NAME, 3, *who)
    with secured.connect() as admin:
        assert not admin.call(CreateAclsRequest([acl]), 2).results[0].error_code
    wait_until(lambda: finding in get(secured, "/", "bob").text)


def test_a_remembered_password_ends_when_it_is_changed_or_its_user_removed(secured):
    stored = StoredUsers.in_directory(str(secured.data_dir))

    def status(password):
        return get(secured, "/topics", login=("carol", password)).status

    stored.add("carol", "first:é")
    wait_until(lambda: status("first:é") == 200)
    stored.add("carol", "second")
    wait_until(lambda: status("second") == 200)
    assert status("first:é") == 401
    stored.remove("carol", stored.mechanisms()["carol"])
    stored.add("dave", "later")
    wait_until(lambda: get(secured, "/topics", login=("dave", "later")).status == 200)
    assert status("second") == 401


def test_connections_that_only_sit_there_make_way(secured):
    host, port = secured.http_address.split(":")
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection((host, int(port)), 30))
            for _ in range(CONNECTIONS_MAX + 10)
        ]
        assert get(secured, "/healthz").status == 200
        with contextlib.suppress(ConnectionResetError):
            assert idle[0].recv(1) == b""


def test_no_password_reaches_the_log_even_from_a_broken_request(secured):
    host, port = secured.http_address.split(":")
    plain = socket.create_connection((host, int(port)), 30)
    with secured.authority.context().wrap_socket(plain, server_hostname=host) as connection:
        connection.sendall(
            b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization : hush-hush\r\n\r\n"
        )
        assert b" 400 " in connection.recv(100)
    assert get(secured, "/healthz").status == 200
    assert "hush" not in secured.output()
    assert "Traceback" not in secured.output()
    assert "in the clear" not in secured.output()


def test_passwords_that_would_cross_a_network_in_the_clear_get_a_warning(start_broker):
    broker = start_broker(ACLS, arguments=["--http", f"0.0.0.0:{free_port()}"])
    wait_until(lambda: "will cross the network in the clear" in broker.output())


def test_queues_show_only_the_groups_and_topics_that_the_viewer_may_see(secured):
    right = ResourceType.GROUP, "shown-q", 3, "User:alice", "*", Operation.DESCRIBE
    starts = [altering.AlterShareGroupOffsetsRequestPartition(0, 0)]
    topics = [altering.AlterShareGroupOffsetsRequestTopic(t, starts) for t in ("open", "hidden-t")]
    with secured.connect() as admin:
        admin.call(CreateAclsRequest([AclCreation(*right, Permission.ALLOW)]), 2)
        for name in "hidden-q", "shown-q":
            assert not admin.call(
                altering.AlterShareGroupOffsetsRequest(name, topics), 0
            ).error_code
        try:
            wait_until(lambda: "shown-q Jobs and no members" in get(secured, "/", "alice").text, 90)
            assert "Waiting 4,326" in get(secured, "/group?name=shown-q", "admin").text
            assert "Waiting 5 " in get(secured, "/group?name=shown-q", "alice").text
            assert get(secured, "/group?name=hidden-q", "alice").status == 404
            for path in "/", "/groups", "/group?name=shown-q", "/topics/open":
                body = get(secured, path, "alice").body
                assert "shown-q" in body and "hidden-" not in body and "4,32" not in body
        finally:
            admin.call(DeleteGroupsRequest(["hidden-q", "shown-q"]), 2)
