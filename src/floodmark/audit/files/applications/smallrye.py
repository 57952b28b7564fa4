"""The clients that SmallRye Reactive Messaging makes, one for each channel, as in Quarkus.

From the weakest up, a client gets the connector's defaults, `kafka.*`, the connector's settings and
the channel's own.
"""

from collections.abc import Iterator

from floodmark.audit import vocabulary
from floodmark.audit.files.applications import kafka_streams
from floodmark.audit.files.applications.application import Application, Found, defaults
from floodmark.audit.files.documents import Leaf
from floodmark.audit.model import Library, NotJudged, Settings

_OWNER = "quarkus"
_CONNECTOR = "smallrye-kafka"
_SHARED = f"mp.messaging.connector.{_CONNECTOR}"
_DIRECTIONS = {"producer": "mp.messaging.outgoing", "consumer": "mp.messaging.incoming"}
_ATTRIBUTES = {
    "producer": ("waitForWriteCompletion",),
    "consumer": ("commit-strategy", "failure-strategy"),
}
_AFTER_A_NAME = "|".join(
    name.lower().replace(".", "-")
    for name in (
        *("connector", "topics?", "group.id", "(?:key|value).(?:de)?serializer"),
        *("dead.letter.queue.(?:topic|acks)", *_ATTRIBUTES["producer"], *_ATTRIBUTES["consumer"]),
        "share.group(?:.enabled)?",
        *vocabulary.PRODUCER,
        *vocabulary.CONSUMER,
    )
)


def find(app: Application, role: str, core: Library, is_quarkus: bool) -> Iterator[Found]:
    """Only Quarkus reads `kafka.*`, and connects a channel of which no file speaks."""
    common = ["kafka", _SHARED] if is_quarkus else [_SHARED]
    app.client_settings(role, *common)
    names = app.names(_DIRECTIONS[role], _AFTER_A_NAME)
    for name in names:
        prefix = f"{_DIRECTIONS[role]}." + (f'"{name}"' if "." in name else name)
        if _is_on_kafka(app, prefix):
            found = _channel(app, role, [*common, prefix])
            yield Found(f"channel {name} in {app.label}", Library(_OWNER, core=core), found)
        else:
            app.pass_over(prefix)
    has_streams = is_quarkus and (app.under("kafka-streams") or app.under("quarkus.kafka-streams"))
    if has_streams:
        app.pass_over("quarkus.kafka-streams.bootstrap-servers")
        yield kafka_streams.find(app, role, core, "kafka", "quarkus.kafka-streams", "kafka-streams")
    messaging = app.under("mp.messaging")
    has_kafka = any(map(app.under, common)) or any(leaf.text == _CONNECTOR for leaf in messaging)
    if not names and has_kafka and (messaging or not has_streams):
        found = _channel(app, role, common)
        yield Found(app.label, Library(_OWNER, core=core), found, not app.is_service)


def _is_on_kafka(app: Application, prefix: str) -> bool:
    if (app.text(f"{prefix}.enabled") or "").lower() == "false":
        return False
    leaf = app.find(f"{prefix}.connector")
    connector = app.text(f"{prefix}.connector")
    if leaf and connector and connector != _CONNECTOR and "kafka" in connector.lower():
        why = "This is another Kafka connector than SmallRye's, with defaults of its own."
        app.notes.append(_left_to_code(leaf, "connector", why))
    # Quarkus attaches a channel to its only connector.
    return connector == _CONNECTOR or leaf is None


def _channel(app: Application, role: str, prefixes: list[str]) -> Settings:
    found = app.client_settings(role, *prefixes)
    for prefix in prefixes:
        for term in _ATTRIBUTES[role]:
            found |= app.value(term, f"{prefix}.{term}")
        if leaf := app.find(f"{prefix}.kafka-configuration"):
            why = "It names a map in the code, whose settings beat those under kafka."
            app.notes.append(_left_to_code(leaf, "kafka-configuration", why))
    if role == "producer":
        # Quarkus raises the default for a channel that KafkaTransactions writes to.
        acks = "all" if "transactional.id" in found else "1"
        return found.over_defaults({"acks": acks}, _OWNER)

    for prefix in prefixes:
        found |= app.group(app.find(prefix, "group.id"))
        for key in ("share-group", "share-group.enabled"):
            found |= app.value("share-group", f"{prefix}.{key}")
    if found.text("share-group") == "true":
        return found  # It has no strategies.
    for term in _ATTRIBUTES[role]:
        if found.text(term) == "custom":
            why = "This strategy is the application's own, so its code decides what is committed."
            fix = "Check that code, and waive not-judged."
            app.notes.append(NotJudged(found[term].origin, term, why, fix))
    own = f"{prefixes[-1]}.dead-letter-queue"
    letters = app.client_settings("producer", *prefixes, own)
    strategy = found.text("failure-strategy")
    if strategy == "dead-letter-queue" or strategy == "delayed-retry-topic":
        found["dead-letter.acks"] = (defaults(_OWNER, {"acks": "1"}) | letters)["acks"]
    if strategy == "delayed-retry-topic" and app.find(f"{own}.topic"):
        del found["failure-strategy"]  # What the retries give up on is kept.
    return found.over_defaults({"enable.auto.commit": "false"}, _OWNER)


def _left_to_code(leaf: Leaf, what: str, why: str) -> NotJudged:
    fix = "Audit the client's settings as it logs them at its start, in a properties file."
    return NotJudged(leaf.place, what, why, fix)
