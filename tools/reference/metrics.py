"""docs/reference/metrics.md: a broker's and a worker's metrics, and the example alerts."""

from collections.abc import Iterable, Iterator

import yaml

from floodmark.client import Worker
from floodmark.console.metrics import declarations
from floodmark.console.metrics.declarations import PREFIX, Metric
from tools.reference.markdown import REFERENCE, code, fill, table

_ALERTS = REFERENCE.parents[1] / "deploy" / "alerts.yml"


def render() -> str:
    blocks = {
        "safety": _table(declarations.SAFETY),
        "traffic": _table(declarations.TRAFFIC),
        "clients": _table(declarations.CLIENTS),
        "groups": _table(declarations.GROUPS),
        "queues": _table(declarations.QUEUES),
        "machine": _table(declarations.MACHINE),
        "worker": _table(_of_a_worker()),
        "alerts": _alerts(),
    }
    return fill("metrics", blocks)


def _table(metrics: Iterable[Metric]) -> str:
    def labels(metric: Metric) -> str:
        return code(*metric.labels) + (f": {code(*metric.values)}" if metric.values else "")

    rows = [(code(PREFIX + m.name), m.kind, labels(m), m.help) for m in metrics]
    return table(["Metric", "Type", "Labels", "Meaning"], rows)


def _of_a_worker() -> Iterator[Metric]:
    """A worker that has not been run connects to nothing, but has all its metrics."""
    worker = Worker("localhost:9092", group="reference", topics=["orders"], handler=print)
    for family in worker.metrics.collect():
        name = family.name.removeprefix(PREFIX) + "_total" * (family.type == "counter")
        labels = tuple(label for label in family._labelnames if label != "group")
        yield Metric(family.type, name, family.documentation, labels)


def _alerts() -> str:
    (group,) = yaml.safe_load(_ALERTS.read_text(encoding="utf-8"))["groups"]
    rules = sorted(group["rules"], key=lambda rule: rule["labels"]["severity"])
    rows = [
        (code(rule["alert"]), rule["labels"]["severity"], rule.get("for", "")) for rule in rules
    ]
    return table(["Alert", "Severity", "After"], rows)
