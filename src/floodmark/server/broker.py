"""Assembles one broker, and starts and stops its parts in order: Kafka's BrokerServer.

Each part is given the others that it uses, and none is given the `Broker`. A broker registers only
once its logs are recovered, and serves nobody before it has registered.
"""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from floodmark.cluster.controller.administration import Administration
from floodmark.cluster.controller.default_factor import DefaultReplicationFactor
from floodmark.cluster.controller.feature_control import FeatureControl
from floodmark.cluster.controller.loop import Controller
from floodmark.cluster.controller.partition_requests import PartitionRequests, keep_leaders_balanced
from floodmark.cluster.lifecycle import BrokerLifecycle
from floodmark.cluster.producer_ids import ProducerIdSource
from floodmark.cluster.restore.participant import take_part_in_restore
from floodmark.cluster.stores.interface import Store
from floodmark.cluster.stores.location import locate
from floodmark.cluster.stores.space import StoreSpace
from floodmark.cluster.view import ClusterView
from floodmark.config import BrokerSettings, StaticSettings
from floodmark.coordinator.group.coordinator import GroupCoordinator
from floodmark.coordinator.runtime.pattern_matcher import PatternMatcher
from floodmark.coordinator.share.dead_letters import DeadLetterWriter
from floodmark.coordinator.share.high_watermarks import HighWatermarks
from floodmark.coordinator.share.letter_router import LetterRouter
from floodmark.coordinator.share.manager import SharePartitionManager
from floodmark.coordinator.share.persister import Persister
from floodmark.coordinator.share.sessions import ShareSessionCache
from floodmark.coordinator.share.state_writer import Storing
from floodmark.coordinator.transaction.coordinator import TransactionCoordinator
from floodmark.coordinator.transaction.verification import TransactionVerifier
from floodmark.partition.batch_scanner import BatchScanner
from floodmark.partition.fetch.read_index import ReadIndex
from floodmark.partition.fetch.sessions import FetchSessionCache
from floodmark.partition.follower.manager import ReplicaFetcherManager
from floodmark.partition.maintenance.cleaner import keep_compacting
from floodmark.partition.maintenance.retention import Retention
from floodmark.partition.maintenance.scrubber import keep_scrubbing
from floodmark.partition.partition import Partition
from floodmark.partition.replica_manager import ReplicaManager
from floodmark.protocol.schema import Request
from floodmark.runtime.environment import Environment
from floodmark.runtime.network import Listener
from floodmark.runtime.tasks import TaskScope
from floodmark.security.client import Dialer
from floodmark.server import registry
from floodmark.server.auth.authorizer import ITSELF, Authorizer
from floodmark.server.auth.passwords import Passwords
from floodmark.server.auth.tls import keep_renewing
from floodmark.server.network.limits import OpenConnection
from floodmark.server.network.listeners import Listeners
from floodmark.server.network.socket_server import SocketServer
from floodmark.server.reporting import Reporting
from floodmark.server.requests.api import Api, Handler, Routes
from floodmark.server.requests.call import Call, Session
from floodmark.storage.directory import Identity
from floodmark.storage.log_manager import LogManager, StorageOptions, open_storage

logger = logging.getLogger(__name__)

_ELECTION_WAIT_S = 10.0
_HAND_OVER_WAIT_S = 10.0
_LEAVE_WAIT_S = 2.0


class BrokerOptions(NamedTuple):
    settings: StaticSettings
    storage: StorageOptions
    #: Called once the data directory exists and is locked.
    open_store: Callable[[], Store]
    #: For topics that name none, unless `default.replication.factor` is set.
    replication_factor: int = 1

    @classmethod
    def of(cls, environment: Environment, static: StaticSettings, data_dir: str) -> "BrokerOptions":
        """What the settings ask for. `data_dir` is absolute."""
        settings = static.broker()
        location = locate(settings.metadata_store, data_dir, settings)
        storage = StorageOptions(
            data_dir,
            settings.node_id,
            settings.journal_bytes,
            settings.log_flush_offset_checkpoint_interval_ms,
        )
        return cls(static, storage, lambda: location.open(environment), location.replication_factor)


