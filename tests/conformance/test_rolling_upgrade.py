"""Three brokers of release 0.1.0 are replaced in turn by this code, while clients work."""

import base64
import contextlib
import itertools
import json
import sys

import pytest

from floodmark.cluster.features import highest_levels
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.alter_client_quotas import (
    AlterClientQuotasRequest,
    OpData,
    RequestEntityData,
    RequestEntryData,
)
from floodmark.protocol.messages.alter_share_group_offsets import AlterShareGroupOffsetsRequest
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.consumer_group_heartbeat import ConsumerGroupHeartbeatRequest
from floodmark.protocol.messages.delete_share_group_offsets import DeleteShareGroupOffsetsRequest
from floodmark.protocol.messages.describe_transactions import DescribeTransactionsRequest
from floodmark.protocol.messages.share_acknowledge import ShareAcknowledgeRequest
from floodmark.protocol.messages.share_fetch import ShareFetchRequest
from floodmark.protocol.messages.share_group_heartbeat import ShareGroupHeartbeatRequest
from floodmark.testing.broker_set import ask
from tests.conformance.upgrade_load import PARTITIONS, TIMEOUT_S, TOPICS, Load
from tests.integration.cli.conftest import Commands
from tests.integration.wire.driver import GROUP, SET, TOPIC, Driver
from tests.support import FloodmarkProcess, wait_until
from tests.support.clients import create_topic
from tests.support.clusters import FloodmarkCluster, metadata_from, partitions_from
from tests.support.java import require_kafka

pytestmark = pytest.mark.timeout(600)

SETTINGS = {
    "journal.bytes": 16 << 20,
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 3,
    "leader.imbalance.check.interval.seconds": 1,
}
NEW_SETTINGS = {
    "group.consumer.heartbeat.interval.ms": 200,
    "group.consumer.min.heartbeat.interval.ms": 200,
}
#: The kinds of record that release 0.1.0 has, and the one of format 2 that it may ignore.
SHARED_KINDS = {
    *("cluster", "nodes", "brokers", "controller", "topics", "partitions", "producer-ids"),
    "bookmarks",
}
#: Release 0.1.0, held up as by a long recovery: after it has looked at the store's format.
SLOW_TO_REGISTER = """
import asyncio, os
from floodmark.controller.membership import Membership

async def register(*arguments, real=Membership.register):
    print("Recovering", flush=True)
    while not os.path.exists("recovered"):
        await asyncio.sleep(0.05)
    await real(*arguments)

Membership.register = register
import floodmark.__main__
"""


class MixedCluster(FloodmarkCluster):
    def __init__(self, directory, sources):
        super().__init__(directory, SETTINGS)
        self._directory, self._sources, self._names = directory, sources, {}
        self.brokers = [self.broker("old", each.node_id, each.port) for each in self.brokers]

    def broker(self, release, node_id, port=None, program=("-m", "floodmark")):
        return FloodmarkProcess(
            self._directory / f"node-{node_id}",
            {
                "metadata.store": self.store.url,
                **SETTINGS,
                **(NEW_SETTINGS if release == "new" else {}),
            },
            port,
            node_id=node_id,
            program=("env", f"PYTHONPATH={self._sources[release]}", sys.executable, *program),
        )

    def start_on(self, release, node_id):
        self.brokers[node_id - 1] = self.broker(release, node_id, self.brokers[node_id - 1].port)
        self.start()
        self.wait_for_preferred_leaders()

    def wait_for_preferred_leaders(self):
        """Then every topic has a leader on each broker, and so on both releases."""

        def are_preferred():
            topics = metadata_from(self.awake[0]).topics
            return all(p.leader_id == p.replica_nodes[0] for t in topics for p in t.partitions)

        wait_until(are_preferred, TIMEOUT_S, "the preferred leaders", 0.1)
        for topic in TOPICS:
            assert {p.leader_id for p in partitions_from(self.awake[0], topic)} == {1, 2, 3}

    def name_on_broker_2(self, role):
        """Its coordinator is an old one among new brokers first, and then a new one among old."""
        names = (f"{role}-{number}" for number in itertools.count())
        is_producer = role.endswith("er")
        while role not in self._names:
            if self.coordinator(name := next(names), of_transactions=is_producer).node_id == 2:
                self._names[role] = name
        return self._names[role]

    def epoch_of(self, role):
        coordinator = self.coordinator(name := self._names[role], of_transactions=True)
        (state,) = ask(coordinator, DescribeTransactionsRequest([name]), 0).transaction_states
        return state.producer_epoch

    def stored(self):
        everything = {"key": "AA==", "range_end": "AA=="}
        pairs = self.store.call("kv/range", everything)["kvs"]
        return {
            base64.b64decode(pair["key"]).decode().removeprefix("/floodmark/"): json.loads(
                base64.b64decode(pair["value"])
            )
            for pair in pairs
        }

    def assert_features_are_off(self):
        assert [levels_at(broker) for broker in self.awake] == [{}] * len(self.awake)
        assert errors_of_new_requests(self.brokers[0]) == {ErrorCode.UNSUPPORTED_VERSION}
        stored = self.stored()
        assert {key.partition("/")[0] for key in stored} <= SHARED_KINDS
        assert stored["cluster"]["format_version"] == 1


