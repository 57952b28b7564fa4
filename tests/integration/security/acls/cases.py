"""For every API, requests that would disclose or change something, and the rights they need.

The rights are Kafka's, written here apart from the registry's rules. tests/conformance/ sends
the same
requests to Apache Kafka.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

from floodmark.protocol.messages import (
    add_offsets_to_txn,
    add_partitions_to_txn,
    alter_configs,
    alter_partition_reassignments,
    alter_user_scram_credentials,
    consumer_group_describe,
    create_acls,
    create_partitions,
    create_topics,
    delete_acls,
    delete_groups,
    delete_records,
    delete_topics,
    describe_acls,
    describe_configs,
    describe_groups,
    describe_log_dirs,
    describe_producers,
    describe_topic_partitions,
    describe_transactions,
    describe_user_scram_credentials,
    elect_leaders,
    end_txn,
    fetch,
    find_coordinator,
    heartbeat,
    incremental_alter_configs,
    init_producer_id,
    leave_group,
    list_config_resources,
    list_groups,
    list_offsets,
    list_partition_reassignments,
    list_transactions,
    metadata,
    offset_delete,
    offset_fetch,
    offset_for_leader_epoch,
    share_acknowledge,
    share_fetch,
    share_group_describe,
    sync_group,
    txn_offset_commit,
    unregister_broker,
    update_features,
    write_txn_markers,
)
from floodmark.server.auth.acls import Operation, PatternType, ResourceType
from tests.integration.security.acls.scene import LONG_MS, acl, credential
from tests.integration.wire.driver import (
    BROKER,
    GROUP,
    LATEST,
    MIB,
    SESSION_TIMEOUT,
    SET,
    TIMEOUT_MS,
    TOPIC,
    batch_of,
    new_topic,
)
from tests.support import quotas, share_offsets

ALL_VERSIONS = range(100)


class Case(NamedTuple):
    api: str
    #: Makes the request from a scene and a version.
    build: Callable
    #: Each is needed, and together they are enough.
    rights: tuple[str, ...]
    versions: range
    changes: bool
    #: A name that the response has only if all the rights are held.
    shows: Callable | None
    #: What one broker answers to a user who has the rights.
    outcome: str

    @property
    def name(self):
        return self.build.__name__

    def acls(self, scene, without=None):
        """A right reads as "READ TOPIC". Those on topics cover all of the scene's."""
        acls = []
        for right in self.rights:
            operation, kind = Operation[right.split()[0]], ResourceType[right.split()[1]]
            if right != without and kind is ResourceType.TOPIC:
                acls.append(acl(operation, kind, scene.prefix, pattern=PatternType.PREFIXED))
            elif right != without:
                acls.append(acl(operation, kind, scene.names[kind]))
        return acls


CASES = []


def case(api, *rights, versions=ALL_VERSIONS, changes=False, shows=None, outcome="NONE"):
    def register(build):
        CASES.append(Case(api, build, rights, versions, changes, shows, outcome))
        return build

    return register


def since(version):
    return ALL_VERSIONS[version:]


def the_topic(scene):
    return scene.topic


@case("Produce", "WRITE TOPIC", changes=True)
def a_write(scene, version):
    return scene.admin.produce_request(scene.topic, batch_of(b"forged"))


@case("Produce", "WRITE TOPIC", "WRITE TRANSACTIONAL_ID", changes=True)
def a_write_in_a_transaction(scene, version):
    request = scene.admin.produce_request(scene.topic, scene.transactional_batch(1))
    request.transactional_id = scene.transaction
    return request


@case("Produce", "WRITE TOPIC", "WRITE TRANSACTIONAL_ID", versions=since(12), changes=True)
def a_write_that_adds_its_partition(scene, version):
    request = scene.admin.produce_request(scene.topic, scene.transactional_batch(0), 1)
    request.transactional_id = scene.transaction
    return request


@case("Fetch", "READ TOPIC")
def a_read(scene, version):
    return scene.admin.fetch_request(scene.topic, max_bytes=MIB)


