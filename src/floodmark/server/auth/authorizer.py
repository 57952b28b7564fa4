"""Decides what a principal may do, as Kafka's StandardAuthorizer does.

A super user may do anything. Otherwise one DENY outweighs every ALLOW, and without an ALLOW the
answer is no. Decisions are cached, and the cache is dropped in the step that changes the image.

One rule is not Kafka's. Nobody chose the name of a queue's default dead-letter topic, so a pattern
that happens to cover it opens it only to those who may read the topic that its letters came from.
"""

import ipaddress
import logging
from collections.abc import Sequence
from typing import NamedTuple

from floodmark.cluster.letter_topics import LETTERS_OF, source_name
from floodmark.cluster.records import Acl, MetadataRecord, Topic
from floodmark.cluster.view import ClusterView
from floodmark.config.group import DEAD_LETTER_SUFFIX
from floodmark.runtime.environment import Environment
from floodmark.runtime.log_limiter import LogLimiter
from floodmark.server.auth.acls import (
    CLUSTER_NAME,
    EVERY_USER,
    WILDCARD,
    Operation,
    PatternType,
    Permission,
    ResourceType,
)

logger = logging.getLogger(__name__)

#: The broker, when it asks its own handlers. A client's principal always begins with "User:".
ITSELF = "Broker:itself"

DECISIONS_MAX = 50_000
#: Clients choose the names, so long ones are decided afresh. Every topic's name is shorter.
CACHED_NAME_CHARS_MAX = 255
#: Dead letters of dead letters are followed this far to their source.
LETTER_DEPTH_MAX = 8
_READ_TOPIC = Operation.READ, ResourceType.TOPIC

#: In each window, this many different denials are logged. A client that retries has one line.
DENIAL_WINDOW_S = 10.0
DENIAL_LINES_MAX = 20
_SHOWN_CHARS_MAX = 255

#: To allow one of these is also to allow the other. To deny it says nothing of the other.
_IMPLIES: dict[int, Operation] = {
    Operation.READ: Operation.DESCRIBE,
    Operation.WRITE: Operation.DESCRIBE,
    Operation.DELETE: Operation.DESCRIBE,
    Operation.ALTER: Operation.DESCRIBE,
    Operation.ALTER_CONFIGS: Operation.DESCRIBE_CONFIGS,
}


class _Entry(NamedTuple):
    host: str
    operation: int
    is_allowed: bool


#: The ACLs of one pattern, by principal.
_Entries = dict[str, list[_Entry]]


class _Patterns:
    """The ACLs of one type of resource."""

    def __init__(self) -> None:
        self.literals: dict[str, _Entries] = {}
        self.prefixes: dict[str, _Entries] = {}
        self._prefix_lengths: set[int] = set()

    def add(self, acl: Acl) -> None:
        patterns = self.literals
        if acl.pattern_type == PatternType.PREFIXED:
            patterns = self.prefixes
            self._prefix_lengths.add(len(acl.resource_name))
        entry = _Entry(_canonical(acl.host), acl.operation, acl.permission == Permission.ALLOW)
        patterns.setdefault(acl.resource_name, {}).setdefault(acl.principal, []).append(entry)

    def covering(self, name: str, *, is_prefix: bool = False) -> list[_Entries]:
        """The patterns that cover a name or, if it is a prefix, every name that begins with it."""
        found = [self.prefixes.get(name[:n]) for n in self._prefix_lengths if n <= len(name)]
        found += self.literals.get(WILDCARD), None if is_prefix else self.literals.get(name)
        return [entries for entries in found if entries]


