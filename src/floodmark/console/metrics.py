"""`/metrics`, in Prometheus's text format."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from floodmark.server.broker import Broker


def metrics_handler(broker: Broker) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        import prometheus_client

        return web.Response(body=prometheus_client.generate_latest(), content_type="text/plain")

    return handle
