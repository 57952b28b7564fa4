"""What random runs count, to show that they have tried all that they are meant to."""

from tests.simulation import durability, restores, sending, stragglers
from tests.simulation.census import Census
from tests.simulation.faults import FAULTS
from tests.simulation.groups import turnover
from tests.simulation.moments import MOMENTS, QUEUE_MOMENTS
from tests.simulation.queues import crew
from tests.simulation.workloads import Source, Throttler

#: What enough runs must each have seen, or they prove less than they seem to.
EVENTS = (
    "acknowledgements",
    "batches read",
    "offset commits",
    "elections",
    "elections from the eligible replicas",
    "elections from the longest log",
    "ISR shrinks",
    "ISR expansions",
    "truncations",
    "corrupt replicas healed",
    "logs restarted at the leader's start",
    "reassignments finished",
    "reassignments cancelled",
    "preferred leaders elected on request",
    "rounds of automatic leader balancing",
    "transactions committed",
    "transactions aborted",
    "transactions timed out",
    "transactions ended in version 2",
    "recoveries by an abort, in version 2",
    "producers fenced by a second instance",
    "offsets committed in transactions",
    "unstable offsets withheld",
    "reads that skipped aborted data",
    "late WriteTxnMarkers requests",
    "late EndTxn requests",
    "late EndTxn requests refused",
    *turnover.EVENTS,
    *crew.EVENTS,
    *sending.EVENTS,
    stragglers.EVENT,
    durability.EVENT,
    *Census.EVENTS,
    *Source.EVENTS,
    Throttler.EVENT,
    *restores.EVENTS,
    "fresh copies after a purge",
    *(f"fault: {kind}" for kind in FAULTS),
    *(f"faults {moment}" for moment in (*MOMENTS, *QUEUE_MOMENTS)),
)

LOGGED_EVENTS = {
    "which the leader does not have": "truncations",
    "copying again from the corrupt place": "corrupt replicas healed",
    "starting afresh at offset": "logs restarted at the leader's start",
    "back to their preferred leaders": "rounds of automatic leader balancing",
    "past its time-out": "transactions timed out",
    "has moved to a newer one": "late EndTxn requests refused",
    "copying afresh, as": "fresh copies after a purge",
    **turnover.LOGGED_EVENTS,
}
