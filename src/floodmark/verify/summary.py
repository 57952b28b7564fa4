"""A result in words, for the terminal and the top of the report."""

from floodmark.verify.anomalies import Anomaly, Kind
from floodmark.verify.history import Outcome
from floodmark.verify.result import Result

_RANGES_SHOWN = 3
_ERRORS_SHOWN = 3


def headline(result: Result) -> str:
    counts = result.findings.anomalies.counts
    if result.verdict == "fail":
        found = "; ".join(f"{kind.label}: {counts[kind]:,}" for kind in Kind if counts[kind])
        return f"{found.capitalize()}."
    if result.verdict == "inconclusive":
        return "No anomaly was found, but not everything could be checked."
    acknowledged = result.findings.outcomes[Outcome.ACKNOWLEDGED]
    if result.findings.jobs:
        return (
            f"Every acknowledged job ({acknowledged:,}) was accepted or dead-lettered, and none "
            "came again after its acceptance."
        )
    return f"Every acknowledged message ({acknowledged:,}) was read back, once and in order."


def milliseconds(ms: float) -> str:
    return f"{ms:g} ms" if ms < 1000 else f"{ms / 1000:g} s"


def span(ends: tuple[int, int] | None) -> str:
    if ends is None:
        return ""
    return str(ends[0]) if ends[0] == ends[1] else f"{ends[0]}-{ends[1]}"


def lines(result: Result) -> list[str]:
    facts, findings = result.as_json(), result.findings
    outcomes = ["acknowledged", "failed", "unknown", *["aborted"] * result.plan.transactions]
    rows = {
        "Messages": ", ".join(f"{facts[name]:,} {name}" for name in outcomes)
        + f" in {facts['duration_s']:.1f} s"
    }
    if result.plan.transactions:
        rows["Transactions"] = ", ".join(f"{n:,} {how}" for how, n in facts["transactions"].items())
    if jobs := findings.jobs:
        ends = {
            "accepted": jobs.accepted,
            "accepted without an answer": jobs.unconfirmed,
            "dead-lettered": jobs.dead_lettered,
            "unfinished": jobs.unfinished,
        }
        rows["Jobs"] = ", ".join(f"{n:,} {how}" for how, n in ends.items() if n) or "none ended"
        busy = f"{sum(map(bool, jobs.by_consumer))} of {result.plan.consumers} consumers"
        rows["Deliveries"] = f"{jobs.deliveries:,} to {busy}, {jobs.redeliveries:,} of them again"
    if facts["acknowledged"]:
        latencies = facts["latency_ms"].items()
        rows["Latency"] = ", ".join(f"{at} {milliseconds(ms)}" for at, ms in latencies)
    outages = len(facts["outages"])
    rows["Outages"] = (
        f"{outages}, the longest {result.longest_outage_s:.1f} s" if outages else "none"
    )
    if faults := sum(not mark.repair for mark in result.timeline.marks):
        rows["Faults"] = f"{faults}" + ("" if result.seed is None else f", from seed {result.seed}")
    if findings.unchecked:
        rows["Unchecked"] = f"{findings.unchecked:,} acknowledged, beyond what could be read"
    text = [f"{name:<14}{value}" for name, value in rows.items()]
    for error, count in list(result.errors.items())[:_ERRORS_SHOWN]:
        text.append(f"{'Client error':<14}{error} ({count:,})")
    for kind in Kind:
        if count := findings.anomalies.counts[kind]:
            ranges = findings.anomalies.ranges[kind][:_RANGES_SHOWN]
            text += ["", f"{kind.label.capitalize()}: {count:,}. {result.meanings[kind]}"]
            text += [f"  {_described(anomaly)}" for anomaly in ranges]
            if more := count - sum(anomaly.count for anomaly in ranges):
                text.append(f"  and {more:,} more; see --report or --json")
    text += ["", *result.notes, *result.doubts]
    if result.topic_kept:
        command = f"floodmark topics delete {result.topic} -b {result.plan.bootstrap}"
        text.append(f"The topic was kept. To remove it: {command}")
    return [*text, f"{result.verdict.upper()}. {headline(result)}"]


def _described(anomaly: Anomaly) -> str:
    parts = {
        "partition": anomaly.partition,
        "producer": anomaly.producer,
        "messages": span(anomaly.sequences),
        "offsets": span(anomaly.offsets),
        "transactions": span(anomaly.transactions),
        "at": f"{anomaly.times_s[0]:.1f} s" if anomaly.times_s else None,
    }
    text = ", ".join(f"{name} {value}" for name, value in parts.items() if value not in (None, ""))
    return f"{text} ({anomaly.detail})" if anomaly.detail else text


def clock(seconds: float, decimals: int = 1) -> str:
    """As minutes and seconds, such as 2:05.3."""
    minutes, rest = divmod(round(seconds, decimals), 60)
    return f"{minutes:.0f}:{rest:0{3 + decimals if decimals else 2}.{decimals}f}"
