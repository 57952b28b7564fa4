"""A run from start to verdict. Every wait has a deadline, so a verdict always comes.

A run creates a topic and a group of its own, and touches no other.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Self

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, NewTopic  # type: ignore[attr-defined]

from floodmark.client.producer.outcomes import error_text
from floodmark.verify.checker import Findings, check
from floodmark.verify.clients import Clients
from floodmark.verify.consuming import LiveConsumer
from floodmark.verify.final_read import FinalRead
from floodmark.verify.history import Outcome
from floodmark.verify.plan import BadPlan, CannotStart, Plan
from floodmark.verify.producing import Sender, TransactionalSender
from floodmark.verify.recorder import Closed, Progress, Recorder
from floodmark.verify.result import Result, without_secrets

_JOIN_GROUP_S = 10
GRACE_S = 3
_TICK_S = 0.02

ADMIN_TIMEOUT_S = 15


class Run:
    """Its reader is one member of a consumer group. `QueueRun` replaces the steps for that."""

    def __init__(self, plan: Plan) -> None:
        """Raises BadPlan for client settings that cannot be used. Nothing is created yet."""
        self.plan = plan
        self._clients = Clients(plan)
        self._recorder = Recorder(plan.partitions, plan.producers)
        self.topic = self.group = self._clients.name
        kind = TransactionalSender if plan.transactions else Sender
        self._senders = [kind(n, self._clients, self._recorder) for n in range(plan.producers)]
        self._admin = self._clients.admin()
        self._make_readers()
        self._sending: list[threading.Thread] = []
        self._doubts: list[str] = []
        self._ended = False

    def __enter__(self) -> Self:
        """Starts the load, or raises CannotStart."""
        self.plan = replace(self.plan, replicas=_create_topic(self._admin, self.topic, self.plan))
        try:
            for sender in self._senders:
                sender.prepare()
            self._start_readers()
        except BaseException:
            self._stop_readers()
            self._remove()
            raise
        self._started = datetime.now().astimezone()
        self._recorder.start_clock()
        self._sending = [self._spawn("producer", sender.run) for sender in self._senders]
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_load(0)
        self._stop_readers()

    @property
    def loading(self) -> bool:
        """False once the load was ended, or has filled the history."""
        return any(thread.is_alive() for thread in self._sending)

    def progress(self) -> Progress:
        return self._recorder.progress()

    def acknowledged_by_producer(self) -> list[int]:
        return list(self._recorder.acknowledged_by_producer)

    def mark(self, text: str, *, repair: bool = False) -> None:
        """Notes for the report that a fault begins now, or is repaired."""
        self._recorder.mark(text, repair)

    def doubt(self, reason: str) -> None:
        """Keeps the run from passing, as when a fault could not be injected or repaired."""
        self._doubts.append(reason)

    def end_load(self) -> None:
        """Sends no more, and waits up to the plan's time-out for the answers that are due."""
        self._end_load(self.plan.timeout_s)

    def finish(self, on_progress: Callable[[int], None] = lambda records: None) -> Result:
        """Reads the topic and judges the run. After a pass the topic and the group are removed."""
        self.end_load()
        with contextlib.closing(FinalRead(self._clients, self._recorder)) as final_read:
            trouble = final_read.run(on_progress)
            findings = self._judge(final_read, has_ended=trouble is None)
        plan = replace(
            self.plan,
            client_settings=without_secrets(self.plan.client_settings),
            topic_settings=without_secrets(self.plan.topic_settings),
        )
        result = Result(plan, self.topic, self._started, findings, self._recorder.timeline)
        result.errors = dict(self._recorder.errors.most_common())
        result.doubts = self._doubts + self._unchecked(findings)
        if self._clients.idempotence_dropped:
            result.notes.append("Idempotence was off, since the client settings rule it out.")
        if self._recorder.full:
            result.notes.append("The load ended early, because the history was full.")
        if trouble:
            result.doubts.append(f"The final read did not finish. {trouble}")
        self._complete(result)
        result.topic_kept = True
        if result.verdict == "pass":
            obstacle = self._remove()
            result.topic_kept = obstacle is not None
            if obstacle:
                result.notes.append(f"The topic could not be deleted: {obstacle}")
        return result

    def _unchecked(self, findings: Findings) -> list[str]:
        """The checks that had nothing to look at."""
        if not findings.outcomes[Outcome.ACKNOWLEDGED]:
            return ["No message was acknowledged."]
        recorder, doubts = self._recorder, []
        if idle := set(range(self.plan.partitions)) - recorder.acknowledged_in:
            doubts.append(f"No message was acknowledged in {_partitions(idle)}.")
        if self.plan.transactions and not findings.outcomes[Outcome.ABORTED]:
            doubts.append("No transaction was aborted, so aborted reads are unchecked.")
        return doubts

    def _end_load(self, timeout_s: float) -> None:
        if self._ended:
            return
        self._ended = True
        give_up_at = time.monotonic() + timeout_s
        for sender in self._senders:
            sender.stop(give_up_at)
        for thread in self._sending:
            thread.join(max(0, give_up_at + GRACE_S - time.monotonic()))
        self._end_reading(give_up_at)
        self._recorder.close()

    def _make_readers(self) -> None:
        self._consumer = LiveConsumer(self._clients, self._recorder)

    def _start_readers(self) -> None:
        self._consuming = self._spawn("consumer", self._consumer.run)
        self._consumer.answered.wait(min(_JOIN_GROUP_S, self.plan.timeout_s))
        if self._consumer.refusal:
            raise BadPlan(self._consumer.refusal)

    def _end_reading(self, give_up_at: float) -> None:
        # A short load can end before the group's first commit.
        while self._recorder.uncommitted() and self._consuming.is_alive():
            if time.monotonic() >= give_up_at:
                break
            time.sleep(_TICK_S)
        # Before the closing records, so that all it has read lies within the final read.
        self._consumer.stop()
        self._consuming.join(GRACE_S)

    def _stop_readers(self) -> None:
        self._consumer.stop()

    def _judge(self, final_read: FinalRead, has_ended: bool) -> Findings:
        """`has_ended` says whether the final read reached the end of every partition."""
        if has_ended and not final_read.fetch_positions():
            self.doubt("The group's last commit could not be fetched, and is unchecked.")
        return check(self._recorder.history)

    def _complete(self, result: Result) -> None:
        """Adds what the readers have to say."""
        if unread := self._recorder.uncommitted():
            result.doubts.append(
                f"The live consumer committed nothing in {_partitions(unread)}, so skipped "
                "messages and commits are unchecked."
            )

    def _remove(self) -> str | None:
        """Removes the group and the topic. Returns why the topic is still there, if it is."""
        # A group that stays expires by itself.
        with contextlib.suppress(KafkaException):
            self._admin.delete_consumer_groups([self.group], request_timeout=5)[self.group].result()
        return remove_topic(self._admin, self.topic)

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                with contextlib.suppress(Closed):
                    work()
            except Exception as error:
                self.doubt(f"A {name} of the run broke down: {error!r}")

        # A daemon, since librdkafka may never return while a coordinator is away.
        thread = threading.Thread(target=guarded, name=f"verify-{name}", daemon=True)
        thread.start()
        return thread


