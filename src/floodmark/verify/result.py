"""All that a finished run has to say. It holds no secret, since reports get passed around."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from floodmark.verify.anomalies import MEANINGS, QUEUE_MEANINGS, Kind
from floodmark.verify.checker import Findings, Verdict
from floodmark.verify.history import Outcome
from floodmark.verify.plan import Plan
from floodmark.verify.timeline import Timeline

_SECRET = re.compile(r"^(sasl|ssl|https)\.|password|secret|token|jaas|credential", re.IGNORECASE)


def without_secrets(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: "(hidden)" if _SECRET.search(name) else text for name, text in settings.items()}


@dataclass
class Result:
    #: With the number of replicas that the topic got, and secrets hidden.
    plan: Plan
    topic: str
    started: datetime
    findings: Findings
    timeline: Timeline
    #: What the clients complained of, and how often.
    errors: Mapping[str, int] = field(default_factory=dict)
    #: Why the run cannot pass, whatever it found.
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    topic_kept: bool = False
    #: Of the faults, if they were drawn at random.
    seed: int | None = None
    #: Of the cluster that was started for those faults.
    broker_settings: Mapping[str, str] = field(default_factory=dict)
    #: Of a queue's group, as the cluster described them.
    group_settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def meanings(self) -> Mapping[Kind, str]:
        return QUEUE_MEANINGS if self.findings.jobs else MEANINGS

    @property
    def verdict(self) -> Verdict:
        verdict = self.findings.verdict
        return "inconclusive" if verdict == "pass" and self.doubts else verdict

    @property
    def longest_outage_s(self) -> float:
        return max((outage.longest_s for outage in self.timeline.outages()), default=0.0)

    def as_json(self) -> dict[str, Any]:
        findings, latencies = self.findings, self.timeline.latencies()
        anomalies, transactions = findings.anomalies, findings.transactions
        return {
            "verdict": self.verdict,
            "sent": findings.outcomes.total(),
            "acknowledged": findings.outcomes[Outcome.ACKNOWLEDGED],
            "failed": findings.outcomes[Outcome.FAILED],
            "unknown": findings.outcomes[Outcome.UNKNOWN],
            "aborted": findings.outcomes[Outcome.ABORTED],
            "unknown_present": findings.unknown_present,
            "unchecked": findings.unchecked,
            **{kind.value: anomalies.counts[kind] for kind in Kind},
            "longest_outage_s": round(self.longest_outage_s, 3),
            "duration_s": round(self.timeline.end_s, 3),
            "latency_ms": {
                "p50": latencies.quantile_ms(0.5),
                "p99": latencies.quantile_ms(0.99),
                "max": latencies.quantile_ms(1),
            },
            "transactions": {
                "committed": transactions[Outcome.ACKNOWLEDGED],
                "aborted": transactions[Outcome.ABORTED],
                "unknown": transactions[Outcome.UNKNOWN],
            },
            "jobs": findings.jobs and _plain(findings.jobs),
            "group_settings": dict(self.group_settings),
            "topic": self.topic,
            "topic_kept": self.topic_kept,
            "partitions": self.plan.partitions,
            "replicas": self.plan.replicas,
            "seed": self.seed,
            "doubts": self.doubts,
            "notes": self.notes,
            "errors": dict(self.errors),
            "outages": [_plain(outage) for outage in self.timeline.outages()],
            "faults": [_plain(mark) for mark in self.timeline.marks],
            "anomalies": [_plain(each) for kind in Kind for each in anomalies.ranges[kind]],
        }


def _plain(record: Any) -> dict[str, Any]:
    return {name: _rounded(value) for name, value in asdict(record).items()}


def _rounded(value: object) -> object:
    if isinstance(value, tuple):
        return [_rounded(each) for each in value]
    return round(value, 3) if isinstance(value, float) else value