@case("Fetch", "CLUSTER_ACTION CLUSTER", outcome="NONE|NOT_LEADER_OR_FOLLOWER")
def a_read_as_a_replica(scene, version):
    replica = {"replica_id": 2} if version < 15 else {"replica_state": fetch.ReplicaState(2, 1)}
    return scene.admin.fetch_request(scene.topic, max_bytes=MIB, session_epoch=0, **replica)


@case("ListOffsets", "DESCRIBE TOPIC")
def the_end_offset(scene, version):
    wanted = [list_offsets.ListOffsetsPartition(0, -1, LATEST)]
    topics = [list_offsets.ListOffsetsTopic(scene.topic, wanted)]
    return list_offsets.ListOffsetsRequest(-1, 0, topics, TIMEOUT_MS)


@case("OffsetForLeaderEpoch", "DESCRIBE TOPIC")
def the_end_of_an_epoch(scene, version):
    api = offset_for_leader_epoch
    topics = [api.OffsetForLeaderTopic(scene.topic, [api.OffsetForLeaderPartition(0, -1, 0)])]
    return api.OffsetForLeaderEpochRequest(2, topics)


@case("Metadata", "DESCRIBE TOPIC")
def a_topic_by_name(scene, version):
    return metadata.MetadataRequest([metadata.MetadataRequestTopic(name=scene.topic)])


@case("Metadata", "DESCRIBE TOPIC", versions=since(12))
def a_topic_by_id(scene, version):
    return metadata.MetadataRequest([metadata.MetadataRequestTopic(scene.topic_id, None)])


@case("Metadata", "DESCRIBE TOPIC", shows=the_topic)
def all_topics(scene, version):
    return metadata.MetadataRequest(None if version else [])


@case("Metadata", "DESCRIBE TOPIC", "CREATE TOPIC", changes=True)
def a_topic_to_create(scene, version):
    return metadata.MetadataRequest([metadata.MetadataRequestTopic(name=scene.new)], True)


@case("DescribeTopicPartitions", "DESCRIBE TOPIC")
def the_partitions_of_a_topic(scene, version):
    api = describe_topic_partitions
    return api.DescribeTopicPartitionsRequest([api.TopicRequest(scene.topic)])


@case("DescribeTopicPartitions", "DESCRIBE TOPIC", shows=the_topic)
def the_first_page_of_all_partitions(scene, version):
    return describe_topic_partitions.DescribeTopicPartitionsRequest([], 1)


@case("DescribeProducers", "READ TOPIC")
def the_producers_of_a_topic(scene, version):
    assert scene.producer
    api = describe_producers
    return api.DescribeProducersRequest([api.TopicRequest(scene.topic, [0])])


@case("CreateTopics", "CREATE TOPIC", changes=True, outcome="TOPIC_AUTHORIZATION_FAILED|NONE")
def a_new_topic(scene, version):
    """Without DescribeConfigs, the field for its settings has an error."""
    return create_topics.CreateTopicsRequest([new_topic(scene.new)], TIMEOUT_MS)


@case("CreatePartitions", "ALTER TOPIC", changes=True)
def more_partitions(scene, version):
    topics = [create_partitions.CreatePartitionsTopic(scene.topic, 3, None)]
    return create_partitions.CreatePartitionsRequest(topics, TIMEOUT_MS)


@case("DeleteTopics", "DELETE TOPIC", changes=True)
def a_deletion_by_name(scene, version):
    states = [delete_topics.DeleteTopicState(scene.topic)]
    return delete_topics.DeleteTopicsRequest(states, [scene.topic], TIMEOUT_MS)


@case("DeleteTopics", "DELETE TOPIC", versions=since(6), changes=True)
def a_deletion_by_id(scene, version):
    states = [delete_topics.DeleteTopicState(None, scene.topic_id)]
    return delete_topics.DeleteTopicsRequest(states, [], TIMEOUT_MS)


