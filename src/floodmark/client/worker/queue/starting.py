"""What a member of a queue checks before it fetches from a partition, and its inbox."""

import threading
import time
from contextlib import closing, suppress
from functools import partial

from confluent_kafka import KafkaException

from floodmark.client.backoff import REQUEST_BACKOFF
from floodmark.client.errors import ClusterUnavailable, WorkerFailed
from floodmark.client.inbox.interface import Finished
from floodmark.client.records.samples import Samples
from floodmark.client.share.consumer import ShareConsumer
from floodmark.client.worker.cluster import Cluster
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment
from floodmark.client.worker.starting import Progress, Starter
from floodmark.client.worker.truncation import read_offsets


class QueueStarter(Starter):
    def __init__(
        self, consumer: ShareConsumer, options: Options, cluster: Cluster, closed: threading.Event
    ) -> None:
        super().__init__(options, cluster, closed)
        #: Whether the broker may leave a group beyond the end of a log that has lost records.
        self.distrusts_broker = False
        #: Whether the worker was told to, and whether the group's own setting skips jobs.
        self.begins_at_end = (options.start_at or options.reset) == "end"
        self.skips_backlog = False
        self._consumer = consumer

    def place_at_end(self) -> bool:
        """Where the group has yet to begin. False if it cannot be moved, as when it has members.

        The group's setting for that would also skip the first jobs of each later partition.
        """
        names = [name for name in self._cluster.existing if self._options.reads(name[0])]
        deadline, failures = time.monotonic() + self._options.connect_timeout, 0
        while time.monotonic() < deadline:
            with suppress(ClusterUnavailable, KafkaException):
                known = self._consumer.offsets(names)
                if new := [name for name in names if name not in known or known[name].start < 0]:
                    self._consumer.place(self._cluster.last_stable_offsets(new))
                return True
            failures += 1
            if self._closed.wait(REQUEST_BACKOFF.after(failures)):
                break
        return False

    def start(
        self, assignments: list[Assignment], before: Progress | None
    ) -> list[tuple[Assignment, Progress, int]]:
        """The broker decides what is delivered, so the progress that it returns says nothing."""
        if (inbox := self._options.inbox) is not None:
            self._open(inbox)
            ids = self._cluster.topic_ids({each.topic for each in assignments})
            for each in assignments:
                join = partial(
                    inbox.join,
                    self._options.group,
                    *each.name,
                    topic_id=ids[each.topic],
                    finished=partial(self._finished, each),
                )
                self._claim_by(join, each)
        elif self.distrusts_broker:
            for each in assignments:
                self._finished(each)
        return [(each, Progress(-1, Samples()), -1) for each in assignments]

    def _finished(self, assignment: Assignment) -> Finished:
        name, group = assignment.name, self._options.group
        # Before the lag, so that each record below it is either finished or counted in the lag.
        log, stable = self._cluster.logs([name])[name], self._cluster.last_stable_offsets([name])
        start, lag = self._consumer.offsets([name]).get(name, (-1, -1))
        if self.distrusts_broker and start > log.stop:
            log = self._cluster.logs([name])[name]  # It may have grown meanwhile.
        if self.distrusts_broker and start > log.stop:
            raise WorkerFailed(
                f"The group goes on at offset {start} of {assignment}, whose log ends at "
                f"{log.stop}, as after an unclean election. New jobs would be skipped. Stop the "
                f"workers, and move {group!r} to the first new one with `floodmark groups reset`."
            )
        # If jobs ended in order, the first unfinished one would be here.
        reached = max(start, stable[name] - lag) if min(start, lag) >= 0 else start

        def has_job_from(offset: int) -> bool:
            """Markers, aborted records and what compaction took are finished, but are no jobs."""
            if (offset := max(offset, log.start)) >= reached:
                return False
            span, count = range(offset, max(start, stable[name])), 0
            with closing(read_offsets(self._options, name, span)) as jobs:
                for job in jobs:
                    if job < start:
                        return True
                    if job - count >= reached:  # The holes so far explain all that is finished.
                        return False
                    count += 1
            return span.stop - count < reached

        end: int | None = stable[name] if reached > start else max(start, 0)
        if start < 0 and self.skips_backlog:
            end = None
        below = range(log.start, max(log.start, start))
        return Finished(below, end, has_job_from, self.begins_at_end or self.skips_backlog)
