"""Carries out faults inside a broker's process, by standing between it and its handlers."""

import asyncio
import functools
import logging
import socket
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from floodmark.cluster.image import MetadataImage
from floodmark.coordinator.group.classic.group import ClassicGroup
from floodmark.coordinator.group.consumer.group import ConsumerGroup
from floodmark.partition.follower.manager import LeaderConnection
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.describe_log_dirs import (
    DescribeLogDirsRequest,
    DescribeLogDirsResponse,
    DescribeLogDirsResult,
)
from floodmark.protocol.messages.fetch import FetchRequest, FetchResponse
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataRequestTopic,
    MetadataResponse,
    MetadataResponseBroker,
)
from floodmark.protocol.messages.produce import ProduceRequest, ProduceResponse
from floodmark.protocol.messages.share_fetch import ShareFetchRequest, ShareFetchResponse
from floodmark.protocol.schema import Request, Response
from floodmark.runtime.network import OsNetwork
from floodmark.runtime.peer import Peer
from floodmark.server.apis.endpoints import live_brokers
from floodmark.server.apis.produce import ProduceApi
from floodmark.server.broker import Broker
from floodmark.server.network.connection import BROKER_CLIENT_ID
from floodmark.server.requests.api import Api, CloseConnection, Reply
from floodmark.server.requests.call import Call
from floodmark.server.requests.refusals import Refuser
from floodmark.server.requests.rules import amended
from floodmark.testing.control import OWN_CLIENT_ID, Channel, Fault
from floodmark.testing.forced_rebalance import take_all_partitions

logger = logging.getLogger("floodmark.testing")


class StallingNetwork(OsNetwork):
    """While it is stalled, the broker's fetchers have no connection. Everything else does."""

    def __init__(self) -> None:
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._fetchers: weakref.WeakSet[Peer] = weakref.WeakSet()

    def stall(self, is_stalled: bool) -> None:
        if not is_stalled:
            self._flowing.set()
            return
        self._flowing.clear()
        for peer in list(self._fetchers):
            peer.close("the test has stalled replication")

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        if not isinstance(protocol, LeaderConnection):
            await super().connect(host, port, protocol)
            return
        await self._flowing.wait()
        await super().connect(host, port, protocol)
        self._fetchers.add(protocol)
        await self._flowing.wait()  # A stall may have begun meanwhile.


