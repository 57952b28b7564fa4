"""Works out from the brokers' reports which logs can be trusted after a restore. Pure decisions.

A history is one sequence of changes to the metadata. If a store was rolled back and then used,
there are two: the original, and a fork whose leader epochs have the same numbers and other records.
Each directory keeps the other brokers' bookmarks as it last saw them, like a vector clock. The
latest directory of a history has seen all of its bookmarks, so any other one belongs to the fork.
"""

from floodmark.cluster.image import MetadataImage
from floodmark.cluster.records import DirectoryReport, HeldLog
from floodmark.protocol.identifiers import PartitionId


class Histories:
    """Needs a restore with at least one report."""

    def __init__(self, image: MetadataImage) -> None:
        assert image.restore is not None
        self._backup = dict(image.restore.bookmarks)
        self._members = image.members
        self.reports = {node: image.directory_reports[node] for node in image.restore.reported}
        self._pasts = {node: self._past_of(report) for node, report in self.reports.items()}
        #: The last directory of the original history. If the backup is the rolled-back store, only
        #: the original's directories are ahead of it. If it is older, both histories are ahead, and
        #: the original is the one with more brokers, or else the one that ended first.
        self.latest = max(
            self.reports.values(),
            key=lambda r: (self.is_ahead(r.node_id), self.recency(r.node_id), -r.wall_ms),
        )
        #: The brokers whose directories belong to the original history.
        self.original = self._pasts[self.latest.node_id]
        self.topic_reports = [
            report
            for _, report in sorted(image.topic_reports.items())
            if report.node_id in self.reports and report.topic_id not in image.deletions
        ]
        #: For each partition, the logs that the brokers have of it.
        self.holders: dict[PartitionId, dict[int, HeldLog]] = {}
        for report in self.topic_reports:
            for log in report.logs:
                key = PartitionId(report.topic_id, log.partition)
                self.holders.setdefault(key, {})[report.node_id] = log
        #: Whether a directory is gone that might have told of an ISR under a rolled-back store.
        self._is_directory_lost = any(
            not self.reports[node].count
            for node, count in (*self.latest.seen, *self._backup.items())
            if count and node in self.reports
        )

    def is_ahead(self, node_id: int) -> bool:
        """Whether its directory has seen changes that the backup lacks."""
        return self.reports[node_id].count > self._backup.get(node_id, 0)

    def knows_better(self, node_id: int) -> bool:
        """Whether its directory has more of the original history than the backup has."""
        return node_id in self.original and self.is_ahead(node_id)

    def recency(self, node_id: int) -> int:
        """A number that is higher for the later of two directories of one history."""
        return len(self._pasts[node_id])

    def missing(self) -> list[int]:
        """The brokers that have yet to report. Some may have joined, or left, since the backup."""
        pasts = self._pasts
        last = [self.reports[n] for n in pasts if not any(pasts[n] < p for p in pasts.values())]
        members = {node for report in last for node, _ in report.seen}
        if not (self.is_ahead(self.latest.node_id) and self.latest.seen):
            members.update(self._members)
        return sorted(members - self.reports.keys())

    def was_in_sync_since(self, node_id: int, log: HeldLog) -> bool:
        """Whether the original history has had it in an ISR that the backup knows nothing of."""
        return node_id in self.original and log.in_sync_at > self._backup.get(node_id, 0)

    def diverged(self, partition_id: PartitionId) -> list[int]:
        """The brokers that must give up what the fork added to their logs.

        If the original has not changed the partition, the fork goes on from it, and may stay.
        """
        holders = self.holders[partition_id]
        has_moved_on = any(self.was_in_sync_since(node, log) for node, log in holders.items())
        return [node for node in holders if has_moved_on and node not in self.original]

    def last_original_count(self, node_id: int) -> int:
        """The broker's last bookmark in the original history. Any later one is of the fork."""
        return dict(self.latest.seen).get(node_id, 0)

    def start_offset(self, partition_id: PartitionId) -> int:
        """The restored history has deleted the records below this, and no others."""
        holders = self.holders[partition_id].items()
        diverged = self.diverged(partition_id)
        return max(log.start_offset for node, log in holders if node not in diverged)

    def uncommitted_epochs(self, partition_id: PartitionId, node_id: int) -> range:
        """If the broker's log ends in one of these, it would rank highest for a worthless tail.

        A leader that writes nothing leaves its epoch in no log, yet commits what came before. So an
        epoch was never committed if all that were in sync after it, and after this log, lack it.
        """
        holders, diverged = self.holders[partition_id], self.diverged(partition_id)
        if node_id in diverged:  # The ISRs that it knows of are the fork's.
            later = [log for node, log in holders.items() if self.was_in_sync_since(node, log)]
        else:
            others = (log for node, log in holders.items() if node not in diverged)
            later = [log for log in others if log.was_in_sync_after(holders[node_id])]
        if self._is_directory_lost or not later:
            return range(0)
        last_epoch = max(log.last_epoch for log in later)
        return range(last_epoch + 1, max(log.in_sync_epoch for log in later))

    def _past_of(self, later: DirectoryReport) -> set[int]:
        """The brokers whose present bookmarks this directory has seen."""
        seen = dict(later.seen) | {later.node_id: later.count}
        return {node for node, report in self.reports.items() if report.count <= seen.get(node, 0)}
