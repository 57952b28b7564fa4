"""A result as one HTML page, with no script and nothing to fetch. All text in it is escaped."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from floodmark import __version__
from floodmark.verify import summary
from floodmark.verify.anomalies import Kind
from floodmark.verify.result import Result
from floodmark.verify.summary import clock, milliseconds
from floodmark.verify.timeline import Timeline

WIDTH = 1000
LEFT, RIGHT = 128, 984
TOP, BOTTOM = 22, 182

_TIME_STEPS_S = (0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1200, 3600, 7200, 21600, 86400)
_TIME_TICKS_MAX = 10
_LABEL_WIDTH = 22


def render(result: Result) -> str:
    environment = Environment(
        loader=PackageLoader("floodmark.verify", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        count="{:,}".format, clock=clock, span=summary.span, milliseconds=milliseconds
    )
    anomalies, is_queue = result.findings.anomalies, result.findings.jobs is not None
    page = environment.get_template("report.html.j2").render(
        result=result,
        plan=result.plan,
        facts=result.as_json(),
        headline=summary.headline(result),
        anomalies=anomalies,
        kinds=[
            kind
            for kind in Kind
            if anomalies.counts[kind]
            or kind.is_checked(transactions=result.plan.transactions, queue=is_queue)
        ],
        found=[kind for kind in Kind if anomalies.counts[kind]],
        meanings=result.meanings,
        outages=result.timeline.outages(),
        charts=Charts(result.timeline, "delivered" if is_queue else "read by the live consumer"),
        frame={"WIDTH": WIDTH, "LEFT": LEFT, "RIGHT": RIGHT, "TOP": TOP, "BOTTOM": BOTTOM},
        version=__version__,
    )
    return page.encode(errors="backslashreplace").decode()


class Tick(NamedTuple):
    at: float
    label: str


class Line(NamedTuple):
    style: str
    label: str
    path: str


class Chart(NamedTuple):
    title: str
    ticks: list[Tick]
    lines: list[Line]


class Charts:
    """The geometry of the charts, which share one time axis. The template draws them."""

    def __init__(self, timeline: Timeline, reads_label: str) -> None:
        self._reads_label = reads_label
        self._timeline = timeline
        self._end_s = max(timeline.end_s, timeline.bucket_s)
        # The last bucket is cut short, and would look like a collapse.
        self._buckets = timeline.buckets[:-1] or timeline.buckets

    def x(self, at_s: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(max(at_s / self._end_s, 0), 1), 1)

    def width(self, start_s: float, end_s: float) -> float:
        """At least enough to be seen."""
        return round(max(self.x(end_s) - self.x(start_s), 2.5), 1)

    def time_ticks(self) -> list[Tick]:
        fitting = (step for step in _TIME_STEPS_S if self._end_s / step <= _TIME_TICKS_MAX)
        step = next(fitting, self._end_s)
        times = (index * step for index in range(int(self._end_s / step) + 1))
        return [Tick(self.x(at_s), clock(at_s, int(step < 1))) for at_s in times]

    def fault_ticks(self) -> list[tuple[Tick, str]]:
        """With each one's text. A number is left out where it would overlap the one before."""
        ticks, free_from = [], 0.0
        faults = (mark for mark in self._timeline.marks if not mark.repair)
        for number, mark in enumerate(faults, 1):
            x, label = self.x(mark.at_s), ""
            if x >= free_from:
                label, free_from = str(number), x + _LABEL_WIDTH
            ticks.append((Tick(x, label), f"{number}. {clock(mark.at_s)} {mark.text}"))
        return ticks

    def throughput(self) -> Chart:
        seconds = self._timeline.bucket_s
        acknowledged = [bucket.acknowledged / seconds for bucket in self._buckets]
        read = [bucket.read / seconds for bucket in self._buckets]
        highest = max(4, *acknowledged, *read)
        magnitude = 10 ** math.floor(math.log10(highest / 4))
        step = next(n * magnitude for n in (1, 2, 5, 10) if n * magnitude * 4 >= highest)
        steps = math.ceil(highest / step)

        def y(rate: float) -> float:
            return _height(rate / (steps * step))

        return Chart(
            "Messages a second",
            [Tick(y(n * step), f"{n * step:,}") for n in range(steps + 1)],
            [
                Line("second", self._reads_label, self._path(read, y)),
                Line("first", "acknowledged", self._path(acknowledged, y)),
            ],
        )

    def latency(self) -> Chart:
        medians = [bucket.latencies.quantile_ms(0.5) for bucket in self._buckets]
        tails = [bucket.latencies.quantile_ms(0.99) for bucket in self._buckets]
        known = [ms for ms in medians + tails if ms is not None] or [1, 100]
        low = math.floor(math.log10(min(known)))
        high = max(math.ceil(math.log10(max(known))), low + 1)

        def y(ms: float) -> float:
            return _height((math.log10(ms) - low) / (high - low))

        decades = [10.0**power for power in range(low, high + 1)]
        return Chart(
            "Time from send to acknowledgement",
            [Tick(y(ms), milliseconds(ms)) for ms in decades],
            [
                Line("second", "99th percentile", self._path(tails, y)),
                Line("first", "median", self._path(medians, y)),
            ],
        )

    def _path(self, values: Sequence[float | None], y: Callable[[float], float]) -> str:
        """Broken where there is no value. A point on its own is a dot."""
        steps, joined = [], False
        for index, value in enumerate(values):
            if value is not None:
                point = f"{self.x((index + 0.5) * self._timeline.bucket_s)} {y(value)}"
                steps.append(f"L{point}" if joined else f"M{point}h0")
            joined = value is not None
        return "".join(steps)


def _height(share: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * share, 1)
