"""A run whose readers are the members of a share group.

The group has the cluster's settings unless the plan gives others, and its members join only once
jobs wait. After the load they work on until the cluster says that the queue is finished.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial

from confluent_kafka import KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourceType,
)

from floodmark.client.errors import ClusterUnavailable, ConfigError
from floodmark.client.producer.outcomes import error_text
from floodmark.client.share.consumer import ShareConsumer
from floodmark.verify.checker import Findings
from floodmark.verify.clients import END
from floodmark.verify.final_read import FinalRead
from floodmark.verify.plan import BadPlan, CannotStart, Plan
from floodmark.verify.queue.checker import check_queue
from floodmark.verify.queue.consuming import Member
from floodmark.verify.queue.dead_letters import DeadLetters, Letters, Unfinished
from floodmark.verify.queue.deliveries import DeliveryRecorder
from floodmark.verify.result import Result
from floodmark.verify.run import ADMIN_TIMEOUT_S, GRACE_S, Run, remove_topic

_LOCK = "share.record.lock.duration.ms"
_LIMIT = "share.delivery.count.limit"
_LETTER_TOPIC = "errors.deadletterqueue.topic.name"
#: The settings that decide what becomes of a job, which the result shows.
_SHOWN = (
    *("share.auto.offset.reset", "share.isolation.level", _LIMIT, _LOCK),
    *("share.redelivery.backoff.ms", _LETTER_TOPIC, "errors.deadletterqueue.copy.record.enable"),
)
_BACKLOG_S = 2
_TICK_S = 0.02
_ASK_EVERY_S = 0.25


class QueueRun(Run):
    def __init__(self, plan: Plan) -> None:
        self._working: list[threading.Thread] = []
        self._group_settings: dict[str, str] = {}
        super().__init__(plan)

    def _make_readers(self) -> None:
        self._deliveries = DeliveryRecorder(self._recorder, self.plan.consumers)
        numbers = range(self.plan.consumers)
        self._members = [Member(n, self._clients, self._deliveries) for n in numbers]
        settings = {"bootstrap.servers": self.plan.bootstrap, **self.plan.client_settings}
        try:
            # It never joins, and only asks for the start offsets. librdkafka has no call for that.
            self._observer: ShareConsumer | None = ShareConsumer(settings, self.group, [self.topic])
        except ConfigError as error:
            raise BadPlan(str(error)) from None

    def _start_readers(self) -> None:
        try:
            self._group_settings = self._configure_group()
            self._start_offsets()  # A cluster that has share groups may have them off.
            self._letters = DeadLetters(self._clients, self._group_settings.get(_LETTER_TOPIC, ""))
            if self._group_settings.get(_LETTER_TOPIC):
                self._letters.pass_over_earlier()
        except KafkaException as error:
            cause = error_text(error.args[0])
            raise CannotStart(f"Cannot prepare a share group: {cause}") from None
        except ConfigError as error:
            raise CannotStart(str(error)) from None
        except Unfinished as error:
            raise CannotStart(f"Cannot read the group's dead-letter topic: {error}") from None
        lock_s = self._lock_s
        self._working = [
            self._spawn("consumer", partial(member.run, lock_s, self._wait_for_backlog))
            for member in self._members
        ]

    @property
    def _lock_s(self) -> float:
        return int(self._group_settings[_LOCK]) / 1000

    def _configure_group(self) -> dict[str, str]:
        """Returns the settings that are in force. A broker may take a moment to hear of them."""
        before = self._describe_group()
        if _LOCK not in before:
            raise CannotStart("The cluster has no share groups. Kafka has them from version 4.2.")
        self._alter_group(self.plan.group_settings)
        give_up_at = time.monotonic() + ADMIN_TIMEOUT_S
        while True:
            entries = self._describe_group() if self.plan.group_settings else before
            late = [n for n in self.plan.group_settings if n in entries and entries[n].is_default]
            if not late:
                shown = dict.fromkeys([*_SHOWN, *self.plan.group_settings])
                return {name: entries[name].value or "" for name in shown if name in entries}
            if time.monotonic() >= give_up_at:
                raise CannotStart(f"The group's {late[0]} was taken, but has not come into force.")
            time.sleep(_TICK_S)

    def _describe_group(self) -> dict[str, ConfigEntry]:
        resource = ConfigResource(ResourceType.GROUP, self.group)
        answers = self._admin.describe_configs([resource], request_timeout=ADMIN_TIMEOUT_S)
        return dict(answers[resource].result())

    def _alter_group(self, settings: Mapping[str, str | None]) -> None:
        """None returns a setting to its default."""
        operations = AlterConfigOpType.SET, AlterConfigOpType.DELETE
        entries = [
            ConfigEntry(name, text, incremental_operation=operations[text is None])
            for name, text in settings.items()
        ]
        if entries:
            resource = ConfigResource(ResourceType.GROUP, self.group, incremental_configs=entries)
            alter = self._admin.incremental_alter_configs
            alter([resource], request_timeout=ADMIN_TIMEOUT_S)[resource].result()

    def _wait_for_backlog(self) -> None:
        give_up_at = time.monotonic() + _BACKLOG_S
        while len(self._recorder.acknowledged_in) < self.plan.partitions and not self._ended:
            if self._recorder.acknowledged_in and time.monotonic() >= give_up_at:
                return
            time.sleep(_TICK_S)

    def _end_reading(self, give_up_at: float) -> None:
        for member in self._members:
            member.behave()

    def _stop_readers(self) -> None:
        for member in self._members:
            member.stop()
        give_up_at = time.monotonic() + GRACE_S
        for thread in self._working:
            thread.join(max(0, give_up_at - time.monotonic()))
        self._deliveries.close()
        if observer := self._observer:
            self._observer = None
            observer.close()

    def _start_offsets(self) -> dict[int, int]:
        """By partition, as far as the cluster tells them now."""
        assert self._observer
        try:
            return {index: each.start for (_, index), each in self._observer.offsets().items()}
        except ClusterUnavailable:
            return {}

    def _judge(self, final_read: FinalRead, has_ended: bool) -> Findings:
        starts = self._wait_until_finished() if has_ended else {}
        self._stop_readers()
        letters: Letters | None = None
        try:
            letters = self._letters.read() if has_ended else None
        except Unfinished as error:
            self.doubt(f"The dead letters in {self._letters.topic} could not be read. {error}")
        findings = check_queue(self._recorder.history, self._deliveries.partitions, letters, starts)
        assert findings.jobs
        findings.jobs.by_consumer = self._deliveries.by_consumer
        return findings

    def _wait_until_finished(self) -> dict[int, int]:
        """Returns the group's start offsets, once they are past every job or have stopped."""
        partitions = enumerate(self._recorder.history.partitions)
        lasts = {p: max((offset for offset, _ in seen.final), default=-1) for p, seen in partitions}
        starts = dict.fromkeys(lasts, 0)
        # Kafka hands out transactions' markers too. librdkafka does not acknowledge one that comes
        # alone, so it holds the start offset until its last lock has run out.
        deliveries = int(self._group_settings.get(_LIMIT, 5)) if self.plan.transactions else 1
        patience_s = self.plan.timeout_s + deliveries * self._lock_s
        writer, progress, progress_at = self._clients.end_writer(), -1, time.monotonic()
        try:
            while behind := [p for p, last in lasts.items() if starts[p] <= last]:
                reached = sum(starts.values()) + sum(self._deliveries.highest_offsets)
                if reached > progress:
                    progress, progress_at = reached, time.monotonic()
                elif time.monotonic() - progress_at > patience_s:
                    self.doubt(
                        f"The queue made no progress for {patience_s:g} s. In partition "
                        f"{behind[0]}, it was last known to start at offset {starts[behind[0]]}."
                    )
                    break
                # Kafka reports a start offset only with the acknowledgement after it has moved.
                for partition in () if len(writer) else behind:
                    with contextlib.suppress(KafkaException):
                        writer.produce(self.topic, END, END, partition)
                time.sleep(_ASK_EVERY_S)
                writer.poll(0)
                for partition, start in self._start_offsets().items():
                    starts[partition] = max(starts[partition], start)
        except ConfigError as error:
            self.doubt(f"The cluster did not say how far the queue is. {error}")
        finally:
            writer.purge(in_queue=True, in_flight=True, blocking=False)
            writer.poll(0)
        return starts

    def _complete(self, result: Result) -> None:
        jobs = result.findings.jobs
        assert jobs
        result.group_settings = self._group_settings
        result.errors = dict((Counter(result.errors) + self._deliveries.errors).most_common())
        if jobs.deliveries and not jobs.accepted:
            result.doubts.append("No acceptance was answered.")
        if jobs.deliveries and not all(jobs.by_consumer[1:3]):
            result.notes.append(
                "A consumer that abandons jobs got none, so that was not tried. Run for longer."
            )
        if jobs.dead_lettered and result.verdict != "pass":
            result.notes.append(f"The dead letters are in the topic {self._letters.topic}.")
        if jobs.bare_letters:
            result.notes.append(
                "The dead letters only say where their jobs were, so they last no longer than "
                "those. Set errors.deadletterqueue.copy.record.enable=true for a real group."
            )

    def _remove(self) -> str | None:
        with contextlib.suppress(KafkaException):
            self._alter_group(dict.fromkeys(self.plan.group_settings))
        obstacle = super()._remove()
        if self._working and not self._group_settings.get(_LETTER_TOPIC):
            obstacle = obstacle or remove_topic(self._admin, self._letters.topic)
        return obstacle