@case("DeleteRecords", "DELETE TOPIC", changes=True)
def a_deletion_of_records(scene, version):
    api = delete_records
    topics = [api.DeleteRecordsTopic(scene.topic, [api.DeleteRecordsPartition(0, 1)])]
    return api.DeleteRecordsRequest(topics, TIMEOUT_MS)


def _settings_of(kind, name, key):
    resources = [describe_configs.DescribeConfigsResource(kind, name, [key])]
    return describe_configs.DescribeConfigsRequest(resources)


@case("DescribeConfigs", "DESCRIBE_CONFIGS TOPIC")
def the_settings_of_a_topic(scene, version):
    return _settings_of(TOPIC, scene.topic, "retention.ms")


@case("DescribeConfigs", "DESCRIBE_CONFIGS CLUSTER")
def the_settings_of_a_broker(scene, version):
    return _settings_of(BROKER, "1", "num.partitions")


@case("DescribeConfigs", "DESCRIBE_CONFIGS GROUP")
def the_settings_of_a_group(scene, version):
    return _settings_of(GROUP, scene.group, SESSION_TIMEOUT)


def _fresh_value(scene, kind):
    if kind == GROUP:
        return "50000"
    return str(10**12 + zlib.crc32(scene.prefix.encode()))


def _replacement(scene, kind, name, key):
    configs = [alter_configs.AlterableConfig(key, _fresh_value(scene, kind))]
    return alter_configs.AlterConfigsRequest(
        [alter_configs.AlterConfigsResource(kind, name, configs)]
    )


def _amendment(scene, kind, name, key):
    api = incremental_alter_configs
    configs = [api.AlterableConfig(key, SET, _fresh_value(scene, kind))]
    return api.IncrementalAlterConfigsRequest([api.AlterConfigsResource(kind, name, configs)])


@case("AlterConfigs", "ALTER_CONFIGS TOPIC", changes=True)
def other_settings_for_a_topic(scene, version):
    return _replacement(scene, TOPIC, scene.topic, "retention.ms")


@case("AlterConfigs", "ALTER_CONFIGS CLUSTER", changes=True)
def other_settings_for_a_broker(scene, version):
    return _replacement(scene, BROKER, "1", "log.retention.ms")


@case("IncrementalAlterConfigs", "ALTER_CONFIGS TOPIC", changes=True)
def a_setting_of_a_topic(scene, version):
    return _amendment(scene, TOPIC, scene.topic, "retention.ms")


@case("IncrementalAlterConfigs", "ALTER_CONFIGS CLUSTER", changes=True)
def a_setting_of_all_brokers(scene, version):
    return _amendment(scene, BROKER, "", "log.retention.ms")


@case("AlterConfigs", "ALTER_CONFIGS GROUP", changes=True)
def other_settings_for_a_group(scene, version):
    return _replacement(scene, GROUP, scene.group, SESSION_TIMEOUT)


@case("IncrementalAlterConfigs", "ALTER_CONFIGS GROUP", changes=True)
def a_setting_of_a_group(scene, version):
    return _amendment(scene, GROUP, scene.group, SESSION_TIMEOUT)


@case("ListConfigResources", "DESCRIBE_CONFIGS CLUSTER")
def all_that_has_settings(scene, version):
    return list_config_resources.ListConfigResourcesRequest([BROKER] if version else [])


@case("FindCoordinator", "DESCRIBE GROUP")
def the_coordinator_of_a_group(scene, version):
    return find_coordinator.FindCoordinatorRequest(scene.group, 0, [scene.group])


@case("FindCoordinator", "DESCRIBE TRANSACTIONAL_ID", versions=since(1))
def the_coordinator_of_a_transaction(scene, version):
    return find_coordinator.FindCoordinatorRequest(scene.transaction, 1, [scene.transaction])


@case("JoinGroup", "READ GROUP", changes=True)
def a_leader_that_joins_again(scene, version):
    return scene.join_request(scene.member)


@case("SyncGroup", "READ GROUP")
def a_members_assignment(scene, version):
    return sync_group.SyncGroupRequest(scene.group, 1, scene.member, None, "own", "range")


