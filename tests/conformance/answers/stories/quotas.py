"""Setting and listing client quotas, and what a client that is beyond one is told."""

import math

from floodmark.protocol.messages.alter_client_quotas import AlterClientQuotasRequest
from floodmark.protocol.messages.create_topics import CreateTopicsRequest
from floodmark.protocol.messages.describe_client_quotas import DescribeClientQuotasRequest
from floodmark.testing.wire import Connection
from tests.conformance.answers.comparison import story
from tests.integration.wire.driver import TIMEOUT_MS, batch_of, new_topic
from tests.support.quotas import ANY, DEFAULT, EXACT, alteration, entry, question

WRITE, READ, CONNECT = "producer_byte_rate", "consumer_byte_rate", "connection_creation_rate"
ADDRESS = "192.0.2.7"


@story(AlterClientQuotasRequest)
def quota_changes(talk):
    user = {"user": talk.name("ann")}
    own = question(("user", EXACT, user["user"]))
    talk.ask("two quotas", alteration(user, producer_byte_rate=1000, request_percentage=12.5))
    talk.ask(
        "one more, and one less", alteration(user, consumer_byte_rate=5, request_percentage=None)
    )
    talk.ask("the removal of none", alteration(user, controller_mutation_rate=None, nothing=None))
    talk.ask("no change", alteration(user))
    dry_runs = {
        "a dry run": [entry(user, (WRITE, 7))],
        "no entries": [],
        "an unknown quota": [entry(user, ("speed", 1))],
        "zero": [entry(user, (WRITE, 0))],
        "a negative quota": [entry(user, ("request_percentage", -1))],
        "half a byte": [entry(user, (WRITE, 1.5))],
        "too many bytes": [entry(user, (READ, 1e19))],
        "the most bytes": [entry(user, (READ, 2.0**63))],
        "not a number": [entry(user, ("request_percentage", math.nan))],
        "a quota twice": [entry(user, (WRITE, 1), (WRITE, 2))],
        "an entity twice": [entry(user, (WRITE, 1)), entry(user, (READ, 2))],
        "an empty entity": [entry({}, (WRITE, 1))],
        "an empty name": [entry({"client-id": ""}, (WRITE, 1))],
        "an unknown type": [entry({"group": "g"}, (WRITE, 1))],
        "a client id's mutations": [entry({"client-id": None}, ("controller_mutation_rate", 0.5))],
        "a user's connections": [entry(user, (CONNECT, 1))],
        "an address's bytes": [entry({"ip": ADDRESS}, (WRITE, 1))],
        "an address with a user": [entry({"ip": ADDRESS, **user}, (CONNECT, 1))],
        "every address": [entry({"ip": None}, (CONNECT, 1))],
        "too many connections": [entry({"ip": ADDRESS}, (CONNECT, 2.0**31))],
        "half a connection": [entry({"ip": ADDRESS}, (CONNECT, 0.5))],
        "a host's name": [entry({"ip": "localhost"}, (CONNECT, 1))],
        "a malformed address": [entry({"ip": "[::g]"}, (CONNECT, 1))],
    }
    for case, entries in dry_runs.items():
        talk.ask(case, AlterClientQuotasRequest(entries, validate_only=True))
    mixed = [entry(user, (WRITE, 9), (READ, -1)), entry(user | {"client-id": "c"}, (WRITE, 3))]
    talk.ask("a good entity beside a bad one", AlterClientQuotasRequest(mixed))
    talk.settle()
    talk.ask("quotas after changes", own)
    gone = [entry(each, (WRITE, None), (READ, None)) for each in (user, user | {"client-id": "c"})]
    talk.ask("the removal of all", AlterClientQuotasRequest(gone))
    talk.settle()
    talk.ask("quotas after their removal", own)


@story(DescribeClientQuotasRequest)
def quota_filters(talk):
    user, client_id = talk.name("ann"), talk.name("app")
    entities = [
        *({"user": name} for name in (user, None)),
        *({"client-id": name} for name in (client_id, None)),
        *({"user": name, "client-id": id} for name in (user, None) for id in (client_id, None)),
    ]
    keyed = [(each, WRITE) for each in entities] + [({"ip": ip}, CONNECT) for ip in (ADDRESS, None)]
    talk.call(AlterClientQuotasRequest([entry(each, (key, 1e9)) for each, key in keyed]), 1)
    talk.settle()
    filters = {
        "everything": [],
        "a user": [("user", EXACT, user)],
        "the default user": [("user", DEFAULT, None)],
        "any user": [("user", ANY, None)],
        "any user with a client id": [("user", ANY, None), ("client-id", EXACT, client_id)],
        "both defaults": [("client-id", DEFAULT, None), ("user", DEFAULT, None)],
        "an address": [("ip", EXACT, ADDRESS)],
        "any address": [("ip", ANY, None)],
        "an unknown user": [("user", EXACT, talk.name("nobody"))],
        "an empty name": [("user", EXACT, "")],
        "no name": [("user", EXACT, None)],
        "a default with a name": [("user", DEFAULT, user)],
        "any with a name": [("user", ANY, user)],
        "an unknown way to match": [("user", 3, None)],
        "a type twice": [("user", ANY, None)] * 2,
        "an empty type": [("", ANY, None)],
        "an unknown type": [("group", ANY, None)],
        "an address with a user": [("ip", ANY, None), ("user", ANY, None)],
    }
    for case, components in filters.items():
        talk.ask(case, question(*components))
        talk.ask(f"{case}, strictly", question(*components, strict=True))
    talk.call(AlterClientQuotasRequest([entry(each, (key, None)) for each, key in keyed]), 1)
    talk.settle()


@story(AlterClientQuotasRequest)
def throttled_clients(talk):
    topic, greedy = talk.topic(), {"client-id": talk.name("greedy")}
    values = {WRITE: 100, READ: 100, "controller_mutation_rate": 0.01}
    talk.ask("small quotas", alteration(greedy, **values))
    talk.settle()

    def ask(case, request):
        """On a new connection, since the last one is not being read."""
        with Connection(talk.bootstrap, client_id=greedy["client-id"]) as connection:
            talk.ask_later(case, request, connection)()

    ask("a write within a quota", talk.produce_request(topic, batch_of(b"a", timestamp=1)))
    ask("a read within a quota", talk.fetch_request(topic))
    ask("a write beyond a quota", talk.produce_request(topic, batch_of(bytes(5000), timestamp=1)))
    ask("a batch larger than the burst", talk.fetch_request(topic, 1))
    ask("a read beyond a quota", talk.fetch_request(topic, 1, session_epoch=0))
    for case in ("within", "beyond"):
        creation = CreateTopicsRequest([new_topic(talk.name(case), 2)], TIMEOUT_MS)
        ask(f"partitions {case} a quota", creation)
    talk.ask("the end of small quotas", alteration(greedy, **dict.fromkeys(values)))
