"""A broker's part in a restore of the metadata store, which comes before it joins the cluster.

Each broker reports what its directory knows. Once all have, each sets aside what its logs have
beyond the restored history, and then the first brings the store up to date. Every commit is guarded
on the `Restore` record, and any step may be taken again after a crash.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from floodmark.cluster.records import (
    INTERNAL_TOPICS,
    Acl,
    Bookmark,
    DirectoryReport,
    HeldLog,
    Restore,
    TopicReport,
)
from floodmark.cluster.restore.histories import Histories
from floodmark.cluster.restore.plan import plan_restore
from floodmark.cluster.restore.tails import set_aside_tails
from floodmark.cluster.stores.interface import Applied, Change, chunks
from floodmark.cluster.view import ClusterView
from floodmark.storage.log.manifest import LogManifest
from floodmark.storage.log_manager import LogManager

logger = logging.getLogger(__name__)

_LOGS_PER_REPORT = 1000
_REMINDER_INTERVAL_S = 10.0

_EVERY_USER = "User:*"
#: In an ACL, Kafka's codes for a topic, a literal name, all operations, and a denial.
_TOPIC, _LITERAL, _ALL, _DENY = 2, 3, 2, 2


async def take_part_in_restore(view: ClusterView, storage: LogManager) -> None:
    """Return at once if no restore is under way, and otherwise when it is over."""
    if view.image.restore:
        await _Participant(view, storage).run()


class _Participant:
    def __init__(self, view: ClusterView, storage: LogManager) -> None:
        self._view = view
        self._image = view.image
        self._node_id = view.node_id
        self._storage = storage
        self._has_reported = False

    async def run(self) -> None:
        while restore := self._image.restore:
            if not restore.is_closed:
                await (self._close(restore) if self._has_reported else self._report(restore))
            elif self._node_id in restore.reported and self._node_id not in restore.ready:
                await set_aside_tails(Histories(self._image), self._node_id, self._storage)
                await self._put(replace(restore, ready=(*restore.ready, self._node_id)))
            elif waiting := [node for node in restore.reported if node not in restore.ready]:
                await self._wait(restore, waiting)
            elif self._node_id != min(restore.reported):
                await self._wait(restore, [min(restore.reported)])
            else:
                await (self._clear(restore) if restore.is_applied else self._apply(restore))
        self._warn_of_unserved_logs()

    async def _report(self, restore: Restore) -> None:
        image, node_id = self._image, self._node_id
        if node_id in restore.reported:  # By an earlier process, perhaps on another directory.
            others = tuple(node for node in restore.reported if node != node_id)
            await self._put(replace(restore, reported=others))
            return
        changes = {k: r.delete() for k, r in image.topic_reports.items() if r.node_id == node_id}
        changes |= {report.key: report.put() for report in self._topic_reports()}
        if not await self._commit_all(changes.values(), lambda now: not now.is_closed):
            return
        saved, cluster = self._storage.bookmark, image.cluster
        assert cluster is not None
        report = DirectoryReport(
            node_id, saved.count, saved.wall_ms, saved.seen, saved.overrides, saved.features
        )
        # The backup may be older than other copies that this directory has run on.
        generation = max(cluster.generation, self._storage.identity.store_generation)
        if (latest := image.restore) and not latest.is_closed and node_id not in latest.reported:
            await self._put(
                replace(latest, reported=(*latest.reported, node_id)),
                report.put(),
                Bookmark(node_id, saved.count).put(),
                replace(cluster, generation=generation).put(),
            )
        self._has_reported = image.restore is not None and node_id in image.restore.reported

    def _topic_reports(self) -> Iterator[TopicReport]:
        by_topic: dict[bytes, list[LogManifest]] = {}
        for key, log in sorted(self._storage.logs.items()):
            by_topic.setdefault(key.topic_id, []).append(log.manifest)
        for topic_id, records in by_topic.items():
            name, settings = records[0].topic_name, records[0].topic_settings
            logs = [_held(record) for record in records]
            for start in range(0, len(logs), _LOGS_PER_REPORT):
                some = tuple(logs[start : start + _LOGS_PER_REPORT])
                yield TopicReport(self._node_id, topic_id, name, settings, some)

    async def _close(self, restore: Restore) -> None:
        if self._node_id not in restore.reported:
            self._has_reported = False
        elif missing := Histories(self._image).missing():
            await self._wait(restore, missing)
        else:
            await self._put(replace(restore, is_closed=True))

    async def _apply(self, restore: Restore) -> None:
        changes = list(plan_restore(self._image, self._protect))
        if await self._commit_all(changes, lambda now: not now.is_applied):
            await self._put(replace(restore, is_applied=True))

    def _protect(self, topic_name: str) -> Sequence[Acl]:
        """Close a newer topic: the backup lacks its ACLs, and wider ones may let anyone in."""
        if not self._view.settings.has_acls or topic_name in INTERNAL_TOPICS:
            logger.warning("Topic %s was made after the backup, and is served again", topic_name)
            return ()
        logger.warning(
            "Topic %s was made after the backup. It is served again, but denied to %s until you"
            " have checked its ACLs and removed that one",
            *(topic_name, _EVERY_USER),
        )
        return (Acl(_TOPIC, topic_name, _LITERAL, _EVERY_USER, "*", _ALL, _DENY),)

    async def _clear(self, restore: Restore) -> None:
        reports = (*self._image.topic_reports.values(), *self._image.directory_reports.values())
        await self._commit_all([report.delete() for report in reports], lambda now: True)
        await self._view.commit([restore.guard()], [restore.delete()])

    def _warn_of_unserved_logs(self) -> None:
        known = self._image.topics_by_id.keys() | self._image.deletions.keys()
        for key, log in self._storage.logs.items():
            if key.topic_id not in known:
                logger.warning("%s is kept but not served: its name is taken", log.directory)

    async def _put(self, restore: Restore, *changes: Change) -> None:
        await self._view.commit([restore.guard()], [restore.put(), *changes])

    async def _commit_all(
        self, changes: Iterable[Change], is_due: Callable[[Restore], bool]
    ) -> bool:
        """Return False if the restore has moved past the step to which `changes` belong."""
        for chunk in chunks(changes):
            while True:
                if not (restore := self._image.restore) or not is_due(restore):
                    return False
                if isinstance(await self._view.commit([restore.guard()], chunk), Applied):
                    break
        return True

    async def _wait(self, restore: Restore, nodes: Sequence[int]) -> None:
        def has_changed() -> bool:
            return self._image.restore is not restore

        if not await self._view.until(has_changed, 1.0):
            logger.warning(
                "The metadata was restored from a backup. Waiting for broker %s to start on it."
                " For one that is gone for good, start another with its id and an empty directory",
                ", ".join(map(str, nodes)),
            )
            await self._view.until(has_changed, _REMINDER_INTERVAL_S)


def _held(manifest: LogManifest) -> HeldLog:
    return HeldLog(
        manifest.partition_id.partition,
        manifest.epochs.latest_epoch,
        manifest.in_sync_at,
        manifest.start_offset,
        manifest.in_sync_epoch,
        manifest.in_sync_revision,
    )
