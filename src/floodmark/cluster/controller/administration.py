"""Creates, grows, reconfigures and deletes topics, and changes brokers' and groups' settings.

Kafka forwards these requests to its controller. Here any broker serves them, by a commit that is
guarded on what it read. A refusal is a `KafkaError`.
REQUEST_TIMED_OUT means that the change may or may not have been made.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from floodmark.cluster.controller import config_edits
from floodmark.cluster.controller.config_edits import ResourceType, SettingsEdit
from floodmark.cluster.controller.placement import place, took_the_default
from floodmark.cluster.image import MetadataImage
from floodmark.cluster.letter_topics import source_for, with_note
from floodmark.cluster.records import (
    INTERNAL_TOPICS,
    OFFSETS_TOPIC,
    Deletion,
    GroupOverrides,
    MetadataRecord,
    Topic,
)
from floodmark.cluster.stores.interface import COMMIT_BYTES_MAX, Applied, Change, Outcome, Unknown
from floodmark.cluster.view import ClusterView
from floodmark.config.topic import NAME_LENGTH_MAX, TAKES_DEAD_LETTERS, topic_name_problem
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import new_id
from floodmark.runtime.environment import Environment
from floodmark.runtime.tasks import paced

Assignment = Sequence[Sequence[int]]

TOPIC_PARTITIONS_MAX = 100_000
REQUEST_PARTITIONS_MAX = 10_000
COMMIT_TIMEOUT_S = 15.0

_KAFKA_METADATA_TOPIC = "__cluster_metadata"
_LETTER_TOPIC_SETTINGS = {
    TAKES_DEAD_LETTERS: "true",
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "durability": "strict",
    "unclean.leader.election.enable": "false",
    "compression.type": "producer",
}


def check_topic_name(name: str) -> None:
    if problem := topic_name_problem(name):
        reason = f"The topic name {name[:NAME_LENGTH_MAX]!r} is invalid: {problem}."
        raise KafkaError(ErrorCode.INVALID_TOPIC_EXCEPTION, reason)


def check_request_size(new_partitions: int) -> None:
    if new_partitions > REQUEST_PARTITIONS_MAX:
        reason = f"One request may create at most {REQUEST_PARTITIONS_MAX} partitions."
        raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)


class Administration:
    def __init__(
        self, environment: Environment, view: ClusterView, default_replication_factor: int
    ) -> None:
        self._clock = environment.clock
        self._random = environment.random
        self._refusals = environment.meters.refusals
        self._view = view
        self._default_replication_factor = default_replication_factor

    async def create_topic(
        self,
        name: str,
        partitions: int | None = None,
        replication_factor: int | None = None,
        *,
        assignment: Assignment | None = None,
        settings: Mapping[str, str] | None = None,
        validate_only: bool = False,
        follows_default: bool = False,
    ) -> Topic:
        """Return once the topic is stored. Its partitions get their leaders a moment later.

        With `follows_default`, it gains replicas as if none had been chosen for it.
        """
        check_topic_name(name)
        if name == _KAFKA_METADATA_TOPIC:
            raise KafkaError(ErrorCode.INVALID_REQUEST, f"The topic name {name} is reserved.")
        is_chosen = not follows_default and (replication_factor, assignment) != (None, None)
        if name in INTERNAL_TOPICS and partitions is None and assignment is None:
            partitions, replication_factor, settings = self._internal_layout(name)
        settings = dict(settings or {})
        topic_id = new_id(self._random.randbytes)
        async with store_timeout():
            while True:
                existing = self._view.image.topics.get(name)
                if existing and existing.topic_id == topic_id:
                    return existing  # An attempt whose outcome was unknown has been applied.
                self._check_name_is_free(name)
                config_edits.check_topic_settings(self._view.image, settings, {})
                if assignment is not None:
                    replicas = self._checked(assignment, None)
                else:
                    replicas = await self._place(partitions, replication_factor)
                noted = with_note(self._view.image, name, settings, {})
                topic = _within_limits(Topic(name, topic_id, replicas, noted, is_chosen))
                if name not in INTERNAL_TOPICS:
                    self._check_room(replicas)
                if validate_only or await self._put(topic):
                    return topic

    async def create_on_demand(self, name: str) -> Topic:
        """For a client that asks about it. An early reader must not take a queue's letter topic."""
        image = self._view.image
        if image.is_upgraded and (source := source_for(image, name)):
            return await self.create_letter_topic(name, source)
        return await self.create_topic(name)

    async def create_letter_topic(self, name: str, source: Topic) -> Topic:
        """A topic for dead letters, which keeps them at least as safely as `source` its records."""
        image = self._view.image
        # The source's own brokers, since a new placement would need them all to be up.
        first, members = next(image.states(source)), image.members
        replicas = [node for node in first.target or first.replicas if node in members]
        settings = dict(_LETTER_TOPIC_SETTINGS)
        if min_isr := source.settings.get("min.insync.replicas"):
            settings["min.insync.replicas"] = min_isr
        return await self.create_topic(
            name, assignment=[replicas], settings=settings, follows_default=took_the_default(source)
        )

    async def internal_topic(self, name: str) -> Topic:
        """A coordinator's topic, which is created on first use."""
        try:
            return self._view.image.topics.get(name) or await self.create_topic(name)
        except KafkaError as error:
            if topic := self._view.image.topics.get(name):
                return topic
            reason = f"Cannot create {name}: {error}"
            raise KafkaError(ErrorCode.COORDINATOR_NOT_AVAILABLE, reason) from None

    async def grow_topic(
        self,
        name: str,
        partitions: int,
        *,
        assignment: Assignment | None = None,
        validate_only: bool = False,
    ) -> Topic:
        """Raise the number of partitions. `assignment` is for the new ones."""
        if name in INTERNAL_TOPICS:
            reason = f"Topic {name} cannot grow: its keys would no longer be found."
            raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
        attempt = None
        async with store_timeout():
            while (topic := self.topic(name)) != attempt:
                present = len(topic.assignment)
                if partitions <= present:
                    reason = f"Topic {name} has {present} partitions, and can only be given more."
                    raise KafkaError(ErrorCode.INVALID_PARTITIONS, reason)
                first = next(self._view.image.states(topic))
                replication_factor = len(first.target or first.replicas)
                if assignment is None:
                    added = await self._place(partitions - present, replication_factor)
                elif len(assignment) != partitions - present:
                    reason = f"Give replicas for exactly {partitions - present} new partitions."
                    raise KafkaError(ErrorCode.INVALID_REPLICA_ASSIGNMENT, reason)
                else:
                    added = self._checked(assignment, replication_factor)
                grown = _within_limits(replace(topic, assignment=topic.assignment + added))
                self._check_room(added)
                if validate_only:
                    return grown
                outcome = await self._commit(topic, grown.put())
                if isinstance(outcome, Applied):
                    return grown
                if isinstance(outcome, Unknown):
                    attempt = grown
            return topic

    def check_deletion_is_enabled(self) -> None:
        if not self._view.settings.delete_topic_enable:
            raise KafkaError(ErrorCode.TOPIC_DELETION_DISABLED, "delete.topic.enable is false.")

    async def delete_topic(self, topic_id: bytes) -> None:
        self.check_deletion_is_enabled()
        image = self._view.image
        async with store_timeout():
            while topic := image.topics_by_id.get(topic_id):
                # Not only its replicas: others may be receiving it, or have yet to let go of it.
                deletion = Deletion(topic_id, topic.name, tuple(image.members))
                await self._commit(topic, topic.delete(), deletion.put())

    async def configure(
        self,
        resource_type: int,
        name: str,
        edit: SettingsEdit,
        *,
        validate_only: bool = False,
        editor: tuple[str, ...] = (),
    ) -> None:
        """Change the settings of a resource, as Kafka's protocol names it.

        `editor` is the client's principal and host, if ACLs are on.
        """
        async with store_timeout():
            while True:
                edited = self._edited(resource_type, name, edit, editor)
                is_cleared = isinstance(edited, GroupOverrides) and not edited.settings
                change = edited.delete() if is_cleared else edited.put()
                if validate_only or isinstance(await self._commit(edited, change), Applied):
                    return

    def topic(self, name: str) -> Topic:
        topic = self._view.image.topics.get(name)
        if topic is None:
            reason = f"There is no topic {name[:NAME_LENGTH_MAX]!r}."
            raise KafkaError(ErrorCode.UNKNOWN_TOPIC_OR_PARTITION, reason)
        return topic

    def _edited(
        self, resource_type: int, name: str, edit: SettingsEdit, editor: tuple[str, ...]
    ) -> MetadataRecord:
        if resource_type == ResourceType.TOPIC:
            check_topic_name(name)
            return _within_limits(config_edits.edited_topic(self._view, self.topic(name), edit))
        if resource_type == ResourceType.GROUP:
            overrides: MetadataRecord = config_edits.edited_group(self._view, name, edit, editor)
        elif resource_type == ResourceType.BROKER:
            overrides = config_edits.edited_broker(self._view, name, edit)
        else:
            raise config_edits.has_no_settings(resource_type)
        _check_fits_store(overrides)
        return overrides

    def _internal_layout(self, name: str) -> tuple[int, int | None, dict[str, str]]:
        settings = self._view.settings
        overrides = {"cleanup.policy": "compact"}
        if name == OFFSETS_TOPIC:
            overrides["segment.bytes"] = str(settings.offsets_topic_segment_bytes)
            partitions = settings.offsets_topic_num_partitions
            return partitions, settings.offsets_topic_replication_factor, overrides
        overrides["segment.bytes"] = str(settings.transaction_state_log_segment_bytes)
        # A leader that lacked a Prepare record could abort what is half committed.
        overrides["unclean.leader.election.enable"] = "false"
        if settings.transaction_state_log_min_isr is not None:
            overrides["min.insync.replicas"] = str(settings.transaction_state_log_min_isr)
        partitions = settings.transaction_state_log_num_partitions
        return partitions, settings.transaction_state_log_replication_factor, overrides

    def _check_name_is_free(self, name: str) -> None:
        topics = self._view.image.topics
        if name in topics:
            raise KafkaError(ErrorCode.TOPIC_ALREADY_EXISTS, f"Topic '{name}' already exists.")
        # Kafka's rule: the two characters are the same in metric names.
        flattened = name.replace(".", "_")
        if flattened in self._view.image.flattened_names:
            for other in topics:
                if len(other) == len(name) and other.replace(".", "_") == flattened:
                    reason = f"Topic '{name}' differs from topic '{other}' only in '.' and '_'."
                    raise KafkaError(ErrorCode.INVALID_TOPIC_EXCEPTION, reason)

    def _check_room(self, added: Assignment) -> None:
        image, limit = self._view.image, self._view.settings.max_broker_partitions
        if image.partition_count + len(added) <= limit:
            return
        held = image.replica_counts()
        for node, count in Counter(node for replicas in added for node in replicas).items():
            if held[node] + count > limit:
                self._refusals["partitions"] += 1
                reason = (
                    f"Broker {node} would hold {held[node] + count} partitions, and"
                    f" max.broker.partitions is {limit}."
                )
                raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)

    async def _place(
        self, partitions: int | None, replication_factor: int | None
    ) -> tuple[tuple[int, ...], ...]:
        settings, image = self._view.settings, self._view.image
        if partitions is None:
            partitions = settings.num_partitions
        if replication_factor is None:
            replication_factor = self._default_replication_factor
        brokers = list(image.brokers.values())
        if replication_factor > 0 and not 0 < partitions <= TOPIC_PARTITIONS_MAX:
            raise _bad_partition_count()
        if not 0 < replication_factor <= len(brokers):
            reason = (
                f"The replication factor is {replication_factor}, but must be at least 1 and at"
                f" most the number of brokers that are up, which is {len(brokers)}."
            )
            raise KafkaError(ErrorCode.INVALID_REPLICATION_FACTOR, reason)
        placed = place(image, brokers, partitions, replication_factor)
        return tuple([replicas async for replicas in paced(placed, self._clock)])

    def _checked(
        self, assignment: Assignment, replication_factor: int | None
    ) -> tuple[tuple[int, ...], ...]:
        image = self._view.image
        for replicas in assignment:
            check_replicas(image, replicas)
            if len(replicas) != (replication_factor or len(assignment[0])):
                problem = "has another number of replicas than the topic's other partitions"
                raise _bad_assignment(replicas, problem)
            if not any(node in image.brokers for node in replicas):
                raise _bad_assignment(replicas, "names no broker that is up")
        return tuple(map(tuple, assignment))

    async def _put(self, record: MetadataRecord) -> bool:
        return isinstance(await self._commit(record, record.put()), Applied)

    async def _commit(self, guarded: MetadataRecord, *changes: Change) -> Outcome:
        outcome = await self._view.commit([guarded.guard()], changes)
        if isinstance(outcome, Unknown) and outcome.remedy:
            # etcd may apply the very change that fills it, and still report an error.
            reason = f"The metadata store is out of space. {outcome.remedy}."
            raise KafkaError(ErrorCode.REQUEST_TIMED_OUT, reason)
        return outcome


