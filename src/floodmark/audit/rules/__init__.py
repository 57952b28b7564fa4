"""The rules: pure functions of a `Setup`, each declared once with its name and its risk."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from floodmark.audit.model import Finding, Setup
from floodmark.audit.rules import clusters, consumers, frameworks, producers, queues, unknowns
from floodmark.audit.rules.declaration import Rule

RULES = {
    rule.name: rule
    for module in (producers, consumers, frameworks, clusters, queues, unknowns)
    for rule in vars(module).values()
    if isinstance(rule, Rule)
}
_SUBJECTS_SHOWN = 10


def judge(setup: Setup) -> list[Finding]:
    """Errors first. A fault that many topics or brokers have from one source is one finding."""
    subjects: dict[Finding, dict[str, None]] = defaultdict(dict)
    for rule in RULES.values():
        for fault in rule.check(setup):
            subjects[rule.finding(fault)][fault.subject] = None
    findings = [_naming(finding, list(names)) for finding, names in subjects.items()]
    return sorted(findings, key=lambda finding: finding.severity)


def _naming(finding: Finding, subjects: Sequence[str]) -> Finding:
    if len(subjects) == 1 and (not subjects[0] or f"{subjects[0]}, line " in finding.origin):
        return finding
    more = len(subjects) - _SUBJECTS_SHOWN
    names = "; ".join(subjects[:_SUBJECTS_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
    return replace(finding, origin=f"{finding.origin} (for {names})")
