"""Share sessions, and the records that their members acquire and acknowledge."""

import contextlib

from floodmark.protocol.messages.share_acknowledge import ShareAcknowledgeRequest
from floodmark.protocol.messages.share_fetch import ForgottenTopic, ShareFetchRequest
from tests.conformance.answers.comparison import story
from tests.conformance.answers.normal_form import UNKNOWN_ID
from tests.conformance.answers.talk import THEN
from tests.integration.wire.driver import GROUP, LATEST, SET
from tests.integration.wire.share_consumer import (
    ACCEPT,
    ALIKE,
    CLOSE,
    GAP,
    OPEN,
    RECORD_LIMIT,
    REJECT,
    RELEASE,
    RENEW,
    RENEWAL,
    ShareConsumer,
    acquired_in,
    configure_group,
)
from tests.integration.wire.transactor import Transactor
from tests.support import quotas, wait_until

both_apis = story(ShareFetchRequest, ShareAcknowledgeRequest)


class Member(ShareConsumer):
    """`fetches`, `receives` and `acknowledges` are compared."""

    def __init__(self, talk, member_id, topic, group="group", client_id="wire"):
        group = talk.name(group)
        super().__init__(talk.bootstrap, group, member_id, topic, talk.id_of(topic), client_id)
        self._talk = talk
        talk.closes(self)

    def open(self, partitions=(0,)):
        """While the topic is empty. Kafka fails a fetch until it has set the partitions up."""

        def is_served():
            request = self.share_fetch_request(partitions=partitions, share_session_epoch=OPEN)
            (topic,) = self.exchange(request).responses
            return not any(partition.error_code for partition in topic.partitions)

        wait_until(is_served, what="a share session")
        return self

    def fetches(self, case, *acknowledgements, **fields):
        self._ask(case, self.share_fetch_request(*acknowledgements, **fields))

    def receives(self, case, **fields):
        """Kafka does not always wake a fetch for released records, so this asks until they come."""

        def acquires():
            request = self.share_fetch_request(**fields)
            response = self.exchange(request, self._talk.version(request))
            return acquired_in(response) and self._talk.compare(case, request, response)

        wait_until(acquires, what=case)

    def acknowledges(self, case, *acknowledgements, **fields):
        self._ask(case, self.acknowledge_request(*acknowledgements, **fields))

    def does_both(self, case, *acknowledgements, **fields):
        self.fetches(case, *acknowledgements, **fields)
        self.acknowledges(case, *acknowledgements, **fields)

    def _ask(self, case, request):
        self.follow(request, self._talk.ask_later(case, request, self)())


def queue(talk, *member_ids, short="topic", partitions=1, settings=None):
    """An empty topic and members with open sessions, in a group that both brokers treat alike."""
    topic, group = talk.topic(short, partitions), talk.name(f"{short}-group")
    talk.alter(GROUP, group, ("share.redelivery.backoff.ms", SET, "0"))  # Kafka has none.
    configure_group(talk, group, ALIKE | (settings or {}))
    members = [Member(talk, member_id, topic, f"{short}-group") for member_id in member_ids]
    members[0].join()
    return topic, *(member.open(range(partitions)) for member in members)


def write(talk, topic, *sizes, partition=0):
    for size in sizes:
        talk.write(topic, *[b"job " * 25] * size, partition=partition, timestamp=THEN)


