"""An application's files: where the others are, given one of them, and how to read each."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from floodmark.audit.files.documents import Document, Leaf, read_documents, read_text
from floodmark.audit.model import Library, Notes, Settings, Unreadable, Value

SUFFIXES = (".properties", ".yml", ".yaml")
#: The names by which Spring or Quarkus finds a file.
CONVENTIONAL = re.compile(r"(application(-.+)?|bootstrap|microprofile-config)\.(properties|ya?ml)")
RESOURCES = "src/main/resources"
_FILES_MAX = 200

_BUILD_FILES = ("pom.xml", "build.gradle", "build.gradle.kts", "gradle.properties")
#: The client comes first, since its version overrules Spring's.
_BEFORE_A_VERSION = {
    "java": r"kafka-clients|(?<!spring\.)kafka[.-]?(?:clients[.-]?)?version",
    "spring": r"spring-boot-(?:starter-parent|dependencies|gradle-plugin)|springframework\.boot"
    r"|spring[.-]?boot[.-]?version",
}
_VERSION = r"(?:</artifactId>|version|[\s<>:='\"()\]]){1,100}+(\d{1,3}(?:\.\d{1,3}){1,2})"
_MAKES_SHARE_CONSUMER = re.compile(
    rb"(?m)^\s*import\s+org\.(springframework\.kafka\.[\w.]*Share(Consumer|KafkaListener)\w*Factory"
    rb"|apache\.kafka\.clients\.consumer\.KafkaShareConsumer)\b"
)
_ACKNOWLEDGES = re.compile(rb'"explicit"|ShareAckMode\.MANUAL|ShareAcknowledgment\(true\)')


@dataclass
class Project:
    """In a Maven or Gradle project the class path is src/main/resources, and the application
    starts in the project's directory. Anywhere else, one directory serves as both."""

    file: str
    label: str
    notes: Notes
    classpath: Path = Path()
    directory: Path = Path()
    #: A container's files by their paths. It then has no others.
    packed: Mapping[str, list[Document]] | None = None
    #: The directory of its Maven or Gradle project, if its sources are at hand.
    sources: Path | None = None
    _listed: dict[Path, list[str]] = field(default_factory=dict)
    _parsed: dict[Path, list[Document]] = field(default_factory=dict)

    @classmethod
    def around(cls, file: str, notes: Notes) -> "Project":
        home = Path(file).parent
        if home.resolve().name in ("config", "META-INF"):
            home = _up(home, 1)
        classpath = directory = home
        if home.resolve().match(RESOURCES):
            directory = _up(home, 3)
        elif (home / RESOURCES).is_dir():
            classpath = home / RESOURCES
        sources = directory if classpath != directory else None
        return cls(file, file, notes, classpath, directory, sources=sources)

    @property
    def is_conventional(self) -> bool:
        """Under any other name, a file beside it may well belong to another application."""
        return self.packed is not None or bool(CONVENTIONAL.fullmatch(Path(self.file).name))

    def is_packed_at(self, location: str) -> bool:
        """Whether a location can only be the one place where a container's files are."""
        is_one = re.fullmatch(r"(optional:)?(file:)?[^:,;]+", location)
        names = self._names_in(Path("config")) if self.packed else []
        return bool(names and is_one and location.rpartition("/")[2] in ("", *names))

    def has(self, file: Path) -> bool:
        return os.path.isfile(file) if self.packed is None else str(file) in self.packed

    def files_in(self, directory: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
        files = (directory / name for name in self._names_in(directory))
        return [file for file in files if file.suffix in suffixes and self.has(file)]

    def directories_in(self, directory: Path) -> list[Path]:
        paths = (directory / name for name in self._names_in(directory) if name[:2] != "..")
        return [path for path in paths if self.packed is None and os.path.isdir(path)]

    def profiles_of(self, file: Path, suffixes: Collection[str]) -> list[str]:
        """Those that have their own version of a file."""
        stems = (other.stem for other in self.files_in(file.parent, suffixes))
        return [stem[len(file.stem) + 1 :] for stem in stems if stem.startswith(f"{file.stem}-")]

    def read(self, file: Path, format: str | None = None) -> list[Document]:
        if self.packed is not None:
            return self._parsed.setdefault(file, self.packed[str(file)])
        if file not in self._parsed:
            if len(self._parsed) == _FILES_MAX:
                raise Unreadable(self.file, f"it brings in more than {_FILES_MAX} files.")
            self._parsed[file] = read_documents(str(file), format)
            if file.resolve() != Path(self.file).resolve():
                self.notes.append(f"{file}: read with {self.file}.")
        return self._parsed[file]

    def conventional_leaves(self) -> list[Leaf]:
        """Enough of the project to tell its framework."""
        homes = dict.fromkeys(
            (self.classpath, self.classpath / "config", self.directory / "config")
        )
        files = [file for home in homes for file in self.files_in(home) if self.is_conventional]
        main = [file for file in files if file.stem in ("application", "bootstrap")]
        leaves = [leaf for file in main for d in self.read(file) for leaf in d.leaves]
        if any(leaf.words[:1] in (("spring",), ("quarkus",), ("mp",)) for leaf in leaves):
            return leaves
        files = [file for file in files if CONVENTIONAL.fullmatch(file.name)]
        return [leaf for file in files for d in self.read(file) for leaf in d.leaves]

    def other_packed_documents(self) -> list[Document]:
        """Those of a container's files that its framework has no reason to read."""
        files = {Path(path): documents for path, documents in (self.packed or {}).items()}
        others = (f for f in files if f not in self._parsed and not CONVENTIONAL.fullmatch(f.name))
        return [document for file in others for document in files[file]]

    def _names_in(self, directory: Path) -> list[str]:
        if self.packed is not None:
            return sorted(path.name for path in map(Path, self.packed) if path.parent == directory)
        try:
            if directory not in self._listed and os.path.isdir(directory):
                self._listed[directory] = sorted(os.listdir(directory))
            return self._listed.get(directory, [])
        except OSError as error:
            raise Unreadable(str(directory), f"{error.strerror}.") from None


def _up(directory: Path, steps: int) -> Path:
    return Path(os.path.normpath(directory.joinpath(*[".."] * steps)))


def share_consumer_in(project: Path) -> Settings:
    """Spring Boot has no property for a share consumer, so only the sources that make one tell."""
    found = Settings()
    for file in sorted(f for kind in ("java", "kt") for f in project.glob(f"src/main/**/*.{kind}")):
        try:
            source = file.read_bytes() if file.is_file() else b""
        except OSError as error:
            raise Unreadable(str(file), f"{error.strerror}.") from None
        if _MAKES_SHARE_CONSUMER.search(source):
            found["share-group"] = Value("share-group", "code", str(file))
            if _ACKNOWLEDGES.search(source):
                mode = "share.acknowledgement.mode"
                found[mode] = Value(mode, "explicit", str(file))
    return found


def library_of_build(project: Path, is_spring: bool, notes: Notes) -> Library | None:
    """The version of Spring Boot or of the Java client that a Maven or Gradle build asks for.

    A module may leave its versions to the directory above it.
    """
    paths = (os.path.normpath(project / up / name) for up in (".", "..") for name in _BUILD_FILES)
    files = [path for path in paths if os.path.isfile(path)]
    # A build chooses its own encoding, and all that is looked for here is ASCII.
    texts = {file: re.sub(r"(?s)<!--.*?(-->|\Z)", "", read_text(file, "latin-1")) for file in files}
    for name in ("java", "spring") if is_spring else ("java",):
        for file, text in texts.items():
            if match := re.search(f"(?i)(?<![\\w-])(?:{_BEFORE_A_VERSION[name]}){_VERSION}", text):
                version = tuple(map(int, match[1].split(".")))
                if name == "java" and version >= (5,):  # Confluent's number is four ahead.
                    version = (2, 0) if version < (7,) else (version[0] - 4, *version[1:])
                notes.append(f"{file}: it builds with {Library(name, version)}. See --client.")
                return Library(name, version)
    return None
