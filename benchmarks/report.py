"""Medians, spread and ratios against the targets, as JSON and as Markdown."""

import json
import os
import platform
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import confluent_kafka
import psutil

from benchmarks.disk import BLOCK_BYTES
from benchmarks.loads import CPU, FLOODMARK, MEMORY, MIB, RATE, Load, Sample
from harness.java import kafka_version


@dataclass
class Series:
    """The runs of one load with one client on one system."""

    load: Load
    client: str
    system: str
    samples: list[Sample] = field(default_factory=list)

    def values(self, unit: str) -> list[float]:
        return [sample[unit] for sample in self.samples if unit in sample]

    def median(self, unit: str) -> float:
        return statistics.median(self.values(unit))


@dataclass
class Report:
    command: str
    disk_rates: list[float]
    series: list[Series] = field(default_factory=list)

    def write(self, stem: Path) -> None:
        document = {
            "command": self.command,
            "machine": _machine(),
            f"disk write-and-sync {RATE}": self.disk_rates,
            "results": [
                {
                    "load": series.load.name,
                    "client": series.client,
                    "system": series.system,
                    "median": {unit: series.median(unit) for unit in series.samples[0]},
                    "runs": series.samples,
                }
                for series in self.series
            ],
            "targets": list(self._verdicts()),
        }
        stem.with_suffix(".json").write_text(json.dumps(document, indent=2) + "\n")
        stem.with_suffix(".md").write_text(self.markdown())

    def markdown(self) -> str:
        lines = [
            f"`{self.command}`",
            "",
            ", ".join(f"{name} {value}" for name, value in _machine().items()) + ".",
            f"The disk writes and syncs {figure(statistics.median(self.disk_rates))} {RATE}"
            f" ({_spread(self.disk_rates)}) in blocks of {BLOCK_BYTES // MIB} MiB.",
            "",
            *_heading("Load", "Client", "System", "Median", "Range", f"Broker {CPU}", MEMORY),
        ]
        for series in self.series:
            unit = series.load.unit
            costs = [figure(series.median(c)) if series.values(c) else "" for c in (CPU, MEMORY)]
            result = f"{figure(series.median(unit))} {unit}", _spread(series.values(unit))
            lines.append(_row(series.load.name, series.client, series.system, *result, *costs))
        if verdicts := list(self._verdicts()):
            lines += ["", *_heading("Load", "Client", "Figure", "Floodmark", "Target", "Verdict")]
        for verdict in verdicts:
            lines.append(
                _row(
                    *(verdict[name] for name in ("load", "client", "unit")),
                    f"{verdict['ratio']:.2f} x {verdict['peer']}",
                    f"{verdict['bound']} {verdict['target']:g} x",
                    "met" if verdict["met"] else "**missed**",
                )
            )
        return "\n".join(lines) + "\n"

    def _verdicts(self) -> Iterator[dict[str, Any]]:
        index = {(each.load.name, each.client, each.system): each for each in self.series}
        for ours in (series for series in self.series if series.system == FLOODMARK):
            for target in ours.load.targets:
                if peer := index.get((ours.load.name, ours.client, target.peer)):
                    ratio = ours.median(target.unit) / peer.median(target.unit)
                    yield {
                        "load": ours.load.name,
                        "client": ours.client,
                        "unit": target.unit,
                        "peer": target.peer,
                        "ratio": ratio,
                        "bound": "at least" if target.is_floor else "at most",
                        "target": target.ratio,
                        "met": ratio >= target.ratio if target.is_floor else ratio <= target.ratio,
                    }


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(values: list[float]) -> str:
    return f"{figure(min(values))} to {figure(max(values))}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _heading(*names: str) -> list[str]:
    return [_row(*(name[0].upper() + name[1:] for name in names)), _row(*["---"] * len(names))]


def _machine() -> dict[str, object]:
    return {
        "System": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": os.cpu_count(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Python": platform.python_version(),
        "librdkafka": confluent_kafka.libversion()[0],
        "Kafka": kafka_version() or "absent",
    }