@both_apis
def share_sessions(talk):
    topic, _ = queue(talk, "a", partitions=2)
    member = Member(talk, "not a member", topic, "topic-group")
    member.does_both("a null group id", group_id=None)
    for member_id in None, "", "m" * 37:
        member.does_both(f"the member id {member_id!r}", member_id=member_id)
    for epoch in 1, CLOSE, -2:
        member.does_both(f"epoch {epoch} without a session", share_session_epoch=epoch)
    member.does_both("an acknowledgement in epoch 0", (0, 0, ACCEPT))
    member.fetches("a new session", partitions=(0, 1))
    member.does_both("nothing new", partitions=(0, 1))
    for epoch in 1, 9, -2:
        member.does_both(f"epoch {epoch} out of turn", share_session_epoch=epoch)
    member.does_both("a refused reopening", (0, 0, ACCEPT), share_session_epoch=OPEN)
    write(talk, topic, 1, partition=1)
    member.receives("a partition that only the session names", partitions=())

    forgotten = [ForgottenTopic(member.topic_id, [1, 7]), ForgottenTopic(UNKNOWN_ID, [0])]
    write(talk, topic, 1, partition=1)
    member.fetches("a forgotten partition", partitions=(1,), forgotten_topics_data=forgotten)
    member.acknowledges("a forgotten partition", (0, 0, ACCEPT), partitions=(1,))
    member.fetches("a partition that was only acknowledged", partitions=())
    member.receives("a partition that is named again", partitions=(1,))
    member.fetches("an acknowledgement alone", (1, 1, ACCEPT), partitions=(1,))
    member.fetches("a session without partitions", partitions=(), share_session_epoch=OPEN)
    member.acknowledges("closing", partitions=(), share_session_epoch=CLOSE)
    member.does_both("a closed session", share_session_epoch=1)


@both_apis
def what_a_session_holds_when_it_ends(talk):
    topic, first, second = queue(talk, "a", "b")
    write(talk, topic, 3)
    first.receives("new records")
    first.fetches("reopening", share_session_epoch=OPEN)
    second.fetches("records that a reopened session holds")
    first.acknowledges("records from before a reopening", (0, 0, ACCEPT))
    first.fetches("closing with an acknowledgement", (1, 1, ACCEPT), share_session_epoch=CLOSE)
    second.receives("a record of a closed session")
    second.acknowledges("closing with a release", (2, 2, RELEASE), share_session_epoch=CLOSE)

    topic, first, second = queue(talk, "a", "b", short="other")
    write(talk, topic, 1)
    first.receives("a new record")
    elsewhere = Member(talk, "a", topic, "other-group")
    elsewhere.fetches("a session on another connection", share_session_epoch=first.epoch)
    first.close()
    second.receives("a record of a dropped connection")
    elsewhere.fetches("the session of a dropped connection")
    second.glance(partitions=(), forgotten_topics_data=[ForgottenTopic(second.topic_id, [0])])
    second.close_session()
    elsewhere.fetches("held in a forgotten partition", share_session_epoch=OPEN, max_wait_ms=500)


@both_apis
def partitions_that_are_not_there(talk):
    topic, member = queue(talk, "a")
    member.fetches("unknown partitions", partitions=(0, 7, -1), share_session_epoch=OPEN)
    member.fetches("unknown partitions of the session", partitions=())
    member.does_both("an unknown partition", (0, 0, ACCEPT), partitions=(7,))
    stranger = Member(talk, "b", "unknown", "topic-group")
    stranger.fetches("an unknown topic")
    stranger.does_both("an acknowledgement for an unknown topic", (0, 0, ACCEPT))
    for case, stranger in [
        ("an unknown group", Member(talk, "c", topic, "unknown")),
        ("a topic that no member has had", Member(talk, "d", talk.topic("other"), "topic-group")),
    ]:
        stranger.fetches(case)
        stranger.acknowledges(case, (0, 0, ACCEPT))
    member.fetches("a topic that is about to go", share_session_epoch=OPEN)
    talk.delete_topics(topic)
    talk.settle()
    member.fetches("a deleted topic", partitions=())
    member.acknowledges("a deleted topic", (0, 0, ACCEPT))