class Authorizer:
    def __init__(self, environment: Environment, view: ClusterView) -> None:
        self.is_on: bool = view.settings.has_acls
        #: Rises whenever a decision may change, for those who keep decisions of their own.
        self.generation = 0
        self._environment = environment
        self._view = view
        self._super_users = frozenset(
            (ITSELF, *map(str.strip, view.settings.super_users.split(";")))
        ) - {""}
        self._allows_by_default: bool = view.settings.allow_everyone_if_no_acl_found
        self._index: dict[int, _Patterns] | None = None
        self._decisions: dict[tuple[str, str, int, int, str | None], bool] = {}
        #: The topics on whose existence a decision about their dead letters rests.
        self._sources: set[str] = set()
        self._log_limiter = LogLimiter(
            DENIAL_WINDOW_S,
            keys_max=DENIAL_LINES_MAX,
            on_dropped=lambda count: logger.warning("%d earlier denials were not logged", count),
        )
        view.listeners.append(self._on_change)

    def allows(
        self, principal: str, host: str, operation: Operation, kind: ResourceType, name: str
    ) -> bool:
        if not self.is_on:
            return True
        key = principal, host, operation, kind, name
        decision = self._decisions.get(key)
        if decision is None:
            decision = principal in self._super_users or (
                self._may_read_topic(principal, host, name)
                if (operation, kind) == _READ_TOPIC
                else self._acls_allow(principal, host, operation, kind, name)
            )
            if len(name) <= CACHED_NAME_CHARS_MAX:
                self._remember(key, decision)
        return decision

    def may_describe_topic(self, principal: str, host: str, name: str) -> bool:
        return self.allows(principal, host, Operation.DESCRIBE, ResourceType.TOPIC, name)

    def may_disclose_topic(self, principal: str, host: str, name: str) -> bool:
        """Whether it may read the topic, or could give itself that right."""
        return self.allows(principal, host, *_READ_TOPIC, name) or self.allows(
            principal, host, Operation.ALTER, ResourceType.CLUSTER, CLUSTER_NAME
        )

    def allows_some(
        self, principal: str, host: str, operation: Operation, kind: ResourceType
    ) -> bool:
        """Whether there is any name, in use or not, for which `allows` would say yes."""
        if not self.is_on or principal in self._super_users:
            return True
        key = principal, host, operation, kind, None
        decision = self._decisions.get(key)
        if decision is None:
            patterns, host = self._patterns(kind), _canonical(host)
            decision = (self._allows_by_default and WILDCARD not in patterns.literals) or any(
                _decide(patterns.covering(name, is_prefix=is_prefix), principal, host, operation)
                for is_prefix, names in ((False, patterns.literals), (True, patterns.prefixes))
                for name, entries in names.items()
                if principal in entries or EVERY_USER in entries
            )
            self._remember(key, decision)
        return decision

    def topic_name(self, topic_id: bytes) -> str | None:
        """ACLs name topics, so a request that gives an id is judged by this."""
        topic = self._view.image.topics_by_id.get(topic_id)
        return topic.name if topic else None

    def report_denial(
        self, principal: str, host: str, operation: Operation, kind: ResourceType, name: str
    ) -> None:
        self._environment.meters.denials += 1
        principal, name = principal[:_SHOWN_CHARS_MAX], name[:_SHOWN_CHARS_MAX]
        denial = operation.name, kind.name, name, principal, host
        if self._log_limiter.allows(self._environment.clock.monotonic(), denial):
            hint = self._hint_on_letters(name) if (operation, kind) == _READ_TOPIC else ""
            logger.warning("Denied %s on %s %r to %r from %s%s", *denial, hint)

    def _acls_allow(
        self, principal: str, host: str, operation: Operation, kind: ResourceType, name: str
    ) -> bool:
        if covering := self._patterns(kind).covering(name):
            return _decide(covering, principal, _canonical(host), operation)
        return self._allows_by_default

    def _may_read_topic(self, principal: str, host: str, name: str) -> bool:
        image, literals = self._view.image, self._patterns(ResourceType.TOPIC).literals
        for _ in range(LETTER_DEPTH_MAX + 1):
            if not self._acls_allow(principal, host, *_READ_TOPIC, name):
                return False
            topic = image.topics.get(name)
            if topic is None or LETTERS_OF not in topic.settings:
                return True
            if _decide([literals.get(name, {})], principal, _canonical(host), Operation.READ):
                return True
            if (source := source_name(image, topic)) is None:
                return False
            name = source
            self._sources.add(name)
        return False

    def _hint_on_letters(self, name: str) -> str:
        topic = self._view.image.topics.get(name)
        if topic is None or LETTERS_OF not in topic.settings:
            return ""
        literal = "an ACL that gives its whole name"
        if source := source_name(self._view.image, topic):
            return (
                f". It holds the dead letters of {source!r}, so that takes {literal}, or READ"
                " on both topics"
            )
        return f". It is for the dead letters of a topic that is not there, so that takes {literal}"

    def _remember(self, key: tuple[str, str, int, int, str | None], decision: bool) -> None:
        if len(self._decisions) >= DECISIONS_MAX:
            self._decisions.clear()
        self._decisions[key] = decision

    def _patterns(self, kind: ResourceType) -> _Patterns:
        if self._index is None:
            self._index = {each: _Patterns() for each in ResourceType}
            for acl in self._view.image.acls.values():
                if patterns := self._index.get(acl.resource_type):
                    patterns.add(acl)
        return self._index[kind]

    def _on_change(self, changed: Sequence[MetadataRecord]) -> None:
        if not self.is_on:
            return
        has_acls = any(isinstance(record, Acl) for record in changed)
        if has_acls:
            self._index = None
        names = (record.name for record in changed if isinstance(record, Topic))
        if has_acls or any(n.endswith(DEAD_LETTER_SUFFIX) or n in self._sources for n in names):
            self.generation += 1
            self._decisions.clear()
            self._sources.clear()


def _decide(covering: list[_Entries], principal: str, host: str, operation: Operation) -> bool:
    is_allowed = False
    for entries in covering:
        for entry in (*entries.get(principal, ()), *entries.get(EVERY_USER, ())):
            if entry.host not in (host, WILDCARD):
                continue
            if entry.operation in (operation, Operation.ALL):
                if not entry.is_allowed:
                    return False
                is_allowed = True
            elif entry.is_allowed and _IMPLIES.get(entry.operation) == operation:
                is_allowed = True
    return is_allowed


def _canonical(host: str) -> str:
    """An IPv6 address has many spellings, and a DENY must hold for whichever was used."""
    if ":" not in host:
        return host
    try:
        address = ipaddress.IPv6Address(host.partition("%")[0])
    except ValueError:
        return host
    return str(address.ipv4_mapped or address)