@case("Heartbeat", "READ GROUP")
def a_heartbeat(scene, version):
    return heartbeat.HeartbeatRequest(scene.group, 1, scene.member)


@case("LeaveGroup", "READ GROUP", changes=True)
def a_member_that_leaves(scene, version):
    members = [leave_group.MemberIdentity(scene.member)]
    return leave_group.LeaveGroupRequest(scene.group, scene.member, members)


@case("DescribeGroups", "DESCRIBE GROUP")
def the_members_of_a_group(scene, version):
    assert scene.member
    return describe_groups.DescribeGroupsRequest([scene.group], version >= 3)


@case("ConsumerGroupHeartbeat", "READ GROUP", "DESCRIBE TOPIC", changes=True)
def a_consumer_that_joins(scene, version):
    return scene.heartbeat_request("newcomer")


@case("ConsumerGroupDescribe", "DESCRIBE GROUP", "DESCRIBE TOPIC")
def the_members_of_a_consumer_group(scene, version):
    assert scene.consumer
    return consumer_group_describe.ConsumerGroupDescribeRequest([scene.group], True)


@case("ShareGroupHeartbeat", "READ GROUP", "DESCRIBE TOPIC", changes=True)
def a_worker_that_joins(scene, version):
    return scene.share_heartbeat_request("newcomer")


@case("ShareGroupDescribe", "DESCRIBE GROUP", "DESCRIBE TOPIC")
def the_members_of_a_share_group(scene, version):
    assert scene.worker
    return share_group_describe.ShareGroupDescribeRequest([scene.queue], True)


@case("ShareFetch", "READ GROUP", "READ TOPIC", changes=True)
def a_job(scene, version):
    topics = [share_fetch.FetchTopic(scene.topic_id, [share_fetch.FetchPartition(0)])]
    return share_fetch.ShareFetchRequest(
        scene.queue, scene.worker, 0, TIMEOUT_MS, 1, MIB, 1, 1, topics=topics
    )


@case("ShareAcknowledge", "READ GROUP", outcome="SHARE_SESSION_NOT_FOUND")
def the_end_of_a_share_session(scene, version):
    """A session is its principal's own, so test_sharing.py tries the right to the topic."""
    return share_acknowledge.ShareAcknowledgeRequest(scene.queue, "stranger", -1)


@case("DescribeShareGroupOffsets", "DESCRIBE GROUP", "DESCRIBE TOPIC")
def the_start_offsets_in_a_topic(scene, version):
    return share_offsets.describe_request(scene.queue, scene.topic)


@case("DescribeShareGroupOffsets", "DESCRIBE GROUP", "DESCRIBE TOPIC", shows=the_topic)
def all_start_offsets(scene, version):
    return share_offsets.describe_request(scene.queue)


@case("AlterShareGroupOffsets", "READ GROUP", "READ TOPIC", changes=True)
def a_new_start_offset(scene, version):
    return share_offsets.alter_request(scene.queue, scene.topic, {0: 1})


@case("DeleteShareGroupOffsets", "DELETE GROUP", "READ TOPIC", changes=True)
def a_deletion_of_start_offsets(scene, version):
    return share_offsets.delete_request(scene.queue, scene.topic)


@case("ListGroups", "DESCRIBE GROUP", shows=lambda scene: scene.group)
def all_groups(scene, version):
    return list_groups.ListGroupsRequest()


@case("DeleteGroups", "DELETE GROUP", changes=True)
def a_deletion_of_a_group(scene, version):
    return delete_groups.DeleteGroupsRequest([scene.group])


@case("OffsetCommit", "READ GROUP", "READ TOPIC", changes=True)
def a_commit(scene, version):
    return scene.commit_request(0)


def _offsets(scene, old_topics, topics):
    groups = [offset_fetch.OffsetFetchRequestGroup(scene.group, topics=topics)]
    return offset_fetch.OffsetFetchRequest(scene.group, old_topics, groups)


