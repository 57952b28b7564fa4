"""The messages between `send` and their outcome. Each one gets exactly one outcome.

A message waits in a line of ours until its topic is known, and is then handed to librdkafka. One
thread serves librdkafka's reports and the deadlines, and another asks about topics.

To stop after a failure, three ways in which librdkafka lets a later message pass are closed:

- After a refusal it starts a new epoch and goes on. `enable.gapless.guarantee` forbids that, and
  the broker refuses the batches in flight, whose sequence numbers now leave a gap.
- A broker sees no gap before a producer's first batch. So a partition's first message goes alone.
- It times messages out one by one. So it gets no time-out, and ours purges everything at once.
"""

import re
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException

from floodmark.client.errors import (
    ClientError,
    ConfigError,
    DeliveryFailed,
    OutcomeUnknown,
    ProducerFailed,
)
from floodmark.client.librdkafka_log import CHECK_THE_ADDRESS, connection_failure, librdkafka_log
from floodmark.client.outgoing import Outgoing
from floodmark.client.producer.outcomes import NeverReached, judge, not_written, words
from floodmark.client.producer.partitioning import Partitioner
from floodmark.client.producer.receipt import Delivery, Receipt, UnseenFailures, log
from floodmark.client.producer.topics import Topics

_TICK_S = 0.1
_DEFAULT_TIMEOUT_MS = 120_000
# A broker forgets an idle producer after producer.id.expiration.ms, which is a day by default.
_REMEMBERED_S = 60


@dataclass(slots=True)
class _Entry:
    number: int
    topic: str
    size: int
    sent_at: float
    receipt: Receipt
    message: Outgoing | None
    """Dropped once librdkafka has its copy."""


_Failures = list[tuple[_Entry, ClientError]]


