"""Finds the producers or the consumers in a file, with the reader of the program that owns it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from floodmark.audit import clients, vocabulary
from floodmark.audit.files.applications import (
    plain,
    programs,
    quarkus_config,
    smallrye,
    spring_cloud_stream,
    spring_config,
    spring_kafka,
    unread,
)
from floodmark.audit.files.applications.application import CLIENTS_MAX, Application, Found, under
from floodmark.audit.files.applications.project import library_of_build, share_consumer_in
from floodmark.audit.files.documents import Document, Syntax
from floodmark.audit.model import Client, Context, Library, NotJudged, Unreadable

#: For each decisive setting, what a guessed library lets pass, and what is safe in any.
_DECISIVE = {
    "acks": ("all", "all"),
    "enable.idempotence": ("true", "true"),
    "enable.auto.commit": ("true", "false"),
}
_FRAMEWORKS = ("spring", "kafka-streams")
#: The images of brokers, and of the tools that look at them.
_TOOLS = re.compile(
    r"(?i)(^|/)(kafka|cp-[\w-]+|floodmark|kafka-?(ui|cat|manager|(lag-)?exporter)|kafdrop|akhq|kcat"
    r"|kowl|(redpandadata/|conduktor-)console|kminion|burrow|karapace|apicurio[\w-]*)(:[^/]*)?$"
)


class ClientFiles:
    def __init__(self, context: Context) -> None:
        self._context, self._notes = context, context.notes

    def read(self, role: str, file: str, library: Library | None) -> list[Client]:
        """The role is `producer` or `consumer`."""
        if library and library.name == "java" and library.version >= (5,):
            self._notes.append(
                f"{library} was judged as the newest. If that is Confluent's number, give "
                "Apache Kafka's: Confluent's 5 and 6 are Kafka 2, with weaker defaults."
            )
        before = len(self._notes)
        parts = list(programs.programs(file, self._context))
        if len(parts) > CLIENTS_MAX:
            raise Unreadable(file, f"it has more than {CLIENTS_MAX} documents or services.")
        found = [(part, one) for part in parts for one in self._find(part, role, library)]
        if not found and not any(isinstance(n, NotJudged) for n in self._notes[before:]):
            raise Unreadable(file, f"it has no setting of a Kafka {role}.")
        unsure = {id(part): part for part, one in found if not one.is_certain}
        may_be = {key for key, part in unsure.items() if self._may_be(role, part)}
        kept = [(part, one) for part, one in found if one.is_certain or id(part) in may_be] or found
        judged = {one.label for _, one in kept}
        for _, one in found:
            if not one.is_certain:
                outcome = "its defaults were judged" if one.label in judged else "it was left out"
                self._notes.append(f"{one.label}: it sets nothing for a {role}, so {outcome}.")
        return [each for program, one in kept for each in self._clients(role, one, program)]

    def _may_be(self, role: str, program: programs.Program) -> bool:
        """Whether a program that only connects may have the role, being nothing else."""
        if _TOOLS.search(program.image or ""):
            return False
        aside = ClientFiles(replace(self._context, notes=[]))
        return not any(f.is_certain for f in aside._find(program, vocabulary.OPPOSITE[role], None))

    def _find(self, program: programs.Program, role: str, named: Library | None) -> Iterator[Found]:
        project, environment, context = program.project, program.environment, self._context
        framework = _framework(program, named)
        if project.sources and not (named and (named.version or not clients.is_on_java(named))):
            is_spring = framework == "spring"
            named = library_of_build(project.sources, is_spring, self._notes) or named
        core = clients.java_under(named)
        if framework is None:
            for document in _joined(program.documents):
                yield from self._plain(document, role, named)
            return
        if framework == "spring":
            for app in spring_config.runs(project, environment, context):
                boots = list(spring_kafka.find(app, role, named))
                found = list(spring_cloud_stream.find(app, role, core))
                # Beside the binder, `spring.kafka` may be there only for the binder's sake.
                found += boots if not found or spring_kafka.is_used(app, role) else ()
                found += spring_kafka.find_streams(app, role, core)
                yield from self._with_the_rest(app, found, role, named)
        else:
            for other in quarkus_config.runs(project, environment, context):
                found = list(smallrye.find(other, role, core, framework == "quarkus"))
                yield from self._with_the_rest(other, found, role, named)
        for document in _joined(project.other_packed_documents()):
            yield from self._plain(document, role, named)

    def _with_the_rest(
        self, app: Application, found: list[Found], role: str, named: Library | None
    ) -> list[Found]:
        """A framework's clients, once all that its readers have left is accounted for."""
        rest = app.finish()
        if not found:
            # The application's code may build a client from keys of its own.
            strongest = list({leaf.letters: leaf for leaf in rest}.values())
            core = named and (clients.java_under(named) if named.name == "spring" else named)
            found = self._plain(Document(app.label, Syntax.TREE, strongest), role, core)
            return [one._replace(is_certain=one.is_certain or not app.is_service) for one in found]
        if not (named and named.version):
            self._notes.append(f"Assumed the newest {found[0].library.name}. See --client.")
        self._notes.extend(unread.other_programs(rest))
        self._notes.extend(unread.settings(rest, role))
        return found

    def _plain(self, document: Document, role: str, named: Library | None) -> list[Found]:
        if others := list(unread.other_programs(document.leaves)):
            self._notes.extend(others)
            return []
        found, rest = plain.find(document, role, named, self._context)
        self._notes.extend(unread.settings(rest, role))
        return found

    def _clients(self, role: str, found: Found, program: programs.Program) -> list[Client]:
        self._notes.extend(program.unseen)
        label, library, settings = found.label, found.library, found.settings
        if role == "producer":
            built = [clients.producer(label, library, settings)]
        else:
            if library.name == "spring" and program.project.sources:
                settings = share_consumer_in(program.project.sources) | settings
            built = clients.consumers(label, library, settings)
        for name in ("share.auto.offset.reset", "share.isolation.level"):
            if name in settings and clients.is_on_java(library):
                remedy = "set it on the group, with `floodmark groups alter`"
                self._notes.append(f"{settings[name].origin}: a client ignores {name}; {remedy}.")
        self._name_doubts(built[0], found, program)
        return built

    def _name_doubts(self, client: Client, found: Found, program: programs.Program) -> None:
        for name in found.doubtful:
            value, (favourable, safe) = client.settings.get(name), _DECISIVE[name]
            is_guess = value and (client.role == "consumer" or value.origin.startswith("default"))
            if is_guess and client.settings.text(name) == favourable:
                why = "The file does not show which client reads it, and clients differ in this."
                fix = f"Name the client with --client, or set {name}={safe}."
                self._context.cannot_judge(found.label, name, why, fix)
        if program.image is not None and found.library.name in _FRAMEWORKS:
            acks = client.settings.get("acks")
            if acks.origin.startswith("default") if acks else not found.is_certain:
                why = "Its settings are left to the files in its image, which are out of sight."
                fix = "Audit the application's own files instead"
                fix += ", or give the container acks=all." if acks else "."
                self._context.cannot_judge(found.label, "image", why, fix)


