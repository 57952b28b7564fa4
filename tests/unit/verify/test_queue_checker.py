"""What the checker of queues finds in made-up histories, and what it lets pass."""

import itertools

import pytest

from floodmark.verify.history import FOREIGN, Outcome
from floodmark.verify.queue.checker import check_queue
from floodmark.verify.queue.dead_letters import BARE
from floodmark.verify.queue.deliveries import Deliveries, Fate
from tests.unit.verify.stories import Story


class Queue(Story):
    """The log has a job at each of the first offsets, and the first has been accepted."""

    def __init__(self, count=2):
        super().__init__()
        self.deliveries, self.letters, self.now = Deliveries(), {}, itertools.count().__next__
        self.messages = self.acknowledged(count)
        self.final(*self.messages)
        self.start_offset = count
        self.deliver(0, 1, Fate.ACCEPTED)

    def deliver(self, offset, attempt, fate=Fate.ABANDONED, *, asked=None, message=None):
        asked = self.now() if asked is None else asked
        message = self.messages[offset] if message is None else message
        index = self.deliveries.add(offset, message, attempt, asked, self.now())
        self.deliveries.settle(index, fate, self.now())
        return index

    def check(self):
        self.first.live.clear()
        letters = None if self.letters is None else [self.letters]
        return check_queue(self.history, [self.deliveries], letters, {0: self.start_offset})


def test_jobs_may_come_often_and_in_any_order_until_they_are_accepted_or_lettered():
    queue = Queue(5)
    queue.deliver(4, 1, Fate.UNKNOWN)
    for attempt, fate in enumerate([Fate.RELEASED, Fate.ABANDONED, Fate.UNKNOWN, Fate.ACCEPTED], 1):
        queue.deliver(1, attempt, fate)
    queue.deliver(3, 1, Fate.REJECTED)
    queue.letters = {3: queue.messages[3], 2: BARE}

    findings = queue.check()

    jobs = findings.jobs
    assert findings.verdict == "pass"
    assert (jobs.accepted, jobs.unconfirmed, jobs.dead_lettered, jobs.bare_letters) == (2, 1, 2, 1)
    assert (jobs.deliveries, jobs.redeliveries) == (7, 3)


@pytest.mark.parametrize(
    "fates",
    [
        [],
        [Fate.REJECTED],
        [Fate.RELEASED] * 5,
        [Fate.ABANDONED],
        [Fate.REFUSED],
        [Fate.UNKNOWN, Fate.RELEASED],
    ],
)
def test_a_finished_job_that_was_neither_accepted_nor_lettered_is_lost(fates):
    queue = Queue()
    for attempt, fate in enumerate(fates, 1):
        queue.deliver(1, attempt, fate)
    assert queue.anomalies() == {"lost": 1}


def test_a_letter_with_other_bytes_does_not_keep_its_job():
    queue = Queue()
    queue.letters = {1: FOREIGN}
    assert queue.anomalies() == {"lost": 1}


def test_an_unknown_acceptance_stands_against_a_delivery_that_was_only_slower():
    queue = Queue()
    queue.deliver(1, 2, Fate.UNKNOWN)
    queue.deliver(1, 1, Fate.REFUSED)
    assert queue.check().verdict == "pass"


def test_a_job_that_is_unfinished_or_whose_letter_could_not_be_read_is_inconclusive():
    unfinished, unread = Queue(), Queue()
    unfinished.start_offset = 1
    unread.letters = None
    assert [queue.check().verdict for queue in (unfinished, unread)] == ["inconclusive"] * 2


def test_the_jobs_before_the_first_delivery_were_skipped():
    queue = Queue(4)
    queue.deliveries = Deliveries()
    queue.deliver(2, 1, Fate.ACCEPTED)
    assert queue.anomalies() == {"skipped": 2, "lost": 1}


@pytest.mark.parametrize(
    ("attempt", "was_asked_before", "expected"),
    [
        (1, False, {"resurrected": 1}),
        (2, False, {"resurrected": 1}),
        (3, True, {"resurrected": 1}),
        (2, True, {}),
        (1, True, {}),
    ],
)
def test_a_delivery_after_an_acceptance_counts_by_its_fetch_or_its_number(
    attempt, was_asked_before, expected
):
    queue = Queue()
    before = queue.now()
    queue.deliver(1, 2, Fate.ACCEPTED)
    queue.deliver(1, attempt, Fate.ACCEPTED, asked=before if was_asked_before else None)
    assert queue.anomalies() == expected


def test_a_late_acceptance_that_kafka_says_yes_to_resurrects_nothing():
    queue = Queue()
    slow = queue.deliver(1, 1)
    queue.deliver(1, 2, Fate.ACCEPTED)
    queue.deliveries.settle(slow, Fate.ACCEPTED, queue.now())
    assert queue.check().verdict == "pass"


def test_a_message_that_was_stored_twice_is_a_duplicate_and_no_resurrection():
    queue = Queue(1)
    queue.first.final.add(1, queue.messages[0])
    queue.deliver(1, 1, Fate.ACCEPTED, message=queue.messages[0])
    assert queue.anomalies() == {"duplicated": 1}


def test_an_aborted_job_must_not_be_delivered():
    queue = Queue(1)
    aborted = queue.send(transaction=queue.transaction(Outcome.ABORTED))
    assert queue.check().verdict == "pass"
    queue.deliver(1, 1, Fate.ACCEPTED, message=aborted)
    assert queue.anomalies() == {"aborted_read": 1}


def test_a_job_that_the_log_lacks_is_lost_once():
    queue = Queue(1)
    queue.send()
    assert queue.anomalies() == {"lost": 1}


def test_a_send_that_landed_after_the_final_read_has_not_vanished():
    queue = Queue(1)
    queue.first.closed_at = 1
    queue.deliver(2, 1, Fate.ACCEPTED, message=queue.send(Outcome.UNKNOWN))
    assert queue.check().verdict == "pass"


def test_a_resurrection_is_found_without_a_final_read():
    queue = Queue(1)
    queue.first.final.clear()
    queue.first.read_to_end = False
    queue.deliver(0, 1)
    assert queue.anomalies() == {"resurrected": 1}
