"""Notes on a default dead-letter topic whose letters it holds, so that reading them can be refused.

The note is made in the commit that lets the topic take letters, so no broker knows the one without
the other. It is stored among the topic's settings, which a restore recovers from the data
directories, but no client sees, sets or removes it.
"""

from collections.abc import Iterable, Mapping

from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import Topic
from floodmark.config.group import DEAD_LETTER_SUFFIX, default_dead_letter_topic
from floodmark.config.topic import NAME_LENGTH_MAX, takes_dead_letters
from floodmark.protocol.identifiers import id_from_text, id_to_text

#: The source's id, or empty while no topic has had its name. An id, because a later topic of that
#: name may have other readers.
LETTERS_OF = "floodmark.letters.of"


def source_for(image: MetadataImage, name: str) -> Topic | None:
    """The topic whose default dead-letter topic has this name."""
    if not name.endswith(DEAD_LETTER_SUFFIX):
        return None
    stem = name.removesuffix(DEAD_LETTER_SUFFIX)
    names: Iterable[str] = [stem] if stem in image.topics else []
    if len(name) == NAME_LENGTH_MAX:  # It may have been shortened.
        names = [other for other in image.topics if other.startswith(stem[:200])]
    sources = [other for other in names if default_dead_letter_topic(other) == name]
    return image.topics[max(sources, key=len)] if sources else None


def noted_source(image: MetadataImage, topic: Topic) -> Topic | None:
    """The topic whose letters this one holds, unless that has been deleted."""
    note = topic.settings.get(LETTERS_OF)
    return image.topics_by_id.get(id_from_text(note)) if note else None


def source_name(image: MetadataImage, topic: Topic) -> str | None:
    """For a topic with a note, the name by whose ACLs its letters are judged, if there is one."""
    if not topic.settings[LETTERS_OF] and len(topic.name) < NAME_LENGTH_MAX:
        return topic.name.removesuffix(DEAD_LETTER_SUFFIX)
    source = noted_source(image, topic)
    return source.name if source else None


def without_note(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in settings.items() if name != LETTERS_OF}


def with_note(
    image: MetadataImage, name: str, settings: Mapping[str, str], present: Mapping[str, str]
) -> dict[str, str]:
    """What to store for a topic that is given `settings` in place of the `present` ones."""
    note = present.get(LETTERS_OF)
    if not note and name.endswith(DEAD_LETTER_SUFFIX) and takes_dead_letters(settings):
        source = source_for(image, name)
        note = id_to_text(source.topic_id) if source else ""
    return dict(settings) if note is None else {**settings, LETTERS_OF: note}
