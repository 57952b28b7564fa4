"""Chooses the topic for a share group's dead letters, and creates it if that is allowed.

No letter goes to a topic that has not consented, that could drop it, or that was chosen by someone
who may not read its record. A refusal leaves the record waiting, and says what would free it.
"""

from collections.abc import Callable
from typing import NamedTuple

from floodmark.cluster.controller.administration import Administration
from floodmark.cluster.controller.config_edits import ResourceType
from floodmark.cluster.letter_topics import LETTERS_OF, noted_source
from floodmark.cluster.records import Topic
from floodmark.cluster.view import ClusterView
from floodmark.config.group import DEAD_LETTER_TOPIC, dead_letter_topic, default_dead_letter_topic
from floodmark.config.topic import TAKES_DEAD_LETTERS
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId

#: Whether a principal, from a host, may hand a topic's records to others.
MayDisclose = Callable[[str, str, str], bool]


class Destination(NamedTuple):
    topic: Topic
    partition_id: PartitionId
    copies_records: bool


class LetterRouter:
    def __init__(
        self, view: ClusterView, administration: Administration, may_disclose: MayDisclose
    ) -> None:
        self._view = view
        self._administration = administration
        self._may_disclose = may_disclose

    async def destination(self, group_id: str, source_id: PartitionId) -> Destination:
        image = self._view.image
        while True:
            source, name, is_default = self._choose(group_id, source_id)
            if (topic := image.topics.get(name)) is None:
                await self._create(name, source, is_default)
                continue
            self._check_topic(topic)
            if not is_default or topic.settings.get(LETTERS_OF):
                break
            # It was made before its source. Any edit notes which topic that is.
            await self._administration.configure(ResourceType.TOPIC, name, lambda same: same)
        if is_default and noted_source(image, topic) not in (None, source):
            raise _refusal(
                f"Topic {name} holds the dead letters of another topic. Name one for these in the"
                f" group's {DEAD_LETTER_TOPIC}."
            )
        partition_id = PartitionId(topic.topic_id, source_id.partition % len(topic.assignment))
        settings = self._view.group_settings(group_id)
        return Destination(topic, partition_id, settings.errors_deadletterqueue_copy_record_enable)

    def _choose(self, group_id: str, source_id: PartitionId) -> tuple[Topic, str, bool]:
        """The record's topic, the name of its letter's, and whether that is the default one."""
        view = self._view
        if (source := view.image.topics_by_id.get(source_id.topic_id)) is None:
            raise KafkaError(ErrorCode.UNKNOWN_TOPIC_ID, "The record's topic has been deleted.")
        named = view.group_settings(group_id).errors_deadletterqueue_topic_name
        name = dead_letter_topic(named, source.name)
        if name == default_dead_letter_topic(source.name):
            return source, name, True
        prefix = view.settings.errors_deadletterqueue_topic_name_prefix
        if not name.startswith(prefix):
            raise _refusal(
                f"The group's {DEAD_LETTER_TOPIC} is {name}, and the broker's"
                f" {DEAD_LETTER_TOPIC}.prefix is {prefix}. Change one."
            )
        match view.image.group_overrides[group_id].letters_routed_by:
            case (principal, host) if not self._may_disclose(principal, host, source.name):
                reason = (
                    f"{principal[:255]!r} sent the group's dead letters to {name}, and may not read"
                    f" {source.name}. Let someone who may set {DEAD_LETTER_TOPIC} again, or delete"
                    " that setting."
                )
                raise KafkaError(ErrorCode.TOPIC_AUTHORIZATION_FAILED, reason)
        return source, name, False

    async def _create(self, name: str, source: Topic, is_default: bool) -> None:
        if not (is_default or self._view.settings.errors_deadletterqueue_auto_create_topics_enable):
            raise _refusal(
                f"There is no topic {name}. Create it with {TAKES_DEAD_LETTERS}=true, or delete the"
                f" group's {DEAD_LETTER_TOPIC}."
            )
        try:
            await self._administration.create_letter_topic(name, source)
        except KafkaError as error:
            if name not in self._view.image.topics:  # Else another partition's leader was first.
                raise KafkaError(error.code, f"Cannot create topic {name}: {error}") from None

    def _check_topic(self, topic: Topic) -> None:
        settings = self._view.topic_settings(topic)
        alter = f"floodmark topics alter {topic.name} --set"
        if not settings.errors_deadletterqueue_group_enable:
            raise _refusal(
                f"Topic {topic.name} does not take dead letters. If it should, run: {alter}"
                f" {TAKES_DEAD_LETTERS}=true"
            )
        if settings.compacts:
            raise _refusal(
                f"Topic {topic.name} is compacted, so a key's letter would replace its earlier"
                f" ones. Run: {alter} cleanup.policy=delete"
            )


def _refusal(reason: str) -> KafkaError:
    return KafkaError(ErrorCode.INVALID_CONFIG, reason)
