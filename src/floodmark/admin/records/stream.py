"""Reads a topic into an output, alone or as a member of a group.

A group's offset never passes what has arrived at the output, and no record is skipped in silence.
"""

import shlex
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from floodmark.admin.errors import BadInput, Failure
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.errors import cannot_read, explain
from floodmark.admin.kafka.retries import REQUEST_TIMEOUT_S, checked, code_of, ignoring, retried
from floodmark.admin.membership import find_membership
from floodmark.admin.positions import Position
from floodmark.admin.records.log_watch import LogWatch
from floodmark.admin.records.output import Output
from floodmark.admin.wording import counted
from floodmark.client.config import uses_consumer_protocol

T = TypeVar("T")

_OUTAGE_CHECK_S = 10
_TRANSACTION_WAIT_S = 10
_GROWTH_CHECK_S = 5
_ASK_AGAIN_S = 0.5
_RECORDS_PER_ROUND = 5000
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION)
_UNANSWERED = (
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
    KafkaError._WAIT_COORD,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
)
_CONSUMER_SETTINGS = {
    "auto.commit.interval.ms": 1000,
    "check.crcs": True,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
    "group.protocol": "classic",
}


def check_settings(connection: Connection) -> None:
    if taken := connection.settings.keys() & _commit_settings(None).keys():
        raise BadInput(f"consume sets {min(taken)} itself, from --group and --until-end. Drop -X.")
    if connection.settings.get("auto.offset.reset", "").lower() in ("latest", "largest", "end"):
        raise BadInput("consume never skips by itself. Use --from end, not auto.offset.reset.")


def _commit_settings(group: str | None) -> dict[str, object]:
    return {
        # The client wants a name even when it joins no group.
        "group.id": group or "floodmark-consume",
        # It commits in the background, but only the offsets that `_write_out` has stored.
        "enable.auto.commit": group is not None,
        "enable.auto.offset.store": False,
        "enable.partition.eof": True,
    }


