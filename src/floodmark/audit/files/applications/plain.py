"""The clients in a file that no framework owns: a client's own file, or a program's settings.

A client's own properties file counts only as it is spelt. In any other, code maps the keys, so
their case and separators do not matter.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from floodmark.audit import clients, vocabulary
from floodmark.audit.files.applications import kafka_streams
from floodmark.audit.files.applications.application import CLIENTS_MAX, Application, Found
from floodmark.audit.files.documents import Document, Leaf, Syntax, words_of
from floodmark.audit.files.values import Named, Reading, named_leaves
from floodmark.audit.model import Context, Library, Settings, Unreadable, Value

Prefix = tuple[str, ...]

_NAMES = {
    "producer": frozenset(vocabulary.PRODUCER) | vocabulary.OTHER_PRODUCER,
    "consumer": frozenset(vocabulary.CONSUMER) | vocabulary.OTHER_CONSUMER,
}
_ALL_NAMES = _NAMES["producer"] | _NAMES["consumer"] | vocabulary.OTHER_CLIENT
# Words of a key that say nothing about whose setting it is.
_FILLER = re.compile(
    r"properties|props|conf(ig(uration)?s?)?|cfg|settings|options|defaults?|common"
)
_ABOUT_KAFKA = re.compile(r"kafka|producer|consumer|floodmark|redpanda")
_OTHER_PARTIES = {"admin", "registry", "zookeeper", "healthcheck"}
#: The sections in which a program keeps what it hands to a client unchanged.
_HANDED_ON = re.compile(r"(kafka ?)?(producer|consumer|(producers|consumers) .*)?")
_DECISIVE = {"producer": ("acks", "enable.idempotence"), "consumer": ("enable.auto.commit",)}


class _StreamsFile(Application):
    def is_spelt(self, leaf: Leaf, prefix: str, name: str) -> bool:
        return ".".join(leaf.path) == name


def find(
    document: Document, role: str, named: Library | None, context: Context
) -> tuple[list[Found], list[Leaf]]:
    """The clients, and the leaves that are no part of any."""
    keys = {".".join(leaf.path) for leaf in document.leaves}
    if {"application.id", "bootstrap.servers"} <= keys and (not named or named.name == "java"):
        app = _StreamsFile(document.label, [document], context)
        return [kafka_streams.find(app, role, named or Library("java"), "")], app.finish()
    reader = _Reader(document, role, named, context)
    return list(reader.clients()), [leaf for leaf in document.leaves if leaf not in reader.read]


class _Reader:
    def __init__(
        self, document: Document, role: str, named: Library | None, context: Context
    ) -> None:
        self._document, self._label, self._role, self._named = document, document.label, role, named
        self._notes = context.notes
        self._reading = Reading(document, context.variables, context.notes)
        # A format that is usual in Java tells the client, unless librdkafka would lose messages.
        is_usual = not document.file.endswith((".ini", ".json", ".toml"))
        self._is_javas = is_usual and role == "producer"
        self._sections = _sections(document)
        self._entries = [entry for entries in self._sections.values() for entry in entries]
        self.read = {entry.leaf for entry in self._entries}
        self.read.update(leaf for leaf in document.leaves if _OTHER_PARTIES & set(leaf.words[:-1]))

    def clients(self) -> Iterator[Found]:
        """Each innermost section is a client, and inherits from the sections around it."""
        role, opposite = self._role, vocabulary.OPPOSITE[self._role]
        sections = {
            prefix: entries
            for prefix, entries in self._sections.items()
            if _is_about(role, prefix) or not _is_about(opposite, prefix)
        }
        if len(sections) > CLIENTS_MAX:
            raise Unreadable(self._label, f"it has more than {CLIENTS_MAX} Kafka clients.")

        def is_own(prefix: Prefix) -> bool:
            return _is_about(role, prefix) or any(e.name in _NAMES[role] for e in sections[prefix])

        candidates = [prefix for prefix in sections if is_own(prefix)] or [
            prefix
            for prefix, entries in sections.items()
            if any(entry.name in vocabulary.OTHER_CLIENT for entry in entries)
        ]
        innermost = [
            prefix
            for prefix in candidates
            if not any(other[: len(prefix)] == prefix and other != prefix for other in candidates)
        ]
        # A client may load such a file as it is, and then ignores every key that has a prefix.
        is_loadable = self._document.syntax is Syntax.PROPERTIES and any(
            leaf.path == ("bootstrap.servers",) for leaf in self._document.leaves
        )
        has_own_section = any(_is_about(role, prefix) for prefix in innermost)
        adds_root = is_loadable and innermost != [()] and (is_own(()) or not has_own_section)
        for prefix in [*innermost, ()] if adds_root else innermost:
            around = [prefix[:size] for size in range(len(prefix) + 1)]
            layers = [sections[outer] for outer in around if outer in sections]
            # A key may be a URL with a password in it.
            is_plain = not any("@" in key for e in sections[prefix] for key in e.leaf.path)
            is_named = prefix and is_plain and len(sections) > 1
            label = f"{'.'.join(prefix)} in {self._label}" if is_named else self._label
            is_certain = is_own(prefix) or _is_about(role, words_of(self._document.service))
            for found in self._client(label, prefix, layers):
                found.settings.update(self._logged_kind())
                yield found._replace(is_certain=is_certain or (adds_root and not prefix))

    def _logged_kind(self) -> Settings:
        """Only the heading of Java's log tells a share consumer's settings from another's."""
        for leaf in self._document.leaves if self._role == "consumer" else ():
            if "ShareConsumerConfig values" in " ".join((*leaf.path, leaf.text or "")):
                return Settings({"share-group": Value("share-group", "true", leaf.place)})
        return Settings()

    def _client(self, label: str, prefix: Prefix, layers: list[list[Named]]) -> Iterator[Found]:
        entries = [entry for layer in layers for entry in layer]
        library = self._library(entries)
        is_own_file = (
            self._document.syntax is Syntax.PROPERTIES
            and library.name in ("java", "librdkafka")
            and not any(entry.prefix for entry in entries)
        )
        if is_own_file:
            settings = self._settings(library, [self._as_spelt(library, entries)])
            is_told = self._named or _guess(entries) or self._is_javas
            yield Found(label, library, settings, doubtful=() if is_told else _DECISIVE[self._role])
        # Without one key that the client would take, it may be code that reads the file.
        if not is_own_file or not any(map(_is_exact, entries)):
            # librdkafka is guessed only from keys that no other client has.
            is_known = self._named or library.name == "librdkafka"
            doubtful = () if is_known else self._doubtful(prefix, entries)
            yield Found(label, library, self._settings(library, layers), doubtful=doubtful)

    def _as_spelt(self, library: Library, entries: list[Named]) -> list[Named]:
        """The entries that the client takes from its own file. The others are named."""
        by_leaf, terms = {entry.leaf: entry for entry in entries}, vocabulary.BY_ROLE[self._role]
        for leaf in self._document.leaves:
            key, entry = ".".join(leaf.words), by_leaf.get(leaf)
            if entry:
                meant = None if _is_exact(entry) else entry.name
            else:
                close = difflib.get_close_matches(key[:60], terms, 1, 0.88)
                meant = "acks" if key == "ack" else [*close, None][0]
            if meant in terms:
                right = vocabulary.IN_JAVA.get(meant, meant) if library.name == "java" else meant
                self._notes.append(
                    f"{leaf.place}: {library} does not take this key; write {right}."
                )
                self.read.add(leaf)
        return [entry for entry in entries if _is_exact(entry)]

    def _settings(self, library: Library, layers: list[list[Named]]) -> Settings:
        written = Settings()
        for layer in layers:
            written |= self._reading.settings(e for e in layer if self._takes(library, e))
        return written

    def _takes(self, library: Library, entry: Named) -> bool:
        if entry.name not in vocabulary.BY_ROLE[self._role]:
            return False
        is_foreign = entry.spelling in vocabulary.LIBRDKAFKA_ONLY and library.name == "java"
        if not is_foreign and clients.has_setting(library, entry.name):
            return True
        if entry.prefix:
            self.read.discard(entry.leaf)  # Whatever reads this section may know the key.
        else:
            self._notes.append(f"{entry.leaf.place}: {library} has no setting {entry.spelling}.")
        return False

    def _doubtful(self, prefix: Prefix, entries: list[Named]) -> Sequence[str]:
        """A guessed library's defaults count only where the keys are plainly a client's own."""
        is_clients = (
            _HANDED_ON.fullmatch(" ".join(prefix))
            and all(map(_is_exact, entries))
            and not self._document.service
            and (
                any(entry.name == "bootstrap.servers" for entry in self._entries)
                or len(self._entries) == len(self._document.leaves)
            )
        )
        decisive = _DECISIVE[self._role]
        if is_clients and (self._is_javas or _guess(self._entries)):
            # Quarkus and others read `kafka.*` too, on top of defaults of their own.
            return decisive[:1] if "kafka" in prefix else ()
        return decisive

    def _library(self, entries: list[Named]) -> Library:
        if self._named:
            return self._named
        # A file's producer and consumer use one library, so either may tell it.
        file, otherwise = self._document.file, ("java", "nothing in it tells the client")
        if Path(file).name.startswith("appsettings."):
            otherwise = "librdkafka", ".NET's client is built on it"
        guess, reason = _guess(entries) or _guess(self._entries) or otherwise
        self._notes.append(f"{file}: assumed the newest {guess}, since {reason}. See --client.")
        return Library(guess)


