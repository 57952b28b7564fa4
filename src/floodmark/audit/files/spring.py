"""Spring Boot's rules: which documents a profile switches on, and which property wins."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from floodmark.audit.clients import SPRING_PROPERTIES
from floodmark.audit.files.document import Document, Leaf
from floodmark.audit.files.values import Named
from floodmark.audit.model import Unreadable
from floodmark.audit.vocabulary import COMMON_WORDS, TERMS

_CONDITIONS = ("springconfigactivateonprofile", "springprofiles")
_PROFILES_MAX = 100


def is_spring(document: Document) -> bool:
    return any(leaf.words[:2] == ("spring", "kafka") for leaf in document.leaves)


def base_file(file: str) -> str | None:
    """The `application.yml` that an `application-prod.yml` adds to, if it is there."""
    path = Path(file)
    if path.name.startswith("application-"):
        for suffix in (path.suffix, ".properties", ".yml", ".yaml"):
            if (base := path.with_name(f"application{suffix}")).is_file():
                return str(base)
    return None


def profile_files(file: str) -> dict[str, list[str]]:
    """The likes of `application-prod.yml` beside an `application.yml`, from the weakest up."""
    path = Path(file)
    found: dict[str, list[str]] = {}
    if path.stem == "application":
        for suffix in (".yaml", ".yml", ".properties"):
            for other in sorted(path.parent.glob(f"application-*{suffix}")):
                found.setdefault(other.stem.removeprefix("application-"), []).append(str(other))
    return found


def switched_on(documents: Sequence[Document], chosen: Sequence[str]) -> list[str]:
    """The profiles that the user or the main file switches on, from the weakest up."""
    run = list(chosen or _active(documents[0]) or ["default"])
    return [*sorted(_with_groups(documents[0], run) - set(run)), *run]


def profiles(
    file: str, documents: Sequence[Document], chosen: Sequence[str], notes: list[str]
) -> Iterator[tuple[str, list[Document]]]:
    """Each way to run the application: a name for it, and its documents from the weakest up."""
    conditions = [_condition(document) for document in documents]
    known = sorted({name for text in conditions for name in re.findall(r"[\w.-]+", text)})
    if len(known) > _PROFILES_MAX:
        raise Unreadable(file, f"it has more than {_PROFILES_MAX} profiles.")
    if chosen and known and not set(chosen) & {*known, *profile_files(file), "default"}:
        problem = f"it has no profile {chosen[0]}, only {', '.join(known)}."
        raise Unreadable(file, f"{problem} For none of them, give --profile default.")
    if not chosen and file != documents[0].file:
        chosen = [Path(file).stem.removeprefix("application-")]
    if not chosen:
        chosen = _active(documents[0])
        if chosen and (others := [name for name in known if name not in chosen]):
            notes.append(
                f"{file}: checked the active profile. Use --profile for {', '.join(others)}."
            )
    runs = [chosen] if chosen else [["default"], *([n] for n in known if n != "default")]
    for run in runs:
        active = _with_groups(documents[0], run)
        pairs = zip(documents, conditions, strict=True)
        name = ",".join(run) if known else ""
        yield name, [document for document, text in pairs if _holds(text, active)]


def rank(entry: Named, role: str, notes: list[str]) -> int | None:
    """How strongly a property binds for a producer or a consumer, or None if it does not."""
    place, is_read = entry.leaf.place, entry.name in TERMS
    if entry.prefix[:2] != ("spring", "kafka"):
        if is_read and entry.spelling not in COMMON_WORDS:
            notes.append(f"{place}: {entry.name} is outside spring.kafka, so only code can use it.")
        return None
    ranks = {(): 0, ("properties",): 0, (role,): 1, (role, "properties"): 2}
    scope = entry.prefix[2:]
    if scope not in ranks:
        return None
    if "properties" in scope:
        # These keys reach the client as they are, and it knows no name with a dash.
        binds = "-" not in ".".join(entry.leaf.path).lower().rpartition("properties")[2]
    else:
        binds = bool(scope) and entry.spelling in SPRING_PROPERTIES
    if binds or not is_read:
        return ranks[scope]
    notes.append(f"{place}: this has no effect; write spring.kafka.{role}.properties.{entry.name}.")
    return None


def _under(document: Document, *keys: str) -> list[Leaf]:
    return [
        leaf
        for leaf in document.leaves
        if leaf.words[:1] == ("spring",) and "".join(leaf.words).rstrip("0123456789") in keys
    ]


def _names(leaves: Sequence[Leaf]) -> list[str]:
    return [name for leaf in leaves for name in re.findall(r"[\w.-]+", leaf.text or "")]


def _condition(document: Document) -> str:
    leaves = _under(document, *_CONDITIONS)
    for leaf in leaves:
        if "(" in (leaf.text or ""):
            raise Unreadable(leaf.place, "brackets in a profile expression are not supported.")
    return ",".join(leaf.text or "" for leaf in leaves)


def _active(document: Document) -> list[str]:
    """None, where the deployment decides."""
    leaves = _under(document, "springprofilesactive")
    return [] if any(re.search("[$@]", leaf.text or "") for leaf in leaves) else _names(leaves)


def _with_groups(document: Document, run: Sequence[str]) -> set[str]:
    groups = ("springprofilesgroup" + re.sub(r"[\W_]", "", name.lower()) for name in run)
    return {*run, *_names(_under(document, "springprofilesinclude", *groups))}


def _holds(condition: str, active: set[str]) -> bool:
    return not condition or any(
        all((term.strip(" !\"'") in active) != ("!" in term) for term in option.split("&"))
        for option in re.split("[,|]", condition)
    )


def merged(documents: Sequence[Document]) -> Document:
    """One document, in which a later one's keys replace an earlier one's."""
    leaves: list[Leaf] = []
    for document in documents:
        replaced = {"".join(leaf.words) for leaf in document.leaves}
        leaves = [leaf for leaf in leaves if "".join(leaf.words) not in replaced] + document.leaves
    return replace(documents[-1], leaves=leaves)