@contextlib.asynccontextmanager
async def store_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(COMMIT_TIMEOUT_S):
            yield
    except TimeoutError:
        reason = "The metadata store did not answer. The change may or may not take effect."
        raise KafkaError(ErrorCode.REQUEST_TIMED_OUT, reason) from None


def check_replicas(image: MetadataImage, replicas: Sequence[int]) -> None:
    for node in replicas:
        if node not in image.nodes or image.nodes[node].removed:
            raise _bad_assignment(replicas, f"names broker {node}, which is not in the cluster")
    if not replicas or len(set(replicas)) < len(replicas):
        raise _bad_assignment(replicas, "must name at least one broker, and none twice")


def _bad_assignment(replicas: Sequence[int], problem: str) -> KafkaError:
    reason = f"The assignment {list(replicas[:20])} {problem}."
    return KafkaError(ErrorCode.INVALID_REPLICA_ASSIGNMENT, reason)


def _within_limits(topic: Topic) -> Topic:
    if not 0 < len(topic.assignment) <= TOPIC_PARTITIONS_MAX:
        raise _bad_partition_count()
    _check_fits_store(topic)
    return topic


def _check_fits_store(record: MetadataRecord) -> None:
    if len(record.put().value or b"") > COMMIT_BYTES_MAX - 4096:
        reason = "The assignment or the settings are too large for the metadata store."
        raise KafkaError(ErrorCode.POLICY_VIOLATION, reason)


def _bad_partition_count() -> KafkaError:
    reason = f"A topic must have from 1 to {TOPIC_PARTITIONS_MAX} partitions."
    return KafkaError(ErrorCode.INVALID_PARTITIONS, reason)
