"""Requests that librdkafka has no call for, sent straight to a broker, under its settings."""

import asyncio
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from floodmark.admin.errors import BadInput, reported_as
from floodmark.config import SettingError
from floodmark.protocol.schema import Request
from floodmark.runtime.peer import Peer
from floodmark.runtime.system import system_environment
from floodmark.security import librdkafka
from floodmark.security.client import ClientIdentity, SecuredNetwork
from floodmark.security.provider import TokenSource

Address = tuple[str, int]

#: For a question that only reads, which a broker that is well answers at once.
READ_TIMEOUT_S = 4
_RESPONSE_BYTES_MAX = 256 << 20


def identity_of(settings: Mapping[str, str]) -> ClientIdentity:
    """Raises `BadInput` for what only librdkafka can do."""
    with reported_as(BadInput, SettingError):
        return librdkafka.identity_of(settings, lambda given: _token_source(*given.items()))


def ask_each(
    identity: ClientIdentity,
    requests: Mapping[int, tuple[Address, Request]],
    version: int,
    timeout_s: float,
) -> dict[int, Any]:
    """Ask brokers at the same time. Gives each one's response, or the `OSError` in its place."""

    async def ask(network: SecuredNetwork, address: Address, request: Request) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                peer = await Peer.connect(network, *address, "floodmark", _RESPONSE_BYTES_MAX)
                try:
                    return await peer.send(request, version)
                finally:
                    peer.close()
        except OSError as error:
            return error

    async def ask_all() -> list[Any]:
        network = SecuredNetwork(system_environment(), identity)
        try:
            return await asyncio.gather(*(ask(network, *entry) for entry in requests.values()))
        finally:
            await network.close()

    return dict(zip(requests, asyncio.run(ask_all()), strict=True))


def ask_if_able(
    settings: Mapping[str, str],
    requests: Iterable[tuple[Any, Request]],
    version: int,
    timeout_s: float = READ_TIMEOUT_S,
) -> dict[int, Any]:
    """Asks each of librdkafka's `Node`s, for what an operation can do without.

    Gives the responses that came, by broker id. With a login that only librdkafka has, none do.
    """
    try:
        identity = identity_of(settings)
    except BadInput:
        return {}
    addressed = {node.id: ((node.host, node.port), request) for node, request in requests}
    answers = ask_each(identity, addressed, version, timeout_s)
    return {node: answer for node, answer in answers.items() if not isinstance(answer, OSError)}


@functools.lru_cache(maxsize=1)
def _token_source(*items: tuple[str, str]) -> TokenSource:
    """Kept, so that all the questions of a command share a token. librdkafka keeps its own."""
    return librdkafka.token_source_of(dict(items))
