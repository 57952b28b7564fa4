"""Reads server.properties as Kafka and Floodmark do, and gives written settings their values.

Kafka takes a key only if it is spelt exactly, and of a repeated key the last.
"""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping

import javaproperties

from floodmark.audit import vocabulary
from floodmark.audit.brokers import SERVERS
from floodmark.audit.files.deployments.plan import Entry, File
from floodmark.audit.files.documents import properties_lines, read_text
from floodmark.audit.files.tree import Node
from floodmark.audit.files.values import single_replica
from floodmark.audit.files.variables import interpolate, unknown_in
from floodmark.audit.model import Context, Settings, Unreadable, Value
from floodmark.audit.vocabulary import BROKER, squashed

FACTOR = "replication.factor"
NAMES = frozenset({*BROKER, *vocabulary.OTHER_BROKER, "metadata.log.dir"})
#: Kafka cannot start without one of these.
KAFKA_NEEDS_ONE = frozenset({"process.roles", "zookeeper.connect"})
#: What the sample file that comes with Kafka sets, and so the images that start from it.
SAMPLE = {
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    "log.dirs": "/tmp/kafka-logs",
}

_TOPIC_TERMS = vocabulary.TOPIC | {FACTOR: "default.replication.factor"}
_NUMBER = r"\+?0*[1-9][0-9]{0,18}", "a whole number from 1, with no quotes or comment"
_FLAG = "true|false", "true or false, with no quotes or comment"
_FORMS = {
    **{name: _NUMBER for name in BROKER if re.search("(factor|replicas|isr|messages)$", name)},
    **{name: (r"\+?[0-9]{1,10}", "a whole number") for name in BROKER if name.endswith(".ms")},
    **{name: _FLAG for name in BROKER if name.endswith(".enable")},
    "durability": ("strict|relaxed", "strict or relaxed, with no quotes or comment"),
}
_TELLING = (
    r"(?:default|offsets.?topic|transaction.?state.?log).?replication.?factor|flush.?messages"
    r"|min.?insync.?replicas|unclean.?leader.?election.?enable|transaction.?state.?log.?min.?isr"
    r"|log.?flush.?interval.?messages|floodmark.durability|placement.constraints"
)
_TELLING_KEY = re.compile(rf"(?i)(?:{_TELLING})$")
_TELLING_TEXT = re.compile(rf"(?i)(?:{_TELLING})[\"']? *[=:]|--replication-factor|--replica-assign")


def tells_of_settings(key: str, text: str = "") -> bool:
    """Whether something that no reader understands looks as if it set a judged setting."""
    return bool(_TELLING_KEY.search(key) or _TELLING_TEXT.search(text))


def name_single_replicas(root: Node, context: Context) -> None:
    """For the settings of programs that create topics of their own, such as Kafka Connect."""
    for key, node in root.walk():
        if isinstance(node.value, str) and not tells_of_settings(key):
            context.notes.extend(single_replica(key, node.value, node.place))


def name_unread_settings(root: Node, context: Context) -> None:
    name_single_replicas(root, context)
    for key, node in root.walk():
        text = node.value if isinstance(node.value, str) else ""
        if tells_of_settings(key, text) or (key == "name" and tells_of_settings(text)):
            why = "This looks like a broker's or a topic's setting, in a place that is not known."
            fix = "Move it to a documented place, or audit the running cluster with -b."
            context.cannot_judge(node.place, "setting", why, fix)


def read_properties(source: File, server: str = "kafka") -> list[Entry]:
    if isinstance(source, Node):
        source.is_read = True
        name, text, line = source.file, source.text, source.line + ("\n" in source.text)
    else:
        # Kafka reads Latin-1, so a byte order mark is part of the first key.
        name, text, line = source, read_text(source, "latin-1" if server == "kafka" else "utf-8"), 1
    if server == "floodmark":
        text = re.sub(r"(?m)^(?:[^\S\n]|[\ufeff\u200b\u200e\u200f\u2060])+", "", text)
    return [
        Entry(plain_name(e.key) if server == "floodmark" else e.key, e.value, f"{name}, line {n}")
        for n, e in properties_lines(name, text, line)
        if isinstance(e, javaproperties.KeyValue)
    ]


def plain_name(key: str) -> str:
    """As Floodmark compares names."""
    return re.sub(r"[\s\ufeff\u200b-\u200f\u2060]", "", unicodedata.normalize("NFKC", key)).lower()


def meant_by(key: str, names: Iterable[str] = (*BROKER, "log.dirs")) -> str | None:
    """The setting that a key which is not spelt exactly was meant for."""
    spellings = {squashed(name): name for name in names}
    word = re.sub(r"^(ï)?(kafka(cfg)?|floodmark)?", "", squashed(key[:100]))
    close = difflib.get_close_matches(word, spellings, n=1, cutoff=0.92)
    return spellings[close[0]] if close else None


def broker_settings(entries: Iterable[Entry], server: str, context: Context) -> Settings:
    terms = {n: n for n in BROKER if server == "floodmark" or n not in vocabulary.FLOODMARK_ONLY}
    return _settings(entries, terms, SERVERS[server], context)


def topic_settings(entries: Iterable[Entry], server: str, context: Context) -> Settings:
    terms = {n: t for n, t in _TOPIC_TERMS.items() if server == "floodmark" or n != "durability"}
    # -1 asks for the broker's default.
    chosen = [entry for entry in entries if (entry.name, entry.text) != (FACTOR, "-1")]
    return _settings(chosen, terms, "A topic", context)


def _settings(
    entries: Iterable[Entry], terms: Mapping[str, str], owner: str, context: Context
) -> Settings:
    last: dict[str, Entry] = {}
    for entry in entries:
        earlier = last.get(entry.name, entry)
        if entry.name in terms and earlier.text != entry.text and ", line " in earlier.place:
            context.notes.append(f"{entry.place}: this overrides {entry.name} in {earlier.place}.")
        last[entry.name] = entry
    settings = Settings()
    for entry in last.values():
        name, place = entry.name, entry.place
        if name in terms:
            if value := _value(entry, terms[name], context.variables):
                settings[name] = value
        elif unknown_in(name) or name.endswith("placement.constraints"):
            why = "This may set or overrule any setting."
            fix = "Audit the file that a template renders, or the running cluster with -b."
            context.cannot_judge(place, "setting", why, fix)
        elif name in BROKER:
            context.notes.append(f"{place}: {owner} has no setting {name}.")
        elif name not in NAMES and (meant := meant_by(name, (*terms, "log.dirs"))):
            cause = " for the byte order mark before it" if name.startswith("\xef\xbb\xbf") else ""
            context.notes.append(f"{place}: {owner} does not take this key{cause}; write {meant}.")
        elif tells_of_settings("", entry.text):
            why = "A setting stands inside another's value, where the broker does not see it."
            context.cannot_judge(place, "setting", why, "Give it a line of its own, as KEY=VALUE.")
    return settings


def _value(entry: Entry, term: str, variables: Mapping[str, str]) -> Value | None:
    text = interpolate(entry.text, variables).strip()
    unknown = unknown_in(text)
    if unknown and not (term == "metadata.store" and re.match(r"\w+://", text)):
        return Value(entry.name, unknown, entry.place)
    if term in _FORMS and not re.fullmatch(_FORMS[term][0], text, re.IGNORECASE):
        raise Unreadable(entry.place, f"{entry.name} must be {_FORMS[term][1]}.")
    return Value(entry.name, BROKER[term].parse(text), entry.place) if text else None
