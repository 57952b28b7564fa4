"""Medians, spread and ratios against the targets, as JSON, Markdown and a chart."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import confluent_kafka
import psutil

from benchmarks.chart import draw
from benchmarks.loads import FLOODMARK, SMALL_SYNC, Load, Sample, Target, figure, is_rate
from benchmarks.study import Study
from benchmarks.warm_up import WarmUp
from tests.support.java import kafka_version


@dataclass
class Series:
    """The runs of one load with one client on one system."""

    load: Load | Study
    client: str
    system: str
    samples: list[Sample] = field(default_factory=list)
    warm_up: WarmUp | None = None

    def values(self, unit: str) -> list[float]:
        return [sample[unit] for sample in self.samples if unit in sample]

    def median(self, unit: str) -> float:
        return statistics.median(self.values(unit))


@dataclass
class Report:
    command: str
    series: list[Series] = field(default_factory=list)
    #: Each names a load, and the error that ended it.
    failures: list[str] = field(default_factory=list)
    minutes: float = 0

    def write(self, stem: Path) -> None:
        document: dict[str, Any] = {
            "command": self.command,
            "machine": _machine(),
            "minutes": self.minutes,
            "failures": self.failures,
            "results": [
                {
                    "load": series.load.name,
                    "client": series.client,
                    "system": series.system,
                    "unit": series.load.units[0],
                    "median": {unit: series.median(unit) for unit in series.samples[0]},
                    "runs": series.samples,
                    "warm-up": asdict(series.warm_up) if series.warm_up else None,
                }
                for series in self.series
            ],
            "targets": list(self.verdicts()),
        }
        stem.with_suffix(".json").write_text(json.dumps(document, indent=2) + "\n")
        stem.with_suffix(".md").write_text(self.markdown())
        stem.with_suffix(".svg").write_text(draw(document["results"]))

    def markdown(self) -> str:
        lines = [
            f"`{self.command}`",
            "",
            ", ".join(f"{name} {value}" for name, value in _machine().items()) + ".",
            f"The run took {figure(self.minutes)} minutes.",
            *(f"**Failed:** {failure}" for failure in self.failures),
            "",
            *_heading(
                *("Load", "Client", "System", "Figures, each a median and its range"),
                *("Floodmark against it", "Warm-up"),
            ),
        ]
        for series in self.series:
            figures = "; ".join(
                f"{figure(series.median(unit))} {unit} ({_spread(series.values(unit))})"
                for unit in series.load.units
                if series.values(unit)
            )
            notes = self._against(series), _describe(series.warm_up)
            lines.append(_row(series.load.name, series.client, series.system, figures, *notes))
        if verdicts := list(self.verdicts()):
            names = "Load", "Client", "System", "Figure", "Result", "Target", "Verdict"
            lines += ["", *_heading(*names)]
        for verdict in verdicts:
            peer = verdict["peer"]
            lines.append(
                _row(
                    *(verdict[name] for name in ("load", "client", "system", "unit")),
                    f"{figure(verdict['value'])}{f' x {peer}' if peer else ''}",
                    f"{verdict['bound']} {verdict['target']:g}{' x' if peer else ''}",
                    "met" if verdict["met"] else "**missed**",
                )
            )
        return "\n".join(lines) + "\n"

    def _find(self, like: Series, system: str | None) -> Series | None:
        """The same load and client on another system."""
        wanted = like.load.name, like.client, system
        return next((s for s in self.series if (s.load.name, s.client, s.system) == wanted), None)

    def _against(self, series: Series) -> str:
        """The ratio of the load's first figure."""
        ours, unit = self._find(series, FLOODMARK), series.load.units[0]
        if ours is None or ours is series:
            return ""
        return f"{figure(ours.median(unit) / series.median(unit))} x"

    def verdicts(self) -> Iterator[dict[str, Any]]:
        for ours in self.series:
            for target in ours.load.targets:
                peer = self._find(ours, target.peer)
                if target.subject != ours.system or target.client not in (None, ours.client):
                    continue
                if target.peer and not peer:
                    continue
                value = ours.median(target.unit) / (_yardstick(target, peer) if peer else 1)
                plus = f" plus {target.small_syncs} small syncs" if target.small_syncs else ""
                is_floor = is_rate(target.unit)
                yield {
                    "load": ours.load.name,
                    "client": ours.client,
                    "system": ours.system,
                    "unit": target.unit,
                    "peer": target.peer and target.peer + plus,
                    "value": value,
                    "bound": "at least" if is_floor else "at most",
                    "target": target.bound,
                    "met": value >= target.bound if is_floor else value <= target.bound,
                }


def _yardstick(target: Target, peer: Series) -> float:
    allowance = target.small_syncs * peer.median(SMALL_SYNC) if target.small_syncs else 0
    return peer.median(target.unit) + allowance


def _describe(warm_up: WarmUp | None) -> str:
    if warm_up is None:
        return ""
    return f"{warm_up.seconds:.0f} s{'' if warm_up.is_steady else ', **to its limit**'}"


def _spread(values: list[float]) -> str:
    return f"{figure(min(values))} to {figure(max(values))}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _heading(*names: str) -> list[str]:
    return [_row(*(name[0].upper() + name[1:] for name in names)), _row(*["---"] * len(names))]


@cache
def _machine() -> dict[str, object]:
    # It says whether the build is compiled or interpreted.
    version = subprocess.check_output([sys.executable, "-m", "floodmark", "--version"], text=True)
    return {
        "System": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": os.cpu_count(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Python": platform.python_version(),
        "Floodmark": " ".join(version.split("version", 1)[-1].split()),
        "librdkafka": confluent_kafka.libversion()[0],
        "Kafka": kafka_version() or "absent",
    }