@case("OffsetFetch", "DESCRIBE GROUP", "DESCRIBE TOPIC")
def the_offsets_in_a_topic(scene, version):
    old = offset_fetch.OffsetFetchRequestTopic(scene.topic, [0])
    new = offset_fetch.OffsetFetchRequestTopics(scene.topic, scene.topic_id, [0])
    return _offsets(scene, [old], [new])


@case("OffsetFetch", "DESCRIBE GROUP", "DESCRIBE TOPIC", versions=since(2), shows=the_topic)
def all_offsets(scene, version):
    return _offsets(scene, None, None)


@case("OffsetDelete", "DELETE GROUP", "READ TOPIC", changes=True)
def a_deletion_of_offsets(scene, version):
    api = offset_delete
    topics = [api.OffsetDeleteRequestTopic(scene.topic, [api.OffsetDeleteRequestPartition(0)])]
    return api.OffsetDeleteRequest(scene.group, topics)


@case("InitProducerId", "WRITE TOPIC")
def an_id_for_a_writer(scene, version):
    return init_producer_id.InitProducerIdRequest(None, LONG_MS)


@case("InitProducerId", "IDEMPOTENT_WRITE CLUSTER")
def an_id_for_an_idempotent_producer(scene, version):
    return init_producer_id.InitProducerIdRequest(None, LONG_MS)


@case("InitProducerId", "WRITE TRANSACTIONAL_ID", changes=True)
def an_id_for_transactions(scene, version):
    name = scene.names[ResourceType.TRANSACTIONAL_ID]
    return init_producer_id.InitProducerIdRequest(name, LONG_MS)


@case(
    "AddPartitionsToTxn", "WRITE TRANSACTIONAL_ID", "WRITE TOPIC", versions=range(4), changes=True
)
def a_partition_for_a_transaction(scene, version):
    return scene.add_request(1)


@case("AddPartitionsToTxn", "CLUSTER_ACTION CLUSTER", versions=since(4), changes=True)
def a_partition_added_by_a_broker(scene, version):
    api = add_partitions_to_txn
    topics = [api.AddPartitionsToTxnTopic(scene.topic, [1])]
    claim = api.AddPartitionsToTxnTransaction(scene.transaction, *scene.producer, False, topics)
    return api.AddPartitionsToTxnRequest(transactions=[claim])


@case("AddOffsetsToTxn", "WRITE TRANSACTIONAL_ID", "READ GROUP")
def offsets_for_a_transaction(scene, version):
    return add_offsets_to_txn.AddOffsetsToTxnRequest(
        scene.transaction, *scene.producer, scene.group
    )


@case("TxnOffsetCommit", "WRITE TRANSACTIONAL_ID", "READ GROUP", "READ TOPIC", changes=True)
def a_commit_in_a_transaction(scene, version):
    api = txn_offset_commit
    topics = [
        api.TxnOffsetCommitRequestTopic(
            scene.topic, scene.topic_id, [api.TxnOffsetCommitRequestPartition(0, 0)]
        )
    ]
    return api.TxnOffsetCommitRequest(
        scene.transaction, scene.group, *scene.producer, topics=topics
    )


@case("EndTxn", "WRITE TRANSACTIONAL_ID", changes=True)
def the_end_of_a_transaction(scene, version):
    return end_txn.EndTxnRequest(scene.transaction, *scene.producer, True)


@case("WriteTxnMarkers", "CLUSTER_ACTION CLUSTER", changes=True)
def a_marker_from_a_broker(scene, version):
    api = write_txn_markers
    topics = [api.WritableTxnMarkerTopic(scene.topic, [0])]
    return api.WriteTxnMarkersRequest([api.WritableTxnMarker(*scene.producer, False, topics, 0)])


@case("WriteTxnMarkers", "ALTER CLUSTER", changes=True)
def a_marker_from_an_operator(scene, version):
    return a_marker_from_a_broker(scene, version)


