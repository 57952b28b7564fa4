"""A member of a share group that speaks the raw protocol. Keywords become fields of the request."""

from dataclasses import replace

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages import share_acknowledge, share_fetch
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from tests.integration.wire.driver import GROUP, MIB, SET, Driver
from tests.support import wait_until

GAP, ACCEPT, RELEASE, REJECT, RENEW = range(5)
BATCH_OPTIMIZED, RECORD_LIMIT = range(2)
OPEN, CLOSE = 0, -1
#: A wait that ends as soon as there are records, and one that is meant to run out.
PATIENT_MS, BRIEF_MS = 20_000, 50
#: The fields of a ShareFetch that renews locks, and so may ask for no records.
RENEWAL = dict.fromkeys(("max_wait_ms", "min_bytes", "max_bytes", "max_records", "batch_size"), 0)
RENEWAL["is_renew_ack"] = True
#: The settings of a group with which both brokers deliver the same records, and at once.
ALIKE = {"share.auto.offset.reset": "earliest", "share.isolation.level": "read_committed"}
NO_BACKOFF = {"share.redelivery.backoff.ms": 0}


def configure_group(wire, group, settings):
    changes = [(name, SET, str(value)) for name, value in settings.items()]
    result = wire.alter(GROUP, group, *changes)
    assert result.error_code == ErrorCode.NONE, result.error_message
    for name, _, value in changes:
        wire.wait_for_setting(GROUP, group, name, value)


def partitions_in(response):
    return [partition for topic in response.responses for partition in topic.partitions]


def acquired_in(response):
    """The delivery count of each offset that a fetch of one partition has acquired."""
    return {
        offset: run.delivery_count
        for partition in partitions_in(response)
        for run in partition.acquired_records
        for offset in range(run.first_offset, run.last_offset + 1)
    }


class ShareConsumer(Driver):
    """Has a connection of its own, since a share session ends with the one that opened it.

    An acknowledgement is `(first offset, last offset, type, ...)`.
    """

    def __init__(self, bootstrap, group, member_id, topic, topic_id, client_id="wire"):
        super().__init__(bootstrap, client_id)
        self.group, self.member_id, self.topic, self.topic_id = group, member_id, topic, topic_id
        self.epoch = OPEN

    def join(self):
        """Kafka sets a share-partition up only when it first assigns it."""
        wait_until(lambda: not self.call(FindCoordinatorRequest(self.group), 3).error_code)
        beat = ShareGroupHeartbeatRequest(self.group, self.member_id, 0, None, [self.topic])

        def assigned():
            response = self.call(beat, 1)
            if not response.error_code:
                beat.member_epoch = response.member_epoch
            return response.assignment and response.assignment.topic_partitions

        wait_until(assigned, what="an assignment")
        return self

    def leave(self):
        request = ShareGroupHeartbeatRequest(self.group, self.member_id, -1)
        assert self.call(request, 1).error_code == ErrorCode.NONE

    def share_fetch_request(self, *acknowledgements, partitions=(0,), **fields):
        topics = self._topics(share_fetch, "Fetch", partitions, acknowledgements)
        request = share_fetch.ShareFetchRequest(
            self.group, self.member_id, self.epoch, BRIEF_MS, 1, MIB, 500, 500, topics=topics
        )
        return replace(request, **fields)

    def acknowledge_request(self, *acknowledgements, partitions=(0,), **fields):
        topics = self._topics(share_acknowledge, "Acknowledge", partitions, acknowledgements)
        request = share_acknowledge.ShareAcknowledgeRequest(
            self.group, self.member_id, self.epoch, topics=topics
        )
        return replace(request, **fields)

    def follow(self, request, response):
        """Keep count of the session's epoch, as a client does."""
        if response is not None and not response.error_code:
            self.epoch = request.share_session_epoch + 1
        return response

    def exchange(self, request, version=2):
        return self.follow(request, self.call(request, version))

    def take(self, *acknowledgements, **fields):
        """Fetch until there are records, and return the delivery count of each offset."""
        waiting = {"max_wait_ms": 500} | fields
        requests = iter([self.share_fetch_request(*acknowledgements, **waiting)])

        def acquired():
            response = self.exchange(next(requests, None) or self.share_fetch_request(**waiting))
            assert response.error_code == ErrorCode.NONE, response.error_message
            assert not any(p.acknowledge_error_code for p in partitions_in(response))
            return acquired_in(response)

        return wait_until(acquired, what="records")

    def glance(self, **fields):
        """What one brief fetch acquires."""
        response = self.exchange(self.share_fetch_request(**fields))
        assert not any(part.error_code for part in [response, *partitions_in(response)]), response
        return acquired_in(response)

    def acknowledge(self, *acknowledgements, **fields):
        """The request's error, or else its one partition's."""
        response = self.exchange(self.acknowledge_request(*acknowledgements, **fields))
        return ErrorCode(response.error_code or partitions_in(response)[0].error_code)

    def close_session(self):
        request = self.acknowledge_request(partitions=(), share_session_epoch=CLOSE)
        assert self.exchange(request).error_code == ErrorCode.NONE

    def _topics(self, api, kind, partitions, acknowledgements):
        batches = [
            api.AcknowledgementBatch(first, last, types) for first, last, *types in acknowledgements
        ]
        named = [getattr(api, f"{kind}Partition")(index, batches) for index in partitions]
        return [getattr(api, f"{kind}Topic")(self.topic_id, named)] if named else []
