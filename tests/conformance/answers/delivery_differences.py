"""The declared differences of ShareFetch and ShareAcknowledge."""

from tests.conformance.answers.places import ABSENT, Difference, Place, outcome

_FETCH, _ACKNOWLEDGE = "ShareFetch", "ShareAcknowledge"
_NOT_HELD, _NOT_HOSTED = "INVALID_RECORD_STATE", "UNKNOWN_TOPIC_OR_PARTITION"

DELIVERY_DIFFERENCES = [
    Difference(
        "An acknowledgement below a share group's start offset",
        "`INVALID_RECORD_STATE`",
        "Succeeds.",
        "The record may have gone to another member, or to its dead letter, in the meantime.",
        [outcome(_ACKNOWLEDGE, "a record below the start offset", _NOT_HELD, "NONE")],
    ),
    Difference(
        "A partition that a share group's member names twice in one request",
        "The acknowledgements of both mentions are applied.",
        "Only those of the last are, and the answer is a success.",
        "A record whose acceptance was answered must not come again.",
        [
            outcome(
                _ACKNOWLEDGE, "a record that the first of two mentions accepted", _NOT_HELD, "NONE"
            )
        ],
    ),
    Difference(
        "`share.partition.max.record.locks`",
        "Bounds the unfinished records, and exactly, even inside a batch.",
        "Bounds the offsets from the first unfinished record on, rounded up to a batch.",
        "One slow record holds up no others.",
        [
            Place(_FETCH, "one slow record at the start", "responses/*", kafka=ABSENT),
            Place(_FETCH, "a batch beyond the last lock", "*/last_offset", 99, 119),
        ],
    ),
    Difference(
        "A record that is delivered again and again",
        "Comes alone on its last delivery, and from its third on if the one before got no answer."
        " For their last two deliveries, a session holds one such unanswered record at a time.",
        "Comes with fewer and fewer others, and alone on its last delivery.",
        "A record that kills its consumers must not take its neighbours to their dead letters.",
        [Place(_FETCH, "a third delivery, after one without an answer", "*/last_offset", 0, 3)],
    ),
    Difference(
        "Records in a partition that their share session has forgotten",
        "Released when the session ends.",
        "Stay locked until their locks run out.",
        "Their member can no longer acknowledge them.",
        [Place(_FETCH, "held in a forgotten partition", "*", kafka=ABSENT)],
    ),
    Difference(
        "Transaction markers in a share group's partition",
        "Neither acquired nor sent.",
        "Acquired and sent, for the consumer to acknowledge as gaps.",
        "They need no lock. A gap that is reported for a record which exists counts as a"
        " rejection, so the record gets a dead letter.",
        [Place(_FETCH, "transactions in a queue", "*/records/*|*/acquired_records/*")],
    ),
    Difference(
        "A ShareFetch of a topic that the group has never been assigned",
        "Served.",
        "`UNKNOWN_SERVER_ERROR`",
        "A partition's delivery state is made by its first fetch.",
        [outcome(_FETCH, "a topic that no member has had", "NONE", "UNKNOWN_SERVER_ERROR")],
    ),
    Difference(
        "An acknowledgement to a broker that has no locks in the partition",
        "`INVALID_RECORD_STATE`, or `NOT_LEADER_OR_FOLLOWER` with the leader's address.",
        "`UNKNOWN_TOPIC_OR_PARTITION`",
        "The partition exists.",
        [outcome(_ACKNOWLEDGE, "an unknown group|a topic that no *", _NOT_HELD, _NOT_HOSTED)],
    ),
    Difference(
        "A topic of a share session that has been deleted",
        "`UNKNOWN_TOPIC_ID`",
        "`UNKNOWN_TOPIC_OR_PARTITION`",
        "A session keeps no names. Clients ask for metadata on either.",
        [outcome(_FETCH, "a deleted topic", "UNKNOWN_TOPIC_ID", _NOT_HOSTED)],
    ),
    Difference(
        "An unknown acquire mode, or two ranges of acknowledgements that share an offset",
        "`INVALID_REQUEST`",
        "`UNKNOWN_SERVER_ERROR` and `INVALID_RECORD_STATE`",
        "The request is at fault.",
        [
            outcome(_FETCH, "an unknown acquire mode", "INVALID_REQUEST", "UNKNOWN_SERVER_ERROR"),
            outcome(_ACKNOWLEDGE, "ranges that share an offset", "INVALID_REQUEST", _NOT_HELD),
        ],
    ),
    Difference(
        "A request in a share session that another principal opened",
        "`SHARE_SESSION_NOT_FOUND`. A session of its own with that member id has its own locks.",
        "Served.",
        "Whoever closes a session uses up a delivery of each record that it holds, which the right"
        " to the group alone must not allow.",
        [outcome(_ACKNOWLEDGE, "another principal's session", "SHARE_SESSION_NOT_FOUND", "NONE")],
    ),
    Difference(
        "A member of a share group that is beyond its `consumer_byte_rate`",
        "Its fetches wait and come back empty, without a `throttle_time_ms`.",
        "Is told to wait, and its connection is not read meanwhile.",
        "Its locks would run out while its acknowledgements went unread.",
        [Place(_FETCH, "a member beyond its quota", "throttle_time_ms", 0, decides_answer=True)],
    ),
]
