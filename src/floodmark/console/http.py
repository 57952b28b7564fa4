"""The HTTP server: `/healthz` says that the process runs, `/readyz` that it can take traffic."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from floodmark.console.lookups import Lookups
from floodmark.console.metrics import metrics_handler
from floodmark.runtime.network import Listener
from floodmark.server.broker import Broker


@contextlib.asynccontextmanager
async def serving_http(broker: Broker, listener: Listener) -> AsyncIterator[None]:
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(request: web.Request) -> web.Response:
        problem = _why_not_ready(broker)
        return web.Response(text=f"{problem or 'ready'}\n", status=503 if problem else 200)

    application = web.Application()
    application.router.add_get("/healthz", health)
    application.router.add_get("/readyz", readiness)
    application.router.add_get("/metrics", metrics_handler(broker, Lookups(broker)))
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        assert runner.server is not None
        await listener.accept(runner.server)
        yield
    finally:
        listener.close()
        await runner.cleanup()


def _why_not_ready(broker: Broker) -> str | None:
    """A full disk or an absent store is no reason: reads go on, and clients need to be told."""
    if broker.is_serving:
        return None if broker.membership.is_registered else "not registered in the cluster"
    return "stopping" if broker.ready.is_set() else "starting"