@both_apis
def acknowledgements(talk):
    topic, member, other = queue(talk, "a", "b")
    member.acknowledges("nothing in flight", (0, 0, ACCEPT))
    write(talk, topic, 5, 5)
    member.receives("two batches")
    for case, batches in {
        "a range that runs backwards": [(2, 1, ACCEPT)],
        "no type": [(0, 0)],
        "too few types": [(0, 2, ACCEPT, ACCEPT)],
        "too many types": [(0, 0, ACCEPT, ACCEPT)],
        "an unknown type": [(0, 0, 5)],
        "a negative type": [(0, 0, -1)],
        "ranges that overlap": [(0, 2, ACCEPT), (1, 3, ACCEPT)],
        "ranges out of order": [(4, 4, ACCEPT), (2, 2, ACCEPT)],
        "ranges that share an offset": [(0, 1, ACCEPT), (1, 2, ACCEPT)],
        "a negative offset": [(-5, -5, ACCEPT)],
        "an offset that was never delivered": [(10, 10, ACCEPT)],
        "a range that has no end": [(9, 2**62, ACCEPT)],
        "a renewal that is not announced": [(0, 0, RENEW)],
    }.items():
        member.acknowledges(case, *batches)
    member.fetches("a range that runs backwards", (2, 1, ACCEPT))
    other.does_both("a record of another member", (5, 5, ACCEPT))
    member.acknowledges("one record", (6, 6, ACCEPT))
    member.does_both("a record that is done, with one that is not", (5, 5, ACCEPT), (6, 6, ACCEPT))
    member.acknowledges("a type for each record", (2, 5, GAP, REJECT, RELEASE, RELEASE))
    member.acknowledges("a released record", (5, 5, ACCEPT))
    other.receives("released records")
    member.acknowledges("the first record", (0, 0, ACCEPT))
    member.acknowledges("a record below the start offset", (0, 0, ACCEPT))
    write(talk, topic, 1)
    member.fetches("records despite a refusal", (6, 6, ACCEPT), max_wait_ms=5000)


@both_apis
def renewals(talk):
    if talk.version(ShareFetchRequest) < 2:
        return
    topic, member, other = queue(talk, "a", "b")
    write(talk, topic, 4)
    member.receives("records to renew")
    write(talk, topic, 1)
    member.acknowledges("a renewal", (0, 3, RENEW), is_renew_ack=True)
    member.fetches("a renewal", (0, 3, RENEW), **RENEWAL)
    member.fetches("a renewal of nothing", **RENEWAL)
    for field in "max_wait_ms", "min_bytes", "max_bytes", "max_records", "batch_size":
        member.fetches(f"a renewal with {field}", (0, 0, RENEW), **RENEWAL | {field: 1})
    member.acknowledges("a renewal with an acceptance", (0, 1, RENEW, ACCEPT), is_renew_ack=True)
    member.acknowledges("an acceptance that poses as a renewal", (2, 2, ACCEPT), is_renew_ack=True)
    member.acknowledges("a renewal of a record that is done", (1, 1, RENEW), is_renew_ack=True)
    other.acknowledges("a renewal by another member", (0, 0, RENEW), is_renew_ack=True)
    configure_group(talk, member.group, {"share.renew.acknowledge.enable": "false"})
    talk.settle()
    member.acknowledges("a renewal that is off", (0, 0, RENEW), (3, 3, ACCEPT), is_renew_ack=True)
    member.acknowledges("the rest of a refused renewal", (3, 3, ACCEPT))


@story(ShareFetchRequest)
def limits_of_a_share_fetch(talk):
    topic, member = queue(talk, "a")
    member.fetches("no least size, and no records", min_bytes=0, max_wait_ms=60_000)
    write(talk, topic, *[5] * 24)
    member.receives("one record", max_records=1)
    for fields in [
        {"max_records": 7},
        {"max_records": 15, "batch_size": 5},
        {"max_records": 15, "batch_size": 7},
        {"max_records": 0},
        {"max_records": -1},
        {"max_bytes": 0},
        {"max_bytes": 1},
        {"max_bytes": 1300},
        {"max_records": 1, "min_bytes": 10**6},
        {"max_records": 1, "max_wait_ms": -1},
        {"max_records": 2, "share_acquire_mode": RECORD_LIMIT},
        {"max_records": 1},
        {"max_records": 6, "batch_size": 2},
    ]:
        member.fetches(" ".join(f"{name}={value}" for name, value in fields.items()), **fields)
    if talk.version(ShareFetchRequest) >= 2:
        exact = {"max_records": 12, "batch_size": 2, "share_acquire_mode": RECORD_LIMIT}
        member.fetches("a batch size with an exact limit", **exact)
        member.fetches("an unknown acquire mode", share_acquire_mode=2)