@case("DescribeTransactions", "DESCRIBE TRANSACTIONAL_ID")
def the_state_of_a_transaction(scene, version):
    return describe_transactions.DescribeTransactionsRequest([scene.transaction])


@case("DescribeTransactions", "DESCRIBE TRANSACTIONAL_ID", "DESCRIBE TOPIC", shows=the_topic)
def the_topics_of_a_transaction(scene, version):
    return the_state_of_a_transaction(scene, version)


@case("ListTransactions", "DESCRIBE TRANSACTIONAL_ID", shows=lambda scene: scene.transaction)
def all_transactions(scene, version):
    return list_transactions.ListTransactionsRequest()


@case("DescribeLogDirs", "DESCRIBE CLUSTER")
def the_size_of_a_topic(scene, version):
    api = describe_log_dirs
    return api.DescribeLogDirsRequest([api.DescribableLogDirTopic(scene.topic, [1])])


@case("ElectLeaders", "ALTER CLUSTER", outcome="ELECTION_NOT_NEEDED")
def an_election(scene, version):
    topics = [elect_leaders.TopicPartitions(scene.topic, [0])]
    return elect_leaders.ElectLeadersRequest(0, topics, TIMEOUT_MS)


@case("AlterPartitionReassignments", "ALTER CLUSTER")
def a_move(scene, version):
    api = alter_partition_reassignments
    topics = [api.ReassignableTopic(scene.topic, [api.ReassignablePartition(0, [1])])]
    return api.AlterPartitionReassignmentsRequest(TIMEOUT_MS, True, topics)


@case("ListPartitionReassignments", "DESCRIBE CLUSTER")
def all_moves(scene, version):
    return list_partition_reassignments.ListPartitionReassignmentsRequest(TIMEOUT_MS, None)


@case("UnregisterBroker", "ALTER CLUSTER", outcome="BROKER_ID_NOT_REGISTERED")
def the_removal_of_a_broker(scene, version):
    return unregister_broker.UnregisterBrokerRequest(9)


@case("UpdateFeatures", "ALTER CLUSTER", outcome="INVALID_UPDATE_VERSION")
def a_feature_level(scene, version):
    update = update_features.FeatureUpdateKey("metadata.version", 999)
    return update_features.UpdateFeaturesRequest(TIMEOUT_MS, [update])


@case("DescribeClientQuotas", "DESCRIBE_CONFIGS CLUSTER")
def the_quotas_of_a_client(scene, version):
    return quotas.question(("client-id", quotas.EXACT, scene.prefix))


@case("AlterClientQuotas", "ALTER_CONFIGS CLUSTER", changes=True)
def a_new_quota(scene, version):
    return quotas.alteration({"client-id": scene.prefix}, producer_byte_rate=1000)


@case("CreateAcls", "ALTER CLUSTER", changes=True)
def a_new_acl(scene, version):
    *pattern, _, host, operation, permission = scene.acl
    creation = create_acls.AclCreation(*pattern, "User:mallory", host, operation, permission)
    return create_acls.CreateAclsRequest([creation])


@case("DescribeAcls", "DESCRIBE CLUSTER")
def the_acls_of_a_topic(scene, version):
    return describe_acls.DescribeAclsRequest(*scene.acl)


@case("DeleteAcls", "ALTER CLUSTER", changes=True)
def a_deletion_of_an_acl(scene, version):
    return delete_acls.DeleteAclsRequest([delete_acls.DeleteAclsFilter(*scene.acl)])


@case("DescribeUserScramCredentials", "DESCRIBE CLUSTER")
def the_credentials_of_a_user(scene, version):
    api = describe_user_scram_credentials
    return api.DescribeUserScramCredentialsRequest([api.UserName(scene.user)])


@case("AlterUserScramCredentials", "ALTER CLUSTER", changes=True)
def another_password(scene, version):
    changed = credential(scene.user, b"another")
    changed.iterations += 1  # So that DescribeUserScramCredentials shows the change.
    return alter_user_scram_credentials.AlterUserScramCredentialsRequest([], [changed])