class Broker:
    """`run` is its whole life. These parts exist once it is ready, for the console and tests."""

    storage: LogManager
    view: ClusterView
    lifecycle: BrokerLifecycle
    replicas: ReplicaManager
    read_index: ReadIndex
    administration: Administration
    partition_requests: PartitionRequests
    groups: GroupCoordinator
    transactions: TransactionCoordinator
    share_partitions: SharePartitionManager
    retention: Retention
    authorizer: Authorizer
    dialer: Dialer
    passwords: Passwords
    #: For work on a request. A failure there stops the broker only if it is a failed invariant.
    handlers: TaskScope

    def __init__(
        self, environment: Environment, options: BrokerOptions, *sockets: Listener
    ) -> None:
        """`sockets` has one for each listener of the settings, in their order."""
        self.static = options.settings
        self.listeners = Listeners(environment.network, options.settings, sockets)
        self.environment = environment
        self.node_id = options.storage.node_id
        self.data_dir = options.storage.data_dir
        self._tasks = TaskScope(self.fail)
        self.store_space = StoreSpace()
        #: A test cluster replaces this, to put its faults between the rules and the handlers.
        self.handler_of: Callable[[Api], Handler] = lambda api: api.handle
        #: Whether it has registered, which tells the cluster of any data that it may have lost.
        self.has_joined = False
        self.ready = asyncio.Event()
        self._options = options
        self._stopping = asyncio.Event()
        self._failure: BaseException | None = None
        self._server: SocketServer | None = None
        self._routes: Routes = {}
        self._main_task: asyncio.Task[None] | None = None

    @property
    def is_serving(self) -> bool:
        return self.ready.is_set() and not self._stopping.is_set()

    @property
    def connections(self) -> Mapping[int, OpenConnection]:
        """Those that may send requests, by their numbers."""
        return self._server.limits.connections if self._server else {}

    async def ask(self, request: Request, version: int, client_id: str) -> Any:
        """Answer a request from this process, with the broker's own rights."""
        session = Session(self.listeners.inter_broker.config.name, "127.0.0.1", ITSELF)
        call = Call(self.authorizer, version, client_id, session, connection=-1)
        reply = self._routes[request.API_KEY].serve(call, request)
        while inspect.isawaitable(reply):
            reply = await reply
        return reply

    def stop(self) -> None:
        self._stopping.set()
        if self._main_task and not self.ready.is_set():
            self._main_task.cancel()

    async def run(self) -> None:
        """Serve until `stop`, or raise what made it impossible."""
        async with contextlib.AsyncExitStack() as resources:
            resources.callback(self.listeners.close)
            self._main_task = TaskScope(self.fail).spawn(self._start_and_stop(resources))
            try:
                await asyncio.gather(self._main_task, return_exceptions=True)
            finally:
                self._main_task = None
                await self._halt()
        if self._failure:
            raise self._failure

    def fail(self, error: BaseException) -> None:
        """Stop at once, and answer nobody any more."""
        if self._failure is None:
            self._failure = error
            self._stopping.set()
            if self._server:
                self._server.abort()
            if self._main_task:
                self._main_task.cancel()

    async def _start_and_stop(self, resources: contextlib.AsyncExitStack) -> None:
        on_claimed = functools.partial(self._open_store, resources)
        options = self._options.storage
        self.storage = await open_storage(self.environment, options, self.fail, on_claimed)
        resources.push_async_callback(self.storage.abandon)
        await take_part_in_restore(self.view, self.storage)
        server = self._assemble_network(resources)
        await self._join_cluster(server)
        await self._accept(server)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ELECTION_WAIT_S):
                await self.view.until(lambda: self.view.image.controller)
                await self.view.until_all(self.replicas.local, _leads_if_alone)
        self.ready.set()
        await self._stopping.wait()

        self.lifecycle.announce_stop()
        await self.view.until_all(self.replicas.local, self._has_handed_over, _HAND_OVER_WAIT_S)
        await server.drain()
        await self._halt()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_WAIT_S):
                await self.lifecycle.leave()
        await self.storage.close()

    async def _open_store(self, resources: contextlib.AsyncExitStack, identity: Identity) -> None:
        """This comes before recovery, so that other leaders can be elected while that runs."""
        store = self._options.open_store()
        resources.push_async_callback(store.close)
        self.view = ClusterView(store, self._options.settings)
        await self.view.reload()
        self._tasks.spawn(self.view.follow())
        self._tasks.spawn(self.store_space.keep_checking(store))
        self.lifecycle = BrokerLifecycle(self.environment, self.view, self.data_dir, identity)
        await self.lifecycle.identify()

    def _assemble_network(self, resources: contextlib.AsyncExitStack) -> SocketServer:
        environment, view = self.environment, self.view
        self.authorizer = Authorizer(environment, view)
        self._server = server = SocketServer(environment, view, self.listeners, self.fail)
        self.handlers = server.handler_tasks
        self.passwords = Passwords(environment, view)
        resources.push_async_callback(self.passwords.close)
        self._scanner = BatchScanner(environment)
        resources.push_async_callback(self._scanner.close)
        self._matcher = PatternMatcher(environment)
        resources.push_async_callback(self._matcher.close)
        self.dialer = Dialer(environment, self.listeners.identity)
        resources.push_async_callback(self.dialer.network.close)
        return server

    async def _join_cluster(self, server: SocketServer) -> None:
        environment, options, view, tasks = self.environment, self._options, self.view, self._tasks
        among_brokers = dataclasses.replace(environment, network=self.dialer.network)
        self.replicas = ReplicaManager(environment, view, self.storage, self.lifecycle.incarnation)
        self.read_index = ReadIndex(view, tasks)
        for_shards = view, self.replicas, self.read_index, tasks
        self.groups = GroupCoordinator(
            environment, *for_shards, self.authorizer.may_describe_topic, self._matcher
        )
        self.transactions = TransactionCoordinator(among_brokers, *for_shards)
        verifier = TransactionVerifier(among_brokers.network, view, self.transactions, tasks)
        self.retention = Retention(view, self.replicas)
        reporting = Reporting(
            among_brokers.network, view, self.replicas, self.groups, self.retention
        )
        replication_factor = view.settings.default_replication_factor or options.replication_factor
        self.administration = Administration(environment, view, replication_factor)
        _warn_of_few_replicas(view.settings, replication_factor)
        self.partition_requests = PartitionRequests(
            environment.clock, view, self.replicas.committer
        )
        producer_ids = ProducerIdSource(environment, view)
        features = FeatureControl(view)
        router = LetterRouter(view, self.administration, self.authorizer.may_disclose_topic)
        letters = DeadLetterWriter(among_brokers, view, self.replicas, router, producer_ids, tasks)
        persister = Persister(among_brokers.network, view, self.groups, tasks)
        storing = Storing(view, persister, server.limits.deadlines, tasks)
        self.share_partitions = SharePartitionManager(
            self.replicas, self.read_index, letters, storing
        )
        share_sessions = ShareSessionCache(self.share_partitions)
        server.limits.disconnect_listeners.append(share_sessions.note_disconnected)
        # What an API may declare. Each is found by its type, so no two may have the same one.
        parts = (
            *(environment, asyncio.get_running_loop(), view, self.storage, self.listeners),
            *(self.replicas, self.read_index, FetchSessionCache(environment), reporting),
            *(self.groups, self.transactions, verifier, producer_ids),
            HighWatermarks(among_brokers.network, *for_shards),
            *(self.share_partitions, share_sessions),
            *(self.administration, self.partition_requests, features),
            *(self.handlers, server.limits.deadlines, server.limits.slow_queue),
            *(server.limits.long_work, self._scanner, self._matcher),
        )
        self._routes = registry.build_routes(parts, self.handler_of, has_acls=self.authorizer.is_on)
        await self.replicas.start(tasks, is_trusted=self.lifecycle.is_trusted)

        addresses = self.listeners.advertised()
        address = addresses[self.listeners.inter_broker.config.name]
        await self.lifecycle.register(self.storage, address, addresses, tasks)
        self.has_joined = True
        tasks.spawn(Controller(view, self.lifecycle, self.replicas.committer).run())
        ReplicaFetcherManager(among_brokers, view, self.replicas, tasks)
        tasks.spawn(keep_leaders_balanced(view, self.partition_requests))
        usual = DefaultReplicationFactor(
            environment.clock, view, self.partition_requests, replication_factor
        )
        tasks.spawn(usual.keep_following())
        tasks.spawn(self.read_index.keep_checking(self.replicas.local.values()))
        tasks.spawn(self.replicas.keep_watching_lag())
        tasks.spawn(keep_scrubbing(environment, view, self.replicas))
        tasks.spawn(self.retention.keep_expiring_producers())
        tasks.spawn(self.retention.run(reporting.gather))
        tasks.spawn(keep_compacting(view, self.replicas, self.retention.time))
        tasks.spawn(self.share_partitions.keep_sweeping())
        tasks.spawn(persister.keep_reminding(environment.clock))
        tasks.spawn(features.run())
        await features.until_settled()

    async def _accept(self, server: SocketServer) -> None:
        if certificates := list(self.listeners.certificates.values()):
            self._tasks.spawn(keep_renewing(self.environment, certificates))
        for keys in self.listeners.key_sets.values():
            self._tasks.spawn(keys.keep_fresh(self.environment))
        if not self.view.image.users and self.listeners.takes_passwords:
            logger.warning(
                "There are no users, so nobody can log in. Create the first with `floodmark users"
                " add NAME`, and this broker's --data-dir or --metadata"
            )
        await server.accept(self._routes, self.authorizer, self.passwords)

    def _has_handed_over(self, replica: Partition) -> bool:
        """Whether it shares its ISR with no broker that stays."""
        isr, brokers = replica.state.isr, self.view.image.brokers
        if len(isr) == 1 or self.node_id not in isr:
            return True
        return all(n == self.node_id or n not in brokers or brokers[n].stopping for n in isr)

    async def _halt(self) -> None:
        """Stop everything that could touch a log."""
        self.listeners.close()
        if self._server:
            await self._server.close()
        if hasattr(self, "share_partitions"):
            self.share_partitions.close()
        if hasattr(self, "groups"):
            self.replicas.close()
            self.groups.close()
            self.transactions.close()
        await self._tasks.close()