@story()
def locks_and_delivery_counts(talk):
    short = {"share.record.lock.duration.ms": 1000}
    topic, first, second = queue(talk, "a", "b", settings=short)
    write(talk, topic, 4)
    first.receives("a short lock")
    second.receives("a lock that ran out")
    first.acknowledges("a lock that has passed to another", (0, 3, ACCEPT))
    second.close_session()
    first.receives("a third delivery, after one without an answer")

    topic, member = queue(talk, "a", short="twice", settings={"share.delivery.count.limit": 2})
    write(talk, topic, 1)
    for case in "a first delivery", "a last delivery":
        member.receives(case)
        member.acknowledges(case, (0, 0, RELEASE))
    member.fetches("a record past its last delivery")

    few = {"share.partition.max.record.locks": 100}
    topic, member = queue(talk, "a", short="few", settings=few)
    write(talk, topic, 50, 50, 50, 50)
    member.receives("as many records as there are locks", max_records=100)
    member.fetches("no lock left")
    member.acknowledges("all but the first record", (1, 99, ACCEPT))
    member.fetches("one slow record at the start", max_records=1, max_wait_ms=500)

    topic, member = queue(talk, "a", short="uneven", settings=few)
    write(talk, topic, 60, 60)
    member.receives("a batch beyond the last lock")
    request = member.acknowledge_request((0, 0, ACCEPT))
    request.topics += member.acknowledge_request((1, 1, ACCEPT)).topics
    member.exchange(request)
    member.acknowledges("a record that the first of two mentions accepted", (0, 0, ACCEPT))


@story()
def a_member_with_a_quota(talk):
    topic, _ = queue(talk, "a")
    entity = {"client-id": talk.name("greedy")}
    talk.call(quotas.alteration(entity, consumer_byte_rate=100), 1)
    talk.settle()
    write(talk, topic, 100)
    member = Member(talk, "b", topic, "topic-group", entity["client-id"])
    member.fetches("a member beyond its quota", max_wait_ms=5000)
    talk.call(quotas.alteration(entity, consumer_byte_rate=None), 1)


def write_transactions(talk, topic, *outcomes):
    with contextlib.closing(Transactor(talk.bootstrap, talk.name("transaction"))) as producer:
        producer.topic_ids = talk.topic_ids
        producer.init()
        for commits in outcomes:
            producer.begin(topic, b"job")
            producer.finish(commits)


@story()
def defaults_of_a_share_group(talk):
    topic = talk.topic()
    write(talk, topic, 1)
    member = Member(talk, "a", topic).join()
    member.fetches("a record from before the group", max_wait_ms=1000)

    topic = talk.topic("later")
    member = Member(talk, "a", topic, "later-group").join().open()
    write(talk, topic, 1)
    member.receives("a record from after the group")
    member.acknowledge((0, 0, RELEASE))
    member.fetches("a record just released", max_wait_ms=50)
    member.acknowledge((0, 0, ACCEPT))

    topic = talk.topic("aborted")
    member = Member(talk, "a", topic, "aborted-group").join().open()
    write_transactions(talk, topic, False)
    member.fetches("an aborted record", max_wait_ms=300)


@story()
def markers_in_a_queue(talk):
    topic, member = queue(talk, "a")
    write_transactions(talk, topic, True, False, True)
    wait_until(lambda: talk.list_offset(topic, LATEST, isolation_level=1).offset == 6)
    member.receives("transactions in a queue")
