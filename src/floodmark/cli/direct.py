"""Requests that librdkafka has no call for, sent straight to a broker. Plain text only."""

import asyncio
from collections.abc import Mapping
from typing import Any

from floodmark.protocol.schema import Request
from floodmark.rpc.peer import Peer
from floodmark.runtime.network import OsNetwork

Address = tuple[str, int]

_RESPONSE_BYTES_MAX = 256 << 20


def is_possible(settings: Mapping[str, str]) -> bool:
    return settings.get("security.protocol", "plaintext").strip().lower() == "plaintext"


def ask_each(
    requests: Mapping[int, tuple[Address, Request]], version: int, timeout_s: float
) -> dict[int, Any]:
    """Ask brokers at the same time. Gives each one's response, or the `OSError` in its place."""

    async def ask(address: Address, request: Request) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                peer = await Peer.connect(OsNetwork(), *address, "floodmark", _RESPONSE_BYTES_MAX)
                try:
                    return await peer.send(request, version)
                finally:
                    peer.close()
        except OSError as error:
            return error

    async def ask_all() -> list[Any]:
        return await asyncio.gather(*(ask(*entry) for entry in requests.values()))

    return dict(zip(requests, asyncio.run(ask_all()), strict=True))
