"""The geometry of the console's drawings, on a canvas of 100 by 100. No I/O."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from floodmark.console import text

#: A time, and the value then if it is known.
Point = tuple[int, float | None]

WATERMARK_X = 80.0
#: How many points a chart draws at most, and how many the small one in a table's row.
CHART_POINTS, SPARK_POINTS = 180, 40
_SKEW_FACTOR = 3
_SKEW_RECORDS_MIN = 100
#: A replica that is off by one must not look like one that is level.
_GAP_MIN = 2.0


class Chart(NamedTuple):
    line: str
    area: str
    top: float
    peak: float
    start: str
    end: str


def chart(points: Sequence[Point], points_max: int = CHART_POINTS) -> Chart | None:
    """None until there are two values to join. The line has a gap where a value is unknown."""
    if sum(value is not None for _, value in points) < 2:
        return None
    first, last = points[0][0], points[-1][0]
    peak = max(value or 0 for _, value in points)
    top = _round_up(peak)
    runs: list[list[tuple[float, float]]] = [[]]
    for time_ms, value in _thinned(points, points_max):
        if value is None:
            runs.append([])
        else:
            runs[-1].append(
                (100 * (time_ms - first) / max(last - first, 1), 100 - 100 * value / top)
            )
    line, area = "", ""
    for run in filter(None, runs):
        path = "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in run) + "h0"
        line += path
        area += f"{path}V100H{run[0][0]:.1f}Z"
    return Chart(line, area, top, peak, text.moment(first)[11:19], text.moment(last)[11:19])


def _thinned(points: Sequence[Point], points_max: int) -> Sequence[Point]:
    """Each stretch is stood for by its highest point, so that no peak goes missing."""
    step = math.ceil(len(points) / points_max)
    inner = points[1:-1]
    stretches = (inner[start : start + step] for start in range(0, len(inner), step))
    highest = (max(each, key=lambda p: -1 if p[1] is None else p[1]) for each in stretches)
    return [points[0], *highest, points[-1]]


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    if value <= 2:
        return 2
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10) if step * unit >= value)


def replica_x(distance: int, behind_max: int, ahead_max: int) -> float:
    """Where a log ends that is `distance` records past the high watermark, or short of it."""
    if distance < 0:
        return WATERMARK_X - max(_GAP_MIN, (WATERMARK_X - 8) * -distance / behind_max)
    if distance > 0:
        reach = max(ahead_max, behind_max)
        return WATERMARK_X + max(_GAP_MIN, (100 - WATERMARK_X) * distance / reach)
    return WATERMARK_X


def hot_partitions(records: Mapping[int, int], partitions: int) -> set[int]:
    """Those that took over three times the average of the others, and enough to tell."""
    total = sum(records.values())
    return {
        index
        for index, count in records.items()
        if count >= _SKEW_RECORDS_MIN and count * (partitions - 1) > _SKEW_FACTOR * (total - count)
    }