@dataclass
class TopicReader:
    """Call `run`, then `commit`, then `close`. Partitions are known by their numbers."""

    _connection: Connection
    _topic: str
    _group: str | None
    _position: Position
    _until_end: bool
    _records_max: int | None
    _output: Output
    _as_line: Callable[[Message], bytes]
    _is_cancelled: Callable[[], bool]

    def __post_init__(self) -> None:
        connection, topic, position = self._connection, self._topic, self._position
        partitions = connection.partitions(topic)
        self._starts = {p: at for (_, p), at in position.offsets(connection, partitions).items()}
        self._ends = None
        if self._until_end:
            self._ends = {p: at for (_, p), at in connection.end_offsets(partitions).items()}
        #: The next offset to add to the output, in each partition that is being read.
        self._next: dict[int, int] = {}
        self._unfinished: set[int] = set()
        #: Whether it has all the partitions that it is going to get.
        self._assigned = False
        self._share_checked_at = 0.0
        self._is_incremental = (
            self._group is None
            or "cooperative" in connection.settings.get("partition.assignment.strategy", "")
            or uses_consumer_protocol(connection.settings)
        )
        #: Offsets to commit once the output's buffer is written, and once what was written arrives.
        self._buffered: dict[int, int] = {}
        self._written: dict[int, TopicPartition] = {}
        self._last_added: dict[int, tuple[int, int]] = {}
        #: Since when an open transaction has kept a partition from its end.
        self._held_since: dict[int, float] = {}
        self._records = 0
        self._counted_at = time.monotonic()
        self._disconnected_at: float | None = None
        self._told_of_outage = False
        settings = _CONSUMER_SETTINGS | _commit_settings(self._group) | {"error_cb": self._on_error}
        self._watch = LogWatch(connection, topic)
        fixed = {"auto.offset.reset": "error", **self._watch.settings}
        self._consumer = connection.client(Consumer, settings, fixed)

    @property
    def is_finite(self) -> bool:
        return self._ends is not None or self._records_max is not None

    @property
    def expected_records(self) -> int | None:
        """At most how many there are to read, if that is known."""
        if self._records_max is None and self._ends is not None and self._group is None:
            return sum(self._ends.values()) - sum(self._starts.values())
        return self._records_max

    def run(self, show_progress: Callable[[int], None]) -> None:
        if self._group is None:
            self._assign(self._starts)
        else:
            self._consumer.subscribe(
                [self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke
            )
        has_arrived = True
        try:
            while not (self._is_done() or self._is_cancelled()):
                if not self._read_round():
                    if self._output.is_abandoned():
                        return
                    self._check_outage()
                    self._check_transactions()
                self._watch.check_client()
                has_arrived = self._write_out()
                self._check_growth()
                self._check_share()
                show_progress(self._records)
        finally:
            has_arrived &= self._write_out(is_urgent=True)
        if self.is_finite and not (self._is_done() and has_arrived):
            raise Failure(f"Interrupted after {counted(self._records, 'record')}, before the end.")
        if self._ends is not None and (others := self._ends.keys() - self._next.keys()):
            self._connection.note(
                f"Other members of the group read {counted(len(others), 'partition')}."
            )

    def commit(self) -> None:
        if self._group is None:
            return
        try:
            retried(lambda: checked(self._consumer.commit(asynchronous=False)))
        except KafkaException as error:
            if code_of(error) != KafkaError._NO_OFFSET:
                raise Failure(
                    f"Cannot commit for group '{self._group}': {explain(error.args[0])}",
                    "The group will be given the last records again.",
                ) from None

    def close(self) -> None:
        with closing(self._consumer):
            self._watch.close()

    def _is_done(self) -> bool:
        at_end = self._ends is not None and self._assigned and not self._unfinished
        return at_end or self._records == self._records_max

    def _read_round(self) -> bool:
        """Buffers what has arrived, if anything. `poll` keeps rebalances in order with records."""
        for count in range(1 if self._output.is_one_by_one else _RECORDS_PER_ROUND):
            message = self._consumer.poll(0 if count else 0.1)
            if message is None:
                return count > 0
            self._accept(message)
            if self._output.is_full or self._is_done():
                break
        return True

    def _accept(self, message: Message) -> None:
        partition, offset, error = message.partition() or 0, message.offset() or 0, message.error()
        if error is None or error.code() == KafkaError._PARTITION_EOF:
            if self._watch.must_fetch_again(partition):
                self._consumer.seek(TopicPartition(self._topic, partition, self._next[partition]))
                return
            self._check_log(partition)
            self._disconnected_at, self._told_of_outage = None, False
            self._held_since.pop(partition, None)
            end = sys.maxsize if self._ends is None else self._ends.get(partition, 0)
            if error is None and offset < end:
                self._add(partition, offset, message)
            # At the end, markers and aborted records may lie after the last one that was added.
            reached = min(offset + (error is None), end)
            if reached > self._next.get(partition, reached):
                self._next[partition] = self._buffered[partition] = reached
            if reached == end:
                self._unfinished.discard(partition)
            elif error is not None and self._ends is not None:
                self._held_since[partition] = time.monotonic()
        elif error.code() in _OUT_OF_RANGE:
            raise self._describe_gap(partition)
        elif error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED and self._group is None:
            pass  # The client looks for a coordinator even when it joins no group.
        elif error.code() == KafkaError.INCONSISTENT_GROUP_PROTOCOL:
            raise Failure(
                cannot_read(self._topic, error),
                "If the group is a queue, use --queue. Otherwise use its members' assignor.",
            )
        elif error.code() != KafkaError._MAX_POLL_EXCEEDED:  # A slow reader; it joins again.
            raise Failure(cannot_read(self._topic, error))

    def _add(self, partition: int, offset: int, message: Message) -> None:
        self._watch.note_read(partition, message)
        # After a wait for a slow reader, the group has dropped us and gives that record again.
        if (this := (offset, message.timestamp()[1])) != self._last_added.get(partition):
            self._output.add(self._as_line(message))
            self._last_added[partition] = this
            self._records += 1

    def _check_log(self, partition: int) -> None:
        if not self._watch.is_in_doubt(partition):
            return
        offset = self._through_outage(lambda: self._watch.changed_from(partition))
        if offset is not None:
            raise Failure(
                f"The log of {self._topic}-{partition} was restored or cut back. From offset "
                f"{offset} on, new records may have taken the place of those that were read.",
                self._remedy([partition], str(offset)),
            )

    def _describe_gap(self, partition: int) -> Failure:
        """Names every partition that no longer has the next record."""
        topic, logs = self._topic, self._connection.logs([self._topic])
        causes = {partition: f"The log of {topic}-{partition} was cut back while it was read."}
        for index, offset in self._next.items():
            lag, end = logs.lag((topic, index), offset), logs.ends.get((topic, index), offset)
            if lag and lag.deleted:
                causes[index] = (
                    f"Offsets {offset} to {offset + lag.deleted - 1} of {topic}-{index} were "
                    "deleted before they were read."
                )
            elif offset > end:
                causes[index] = (
                    f"Offset {offset} of {topic}-{index} is past the end, which is {end}: the log "
                    "was restored or cut back."
                )
        indexes = sorted(causes)
        return Failure(*(causes[index] for index in indexes), self._remedy(indexes, "start"))

    def _remedy(self, partitions: list[int], position: str) -> str:
        if self._group is None:
            return "What was printed is incomplete."
        words = ["floodmark", "groups", "reset", self._group, "--topic", self._topic]
        words += [f"--partition={index}" for index in partitions]
        return f"To go on from what is left: {shlex.join(words)} --to {position}"

    def _write_out(self, is_urgent: bool = False) -> bool:
        """Stores the offsets of what has arrived. False if the wait for that was cancelled.

        Offsets are taken out before each step, so that one which fails leaves none to be stored.
        """
        offsets, self._buffered = self._buffered, {}
        self._output.flush()
        self._written |= {index: self._watch.commit_at(index, at) for index, at in offsets.items()}
        if not (self._group and self._written and (is_urgent or self._output.is_wait_due())):
            return True
        commits, self._written = self._written, {}
        if not self._output.wait_for_arrival(self._is_cancelled):
            return False
        for commit in commits.values():
            # The partition may have gone to another member, which reads those records again.
            with ignoring(KafkaError._STATE):
                self._consumer.store_offsets(offsets=[commit])
        return True

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        committed = self._committed(partitions) if partitions else {}
        if committed and self._position.kind in ("offset", "time"):
            self._connection.note(
                "The group resumes at its offsets. To move them, use `floodmark groups reset`."
            )
        indexes = [partition.partition for partition in partitions]
        fresh = {index: self._starts.get(index, 0) for index in indexes if index not in committed}
        # Committed even if nothing follows, or the next run could begin later and see no gap.
        self._buffered |= fresh
        self._assign(committed | fresh)

    def _committed(self, partitions: list[TopicPartition]) -> dict[int, int]:
        def ask() -> list[TopicPartition]:
            # Not as the member, which gets no answer if it has been fenced since its assignment.
            fixed = {"group.id": self._group, "enable.auto.commit": False}
            with closing(self._connection.client(Consumer, {}, fixed)) as outsider:
                return outsider.committed(partitions, REQUEST_TIMEOUT_S)

        found = self._through_outage(ask)
        for each in checked(found):
            self._watch.begin(each.partition, each.offset, each.metadata)
        return {each.partition: each.offset for each in found if each.offset >= 0}

    def _through_outage(self, ask: Callable[[], T]) -> T:
        """Waits out an outage, except under --until-end."""
        while True:
            try:
                return retried(ask)
            except KafkaException as error:
                is_patient = self._ends is None and not self._is_cancelled()
                if not (is_patient and code_of(error) in _UNANSWERED):
                    raise
            time.sleep(_ASK_AGAIN_S)

    def _assign(self, offsets: dict[int, int]) -> None:
        partitions = [TopicPartition(self._topic, *each) for each in offsets.items()]
        if self._is_incremental:
            self._consumer.incremental_assign(partitions)
        else:
            self._consumer.assign(partitions)
        self._next |= offsets
        self._unfinished.update(offsets)
        self._assigned = not self._is_incremental or self._next.keys() >= (self._ends or {}).keys()

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._write_out(is_urgent=True)
        for index in (partition.partition for partition in partitions):
            self._next.pop(index, None)
            self._held_since.pop(index, None)
            self._unfinished.discard(index)
        self._assigned = False

    def _check_growth(self) -> None:
        """A group is given the partitions that are added. Without one, they are looked for."""
        is_wanted = self._group is None and self._ends is None
        if is_wanted and time.monotonic() > self._counted_at + _GROWTH_CHECK_S:
            with suppress(KafkaException):
                topic = self._consumer.list_topics(self._topic, timeout=1).topics[self._topic]
                if added := topic.partitions.keys() - self._next.keys():
                    self._assign(dict.fromkeys(added, 0))
            self._counted_at = time.monotonic()

    def _check_share(self) -> None:
        """Partitions may come in several steps, or none. Only the group knows that no more will."""
        if self._assigned or self._unfinished or self._ends is None or not self._is_incremental:
            return
        if self._group is None or time.monotonic() < self._share_checked_at + _ASK_AGAIN_S:
            return
        self._connection.topic(self._topic)  # If it was deleted, nobody will ever be given it.
        group, own_id = find_membership(self._connection, self._group), self._consumer.memberid()
        self._share_checked_at = time.monotonic()
        if group and group.state == "stable" and own_id in (each.id for each in group.members):
            others = {partition for partition, owner in group.owners.items() if owner != own_id}
            self._assigned = all(i in self._next or (self._topic, i) in others for i in self._ends)

    def _check_transactions(self) -> None:
        for partition, since in self._held_since.items():
            if time.monotonic() > since + _TRANSACTION_WAIT_S:
                raise Failure(
                    f"An open transaction holds back {self._topic}-{partition} from offset "
                    f"{self._next[partition]} on. Run this again once it has ended."
                )

    def _on_error(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN and self._disconnected_at is None:
            self._disconnected_at = time.monotonic()

    def _check_outage(self) -> None:
        """Under --until-end a lasting outage is a failure. Otherwise it is waited out."""
        since = self._disconnected_at
        if since is None or time.monotonic() - since < _OUTAGE_CHECK_S:
            return
        self._disconnected_at = None
        if self._told_of_outage:
            return
        try:
            self._connection.check_reachable()
        except Failure:
            if self._ends is not None:
                raise
            self._told_of_outage = True
            self._connection.note(
                f"Lost the brokers at {self._connection.bootstrap}; waiting for them."
            )
