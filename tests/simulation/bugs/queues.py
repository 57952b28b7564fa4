"""Bugs to plant in how a queue hands out its jobs, and remembers what has become of them."""

from floodmark.coordinator.group.share.state import ShareStateManager
from floodmark.coordinator.share import delayed_fetch
from floodmark.coordinator.share.dead_letters import DeadLetterWriter
from floodmark.coordinator.share.manager import SharePartitionManager
from floodmark.coordinator.share.persister import Persister
from floodmark.coordinator.share.share_partition import SharePartition
from floodmark.coordinator.share.window import Run, Window
from tests.simulation.bugs.edits import Edit

BUGS = {
    "acknowledgement answered before commit": Edit(
        SharePartition.acknowledge, "self.writer.when_committed(finish)", "finish(ErrorCode.NONE)"
    ),
    "handed out before commit": Edit(
        delayed_fetch.DelayedShareFetch.run, "[await commit for", "[ErrorCode.NONE for"
    ),
    "no fence on state writes": [
        Edit(ShareStateManager.write, "elif stored != loaded:", "elif False:"),
        Edit(Persister._run, "operation.leader_epoch < known.leader_epoch", "False"),
    ],
    "counts forgotten at load": Edit(Window.__init__, "each.delivery_count", "0"),
    "failed acceptance keeps its lock for good": Edit(
        Window.undo_acceptance, "+= run.size", "+= run.size; run.due = math.inf"
    ),
    "idle leader never looks again": [
        Edit(SharePartitionManager.open, "found.writer.check()", "pass"),
        Edit(SharePartition.look_again, "self.writer.check()", "pass"),
    ],
    "state outlives its log": Edit(SharePartition._within_log, "state.end_offset <= end", "True"),
    "done before the letter": Edit(
        SharePartition._archive,
        "await self._services.letters.write(self.group_id, self.partition, batches)",
        "1 << 62; self._services.storing.tasks.spawn(asyncio.wait([asyncio.ensure_future("
        "self._services.letters.write(self.group_id, self.partition, batches))]))",
    ),
    "letter's commit not awaited": Edit(DeadLetterWriter._append, "await committed", "0"),
    "letter insists on its time": Edit(DeadLetterWriter._send, "|= error.code ==", "= None is"),
    "new leader not reminded": Edit(Persister.keep_reminding, "self._send(state.leader,", "(0,"),
    "letter before the state": [
        Edit(SharePartition._awaiting_letters, "self._stored", "self._window.to_batches()"),
        Edit(
            SharePartition._note_change,
            "self._wake_watchers()",
            "self._wake_watchers(); self.note_stored(ShareState(batches=self._stored))",
        ),
    ],
    "lock released to nobody": Edit(
        Window._end_delivery,
        "AVAILABLE, now +",
        "AVAILABLE, (math.inf if cause == Cause.UNANSWERED else now) +",
    ),
    "renewal ignored": Edit(Window.acknowledge, "self.hand_out(runs, now)", "pass"),
    "only a session's first range released": Edit(
        Window.release_all, "is_held_by(holder)]", "is_held_by(holder)][:1]"
    ),
    "second acknowledgement accepted": Edit(
        Window._check_held, "if offset < end and not may_have_holes:", "if False:"
    ),
    "anyone may acknowledge": Edit(Run.is_held_by, "self.holder == holder", "True"),
    "no back-off": Edit(Window._backoff_ms, "if not delivery_count:", "if True:"),
    "back-off never doubles": Edit(Window._backoff_ms, " << (delivery_count - 1)", ""),
    "poison travels in company": Edit(Window.next_available, "not self._goes_alone(run)", "True"),
    "suspects held together": Edit(Window.has_suspect_with, "run.is_suspect", "False"),
    "back-off forgotten between visits": Edit(
        SharePartition.is_needed.fget, " or self._stored", ""
    ),
    "locks without bound": Edit(Window.next_available, " - self.unfinished", ""),
    "aborted records acquired": Edit(
        delayed_fetch._is_void, "return any(", "return False and any("
    ),
    "open transactions delivered": Edit(
        delayed_fetch._end_offset, "if is_committed_only", "if False"
    ),
}
