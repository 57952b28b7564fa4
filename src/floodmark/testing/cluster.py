"""`Cluster`: real brokers as child processes, and the faults that a test can cause in them."""

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.metadata import MetadataResponsePartition
from floodmark.protocol.messages.produce import ProduceRequest
from floodmark.testing import arguments
from floodmark.testing.broker_set import (
    TIMEOUT_S,
    BrokerSet,
    kill_together,
    metadata_from,
    partitions_from,
    start_together,
)
from floodmark.testing.control import PendingFaults
from floodmark.testing.node import Node
from floodmark.testing.ports import free_port
from floodmark.testing.waiting import wait_until

_BROKERS_MAX = 12
#: They make a broker quicker to start, and change no guarantee.
_SMALL = {
    "journal.bytes": 16 << 20,
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 3,
}
#: So that a test can give a queue short locks and sessions. They change no default.
_LOW_BOUNDS = {
    "group.share.min.record.lock.duration.ms": 1000,
    "group.share.min.heartbeat.interval.ms": 1,
    "group.share.min.session.timeout.ms": 1,
}


class Cluster:
    """Brokers numbered from 1, on free loopback ports, with their data in a temporary directory.

    `settings` are broker settings, for all of them. Use it as a context manager, or call `start`
    and `close`. A wrong argument raises `ValueError` or `TypeError`, a call that does not fit the
    brokers' state `RuntimeError`, and a wait of over a minute `TimeoutError`.
    """

    def __init__(self, brokers: int = 1, *, settings: Mapping[str, object] | None = None) -> None:
        self._size = arguments.whole_number("brokers", brokers, 1, _BROKERS_MAX)
        replicas = {"default.replication.factor": min(brokers, 3)}
        self._settings = {**_SMALL, **replicas, **arguments.broker_settings(settings, _LOW_BOUNDS)}
        self._started: BrokerSet[Node] | None = None
        self._resources = contextlib.ExitStack()
        self._last_logs: dict[int, str] = {}
        self._is_closed = False

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else "not started"
        return f"<Cluster of {self._size}: {self.bootstrap_servers if self._started else state}>"

    def start(self) -> Self:
        """Start the brokers, and return once all of them serve."""
        if self._started or self._is_closed:
            raise RuntimeError("A cluster starts only once. Use restart, or make a new Cluster.")
        try:
            root = Path(tempfile.mkdtemp(prefix="floodmark-")).resolve()
            self._resources.callback(shutil.rmtree, root, ignore_errors=True)
            self._faults = faults = PendingFaults(root)
            settings = {**self._settings, "metadata.store": f"sqlite://{root / 'metadata.db'}"}
            nodes = [
                Node(root / f"node-{n}", settings, free_port(1, self._resources), n, faults)
                for n in self.node_ids
            ]
            atexit.register(self._close_at_exit, os.getpid())
            self._started = BrokerSet(nodes)
            self._started.start()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Kill the brokers and remove their data. Only `logs` works afterwards."""
        with self._resources:
            started, self._started, self._is_closed = self._started, None, True
            atexit.unregister(self._close_at_exit)
            if started:
                started.kill()
                self._last_logs = {node.node_id: node.output() for node in started.brokers}

    def __enter__(self) -> Self:
        return self if self._started else self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, AssertionError) and self._started:
            error.add_note(f"Floodmark's logs\n{self._nodes.output()}")
        self.close()

    @property
    def node_ids(self) -> list[int]:
        return list(range(1, self._size + 1))

    @property
    def bootstrap_servers(self) -> str:
        """Every broker's `host:port`, joined by commas. A restart changes none of them."""
        return self._nodes.bootstrap

    def address_of(self, node: int) -> str:
        return self._node(node).bootstrap

    def data_dir(self, node: int) -> Path:
        return self._node(node).data_dir

    def logs(self, node: int | None = None) -> str:
        """What one broker has logged over all its runs, or what each of them has."""
        if node is None:
            return "\n".join(f"Node {n}:\n{self.logs(n)}" for n in self.node_ids)
        arguments.whole_number("node", node, 1, self._size)
        return self._node(node).output() if self._started else self._last_logs.get(node, "")

    def create_topic(
        self,
        name: str,
        *,
        partitions: int = 1,
        replicas: int | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        """Create a topic, and return once it is served. By default it has up to 3 replicas."""
        self._nodes.create_topic(
            arguments.name_of("topic", name),
            arguments.whole_number("partitions", partitions, 1),
            -1 if replicas is None else arguments.whole_number("replicas", replicas, 1, self._size),
            arguments.setting_texts(settings),
        )

    def configure_group(self, group: str, settings: Mapping[str, object]) -> None:
        """Give a group settings of its own, and return once they hold. It need not exist yet."""
        name = arguments.name_of("group", group)
        self._nodes.configure_group(name, arguments.setting_texts(settings))

    def leader_of(self, topic: str, partition: int = 0) -> int:
        """The partition's leader. If that is down or paused, this waits for the next one."""
        self._views_of(topic, partition)
        return self._nodes.leader(topic, partition).node_id

    def isr_of(self, topic: str, partition: int = 0) -> list[int]:
        """The replicas that are in sync now, sorted."""
        views = self._views_of(topic, partition)
        # The leader's word counts most, since it is the one that changes the ISR.
        node = max(views, key=lambda n: (views[n].leader_epoch, views[n].leader_id == n))
        return sorted(views[node].isr_nodes)

    def coordinator_of(self, group: str) -> int:
        """The group's coordinator. If that is down or paused, this waits for the next one."""
        return self._nodes.coordinator(arguments.name_of("group", group)).node_id

    def wait_until_in_sync(self) -> None:
        """Wait until every partition has a leader, and all its replicas in the ISR."""
        for node in self._nodes.brokers:
            if self._awake(node.node_id).stalled:
                raise RuntimeError(f"Broker {node.node_id} is stalled. Resume it first.")
        self._nodes.wait_until_in_sync()

    def kill(self, node: int) -> None:
        """Send SIGKILL. What the broker wrote stays, synced or not. It is down until `restart`."""
        self._running(node).kill()

    def restart(self, *nodes: int) -> None:
        """Start these brokers, or all, and return once they serve. Running ones stop cleanly."""
        chosen = self._chosen(nodes)
        for node in chosen:
            if node.running:
                node.stop()
        start_together(chosen)

        def are_known() -> bool:
            """A broker takes a moment to hear of another."""
            wanted = {node.node_id for node in chosen}
            views = (metadata_from(node).brokers for node in self._nodes.witnesses())
            return all(wanted <= {broker.node_id for broker in view} for view in views)

        wait_until(are_known, TIMEOUT_S, "the brokers to know of each other")

    def pause(self, node: int) -> None:
        """Send SIGSTOP. Connections stay open, and nothing is answered until `resume`."""
        self._awake(node).pause()

    def resume(self, node: int) -> None:
        """End a `pause`, a `stall_replication`, or both."""
        chosen = self._running(node)
        if not (chosen.paused or chosen.stalled):
            raise RuntimeError(f"Broker {node} is neither paused nor stalled.")
        if chosen.paused:
            chosen.announce_faults()
            chosen.resume()
        if chosen.stalled:
            chosen.command("stall", False)
            chosen.stalled = False

    def power_cut(self, *nodes: int) -> None:
        """Kill these brokers, or all, at one instant, and discard all that they had not synced.

        One that is down already loses it too. They are down until `restart`.
        """
        chosen = self._chosen(nodes)
        kill_together(chosen)
        for node in chosen:
            node.lose_unsynced()

    def wipe(self, node: int) -> None:
        """Kill the broker if it runs, and remove its data. It is down until `restart`."""
        self._node(node).wipe()

    def stall_replication(self, node: int) -> None:
        """Keep the broker from fetching as a follower, until `resume`. It stays registered."""
        chosen = self._awake(node)
        if self._size == 1:
            raise RuntimeError("A single broker follows nobody. Use a cluster of two or more.")
        chosen.command("stall", True)
        chosen.stalled = True

    def drop_next_ack(self, topic: str) -> None:
        """Let the next write to the topic succeed, and cut its connection in place of the reply."""
        self._views_of(topic, 0)
        self._add_fault(ProduceRequest.API_KEY, topic=topic)

    def drop_next_reply(self, api: str) -> None:
        """Let a client's next request of this API take effect, and cut its connection in place of
        the reply. A ShareFetch counts only if it acknowledges or acquires records.
        """
        self._add_fault(arguments.api_key(api))

    def fail_next(self, api: str, error: str | int) -> None:
        """Refuse a client's next request of this API, on any broker. The request has no effect.

        The names are Kafka's, as in `fail_next("Produce", "NOT_ENOUGH_REPLICAS")`.
        """
        self._add_fault(arguments.api_key(api), arguments.error_code(error))

    def force_rebalance(self, group: str) -> None:
        """Begin a rebalance. The members learn of it from their next heartbeat.

        Under `group.protocol=consumer` each gives up all its partitions, and the heartbeat after
        that brings new ones. `group.consumer.heartbeat.interval.ms` sets the pace.
        """

        def has_begun() -> bool:
            error = self._node(self.coordinator_of(group)).command("rebalance", group)
            if error == ErrorCode.GROUP_ID_NOT_FOUND:
                raise RuntimeError(f"Group {group!r} has no members. Poll until one has joined.")
            if error == ErrorCode.INCONSISTENT_GROUP_PROTOCOL:
                raise RuntimeError(f"Group {group!r} is a share group, which has no rebalances.")
            return not error

        wait_until(has_begun, TIMEOUT_S, f"the coordinator of {group} to be ready")

    def _close_at_exit(self, owner: int) -> None:
        if os.getpid() == owner:  # And not a fork of it.
            self.close()

    @property
    def _nodes(self) -> BrokerSet[Node]:
        if self._is_closed:
            raise RuntimeError("The cluster is closed.")
        if self._started is None:
            raise RuntimeError("The cluster has not started. Use it in `with`, or call start().")
        return self._started

    def _node(self, node: int) -> Node:
        return self._nodes.brokers[arguments.whole_number("node", node, 1, self._size) - 1]

    def _chosen(self, nodes: Sequence[int]) -> list[Node]:
        return list(dict.fromkeys(map(self._node, nodes or self.node_ids)))

    def _running(self, node: int) -> Node:
        if not (chosen := self._node(node)).running:
            raise RuntimeError(f"Broker {node} is down. Restart it first.")
        return chosen

    def _awake(self, node: int) -> Node:
        if (chosen := self._running(node)).paused:
            raise RuntimeError(f"Broker {node} is paused. Resume it first.")
        return chosen

    def _views_of(self, topic: str, partition: int) -> dict[int, MetadataResponsePartition]:
        """The partition, as each broker that knows it sees it."""
        arguments.name_of("topic", topic)
        seen = {node.node_id: partitions_from(node, topic) for node in self._nodes.witnesses()}
        if not (count := max(map(len, seen.values()))):
            raise ValueError(f"There is no topic named {topic!r}. Create it first.")
        arguments.whole_number("partition", partition, 0, count - 1)
        return {node: known[partition] for node, known in seen.items() if partition < len(known)}

    def _add_fault(self, api_key: int, error_code: int = 0, topic: str | None = None) -> None:
        nodes = self._nodes  # Raises unless the cluster runs.
        self._faults.add(api_key, error_code, topic)
        for node in nodes.awake:
            node.announce_faults()
