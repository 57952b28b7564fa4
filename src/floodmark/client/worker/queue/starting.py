"""What a member of a queue checks before it fetches from a partition, and its inbox."""

import threading
from functools import partial

from floodmark.client.errors import WorkerFailed
from floodmark.client.records.samples import Samples
from floodmark.client.share.consumer import ShareConsumer
from floodmark.client.worker.cluster import Cluster
from floodmark.client.worker.options import Options
from floodmark.client.worker.schedule import Assignment
from floodmark.client.worker.starting import Progress, Starter


class QueueStarter(Starter):
    def __init__(
        self, consumer: ShareConsumer, options: Options, cluster: Cluster, closed: threading.Event
    ) -> None:
        super().__init__(options, cluster, closed)
        #: Whether the broker may leave a group beyond the end of a log that has lost records.
        self.distrusts_broker = False
        self._consumer = consumer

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

    def _finished(self, assignment: Assignment) -> range:
        """The offsets that the log has, and that lie below the group's first unfinished job."""
        name, group = assignment.name, self._options.group
        found = self._consumer.offsets().get(name)
        start, log = -1 if found is None else found.start, self._cluster.logs([name])[name]
        if self.distrusts_broker and start > log.stop:
            raise WorkerFailed(
                f"The group goes on at offset {start} of {assignment}, whose log ends at "
                f"{log.stop}, as after an unclean election. New jobs would be skipped. Stop the "
                f"workers, and move {group!r} to the first new one with `floodmark groups reset`."
            )
        return range(log.start, max(log.start, start))