class SendQueue:
    """`changed` guards the state. No receipt's callback runs while it is held."""

    def __init__(
        self,
        settings: dict[str, Any],
        partitioner: Partitioner | None,
        stop_after_failure: bool,
        connect_timeout: float,
    ) -> None:
        self.changed = threading.Condition()
        self.unseen = UnseenFailures()
        self.first_failure: ClientError | None = None
        self.fatal: str | None = None
        """Why nothing more can be sent."""
        self.count = 0
        self.on_change: set[Callable[[], None]] = set()
        """Each is called once, and must not block."""
        self._partitioner = partitioner
        self._stop_after_failure = stop_after_failure
        self._pending: OrderedDict[int, _Entry] = OrderedDict()
        self._pending_bytes = 0
        self._lines: dict[str, deque[_Entry]] = {}
        self._acknowledged_at: dict[tuple[str, int], float] = {}
        self._probing: set[tuple[str, int]] = set()
        self._connection_error = ""
        self._purge_reason = ""
        self._ending = False
        self._bootstrap = settings["bootstrap.servers"]
        self._users_error_callback = settings.get("error_cb")
        self._messages_max = _number(settings, "queue.buffering.max.messages") or 2**31
        self._bytes_max = _number(settings, "queue.buffering.max.kbytes") * 1024
        if "transactional.id" not in settings:  # There, it follows transaction.timeout.ms.
            settings = {"message.timeout.ms": _DEFAULT_TIMEOUT_MS, **settings}
        self._timeout_s = _number(settings, "message.timeout.ms") / 1000 or float("inf")
        self._connect_timeout_s = min(connect_timeout, self._timeout_s)
        # The bounds are kept here, where they count the lines too.
        own: dict[str, Any] = {
            "queue.buffering.max.messages": 0,
            "queue.buffering.max.kbytes": 2**31 - 1,
            "error_cb": self._note_error,
        }
        if stop_after_failure:
            own |= {"enable.gapless.guarantee": True, "message.timeout.ms": 0}
        try:
            handle = confluent_kafka.Producer({"logger": librdkafka_log, **settings, **own})
        except KafkaException as error:
            raise ConfigError(words(error.args[0])) from None
        self.handle: confluent_kafka.Producer | None = handle
        self.topics = Topics(
            handle,
            missing_after_s=_number(settings, "topic.metadata.propagation.max.ms", 5000) / 1000,
            refresh_s=_number(settings, "topic.metadata.refresh.interval.ms", 300_000) / 1000,
            on_answer=self._advance,
        )
        self._thread = threading.Thread(target=self._serve, name="floodmark-producer", daemon=True)
        self._thread.start()

    def on_own_thread(self) -> bool:
        return threading.current_thread() in (self._thread, self.topics.thread)

    def has_room(self, size: int) -> bool:
        if not self._pending:
            return True
        fits = self._pending_bytes + size <= self._bytes_max
        return fits and len(self._pending) < self._messages_max

    def check_usable(self) -> None:
        if self._stop_after_failure and self.first_failure is not None:
            raise DeliveryFailed(f"The producer stopped after a failure. {self.first_failure}")
        if self.fatal is not None:
            raise ProducerFailed(f"This producer cannot go on, so make a new one: {self.fatal}")

    def add(self, message: Outgoing) -> Receipt:
        """The caller holds `changed`, and has seen to room."""
        self.count += 1
        receipt = Receipt(message.id)
        entry = _Entry(self.count, message.topic, message.size, time.monotonic(), receipt, message)
        name = "" if self._stop_after_failure else message.topic
        try:
            self._pending_bytes += entry.size
            self._pending[entry.number] = entry
            if name in self._lines:
                self.topics.partitions(message.topic)  # Asks early.
                self._lines[name].append(entry)
            elif not self._hand_over(entry):
                self._lines[name] = deque([entry])
        except DeliveryFailed as error:
            self._settle(entry, error)  # It has no callbacks yet.
        except BaseException:  # After Ctrl-C, a close must not wait for a report that never comes.
            self._settle(entry, OutcomeUnknown(f"A send to {entry.topic} was interrupted."))
            raise
        return receipt

    def wait_for_outcomes(self, timeout: float | None, up_to: int | None = None) -> int:
        """Waits for the first messages, or all so far. Returns how many are still pending."""
        with self.changed:
            last = self.count if up_to is None else up_to
            if self.changed.wait_for(lambda: next(iter(self._pending), last + 1) > last, timeout):
                return 0
            return sum(number <= last for number in self._pending)

    def take_unseen(self) -> ClientError | None:
        with self.changed:
            unseen, self.unseen = self.unseen, UnseenFailures()
        return unseen.summary()

    def drop_unsent(self, reason: str) -> None:
        """Fails the messages that librdkafka does not have yet."""
        with self.changed:
            failures = self._empty_lines(reason)
        self._settle_all(failures)

    def give_up(self, reason: str) -> None:
        """Fails every pending message, as a last act. The outcomes follow in a moment."""
        with self.changed:
            self._purge_reason = reason
            failures = self._empty_lines(reason)
            if self.handle is not None:
                self.handle.purge(in_queue=True, in_flight=True, blocking=False)
        self._settle_all(failures)

    def end(self) -> None:
        """Lets the threads end once nothing is pending. Takes no lock, for a finalizer's sake."""
        self._ending = True

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def cluster_trouble(self) -> str:
        return f"No answer from {self._bootstrap}{self._connection_error}."

    def _hand_over(self, entry: _Entry) -> bool:
        """False if the message has to wait. Raises DeliveryFailed if it cannot be sent."""
        message, topic = entry.message, entry.topic
        assert message is not None and self.handle is not None
        partitions = self.topics.partitions(topic)
        if partitions is None:
            waited_s = time.monotonic() - entry.sent_at
            if refusal := self.topics.refusal(topic, entry.sent_at, self._connect_timeout_s):
                raise not_written(topic, refusal)
            if waited_s > self._connect_timeout_s + 2 * _TICK_S:
                cause = f"{self.cluster_trouble()} {CHECK_THE_ADDRESS}"
                raise NeverReached(str(not_written(topic, cause)))
            return False
        if message.partition is None and self._partitioner is not None:
            message.partition = self._choose(self._partitioner, message, partitions)
        place = topic, -1 if message.partition is None else message.partition
        if self._stop_after_failure:
            if place in self._probing:
                return False
            if time.monotonic() > self._acknowledged_at.get(place, -1e9) + _REMEMBERED_S:
                self._probing.add(place)
        try:
            self.handle.produce(
                topic,
                message.value,
                message.key,
                place[1],
                on_delivery=partial(self._report, entry),
                timestamp=message.timestamp or 0,
                headers=message.headers,  # type: ignore[arg-type]  # Lists are invariant.
            )
        except KafkaException as error:
            raise not_written(topic, words(error.args[0])) from None
        except (BufferError, SystemError, TypeError, ValueError) as error:
            raise not_written(topic, f"{error}.") from error
        entry.message = None
        return True

    @staticmethod
    def _choose(partitioner: Partitioner, message: Outgoing, partitions: int) -> int:
        try:
            chosen = partitioner(message.topic, message.key, partitions)
        except Exception as error:
            raise not_written(message.topic, f"The partitioner raised {error!r}.") from error
        if not isinstance(chosen, int) or not 0 <= chosen < partitions:
            cause = f"The partitioner chose {chosen!r}, not one of 0 to {partitions - 1}."
            raise not_written(message.topic, cause)
        return chosen

    def _advance(self) -> None:
        """Moves the lines as far as they can go."""
        failures: _Failures = []
        with self.changed:
            for name, line in list(self._lines.items()):
                while line and not (self._stop_after_failure and self.first_failure):
                    try:
                        if not self._hand_over(line[0]):
                            break
                    except DeliveryFailed as error:
                        failures.append((line[0], error))
                        self.first_failure = self.first_failure or error
                    line.popleft()
                if not line:
                    del self._lines[name]
            if self._stop_after_failure and self.first_failure:
                failures += self._empty_lines("An earlier message failed.")
        self._settle_all(failures)

    def _empty_lines(self, reason: str) -> _Failures:
        entries = [entry for line in self._lines.values() for entry in line]
        self._lines.clear()
        return [(entry, not_written(entry.topic, reason)) for entry in entries]

    def _report(self, entry: _Entry, error: KafkaError | None, sent: Any) -> None:
        partition = sent.partition()
        if error is not None:
            context = self._purge_reason or self.fatal or ""
            if error.code() == KafkaError._MSG_TIMED_OUT and self._connection_error:
                context = self.cluster_trouble()
            if error.code() in (KafkaError._UNKNOWN_TOPIC, KafkaError.UNKNOWN_TOPIC_OR_PART):
                self.topics.forget(entry.topic)
            had_partition = partition is not None and partition >= 0
            self._settle(entry, judge(entry.topic, error, had_partition, context))
            return
        self._connection_error = ""
        if self._stop_after_failure:
            with self.changed:
                self._acknowledged_at[entry.topic, partition] = time.monotonic()
                self._probing.discard((entry.topic, partition))
        offset, timestamp = sent.offset(), sent.timestamp()[1]
        delivery = Delivery(
            topic=entry.topic,
            partition=partition,
            offset=offset,
            timestamp=timestamp,
            id=entry.receipt.id,
        )
        self._settle(entry, delivery)

    def _settle(self, entry: _Entry, outcome: Delivery | ClientError) -> None:
        if entry.receipt.done():  # Its send was interrupted.
            return
        if isinstance(outcome, ClientError):
            with self.changed:
                self.first_failure = self.first_failure or outcome
                callbacks = entry.receipt._finish(outcome, self.unseen)
        else:
            callbacks = entry.receipt._finish(outcome, self.unseen)
        for callback in callbacks:
            entry.receipt._call(callback)
        # Only now, so that a flush waits for the callbacks too.
        with self.changed:
            if self._pending.pop(entry.number, None) is not None:
                self._pending_bytes -= entry.size

    def _settle_all(self, failures: _Failures) -> None:
        for entry, error in failures:
            self._settle(entry, error)
        with self.changed:
            self.changed.notify_all()
            while self.on_change:
                self.on_change.pop()()

    def _note_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._connection_error = f": {connection_failure(error.str())}"
        if self._users_error_callback is not None:
            self._users_error_callback(error)

    def _serve(self) -> None:
        assert self.handle is not None
        while self._pending or not self._ending:
            try:
                self.handle.poll(_TICK_S)
            except BaseException as error:
                cause = error.args[0] if isinstance(error, KafkaException) else None
                if isinstance(cause, KafkaError) and cause.fatal():
                    self.fatal = self.fatal or words(cause)
                else:
                    log.exception("A callback in the producer's config raised.")
            if self.fatal is not None and self._pending:
                # A batch that was in flight during librdkafka's own purge goes back to its queue,
                # from which nothing is sent any more.
                self.handle.purge(in_queue=True, in_flight=False, blocking=False)
            if self._stop_after_failure:
                self._expire()
            self._advance()
        self.topics.end()
        if (unread := self.take_unseen()) is not None:
            log.error("A producer was dropped without close(). %s", unread)
        self.handle = None

    def _expire(self) -> None:
        with self.changed:
            oldest = next(iter(self._pending.values()), None)
            if oldest is None or time.monotonic() < oldest.sent_at + self._timeout_s:
                return
            if oldest.message is not None and self.topics.partitions(oldest.topic) is None:
                return  # Its line gives the better reason.
            reason = f"A message got no acknowledgement in {self._timeout_s:g} s."
            self.first_failure = self.first_failure or ClientError(reason)
        self.give_up(reason)


def _number(settings: dict[str, Any], name: str, default: int = 0) -> int:
    """librdkafka has checked the text, and reads the digits at its start."""
    digits = re.match(r"\s*\+?(0x[0-9a-f]+|\d+)", str(settings.get(name, "")).lower())
    return int(digits[1], 16 if "x" in digits[1] else 10) if digits else default