def _framework(program: programs.Program, named: Library | None) -> str | None:
    """`spring`, `quarkus`, or `smallrye` for Reactive Messaging in another server."""
    project = program.project
    siblings = project.conventional_leaves()
    written = [leaf for document in program.documents for leaf in document.leaves] + siblings
    leaves = [quarkus_config.split_profiles(leaf)[1] for leaf in written]
    has_profile_keys = any(leaf.path[0].startswith("%") for leaf in written if leaf.path)
    if under(leaves, "quarkus") or (named and named.name == "quarkus"):
        return "quarkus"
    if under(leaves, "mp.messaging"):
        return "smallrye" if Path(project.file).name.startswith("microprofile") else "quarkus"
    if under(leaves, "spring"):
        return "spring"
    if under(leaves, "kafka-streams") or (has_profile_keys and under(leaves, "kafka")):
        return "quarkus"
    # Whatever has several application files most likely ranks them as Spring does.
    return "spring" if len({leaf.file for leaf in siblings}) > 1 else None


def _joined(documents: list[Document]) -> list[Document]:
    """Only Spring divides a properties file, at `#---`."""
    joined: list[Document] = []
    for document in documents:
        if joined and document.syntax is Syntax.PROPERTIES and document.file == joined[-1].file:
            document = replace(document, leaves=joined.pop().leaves + document.leaves)
        joined.append(document)
    return joined
