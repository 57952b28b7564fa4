"""The pytest plugin: two fixtures, a marker, and the brokers' logs in the report of a failure.

pytest loads it in every run, so it imports nothing of Floodmark until a fixture is used.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from floodmark.testing.cluster import Cluster

_LOG_SHOWN_CHARACTERS = 6000
_USAGE = "floodmark(brokers=3, settings={...})"

#: By test. One whose set-up fails has not been handed its fixtures yet.
_started: dict[str, list[Cluster]] = {}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_USAGE}: the size of floodmark_cluster, and the settings of both fixtures"
    )


@pytest.fixture
def floodmark_broker(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """A floodmark.testing.Cluster of one broker, for this test alone."""
    yield from _run(request, 1, _options(request)[1])


@pytest.fixture
def floodmark_cluster(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """A floodmark.testing.Cluster of three brokers, for this test alone."""
    yield from _run(request, *_options(request))


@pytest.hookimpl(hookwrapper=True)  # The newer `wrapper` would break every run of an old pytest.
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and (module := sys.modules.get("floodmark.testing.cluster")):
        given = (getattr(item, "funcargs", None) or {}).values()
        shared = [value for value in given if isinstance(value, module.Cluster)]
        for cluster in dict.fromkeys([*_started.get(item.nodeid, ()), *shared]):
            for node in cluster.node_ids:
                log = cluster.logs(node)[-_LOG_SHOWN_CHARACTERS:]
                report.sections.append((f"Log of Floodmark broker {node}", log))
    if report.when == "teardown":
        _started.pop(item.nodeid, None)


def _options(request: pytest.FixtureRequest) -> tuple[int, dict[str, object]]:
    """The markers of the module, the class and the test add up, and the nearest wins."""
    from floodmark.testing.arguments import setting_texts

    brokers = 3
    settings: dict[str, object] = {}
    for node in request.node.listchain():
        for marker in node.own_markers:
            if marker.name != "floodmark":
                continue
            if marker.args or marker.kwargs.keys() - {"brokers", "settings"}:
                pytest.fail(f"Write the marker as @pytest.mark.{_USAGE}.", pytrace=False)
            brokers = marker.kwargs.get("brokers", brokers)
            settings.update(setting_texts(marker.kwargs.get("settings")))
    return brokers, settings


def _run(
    request: pytest.FixtureRequest, brokers: int, settings: dict[str, object]
) -> Iterator[Cluster]:
    from floodmark.testing.cluster import Cluster

    with Cluster(brokers, settings=settings) as cluster:
        _started.setdefault(request.node.nodeid, []).append(cluster)
        yield cluster