def why_not_ready(broker: Broker) -> str | None:
    """Why clients should not be sent here, in words that can follow "The broker is".

    A full disk is no reason, since reads go on. Nor is an outage of the store as such: all the
    brokers share it, and their partitions go on working.
    """
    if remedy := broker.store_space.remedy:
        return f"held up, as the metadata store is out of space. {remedy}"
    if not broker.is_serving:
        return "stopping" if broker.ready.is_set() else "starting"
    if not broker.lifecycle.is_registered:
        return "not registered in the cluster"
    if broker.view.is_following:
        return None
    # Its registration may have lapsed unseen. Only its followers can show that it has not.
    if broker.read_index.doubted:
        return "cut off from the metadata store, and may have been replaced as a leader"
    if not any(replica.is_leader for replica in broker.replicas.local.values()):
        return "cut off from the metadata store, and leads no partition"
    return None


def _leads_if_alone(replica: Partition) -> bool:
    return bool(replica.is_leader or replica.log.damage or len(replica.state.replicas) > 1)


def _warn_of_few_replicas(settings: BrokerSettings, usual_factor: int) -> None:
    offsets = settings.offsets_topic_replication_factor
    transactions = settings.transaction_state_log_replication_factor
    for name, factor, loss in (
        ("offsets.topic", offsets, "groups can lose their offsets"),
        ("transaction.state.log", transactions, "transactions can be left half done"),
    ):
        if factor is not None and factor < usual_factor:
            logger.warning(
                "%s.replication.factor is %d and other topics get %d replicas, so %s in a failure"
                " that their topics survive",
                *(name, factor, usual_factor, loss),
            )
