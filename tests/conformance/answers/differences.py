"""Where Floodmark's answers differ from Kafka's, and why.

Any other difference fails the suite, and so does a place here in which there no longer is one.
`make reference` writes them into docs/reference/compatibility.md.
"""

from tests.conformance.answers.delivery_differences import DELIVERY_DIFFERENCES
from tests.conformance.answers.places import ABSENT, Difference, Place, outcome

_BEAT = "ConsumerGroupHeartbeat"
_ALTER = "AlterConfigs|IncrementalAlterConfigs"
_SHOW_SETTINGS = "CreateTopics|DescribeConfigs"
_WITH_MARKERS = "markers|read_*committed, *|the abort of *|a transaction that timed out"
_STATIC_RESTARTS = "a static member restarts with *|a static member restarts amid *"

DIFFERENCES = [
    Difference(
        "ApiVersions",
        "Lists the APIs above, and the features that it has, `floodmark.version` among them.",
        "Lists more APIs and features.",
        "Only what works is advertised.",
        [
            Place("ApiVersions", "the APIs", "api_keys/*", ABSENT),
            Place("ApiVersions", "the APIs", "*/kraft.version|*/streams.*", ABSENT),
            Place("ApiVersions", "the APIs", "*_features/floodmark.version", kafka=ABSENT),
        ],
    ),
    Difference(
        "`metadata.version` and `eligible.leader.replicas.version`",
        "Each has one level, Kafka's highest.",
        "Each has lower levels too.",
        "There is one kind of metadata and one kind of election.",
        [
            Place("ApiVersions", "the APIs", "supported_features/metadata.*/min_version", 33, 7),
            Place("ApiVersions", "the APIs", "supported_features/eligible.*/min_version", 1, 0),
            # Version 3 leaves out a range that begins at 0.
            Place("ApiVersions", "the APIs", "supported_features/eligible.*", kafka=ABSENT),
        ],
    ),
    Difference(
        "A static consumer that repeats its join, with the same member id",
        "Accepted.",
        "`UNRELEASED_INSTANCE_ID`, which is fatal to the client.",
        "It joins again whenever it is fenced, or the first reply is lost.",
        [outcome(_BEAT, "a static member's repeated join", "NONE", "UNRELEASED_INSTANCE_ID")],
    ),
    Difference(
        "A JoinGroup, ConsumerGroupHeartbeat or ShareGroupHeartbeat on a connection older than the"
        " member's newest",
        "`COORDINATOR_LOAD_IN_PROGRESS`, once.",
        "Accepted.",
        "A request that the member gave up on could free a partition that it still reads, or"
        " bring back an older subscription.",
        [
            outcome(api, "an older connection", "COORDINATOR_LOAD_IN_PROGRESS", "NONE")
            for api in (_BEAT, "JoinGroup", "ShareGroupHeartbeat")
        ],
    ),
    Difference(
        "A consumer that subscribes by a pattern",
        "Among few topics, gets them in the first reply. Each member gets only topics that it may"
        " describe, named ones too, and follows a change of topics or ACLs at its next heartbeat.",
        "Gets them in a later reply. The rights of any one member decide for the group, and a"
        " change of ACLs can take ten minutes to count.",
        "No member is assigned a topic that is hidden from it.",
        [Place(_BEAT, "a member with a pattern", "member_epoch|assignment/*")],
    ),
    Difference(
        "A member of a share group that subscribes to a topic which is new to the group",
        "Gets its partitions in the first reply.",
        "Gets them in a later reply.",
        "A partition's delivery state is made by its first fetch, so there is nothing to wait for.",
        [Place("ShareGroupHeartbeat", "a topic that is new to the group", "assignment/*")],
    ),
    Difference(
        "DescribeShareGroupOffsets",
        "Counts records that are in flight, redelivered or awaiting a dead letter, in tagged"
        " fields. Lag is never negative, and is -1 if the partition's leader does not answer.",
        "Has no such counts. Lag can be negative, and a partition without a leader is an error.",
        "Clients skip unknown tags, and the start offset is worth having without the lag.",
        [
            Place("DescribeShareGroupOffsets", "*", "*/in_flight|*/redelivered|*/archiving", 0, -1),
            Place("DescribeShareGroupOffsets", "a start beyond the end", "*/lag", 0, -4),
        ],
    ),
    *DELIVERY_DIFFERENCES,
    Difference(
        "A topic for which AlterShareGroupOffsets is denied",
        "The refusal has no topic id.",
        "It has the id.",
        "A refusal must not show that the topic exists.",
        [Place("AlterShareGroupOffsets", "a new start offset, *", "*/topic_id", "", "<id of *")],
    ),
    Difference(
        "A share group's start offset below -1",
        "`INVALID_REQUEST`",
        "Stored.",
        "No log has such an offset.",
        [outcome("AlterShareGroupOffsets", "a start offset below -1", "INVALID_REQUEST", "NONE")],
    ),
    Difference(
        "InitProducerId while the id has an open transaction",
        "Waits for the abort, and succeeds.",
        "`CONCURRENT_TRANSACTIONS` until the client asks again.",
        "A restarted producer need not back off.",
        [outcome("InitProducerId", "a successor's first *", "NONE", "CONCURRENT_TRANSACTIONS")],
    ),
    Difference(
        "A commit, or a partition to add, after a transaction of version 1 timed out",
        "`UNKNOWN_PRODUCER_ID`",
        "`PRODUCER_FENCED`",
        "Clients then abort and take the next epoch, instead of failing for good. kafka-python"
        " takes none, so its fourth try to add a partition is fenced.",
        [
            outcome(api, "a transaction that timed out", "UNKNOWN_PRODUCER_ID", "*")
            for api in ("EndTxn", "AddPartitionsToTxn")
        ],
    ),
    Difference(
        "A write or a commit after a transaction of version 2 timed out",
        "`TRANSACTION_ABORTABLE`",
        "`INVALID_PRODUCER_EPOCH`, and `INVALID_TXN_STATE` for the commit.",
        "No other producer has taken the id, so this one may abort and go on.",
        [
            outcome(api, "* after a time-out", "TRANSACTION_ABORTABLE", "INVALID_*")
            for api in ("Produce", "TxnOffsetCommit", "EndTxn")
        ],
    ),
    Difference(
        "Produce 12 or later, in an epoch in which an older EndTxn has ended a transaction",
        "`TRANSACTION_ABORTABLE`, until AddPartitionsToTxn begins the next one.",
        "Begins a transaction.",
        "It may be a late request of the one that ended. Clients take a new epoch as they change"
        " to version 2.",
        [outcome("Produce", "a batch after the commit", "TRANSACTION_ABORTABLE", "NONE")],
    ),
    Difference(
        "An abort of version 1 while no transaction is open",
        "Succeeds, or after a commit gets `UNKNOWN_PRODUCER_ID`.",
        "`INVALID_TXN_STATE`, unless it repeats an abort.",
        "librdkafka sends one if the request that began its transaction was lost.",
        [
            outcome("EndTxn", "an abort before any transaction", "NONE", "INVALID_TXN_STATE"),
            outcome("EndTxn", "the opposite end", "UNKNOWN_PRODUCER_ID", "INVALID_TXN_STATE"),
        ],
    ),
    Difference(
        "The base sequence of a transaction's marker",
        "The coordinator's number for the transaction.",
        "-1",
        "A late copy of a marker must not end the next transaction.",
        [Place("Fetch", _WITH_MARKERS, "*/base_sequence", kafka=-1)],
    ),
    Difference(
        "The aborted transactions in a fetch",
        "Those that overlap the returned batches.",
        "Later ones too.",
        "A consumer needs no others.",
        [
            Place("Fetch", f"read_committed, {moment}", "*/aborted_transactions/?", ABSENT)
            for moment in ("with the later one aborted", "a batch before any transaction")
        ],
    ),
    Difference(
        "The first batch of a producer that the partition does not know",
        "Must have sequence 0. Any other gets `OUT_OF_ORDER_SEQUENCE_NUMBER`, or"
        " `UNKNOWN_PRODUCER_ID` where the partition may have forgotten the producer.",
        "May have any sequence.",
        "If it overtakes a refused batch, librdkafka reports that one as delivered.",
        [
            outcome("Produce", "* never written", "OUT_OF_ORDER_SEQUENCE_NUMBER", "NONE"),
            outcome("Produce", "an unknown producer *", "OUT_OF_ORDER_SEQUENCE_NUMBER", "NONE"),
            outcome("Produce", "mid-sequence on a compacted *", "UNKNOWN_PRODUCER_ID", "NONE"),
        ],
    ),
    Difference(
        "A batch behind one that got a retriable error on the same connection",
        "Gets a retriable error too, until the client goes back.",
        "`OUT_OF_ORDER_SEQUENCE_NUMBER`",
        "On that error librdkafka takes a new epoch, and can write other batches twice.",
        [outcome("Produce", "a batch behind *", "NOT_ENOUGH_REPLICAS", "OUT_OF_ORDER_*")],
    ),
    Difference(
        "A sequence that the producer used in an ended transaction",
        "`UNKNOWN_PRODUCER_ID`",
        "Acknowledged as a retry, and not written.",
        "After an abort, librdkafka uses such a sequence for other records.",
        [outcome("Produce", "a sequence of an ended *", "UNKNOWN_PRODUCER_ID", "NONE")],
    ),
    Difference(
        "The first batch after an abort, on a connection that has been idle since",
        "`NOT_ENOUGH_REPLICAS`, once.",
        "Written.",
        "It may be a late request of the aborted transaction.",
        [outcome("Produce", "* from before the abort", "NOT_ENOUGH_REPLICAS", "NONE")],
    ),
    Difference(
        "A compressed batch that some consumer reads only in part, such as two gzip members",
        "`INVALID_RECORD`",
        "Stored.",
        "librdkafka would skip the rest of its records.",
        [outcome("Produce", "two gzip members", "INVALID_RECORD", "NONE")],
    ),
    Difference(
        "A batch with a producer id and epoch -1",
        "`INVALID_RECORD`",
        "Stored.",
        "Without an epoch, its retry could not be recognized.",
        [outcome("Produce", "a producer id with epoch -1", "INVALID_RECORD", "NONE")],
    ),
    Difference(
        "The append time in the answer to a retry, under `CreateTime`",
        "-1, as for the first try.",
        "The batch's own timestamp.",
        "Clients take any other value for the broker's time.",
        [Place("Produce", "a retry*", "*/log_append_time_ms", -1)],
    ),
    Difference(
        "A batch whose base offset is not 0",
        "The offset is overwritten.",
        "`INVALID_RECORD`",
        "The broker assigns offsets, so nothing depends on it.",
        [outcome("Produce", "a base offset of 5", "NONE", "INVALID_RECORD")],
    ),
    Difference(
        "A batch with bad compression, linked LZ4 blocks, gaps in its offsets or a header name"
        " that is not UTF-8",
        "`INVALID_RECORD`",
        "Stored, or `UNKNOWN_SERVER_ERROR`.",
        "Nothing is stored that would stop some consumer.",
        [
            outcome("Produce", "offsets with a gap", "INVALID_RECORD", "NONE"),
            outcome("Produce", "a header name that is not UTF-8", "INVALID_RECORD", "NONE"),
            outcome("Produce", "an unknown codec|gzip *", "INVALID_RECORD", "UNKNOWN_SERVER_ERROR"),
        ],
    ),
    Difference(
        "A batch that is larger than `segment.bytes`",
        "Stored.",
        "`RECORD_LIST_TOO_LARGE`",
        "A segment may run over its size.",
        [outcome("Produce", "a batch over segment.bytes", "NONE", "RECORD_LIST_TOO_LARGE")],
    ),
    Difference(
        "An unknown partition in a fetch",
        "Answered in its place.",
        "Answered last.",
        "One order, the request's, is simpler to rely on.",
        [Place("Fetch", "an unknown partition before another", "*_index", 9, 1, True)],
    ),
    Difference(
        "The aborted transactions of a fetch that failed",
        "An empty list.",
        "Empty or null, by the kind of error.",
        "Clients ignore it, and all can read an empty list.",
        [Place("Fetch", "*", "*/aborted_transactions", "{}", None)],
    ),
    Difference(
        "A fetch with a replica id, before version 15",
        "Served as a consumer's.",
        "Taken for a follower's.",
        "Only a follower that gives its broker epoch may move a high watermark.",
        [
            outcome("Fetch", "a broker that is no replica", "NONE", "NOT_LEADER_OR_FOLLOWER"),
        ],
    ),
    Difference(
        "A fetch from a broker that is no replica",
        "The refusal names no leader.",
        "It names the broker that refuses.",
        "A broker that refuses as leader may have been replaced without knowing it.",
        [
            Place(
                "Fetch",
                "a broker that is no replica|a read as a replica, *",
                "*/current_leader",
                floodmark=None,
            )
        ],
    ),
    Difference(
        "A fetch with another cluster's id",
        "`INCONSISTENT_CLUSTER_ID`",
        "Served.",
        "A broker of another cluster must not copy or confirm anything.",
        [outcome("Fetch", "another cluster's id", "INCONSISTENT_CLUSTER_ID", "NONE")],
    ),
    Difference(
        "A fetch whose last epoch is newer than the leader's log",
        "Told where the logs part.",
        "`OFFSET_OUT_OF_RANGE`",
        "A follower then cuts its log back to that point.",
        [outcome("Fetch", "a reader whose log is newer", "NONE", "OFFSET_OUT_OF_RANGE")],
    ),
    Difference(
        "A replica's fetch that is denied",
        "Gets no session.",
        "Gets one.",
        "A replica's session pushes out others, so it must not be had without the right.",
        [Place("Fetch", "a read as a replica, *", "session_id")],
    ),
    Difference(
        "DescribeUserScramCredentials that is denied",
        "Only the error of the whole request.",
        "Also an entry without a name for each user.",
        "Clients read only the former.",
        [Place("DescribeUserScramCredentials", "*", "results/", ABSENT)],
    ),
    Difference(
        "A SCRAM credential with an empty salt, a salt of over 256 bytes, a hash whose length is"
        " not the mechanism's, or a name of over 255 bytes",
        "`UNACCEPTABLE_CREDENTIAL`",
        "Stored, except for an empty hash, which gets `UNKNOWN_SERVER_ERROR`.",
        "No password fits such a hash, and every broker holds every user in memory.",
        [
            outcome(
                *("AlterUserScramCredentials", "a credential with *", "UNACCEPTABLE_CREDENTIAL"),
                "NONE|UNKNOWN_SERVER_ERROR",
            )
        ],
    ),
    Difference(
        "A token without `iat`",
        "Taken.",
        "Refused.",
        "The claim is optional, and nothing is decided by it.",
        [Place("SaslAuthenticate", "an odd token, without iat", "auth_bytes", b"", "*", True)],
    ),
    Difference(
        "A token for `ANONYMOUS`, `*`, or the name with which the brokers log in",
        "Refused.",
        "Taken.",
        "It would get rights that were never meant for a client of the provider.",
        [Place("SaslAuthenticate", "an odd token, for ANONYMOUS", "auth_bytes", "*", b"", True)],
    ),
    Difference(
        "Logging in again by another mechanism, or a token of another scheme than `Bearer`",
        "Gets an error, and is then closed.",
        "Closed without an answer.",
        "The client can say what went wrong.",
        [Place("Sasl*", "a renewal by *|another scheme *", "", "*", "<connection closed>")],
    ),
    Difference(
        "Metadata that creates a topic",
        "Waits a few seconds at most, and returns the leaders.",
        "`UNKNOWN_TOPIC_OR_PARTITION` until the client asks again.",
        "The first send need not back off.",
        [outcome("Metadata", "a topic to create*", "NONE", "UNKNOWN_TOPIC_OR_PARTITION")],
    ),
    Difference(
        "More partitions for an internal topic",
        "`INVALID_REQUEST`",
        "Accepted.",
        "Groups and transactions would be looked for in the wrong partition.",
        [outcome("CreatePartitions", "an internal topic", "INVALID_REQUEST", "NONE")],
    ),
    Difference(
        "The topic setting `durability`",
        "Has it.",
        "Lacks it.",
        "It chooses whether an acknowledgement waits for the disks.",
        [Place(_SHOW_SETTINGS, "*", "*/configs/durability", kafka=ABSENT)],
    ),
    Difference(
        "Settings for streams groups, and Kafka's internal ones",
        "`INVALID_CONFIG`, and a group is described without them.",
        "Accepted.",
        "They ask for behaviour that Floodmark lacks.",
        [
            Place("DescribeConfigs", "*", "*/configs/streams.*", ABSENT),
            outcome(_ALTER, "streams.*|internal.*|*.offload.*", "INVALID_CONFIG", "NONE"),
        ],
    ),
    Difference(
        "Where a new share group starts, and what it reads",
        "`earliest` and `read_committed`",
        "`latest` and `read_uncommitted`",
        "No job is skipped for having been sent early, and no aborted one is done.",
        [
            Place("DescribeConfigs", "*", "*/share.auto.offset.reset/value", "earliest", "latest"),
            Place("DescribeConfigs", "*", "*/share.isolation.level/value", "read_committed"),
            Place("ShareFetch", "a record from before the group", "*", kafka=ABSENT),
            Place("ShareFetch", "an aborted record", "responses/*", ABSENT),
        ],
    ),
    Difference(
        "The group setting `share.redelivery.backoff.ms`",
        "Has it. A record waits 1 s for its second delivery, and twice as long for each next one.",
        "Lacks it, and delivers again at once.",
        "A short outage must not use up a job's deliveries.",
        [
            Place("DescribeConfigs", "*", "*/configs/share.redelivery.backoff.ms", kafka=ABSENT),
            Place("ShareFetch", "a record just released", "responses/*", ABSENT),
            outcome(_ALTER, "share.redelivery.backoff.ms=*", "NONE", "INVALID_CONFIG"),
        ],
    ),
    Difference(
        "A record that a share group gives up",
        "Goes whole to `TOPIC.queue.dlq`, unless the group names another topic, whose name needs no"
        " prefix. It waits for as long as"
        " [its letter](settings.md#dead-letters-of-share-groups) cannot be written.",
        "Is dropped, unless the group names a topic that begins with `dlq.`. Its letter has only"
        " headers.",
        "No job is lost.",
        [
            Place("DescribeConfigs", "*", "*/errors.*.copy.record.enable/value", "true", "false"),
            Place("DescribeConfigs", "*", "*/errors.*.topic.name.prefix/value", "", "dlq."),
        ],
    ),
    Difference(
        "A group's dead-letter topic whose name no topic can have",
        "`INVALID_CONFIG`",
        "Accepted.",
        "No letter could ever be written.",
        [outcome(_ALTER, "errors.*.topic.name=not a name", "INVALID_CONFIG", "NONE")],
    ),
    Difference(
        "A topic with `errors.deadletterqueue.group.enable=true`",
        "Has no retention time unless one is set, and no limit on a message's size but its own.",
        "Has the defaults of any topic.",
        "A letter is larger than its record, and stays until someone deals with it.",
        [
            Place(
                "DescribeConfigs",
                "a topic for dead letters",
                "*/retention.ms/value|*/max.message.bytes/value",
            )
        ],
    ),
    Difference(
        "The size of a batch that the broker has compressed",
        "May differ by some bytes.",
        "Is that of Java's libraries.",
        "The records are the same.",
        [Place("Fetch", "what was recompressed *", "*/length")],
    ),
    Difference(
        "The default of `min.insync.replicas`",
        "2, capped at the number of replicas.",
        "1, stored for the cluster.",
        "An acknowledged record must outlive one disk.",
        [
            Place(_SHOW_SETTINGS, "*", "*/min.insync.replicas/value", 2, 1),
            Place(_SHOW_SETTINGS, "*", "*/min.insync.replicas/config_source", 5, 3),
        ],
    ),
    Difference(
        "`segment.bytes` below 1 MiB",
        "Accepted, from 1024.",
        "`INVALID_CONFIG`",
        "Retention and compaction can be tried on little data.",
        [outcome(_ALTER, "a small segment", "NONE", "INVALID_CONFIG")],
    ),
    Difference(
        "An empty `cleanup.policy`",
        "`INVALID_CONFIG`",
        "Nothing is ever deleted.",
        "`retention.ms=-1` says that, and an empty value is more often a slip.",
        [
            outcome("CreateTopics", "cleanup.policy=", "INVALID_CONFIG", "NONE"),
            outcome("DescribeConfigs", "cleanup.policy=", "UNKNOWN_TOPIC_OR_PARTITION", "NONE"),
        ],
    ),
    Difference(
        "A value such as `.25` or `delete, compact` in the answer to CreateTopics",
        "As DescribeConfigs spells it.",
        "As it was sent.",
        "A value has one spelling.",
        [
            Place("CreateTopics", "cleanup.policy=*,*", "*/cleanup.policy/value"),
            Place("CreateTopics", "*", "*/min.cleanable.dirty.ratio/value", 0.25, ".25"),
        ],
    ),
    Difference(
        "The synonyms of a setting",
        "Always end with the default.",
        "Leave some defaults out.",
        "The list shows what deleting an override would bring back.",
        [Place("DescribeConfigs", "*", "*/synonyms/0", "*'source': 5}", ABSENT)],
    ),
    Difference(
        "An unknown setting of a broker",
        "`INVALID_REQUEST`",
        "Stored.",
        "It is a typing error, since there are no plug-ins to read it.",
        [outcome(_ALTER, "an unknown setting of a broker", "INVALID_REQUEST", "NONE")],
    ),
    Difference(
        "Settings of loggers and client metrics",
        "`INVALID_REQUEST`, and none are listed.",
        "Supported.",
        "They belong to features that Floodmark lacks.",
        [
            Place("ListConfigResources", "loggers|all kinds", "config_resources/8:1", ABSENT),
        ],
    ),
    Difference(
        "A resource or partition that is named twice, in the APIs for settings and elections",
        "Answered once.",
        "Answered twice, or by AlterConfigs not at all.",
        "A short request cannot ask for a huge answer.",
        [
            Place("DescribeConfigs", "a resource twice", "* again", ABSENT),
            Place("IncrementalAlterConfigs", "a resource twice", "* again", ABSENT),
            Place("AlterConfigs", "a resource twice", "", "*INVALID_REQUEST*", "<no reply>"),
            Place("ElectLeaders", "a partition twice", "* again", ABSENT),
        ],
    ),
    Difference(
        "A fetch that takes a consumer beyond its quota",
        "Gets its records, and then waits. Only a fetch that comes while in debt gets none.",
        "Gets no records, and is told to wait.",
        "A batch that is larger than ten seconds of the quota is still delivered.",
        [Place("Fetch", "a batch larger than the burst", "responses/*", kafka=ABSENT)],
    ),
    Difference(
        "Whom a quota is for",
        "An address is not a host's name. A default holds for an empty client id too. A user's"
        " quotas are removed with the user. Each broker keeps its own `controller_mutation_rate`.",
        "Resolves names, keeps a removed user's quotas, and counts mutations at the controller.",
        "No look-up holds up a broker, no client slips past a default, and a later user of the same"
        " name inherits nothing. Any broker may change topics.",
        [outcome("AlterClientQuotas", "a host's name", "INVALID_REQUEST", "NONE")],
    ),
    Difference(
        "A classic member that was removed from a consumer group joins under its old id",
        "`UNKNOWN_MEMBER_ID`, as in a classic group.",
        "Accepted, as a new member.",
        "It would go on with partitions that have gone to others.",
        [outcome("JoinGroup", "* no longer in a consumer group", "UNKNOWN_MEMBER_ID", "NONE")],
    ),
    Difference(
        "A static member of a classic group restarts with other topics, or before it has joined"
        " again after giving partitions up",
        "The group rebalances.",
        "The member gets its old assignment.",
        "Partitions would stay unread until the next rebalance.",
        [
            Place("JoinGroup", _STATIC_RESTARTS, "generation_id", 2, 1),
            Place("JoinGroup", _STATIC_RESTARTS, "skip_assignment", False, True),
        ],
    ),
    Difference(
        "Other nonsense in a request, such as an unknown operation on a setting",
        "An error code that names the fault, or the nearest sensible reading.",
        "`UNKNOWN_SERVER_ERROR`, or no reply.",
        "Kafka's answer is that of an exception which it did not expect.",
        [
            outcome(_ALTER, "an unknown operation", "INVALID_REQUEST", "UNKNOWN_SERVER_ERROR"),
            outcome("Fetch", "an unknown isolation level", "NONE", "UNKNOWN_SERVER_ERROR"),
            outcome("Metadata", "neither id *", "INVALID_TOPIC_EXCEPTION", "UNKNOWN_SERVER_ERROR"),
            Place("Produce", "null for a batch", "", "*INVALID_RECORD*", "<no reply>"),
        ],
    ),
]
