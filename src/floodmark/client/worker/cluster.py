"""The worker's questions to the cluster: is it there, are the topics, and what do they hold?

Every call blocks for a bounded time, so the polling thread makes none once it has joined.
"""

import threading
import time
from collections.abc import Collection
from contextlib import closing
from datetime import datetime
from typing import Any

from confluent_kafka import (
    OFFSET_INVALID,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    OffsetSpec,
)

from floodmark.client.errors import ClusterUnavailable
from floodmark.client.logs import CHECK_THE_ADDRESS, connection_failure
from floodmark.client.records.commit_metadata import CommitMetadata
from floodmark.client.records.samples import Samples
from floodmark.client.worker.health import Problems
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment, Partition
from floodmark.client.worker.truncation import Comparison, compare_with, open_reader

_TIMEOUT_S = 5
_SPEC: Any = OffsetSpec


class Cluster:
    def __init__(self, options: Options, problems: Problems) -> None:
        self._options = options
        self._problems = problems
        self._last_error = ""
        self._heard_at = time.monotonic()
        #: The partitions that there were when the worker began.
        self.existing: set[Partition] = set()
        self.resets = 0
        self.end_offsets: dict[Partition, int] = {}
        self._clients = threading.local()

    @property
    def _admin(self) -> AdminClient:
        """Each thread's own, so that one can renew it while another waits for an answer."""
        if not hasattr(self._clients, "admin"):
            quiet: dict[str, Any] = {"log_level": 0, "error_cb": self._note}
            self._clients.admin = AdminClient(self._options.connection_config() | quiet)
        admin: AdminClient = self._clients.admin
        return admin

    def disconnect(self) -> None:
        """After a broker's restart, an admin client keeps its stale coordinator and leaders."""
        vars(self._clients).clear()

    def connect(self, deadline: float) -> bool:
        """Tries for a moment."""
        try:
            topics = self._admin.list_topics(timeout=1).topics
        except KafkaException as error:
            if time.monotonic() < deadline:
                return False
            raise ClusterUnavailable(f"{self._unreachable(error)} {CHECK_THE_ADDRESS}") from None
        self.existing = {(name, n) for name, topic in topics.items() for n in topic.partitions}
        return True

    def check(self, owned: list[Partition]) -> None:
        """Reports what a consumer waits for in silence: brokers, topics, leaders, a coordinator."""
        names = [name for name in self._options.topics if not name.startswith("^")]
        missing, leaderless = [], set()
        try:
            if not names:
                topics = self._admin.list_topics(timeout=_TIMEOUT_S).topics
                missing = [] if any(map(self._options.reads, topics)) else self._options.topics
            for name, answer in self._describe({*names, *(topic for topic, _ in owned)}).items():
                if (error := answer.exception()) is None:
                    partitions = answer.result().partitions
                    leaderless |= {(name, each.id) for each in partitions if _leader(each) < 0}
                elif error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise error
                elif name in names:
                    missing.append(name)
        except KafkaException as error:
            self._problems.report("cluster", self._unreachable(error))
            self.disconnect()
            return
        self._admin.poll(0)
        self._problems.clear("cluster")
        waiting = [f"{topic}[{number}]" for topic, number in sorted(leaderless & {*owned})]
        self._report("topics", sorted(missing), "No such topic: {}. Waiting for it to be created.")
        self._report("leaders", waiting, "No leader: {}. Waiting for one to be elected.")
        silence = [] if owned or missing or self._options.queue else self._ask_coordinator()
        self._report("coordinator", silence, "The group's coordinator does not answer: {}.")

    def _ask_coordinator(self) -> list[str]:
        """Why it does not answer, once a new cluster has had the time to elect one."""
        topic = next((name for name, _ in self.existing if self._options.reads(name)), None)
        if topic is None or time.monotonic() < self._heard_at + self._options.connect_timeout:
            return []
        try:
            self.committed([(topic, 0)])
        except KafkaException as error:
            return [error.args[0].str()]
        self._heard_at = time.monotonic()
        return []

    def _report(self, subject: str, names: list[str], template: str) -> None:
        if names:
            self._problems.report(subject, template.format(", ".join(names)))
        else:
            self._problems.clear(subject)

    def find_ends(self, names: list[Partition]) -> None:
        """For the lag of partitions that are paused, and so hear of no new records."""
        try:
            self.end_offsets = self._offsets(names, _SPEC.latest()) if names else {}
        except KafkaException:
            self.disconnect()

    def session_timeout_s(self) -> float | None:
        """What the brokers allow a member of the consumer protocol. None if we may not ask."""
        asked = ConfigResource(ConfigResource.Type.GROUP, self._options.group)
        answer = self._admin.describe_configs([asked], request_timeout=_TIMEOUT_S)[asked]
        error = answer.exception()
        if error is not None and error.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            return None
        entry = answer.result().get("consumer.session.timeout.ms")
        return int(entry.value) / 1000 if entry and entry.value else None

    def topic_ids(self, names: Collection[str]) -> dict[str, str | None]:
        ids = {name: answer.result().topic_id for name, answer in self._describe(names).items()}
        return {
            name: str(id) if id.get_most_significant_bits() else None for name, id in ids.items()
        }

    def committed(self, names: list[Partition]) -> dict[Partition, tuple[int, CommitMetadata]]:
        """The group's offsets, negative where it has none, and what was committed with them."""
        # Not by the admin client, which crashes the process when the coordinator has moved.
        own = {"group.id": self._options.group, "enable.auto.commit": False, "log_level": 0}
        with closing(Consumer(self._options.connection_config() | own)) as reader:
            answers = reader.committed([TopicPartition(*name) for name in names], _TIMEOUT_S)
        committed = {}
        for found in answers:
            if found.error is not None:
                raise KafkaException(found.error)
            metadata = CommitMetadata.decode(found.metadata, found.topic, found.offset)
            committed[found.topic, found.partition] = found.offset, metadata
        return committed

    def logs(self, names: list[Partition]) -> dict[Partition, range]:
        """The offsets that each one's log has."""
        # A new client that is asked for offsets before it has connected may look for the leaders
        # too early, and librdkafka then waits 3 s before it looks again.
        for topic in {topic for topic, _ in names}:
            self._admin.list_topics(topic, timeout=_TIMEOUT_S)
        first, end = self._offsets(names, _SPEC.earliest()), self._offsets(names, _SPEC.latest())
        return {name: range(first[name], end[name]) for name in names}

    def offset_at(self, name: Partition, moment: datetime) -> int:
        """Negative if no record is as late."""
        return self._offsets([name], _SPEC.for_timestamp(int(moment.timestamp() * 1000)))[name]

    def last_stable_offsets(self, names: list[Partition]) -> dict[Partition, int]:
        return self._offsets(names, _SPEC.latest(), IsolationLevel.READ_COMMITTED)

    def by_leader(self, assignments: list[Assignment]) -> list[list[Assignment]]:
        leaders = {
            (name, partition.id): _leader(partition)
            for name, answer in self._describe({each.topic for each in assignments}).items()
            for partition in answer.result().partitions
        }
        groups: dict[int, list[Assignment]] = {}
        for assignment in assignments:
            groups.setdefault(leaders.get(assignment.name, -1), []).append(assignment)
        return list(groups.values())

    def compare(self, assignment: Assignment, samples: Samples) -> Comparison:
        """Raises KafkaException if the partition's leader does not answer."""
        name = assignment.name
        offsets, may_be_compacted = self.logs([name])[name], self._may_be_compacted(name[0])
        with open_reader(self._options) as reader:
            return compare_with(reader, name, samples, offsets, may_be_compacted)

    def _may_be_compacted(self, topic: str) -> bool:
        asked = ConfigResource(ConfigResource.Type.TOPIC, topic)
        answer = self._admin.describe_configs([asked], request_timeout=_TIMEOUT_S)[asked]
        error = answer.exception()
        if error is not None and error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return True
        policy = answer.result().get("cleanup.policy")
        return policy is None or "compact" in policy.value

    def _describe(self, names: Collection[str]) -> dict[str, Any]:
        if not names:
            return {}
        return self._admin.describe_topics(TopicCollection(list(names)), request_timeout=_TIMEOUT_S)

    def _offsets(
        self,
        names: list[Partition],
        spec: OffsetSpec,
        isolation: IsolationLevel = IsolationLevel.READ_UNCOMMITTED,
    ) -> dict[Partition, int]:
        answers = self._admin.list_offsets(
            {TopicPartition(*name): spec for name in names},
            isolation_level=isolation,
            request_timeout=_TIMEOUT_S,
        )
        found = {(at.topic, at.partition): answer.result().offset for at, answer in answers.items()}
        for (topic, partition), offset in found.items():
            # This, and no error, is what librdkafka gives when its request to a leader has failed.
            if offset == OFFSET_INVALID:
                cause = f"The leader of {topic}[{partition}] did not answer"
                raise KafkaException(KafkaError(KafkaError._TRANSPORT, cause))
        return found

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = connection_failure(error.str())

    def _unreachable(self, error: KafkaException) -> str:
        self._admin.poll(0)
        cause = self._last_error or error.args[0].str()
        return f"No broker answers at {self._options.bootstrap}: {cause.rstrip('.')}."


def _leader(partition: Any) -> int:
    return -1 if partition.leader is None else int(partition.leader.id)