@dataclass
class FaultInjector:
    _broker: Broker
    _network: StallingNetwork
    _channel: Channel
    _tokens: Path
    _faults: list[Fault] = field(default_factory=list)

    def install(self) -> None:
        self._broker.handler_of = lambda api: functools.partial(self._handle, api)
        asyncio.get_running_loop().add_reader(self._channel.socket, self._read_commands)

    def expect(self, faults: list[list[Any]]) -> None:
        self._faults = [Fault(*fault) for fault in faults]

    def stall(self, is_stalled: bool) -> None:
        logger.info("Fault: replication %s", "stalls" if is_stalled else "resumes")
        self._network.stall(is_stalled)

    def rebalance(self, group_id: str) -> ErrorCode:
        try:
            group = self._broker.groups.shard(group_id).groups.get(group_id)
            if isinstance(group, ClassicGroup) and group.members:
                group.rebalance()
            elif isinstance(group, ConsumerGroup) and not group.is_empty:
                take_all_partitions(group)
            elif group is not None and group.TYPE == "share":
                return ErrorCode.INCONSISTENT_GROUP_PROTOCOL
            else:
                return ErrorCode.GROUP_ID_NOT_FOUND
        except KafkaError as error:
            return error.code
        logger.info("Fault: group %r rebalances", group_id)
        return ErrorCode.NONE

    def _read_commands(self) -> None:
        try:
            while True:
                for number, name, argument in self._channel.receive(socket.MSG_DONTWAIT):
                    result = getattr(self, name)(argument)
                    if number is not None:
                        self._channel.send(number, result)
        except BlockingIOError:
            pass
        except ConnectionError:
            asyncio.get_running_loop().remove_reader(self._channel.socket)
            self._broker.stop()

    def _handle(self, api: Api, call: Call, request: Request) -> Reply:
        self._read_commands()  # So that a fault is known to any request that was sent after it.
        faults = [fault for fault in self._faults if fault.api_key == request.API_KEY]
        is_exempt = call.client_id == OWN_CLIENT_ID or BROKER_CLIENT_ID.fullmatch(call.client_id)
        if is_exempt or not faults:
            return api.handle(call, request)
        for fault in faults:
            if not fault.error_code:
                continue
            if isinstance(request, FetchRequest) and request.session_epoch > 0:
                if (self._tokens / fault.token).exists():
                    # It may name no partition to refuse. The client follows with a full fetch.
                    return FetchResponse(error_code=ErrorCode.FETCH_SESSION_ID_NOT_FOUND)
                continue
            error = ErrorCode(fault.error_code)
            response = _refusal(self._broker.view.image, call, request, error)
            if response is not None and self._claim(fault):
                logger.info("Fault: %s is refused with %s", api.name, error.name)
                if not (isinstance(api, ProduceApi) and isinstance(request, ProduceRequest)):
                    return response
                if request.acks == 0:
                    raise CloseConnection
                return api.refuse_all(call, request, error)  # It holds up the batches behind.
        reply = api.handle(call, request)
        if isinstance(request, ProduceRequest) and not request.acks:
            return reply
        return amended(reply, functools.partial(self._drop_if_wanted, api, call, request))

    def _drop_if_wanted(self, api: Api, call: Call, request: Request, response: Any) -> Any:
        """Sees the response before its connection does, and may cut that."""
        if isinstance(request, ShareFetchRequest) and _is_idle(request, response):
            return response
        connection = self._broker.connections.get(call.connection)
        if connection is None or not connection.is_open:
            return response  # This reply is lost already, and must not use up another fault.
        for fault in list(self._faults):
            if fault.api_key != request.API_KEY or fault.error_code:
                continue
            is_meant = fault.topic is None or fault.topic in self._acknowledged(response)
            if is_meant and self._claim(fault):
                if fault.topic is None:
                    logger.info("Fault: a reply to %s is lost", api.name)
                else:
                    logger.info("Fault: an acknowledgement for %s is lost", fault.topic)
                connection.abort()
                break
        return response

    def _acknowledged(self, response: ProduceResponse) -> list[str]:
        by_id = self._broker.view.image.topics_by_id
        return [
            by_id[topic.topic_id].name if topic.topic_id in by_id else topic.name
            for topic in response.responses
            if any(not partition.error_code for partition in topic.partition_responses)
        ]

    def _claim(self, fault: Fault) -> bool:
        self._faults.remove(fault)
        try:
            (self._tokens / fault.token).unlink()
        except FileNotFoundError:
            return False
        return True


def _is_idle(request: ShareFetchRequest, response: ShareFetchResponse) -> bool:
    sent = (p.acknowledgement_batches for topic in request.topics for p in topic.partitions)
    got = (p.acquired_records for topic in response.responses for p in topic.partitions)
    return not any(sent) and not any(got)


def _refusal(
    image: MetadataImage, call: Call, request: Request, error: ErrorCode
) -> Response | None:
    """None if the response has no place for an error, as when the request names nothing."""
    if isinstance(request, DescribeLogDirsRequest):
        return DescribeLogDirsResponse(error_code=error, results=[DescribeLogDirsResult(error)])
    if isinstance(request, MetadataRequest) and request.topics is None:
        request = MetadataRequest([MetadataRequestTopic(name=name) for name in image.topics])
    refuser = Refuser(call.version, error)
    response = refuser.refuse(request)
    if isinstance(response, MetadataResponse):
        # Clients discard a response without brokers, and would not see the error.
        live = live_brokers(image, call.session.listener)
        response.brokers = [MetadataResponseBroker(*broker) for broker in live.values()]
        response.cluster_id = image.cluster.cluster_id if image.cluster else None
    return response if refuser.has_error else None