def _partitions(indexes: set[int]) -> str:
    more = f" and {len(indexes) - 1} more" if len(indexes) > 1 else ""
    return f"partition {min(indexes)}{more}"


def _create_topic(admin: AdminClient, name: str, plan: Plan) -> int:
    """Returns the number of replicas, once each partition has a leader."""
    topic = NewTopic(name, plan.partitions, plan.replicas or -1, config=dict(plan.topic_settings))
    try:
        admin.create_topics([topic], request_timeout=ADMIN_TIMEOUT_S)[name].result()
    except KafkaException as error:
        cause = error_text(error.args[0])
        raise CannotStart(f"Cannot create a topic at {plan.bootstrap}: {cause}") from None
    deadline = time.monotonic() + ADMIN_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(KafkaException):
            found = admin.list_topics(name, timeout=2).topics[name].partitions
            if sum(partition.leader >= 0 for partition in found.values()) == plan.partitions:
                return len(found[0].replicas)
        time.sleep(0.05)
    raise CannotStart(
        f"The new topic {name} got no leaders in {ADMIN_TIMEOUT_S} s. Check the brokers."
    )


def remove_topic(admin: AdminClient, name: str) -> str | None:
    """Returns why it is still there, if it is."""
    try:
        admin.delete_topics([name], request_timeout=ADMIN_TIMEOUT_S)[name].result()
    except KafkaException as error:
        if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            return error_text(error.args[0])
    return None
