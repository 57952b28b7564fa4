"""A user who is removed loses their connections and their rights, and nobody gains any."""

import asyncio
import contextlib
import secrets

import pytest

from floodmark.cli.stores import StoredUsers
from floodmark.cluster.records import Acl
from floodmark.cluster.view import ClusterView
from floodmark.config import StaticSettings
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.metadata import MetadataRequest
from floodmark.protocol.messages.sasl_authenticate import SaslAuthenticateRequest
from floodmark.protocol.messages.sasl_handshake import SaslHandshakeRequest
from floodmark.runtime.system import system_environment
from floodmark.security import scram
from floodmark.server.auth import acl_changes
from floodmark.server.auth.acls import Operation, PatternType, Permission, ResourceType
from floodmark.server.auth.authorizer import Authorizer
from floodmark.server.auth.users import change_user, hash_password
from tests.integration.console import browsing
from tests.integration.stores.stores import asynchronous, contents, opened, put
from tests.support import wait_until
from tests.support.security import SecuredFloodmark, add_users, password_of

pytestmark = pytest.mark.floodmark_only

GONE = dict.fromkeys(scram.MECHANISMS)
PASSWORD = hash_password("hush", secrets.token_bytes)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two brokers of one cluster."""
    directory = tmp_path_factory.mktemp("pair")
    url = f"sqlite://{directory}/metadata.db"
    add_users(url, ["admin", "broker"])
    settings = {"metadata.store": url, "journal.bytes": 4 << 20}
    with contextlib.ExitStack() as stack:
        options = {"protocols": ["SASL_PLAINTEXT"], "http": True}
        brokers = [
            SecuredFloodmark(directory / f"{n}", settings, node_id=n, **options) for n in (1, 2)
        ]
        yield [stack.enter_context(broker) for broker in brokers]


def store_of(pair):
    return pair[0].settings["metadata.store"]


def is_served(connection):
    try:
        return bool(connection.call(MetadataRequest([]), 12))
    except (OSError, EOFError):
        return False


def console_status(broker, user):
    return browsing.get(broker, "/metrics", login=(user, password_of(user))).status


def add(pair, user):
    add_users(store_of(pair), [user])
    wait_until(lambda: all(console_status(broker, user) == 200 for broker in pair), 60)


def test_a_removed_users_connections_close_on_every_broker(pair, floodmark):
    add(pair, "alice")
    with contextlib.ExitStack() as stack:
        hers = [stack.enter_context(broker.dial("SASL_PLAINTEXT", "alice")) for broker in pair]
        others = [stack.enter_context(broker.connect()) for broker in pair]
        add_users(store_of(pair), ["admin"])  # A new password ends no connection.
        floodmark("users", "remove", "alice", settings=pair[0].client_settings())
        wait_until(lambda: not any(map(is_served, hers)), 20, "the end of her connections")
        assert [console_status(broker, "alice") for broker in pair] == [401, 401]
        assert all(map(is_served, others))


def test_a_new_user_of_the_same_name_does_not_keep_the_old_ones_connection_open(pair):
    @asynchronous
    async def replace_in_one_step():
        """That is how a broker sees it if it was not listening in between."""
        async with following(store_of(pair)) as view:
            key = view.image.users["bob"].key
            async with following(f"{store_of(pair)}.other") as elsewhere:
                await change_user(elsewhere, "bob", PASSWORD)
                await put(view.store, {key: (await contents(elsewhere.store))[key]})

    add(pair, "bob")
    with pair[0].dial("SASL_PLAINTEXT", "bob") as connection:
        replace_in_one_step()
        wait_until(lambda: not is_served(connection), 20, "the end of his connection")


def test_a_login_that_began_before_the_removal_cannot_be_finished_after_it(pair):
    add(pair, "carol")
    mechanism = scram.MECHANISMS["SCRAM-SHA-256"]
    client = scram.ScramClient(mechanism, "carol", secrets.token_bytes)
    with pair[0].dial("SASL_PLAINTEXT") as connection:
        connection.call(SaslHandshakeRequest(mechanism.name), 1)
        challenge = connection.call(SaslAuthenticateRequest(client.first), 2).auth_bytes
        StoredUsers.at(store_of(pair), {}).remove("carol", list(GONE))
        wait_until(lambda: console_status(pair[0], "carol") == 401, 60)
        salted = mechanism.salted(password_of("carol"), *client.read_challenge(bytes(challenge)))
        answer = connection.call(SaslAuthenticateRequest(client.prove(salted)), 2)
    assert answer.error_code == ErrorCode.SASL_AUTHENTICATION_FAILED


@contextlib.asynccontextmanager
async def following(url):
    flags = {"authorizer.class.name": "standard", "allow.everyone.if.no.acl.found": "true"}
    view = ClusterView(opened(url), StaticSettings.load(flags=flags))
    await view.reload()
    task = asyncio.create_task(view.follow())
    try:
        yield view
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def reading(user, topic, permission=Permission.ALLOW, pattern=PatternType.LITERAL):
    return Acl(ResourceType.TOPIC, topic, pattern, f"User:{user}", "*", Operation.READ, permission)


def readers(view, topic):
    allows = Authorizer(system_environment(), view).allows
    asked = "10.0.0.1", Operation.READ, ResourceType.TOPIC, topic
    return [user for user in ("alice", "bob", "eve") if allows(f"User:{user}", *asked)]


@asynchronous
async def test_a_later_user_of_the_name_has_no_old_right_and_nothing_is_opened(tmp_path):
    async with following(f"sqlite://{tmp_path}/m.db") as view:
        await change_user(view, "alice", PASSWORD)
        rights = [reading("alice", f"own-{number}") for number in range(40)]
        rights += reading("alice", "shared"), reading("bob", "shared")
        rights += reading("*", "public"), reading("alice", "public", Permission.DENY)
        rights.append(reading("alice", "pay", pattern=PatternType.PREFIXED))
        await acl_changes.create(view, rights)

        await change_user(view, "alice", {"SCRAM-SHA-256": None})
        assert readers(view, "shared") == ["alice", "bob"], "she has a password left"
        await change_user(view, "alice", {"SCRAM-SHA-512": None})
        await change_user(view, "alice", PASSWORD)

        assert readers(view, "shared") == ["bob"]
        assert readers(view, "public") == ["bob", "eve"]
        for topic in "own-0", "own-39", "payments":
            assert readers(view, topic) == []
        await acl_changes.create(view, [reading("alice", "own-0")])
        assert readers(view, "own-0") == ["alice"]


@asynchronous
async def test_removing_a_resources_last_two_users_at_once_does_not_open_it(tmp_path):
    url = f"sqlite://{tmp_path}/m.db"
    async with following(url) as one, following(url) as other:
        for user in "alice", "bob":
            await change_user(one, user, PASSWORD)
            await acl_changes.create(one, [reading(user, "shared")])
        await other.reload()
        await asyncio.gather(change_user(one, "alice", GONE), change_user(other, "bob", GONE))
        await one.reload()
        assert readers(one, "shared") == []
