"""The results as one SVG picture: a panel for each load, with a bar and its range for each case."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from benchmarks.loads import DISK, FLOODMARK, KAFKA, KAFKA_SYNCED, figure, is_rate

Result = Mapping[str, Any]

_COLUMNS = 3
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH = 340, 120, 154
_TITLE_HEIGHT, _ROW_HEIGHT, _GAP = 40, 20, 18
_COLOURS = {FLOODMARK: "#0b6bcb", KAFKA: "#c2c7cf", KAFKA_SYNCED: "#6b7280", DISK: "#d9b26a"}
_OTHER_COLOUR = "#7fb3e8"


def draw(results: Sequence[Result]) -> str:
    """`results` are those of a report's JSON."""
    panels = [
        list(cases) for _, cases in itertools.groupby(results, lambda r: (r["load"], r["client"]))
    ]
    shapes: list[str] = []
    top = _GAP
    for row in range(math.ceil(len(panels) / _COLUMNS)):
        shown = panels[row * _COLUMNS : (row + 1) * _COLUMNS]
        for column, cases in enumerate(shown):
            left = _GAP + column * _PANEL_WIDTH
            shapes += [f'<g transform="translate({left} {top})">', *_panel(cases), "</g>"]
        top += _TITLE_HEIGHT + _ROW_HEIGHT * max(map(len, shown)) + _GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_COLUMNS * _PANEL_WIDTH + _GAP} '
        f'{top}" font-family="sans-serif" font-size="12" fill="#111827">'
    )
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, paper, *shapes, "</svg>\n"])


def _panel(cases: Sequence[Result]) -> Iterator[str]:
    first = cases[0]
    unit = first["unit"]
    title = ", ".join(filter(None, (first["load"], first["client"])))
    yield f'<text y="12" font-size="13" font-weight="bold">{escape(title)}</text>'
    direction = "more" if is_rate(unit) else "less"
    yield f'<text y="29" fill="#4b5563">{escape(unit)}; {direction} is better</text>'
    values = [[run[unit] for run in case["runs"] if unit in run] for case in cases]
    scale = _BAR_WIDTH / (max(map(max, values)) or 1)
    for index, case in enumerate(cases):
        middle = _TITLE_HEIGHT + index * _ROW_HEIGHT + 7
        median = case["median"][unit]
        ends = [_LABEL_WIDTH + value * scale for value in values[index]]
        colour = _COLOURS.get(case["system"], _OTHER_COLOUR)
        yield f'<text y="{middle + 4}">{escape(case["system"])}</text>'
        yield (
            f'<rect x="{_LABEL_WIDTH}" y="{middle - 7}" width="{median * scale:.1f}" height="14"'
            f' fill="{colour}"/>'
        )
        yield f'<path d="M{min(ends):.1f} {middle}H{max(ends):.1f}" stroke="#111827"/>'
        yield f'<text x="{max(ends) + 5:.1f}" y="{middle + 4}">{figure(median)}</text>'