def _is_exact(entry: Named) -> bool:
    key = ".".join(part for part in entry.leaf.path if not part.isdigit())
    return f".{key}".endswith(f".{entry.spelling}") and entry.spelling not in vocabulary.NO_CLIENTS


def _guess(entries: Sequence[Named]) -> tuple[str, str] | None:
    spellings = {entry.spelling for entry in entries}
    dotted = [entry for entry in entries if "." in entry.spelling]
    has_keywords = any(e.leaf.path[-1] == e.spelling.replace(".", "_") for e in dotted)
    is_native = spellings & vocabulary.LIBRDKAFKA_ONLY
    is_share = any(spelling.startswith("share.") for spelling in spellings)
    if has_keywords and not is_native and not is_share and not any(map(_is_exact, dotted)):
        return "kafka-python", "its keys have underscores"
    for library, names in (
        ("java", vocabulary.JAVA_ONLY),
        ("librdkafka", vocabulary.LIBRDKAFKA_ONLY),
    ):
        if telling := spellings & names:
            return library, f"it has {min(telling)}"
    if any(entry.prefix[-3:] == ("default", "topic", "config") for entry in entries):
        return "librdkafka", "it has default.topic.config"
    return None


def _sections(document: Document) -> dict[Prefix, list[Named]]:
    """The client settings by prefix, without the likes of a database's `retries`."""
    sections: dict[Prefix, list[Named]] = defaultdict(list)
    for entry in named_leaves(document.leaves, _ALL_NAMES):
        if not _OTHER_PARTIES.intersection(entry.prefix):
            sections[tuple(w for w in entry.prefix if not _FILLER.fullmatch(w))].append(entry)

    def is_kafkas(prefix: Prefix, entries: list[Named]) -> bool:
        if any(entry.spelling not in vocabulary.COMMON_WORDS for entry in entries):
            return True
        if not prefix:
            return len(sections) == 1 and document.syntax is not Syntax.SERVICE
        # Either `kafka.retries`, or a client by name, as in `producers.orders.retries`.
        return bool(_ABOUT_KAFKA.search(prefix[-1])) or any(
            word in ("producers", "consumers") for word in prefix
        )

    return {prefix: entries for prefix, entries in sections.items() if is_kafkas(prefix, entries)}


def _is_about(role: str, words: Prefix) -> bool:
    return any(role in word for word in words)