def levels_at(broker):
    response = ask(broker, ApiVersionsRequest("test", "1"), 4)
    return {each.name: each.max_version_level for each in response.finalized_features}


def errors_of_new_requests(broker):
    """Of those that store what release 0.1.0 does not know."""
    entry = RequestEntryData([RequestEntityData("user", "ada")], [OpData("producer_byte_rate", 9)])
    heartbeat = ConsumerGroupHeartbeatRequest(
        "new", "member", 0, None, None, 1000, [], None, None, []
    )
    joining = ShareGroupHeartbeatRequest("queue", "member", 0, None, ["orders"])
    with Driver(broker.bootstrap) as wire:
        answers = [
            wire.call(AlterClientQuotasRequest([entry]), 1).entries[0],
            wire.alter(GROUP, "new", ("consumer.session.timeout.ms", SET, "50000")),
            wire.alter(TOPIC, "orders", ("compression.type", SET, "zstd")),
            wire.call(heartbeat, 1),
            wire.alter(GROUP, "queue", ("share.delivery.count.limit", SET, "3")),
            wire.alter(TOPIC, "orders", ("errors.deadletterqueue.group.enable", SET, "true")),
            wire.call(AlterShareGroupOffsetsRequest("queue"), 0),
            wire.call(DeleteShareGroupOffsetsRequest("queue"), 0),
            wire.call(joining, 1),
            wire.call(ShareFetchRequest("queue", "member", 0), 2),
            wire.call(ShareAcknowledgeRequest("queue", "member", -1), 2),
        ]
    return {answer.error_code for answer in answers} - {ErrorCode.NOT_COORDINATOR}


def test_rolling_upgrade_under_load_loses_nothing_and_then_shuts_the_old_release_out(
    sources, tmp_path
):
    require_kafka()
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(MixedCluster(tmp_path, sources))
        commands = Commands(cluster.bootstrap)
        for topic in TOPICS:
            create_topic(cluster.bootstrap, topic, PARTITIONS)
        for role in ("billing", "copying", "copier", "transferrer"):
            cluster.name_on_broker_2(role)
        load = stack.enter_context(Load(cluster.bootstrap, cluster.name_on_broker_2, tmp_path))
        load.wait_for_progress()

        for node_id, end in ((1, FloodmarkProcess.stop), (2, FloodmarkProcess.kill)):
            end(cluster.brokers[node_id - 1])
            cluster.start_on("new", node_id)
            load.wait_for_progress()
            cluster.assert_features_are_off()
            listed = commands.json("features", "list")["features"]
            assert {tuple(each["held_back_by"]) for each in listed} == {(2, 3)[node_id - 1 :]}

        cluster.brokers[0].wipe()  # Until the features are on, there is a way back.
        cluster.start_on("old", 1)
        load.wait_for_progress()
        assert cluster.brokers[0].stop() == 0
        cluster.start_on("new", 1)

        latecomer = cluster.broker("old", 4, program=("-c", SLOW_TO_REGISTER))
        stack.callback(latecomer.kill)
        latecomer.launch()
        assert cluster.brokers[2].stop() == 0
        wait_until(lambda: "Recovering" in latecomer.output(), TIMEOUT_S, "the latecomer")
        load.wait_for_progress()
        cluster.assert_features_are_off()
        assert b"Broker 3 did not answer" in commands.run("features", "list").stderr
        assert "wait for the upgrade of broker 3." in cluster.brokers[0].output()

        assert cluster.epoch_of("transferrer") < 5
        cluster.start_on("new", 3)
        assert [levels_at(broker) for broker in cluster.brokers] == [highest_levels()] * 3
        (latecomer.directory / "recovered").touch()
        assert latecomer.wait_for_exit() == 1
        assert "Broker 4 has been removed from the cluster" in latecomer.output()
        with pytest.raises(RuntimeError, match="is of a newer format"):
            cluster.broker("old", 5).start()

        # Java goes over to version 2 by itself, in which each transaction has its own epoch.
        wait_until(lambda: cluster.epoch_of("transferrer") > 10, TIMEOUT_S, "version 2", 0.1)
        assert errors_of_new_requests(cluster.brokers[0]) == {ErrorCode.NONE}
        load.add_member_of_the_new_protocol()
        load.wait_for_progress()
        load.check()
        assert "Traceback" not in cluster.output(0)
