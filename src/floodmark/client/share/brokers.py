"""A share consumer's connections, and what has been going wrong on them.

What may pass is an `OSError` or a `KafkaError`, and is tried again. A `ClientError` is final.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from floodmark.client.errors import ConfigError
from floodmark.client.share.records import RESPONSE_BYTES_MAX
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.find_coordinator import FindCoordinatorRequest
from floodmark.protocol.messages.metadata import (
    MetadataRequest,
    MetadataRequestTopic,
    MetadataResponse,
)
from floodmark.protocol.schema import Request
from floodmark.runtime.peer import Peer
from floodmark.runtime.system import system_environment
from floodmark.security.client import ClientIdentity, SecuredNetwork

Address = tuple[str, int]

PASSING = (OSError, KafkaError)
NO_QUEUES = (
    "Queues need Floodmark, or Apache Kafka 4.2 or later, with the feature share.version at 1 or "
    "more. Upgrade the brokers and then the feature, or use a consumer group."
)

_TIMEOUT_S = 5
_DEFAULT_PORT = 9092
#: A new topic, leader or coordinator takes a moment, and that is no problem.
_PATIENCE_S = 5


class Brokers:
    def __init__(self, settings: Mapping[str, Any], identity: ClientIdentity, group: str) -> None:
        self.group = group
        self.addresses: dict[int, Address] = {}
        self._seeds = [_address(each) for each in settings["bootstrap.servers"].split(",")]
        self._client_id = str(settings.get("client.id", "floodmark"))
        self._network = SecuredNetwork(system_environment(), identity)
        self._peers: dict[Address, Peer] = {}
        self._last_answered = self._seeds[0]
        self._coordinator: Address | None = None
        self._failing: dict[str, tuple[float, str]] = {}

    async def connect(self, address: Address) -> Peer:
        async with asyncio.timeout(_TIMEOUT_S):
            return await Peer.connect(self._network, *address, self._client_id, RESPONSE_BYTES_MAX)

    async def ask(self, address: Address, request: Request, version: int) -> Any:
        """On a connection that no fetch holds up."""
        if (peer := self._peers.get(address)) is None or not peer.is_open:
            fresh = await self.connect(address)
            if (peer := self._peers.get(address)) is not None and peer.is_open:
                fresh.close()  # Another task was quicker.
            else:
                self._peers = {at: each for at, each in self._peers.items() if each.is_open}
                peer = self._peers[address] = fresh
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await peer.send(request, version)
        except TimeoutError:
            peer.close()
            raise

    async def ask_any(self, request: Request, version: int) -> Any:
        failures = []
        for address in dict.fromkeys([self._last_answered, *self.addresses.values(), *self._seeds]):
            try:
                response = await self.ask(address, request, version)
            except OSError as error:
                failures.append(error)
            else:
                self._last_answered = address
                return response
        raise failures[0]

    async def ask_coordinator(self, request: Request, version: int) -> Any:
        if (address := self._coordinator) is None:
            search = FindCoordinatorRequest(coordinator_keys=[self.group])
            (found,) = (await self.ask_any(search, 4)).coordinators
            self.check(found.error_code, found.error_message)
            address = self._coordinator = found.host, found.port
        try:
            return await self.ask(address, request, version)
        except OSError:
            self._coordinator = None
            raise

    async def metadata(self, topics: Sequence[str] | None) -> MetadataResponse:
        asked = None if topics is None else [MetadataRequestTopic(name=name) for name in topics]
        request = MetadataRequest(asked, allow_auto_topic_creation=False)
        response: MetadataResponse = await self.ask_any(request, 12)
        self.addresses = {each.node_id: (each.host, each.port) for each in response.brokers}
        return response

    def check(self, code: int, message: str | None = None, topic: str | None = None) -> None:
        """Raises what an error code means."""
        if code in (ErrorCode.NOT_COORDINATOR, ErrorCode.COORDINATOR_NOT_AVAILABLE):
            self._coordinator = None
        elif code == ErrorCode.GROUP_AUTHORIZATION_FAILED:
            raise ConfigError(f"Not authorized for group {self.group!r}. Allow Read on it.")
        elif code == ErrorCode.TOPIC_AUTHORIZATION_FAILED:
            which = f"topic {topic}" if topic else "one of the topics"
            raise ConfigError(f"Not authorized for {which}. Allow Read on it.")
        elif code == ErrorCode.UNSUPPORTED_VERSION:
            raise ConfigError(f"Share groups are off in this cluster. {NO_QUEUES}")
        if code:
            raise KafkaError(error_code(code), message)

    def note_failure(self, subject: str, text: str) -> None:
        self._failing[subject] = self._failing.get(subject, (time.monotonic(), ""))[0], text

    def note_success(self, subject: str) -> None:
        self._failing.pop(subject, None)

    def problems(self) -> dict[str, str]:
        """Any thread may ask."""
        before, failing = time.monotonic() - _PATIENCE_S, self._failing.copy()
        return {subject: text for subject, (since, text) in failing.items() if since < before}

    async def close(self) -> None:
        for peer in self._peers.values():
            peer.close()
        await self._network.close()


def error_code(code: int) -> ErrorCode:
    """A later broker may know more of them."""
    try:
        return ErrorCode(code)
    except ValueError:
        return ErrorCode.UNKNOWN_SERVER_ERROR


def cause_of(error: Exception) -> str:
    return str(error).rstrip(".") or "no answer"


def _address(server: str) -> Address:
    try:
        parts = urlsplit(f"//{server.strip().rpartition('://')[2]}")
        return parts.hostname or "localhost", parts.port or _DEFAULT_PORT
    except ValueError:
        raise ConfigError(f"A broker's address is HOST:PORT, and {server!r} is not.") from None
