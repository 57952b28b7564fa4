"""Serves the pages: a few at a time, each in bounded time, and rendered off the event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from floodmark import __version__
from floodmark.console.access import Viewer
from floodmark.console.pages import brokers, groups, messages, overview, topics
from floodmark.console.pages.request import Content, PageRequest, Refusal, Sources, link
from floodmark.runtime.meters import Meters

logger = logging.getLogger(__name__)

_AT_ONCE = 2
_WAITING_MAX = 16
_TIMEOUT_S = 20.0
_REFRESH_S = 10


class Page(NamedTuple):
    template: str
    section: str
    gather: Callable[[PageRequest], Awaitable[Content]]


PAGES = {
    "/": Page("overview", "/", overview.overview),
    "/brokers": Page("brokers", "/brokers", brokers.brokers),
    "/topics": Page("topics", "/topics", topics.topics),
    "/topics/{topic}": Page("topic", "/topics", topics.topic),
    "/topics/{topic}/messages": Page("messages", "/topics", messages.messages),
    "/groups": Page("groups", "/groups", groups.groups),
    # The name is in the query, since browsers would resolve one like ".." in a path.
    "/group": Page("group", "/groups", groups.group),
}


class Site:
    def __init__(self, sources: Sources, meters: Meters) -> None:
        self._sources = sources
        self._meters = meters
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._requests = 0

    async def serve(self, page: Page | None, request: web.Request, viewer: Viewer) -> web.Response:
        if self._requests >= _AT_ONCE + _WAITING_MAX:
            text = "The console is busy. Try again in a moment.\n"
            return web.Response(status=503, text=text, headers={"Retry-After": "2"})
        self._requests += 1
        try:
            async with self._turns:
                return await self._respond(page, request, viewer)
        finally:
            self._requests -= 1

    async def _respond(
        self, page: Page | None, request: web.Request, viewer: Viewer
    ) -> web.Response:
        sources, query = self._sources, dict(request.query)
        page_request = PageRequest(
            **vars(sources),
            viewer=viewer,
            path=request.rel_url.raw_path,
            topic_name=request.match_info.get("topic", ""),
            query=query,
        )
        template, content = await self._gather(page, page_request)
        is_live = "refresh" in query
        content |= {
            "section": page and page.section,
            "node_id": sources.node_id,
            "version": __version__,
            "now_ms": sources.clock.wall_ms(),
            "principal": viewer.principal,
            "sees_cluster": viewer.sees_cluster(),
            "is_stale": sources.history.is_stale,
            "is_live": is_live,
            "toggle_live": page
            and link(page_request.path, query | {"refresh": None if is_live else "on"}),
        }
        status = content.get("status", 200)
        self._meters.denials += status == 403
        assert isinstance(status, int)
        return web.Response(
            body=await sources.workers.run(lambda: _render(template, content)),
            status=status,
            content_type="text/html",
            charset="utf-8",
            headers={"Refresh": str(_REFRESH_S)} if is_live else None,
        )

    async def _gather(self, page: Page | None, page_request: PageRequest) -> tuple[str, Content]:
        try:
            if page is None:
                raise Refusal(404, "No such page", "The console has nothing at this address.")
            async with asyncio.timeout(_TIMEOUT_S):
                content = await page.gather(page_request)
            return str(content.get("template", page.template)), content
        except Refusal as error:
            refusal = error
        except TimeoutError:
            refusal = Refusal(503, "This page took too long", "The cluster is busy. Try again.")
        except Exception:
            logger.exception("The console could not make the page %r", page_request.path)
            refusal = Refusal(500, "This page failed", "The broker runs on, and its log says why.")
        return "refusal", {"refusal": refusal, "status": refusal.status}


def _render(template: str, content: Content) -> bytes:
    from floodmark.console.rendering import render

    return render(template, content)
