"""What an audit looks at, and what it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

UNLIMITED = "unlimited"


class Unreadable(Exception):
    """Input that cannot be used. It names a place and never quotes it: that may hold a secret."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"Cannot read {place}: {problem}")


@dataclass(frozen=True, slots=True)
class NotJudged:
    """Input that bears on the verdict and was not understood, so that there is no all-clear.

    Its texts may name files, keys and variables, and never quote a value: that may be a secret.
    """

    place: str
    #: A short name for what stands there, such as `env_file`.
    what: str
    why: str
    fix: str


#: What a reader has to say beside the settings. A plain text must not bear on the verdict.
Notes = list[str | NotJudged]


@dataclass(frozen=True, slots=True)
class Context:
    """What the user has said beside the files, and where their readers leave notes."""

    variables: Mapping[str, str]
    server: str | None
    notes: Notes
    profiles: Sequence[str] = ()

    def cannot_judge(self, place: str, what: str, why: str, fix: str) -> None:
        self.notes.append(NotJudged(place, what, why, fix))


class Risk(StrEnum):
    LOSS = "loss"
    DUPLICATE = "duplicate"
    REORDER = "reorder"
    STALL = "stall"
    #: What could not be judged may hide any of the others.
    ANY = "any"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    risk: Risk
    severity: Severity
    setting: str
    value: str
    origin: str
    why: str
    fix: str


@dataclass(frozen=True, slots=True)
class Value:
    """A setting's effective value, in one spelling that is safe to print."""

    name: str
    text: str
    origin: str
    is_default: bool = False

    @property
    def is_known(self) -> bool:
        return not self.text.startswith("$")


class Settings(dict[str, Value]):
    """`text` and `number` give None for a value that is absent or left to a variable."""

    def __or__(self, other: Mapping[str, Value]) -> "Settings":  # type: ignore[override]
        return Settings({**self, **other})

    def over_defaults(self, defaults: Mapping[str, str], owner: object) -> "Settings":
        origin = f"default of {owner}"
        return Settings({n: Value(n, text, origin, True) for n, text in defaults.items()} | self)

    def text(self, name: str) -> str | None:
        value = self.get(name)
        return value.text if value and value.is_known else None

    def number(self, name: str) -> int | None:
        text = self.text(name)
        if text is None:
            return None
        return 2**63 - 1 if text == UNLIMITED else int(text)


@dataclass(frozen=True, slots=True)
class Library:
    """A client library. An empty version stands for the newest."""

    name: str
    version: tuple[int, ...] = ()
    #: The Java client under Spring, if the user named it.
    core: "Library | None" = None

    def __str__(self) -> str:
        own = f"{self.name} {'.'.join(map(str, self.version))}".rstrip()
        return f"{own} on {self.core}" if self.core else own

    def is_before(self, *version: int) -> bool:
        return bool(self.version) and (*self.version, 0, 0)[: len(version)] < version


@dataclass(frozen=True, slots=True)
class Client:
    label: str
    #: `producer` or `consumer`.
    role: str
    library: Library
    settings: Settings
    #: Settings that the library refuses beside idempotence.
    conflicts: Sequence[Value] = ()
    #: Whether the consumer is a member of a share group.
    is_share: bool = False


class Purpose(Enum):
    RECORDS = auto()
    NEW_TOPICS = auto()
    OFFSETS = auto()
    TRANSACTIONS = auto()
    SHARE_STATE = auto()


@dataclass(frozen=True, slots=True)
class Partition:
    index: int
    leader: int | None
    replicas: Sequence[int]
    isr: Sequence[int]


@dataclass(frozen=True, slots=True)
class Topic:
    """A topic, or what a broker would give a new one. Only Floodmark's have `durability`.

    Settings go by their topic-level names, and the replica count by `replication.factor`.
    """

    label: str
    purpose: Purpose
    settings: Settings
    partitions: Sequence[Partition] = ()
    #: Whether it may well never exist, so that its faults are only warnings.
    is_hypothetical: bool = False


@dataclass(frozen=True, slots=True)
class Broker:
    """The machine that it runs on, where that is known, is the setting `host`."""

    label: str
    settings: Settings


@dataclass(frozen=True, slots=True)
class ShareGroup:
    """A queue's group, or what brokers would give one. Its dead-letter topic is `none`, `default`
    or `named`."""

    label: str
    settings: Settings
    is_on_floodmark: bool
    #: False if it may have settings of its own, which are out of sight.
    is_seen: bool = True
    #: Whether it may well never exist like this, so that its faults are only warnings.
    is_hypothetical: bool = False
    #: What must be done before letters can be written to the topic that it names.
    letter_obstacle: str = ""


@dataclass(frozen=True, slots=True)
class Backlog:
    """A partition in which a group has not read what retention deletes next, or has deleted."""

    group: str
    topic: str
    partition: int
    limit: Value
    deleted: int = 0


@dataclass(frozen=True, slots=True)
class TemporaryData:
    """Data in a place that does not outlive its container, or that the system clears."""

    owner: str
    storage: Value
    #: The directory that needs a volume, if the broker runs in a container.
    directory: str = ""
    #: False if it holds no more than a store's metadata.
    is_certain: bool = True


@dataclass(frozen=True, slots=True)
class Cluster:
    brokers: Mapping[int, Broker]
    topics: Sequence[Topic]
    #: The number of brokers, where all of them are in sight.
    size: int | None = None
    backlogs: Sequence[Backlog] = ()
    temporary_data: Sequence[TemporaryData] = ()
    #: None unless the cluster is live.
    share_groups: Sequence[ShareGroup] | None = None


@dataclass(slots=True)
class Setup:
    producers: list[Client] = field(default_factory=list)
    consumers: list[Client] = field(default_factory=list)
    clusters: list[Cluster] = field(default_factory=list)
    notes: Notes = field(default_factory=list)
    share_consumers: list[Client] = field(default_factory=list)

    @property
    def topics(self) -> list[Topic]:
        return [topic for cluster in self.clusters for topic in cluster.topics]
