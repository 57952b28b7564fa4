"""Bugs to plant in `floodmark.cluster`."""

from floodmark.cluster import transitions
from floodmark.cluster.controller import election, feature_control, reassignment
from floodmark.cluster.controller.loop import Controller
from floodmark.cluster.image import MetadataImage
from floodmark.cluster.lifecycle import BrokerLifecycle
from floodmark.cluster.producer_ids import ProducerIdSource
from floodmark.cluster.restore import tails
from floodmark.cluster.restore.histories import Histories
from floodmark.cluster.restore.plan import plan_restore
from floodmark.cluster.view import ClusterView
from floodmark.partition.bookmarker import Bookmarker
from floodmark.partition.follower.manager import ReplicaFetcherManager
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.storage import directory
from floodmark.storage.log.log import Log
from tests.simulation.bugs.edits import Edit

BUGS = {
    "reused epoch": [
        Edit(
            election._with_live_leader,
            "    if leads and state.leader in members:",
            "    if state.leader in members and not leads:\n"
            "        return replace(state, leader_incarnation=leader.incarnation), 'clean'\n"
            "    if leads and state.leader in members:",
        ),
        # The broker would stop itself before the simulator's own invariant could see it.
        Edit(transitions.check, "new.leader_epoch > old.leader_epoch", "True"),
    ],
    "restarted leader carries on": [
        Edit(election._with_live_leader, " and leader.incarnation == state.leader_incarnation", ""),
        Edit(Partition.is_elected.fget, "manager.incarnation)", "state.leader_incarnation)"),
        Edit(ReplicaFetcherManager._leader_of, "state.leader_incarnation", "leader.incarnation"),
        Edit(ReplicaManager.start, "has_crashed = ", "has_crashed = False and "),
    ],
    "log created without its settings": Edit(
        ReplicaManager._create_missing, "in topic_ids}", "in ()}"
    ),
    "rolled-back store joined": Edit(
        BrokerLifecycle._check_history, ".count < count", ".count < 0"
    ),
    "rolled-back store followed": Edit(
        ClusterView.reload, "await self._is_rolled_back(snapshot, bookmark_count)", "False"
    ),
    "stopped brokers not asked": Edit(feature_control._lacking, "image.members", "image.brokers"),
    "old broker admitted": Edit(MetadataImage._admit_brokers, "if not (", "if True or not ("),
    "levels set before the door is shut": Edit(
        feature_control.plan_features,
        "Features().put()",
        "Features(1, {name: top for name, (_, top) in SUPPORTED.items()}).put()",
    ),
    "higher levels followed": Edit(ClusterView._apply, "_check_release(update)", "pass"),
    "lowered level rises again": Edit(feature_control.updated, "held.add(name)", "pass"),
    "restore forgets the features": Edit(plan_restore, "_feature_changes(image, histories)", "()"),
    "diverged log kept": Edit(Histories.diverged, "if has_moved_on and", "if False and"),
    "any broker that is ahead wins": Edit(Histories.diverged, "if has_moved_on and", "if True and"),
    "diverged log set aside whole": Edit(
        tails._keep_beginning, "if not log.manifest", "if True or not log.manifest"
    ),
    "fork's deletions kept": Edit(tails._keep_beginning, "log.manifest.start_offset <= ", ""),
    "fork's compaction kept": Edit(Log.is_whole_below, "self.thinned_offset <= offset and ", ""),
    "fork's tail cut before its copy is synced": Edit(
        directory.copy_aside, "target.sync()", "pass"
    ),
    "follower deletes a fork's tail": Edit(
        ReplicaFetcherManager._truncate, "partition.log.manifest.is_forked", "False"
    ),
    "uncommitted epoch ranks highest": Edit(
        tails._with_uncommitted, "last_epoch not in uncommitted", "True"
    ),
    "one bookmark in both histories": Edit(
        Bookmarker._commit, " and interruptions == self._view.interruptions", ""
    ),
    "only the backup's brokers are awaited": Edit(
        Histories.missing, "sorted(members -", "sorted(set(self._members) -"
    ),
    "producer ids go on from the store": Edit(
        ProducerIdSource._reserve, "interruptions != self._interruptions", "False"
    ),
    "starts not counted": Edit(BrokerLifecycle._is_current, " and identity.starts >= starts", ""),
    "nobody stays eligible": Edit(
        transitions.with_isr, "(*state.isr, *state.eligible)", "state.isr if not isr else ()"
    ),
    "eligible set never emptied": Edit(
        transitions.with_isr,
        "eligible=(), ",
        "eligible=tuple(n for n in state.eligible if n not in isr), ",
    ),
    "first report wins": Edit(
        election._longest_log,
        "if any(node not in reports for node in candidates):",
        "if not (candidates := [node for node in candidates if node in reports]):",
    ),
    "always unclean": Edit(
        election._with_live_leader, "settings.unclean_leader_election_enable", "True"
    ),
    "never unclean": Edit(
        election._with_live_leader, "settings.unclean_leader_election_enable", "False"
    ),
    "controller's key not guarded": Edit(Controller._commit, "{holder.guard(): None}", "{}"),
    "move ends before the new replicas catch up": Edit(
        reassignment.finished, "for node in state.adding", "for node in ()"
    ),
    "move ends below the minimum ISR": Edit(
        reassignment.finished, "len(isr) < min_isr and", "False and"
    ),
    "added replicas raise the minimum": Edit(election._with_live_leader, "state.origin or ", ""),
    "removal keeps the epoch": Edit(
        reassignment.finished, "done.leader_epoch + 1", "done.leader_epoch"
    ),
    "corrupt replica elected": Edit(election._longest_log, "if best.intact", "if True"),
    "outage taken for a rival": Edit(
        BrokerLifecycle._is_being_renewed, " and view.interruptions == interruptions", ""
    ),
    "cluster id not checked": [
        Edit(BrokerLifecycle._check_cluster, "image, self._identity.cluster_id", "image, None"),
        Edit(BrokerLifecycle._check_history, ".count < count", ".count < 0"),
    ],
}
