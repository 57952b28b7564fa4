"""The format of surface.txt, and what counts as a break of it or an addition to it.

A line is `SUBJECT` or `SUBJECT: FACT; FACT`. An argument's or option's subject is its owner's and
one more word. A subject may have several lines, since none is ever changed.
"""

from collections import defaultdict

#: A fact that may lapse, but not appear on what callers already use.
REQUIRED = "required"
_EXISTS = ""
_SIDES = {"min", "max"}


def parse(lines):
    """Each subject's facts."""
    surface = defaultdict(set)
    for line in lines:
        if line and not line.startswith("#"):
            subject, _, facts = line.partition(": ")
            surface[subject] |= {_EXISTS, *facts.split("; ")}
    return dict(surface)


def line(subject, *facts):
    facts = [fact for fact in facts if fact]
    return f"{subject}: {'; '.join(facts)}" if facts else subject


def breaks(pinned_lines, present_lines):
    pinned, present = parse(pinned_lines), parse(present_lines)
    found = [f"{subject} is gone" for subject in pinned if subject not in present]
    for subject, facts in present.items():
        promised = pinned.get(subject, set())
        lost = sorted(fact for fact in promised - facts - {REQUIRED} if not _is_wider(fact, facts))
        found += [f"{subject} no longer has: {fact}" for fact in lost]
        if promised:
            sides = {fact.partition(" ")[0] for fact in promised}
            limits = (fact for fact in sorted(facts) if fact.partition(" ")[0] in _SIDES - sides)
            found += [f"{subject} has a new limit: {limit}" for limit in limits]
        if REQUIRED in facts - promised and subject.rpartition(" ")[0] in pinned:
            found.append(f"{subject} is now required")
    return found


def additions(pinned_lines, present_lines):
    """Lines for what is not pinned yet."""
    pinned = parse(pinned_lines)
    added = []
    for present in present_lines:
        subject, _, facts = present.partition(": ")
        new = [fact for fact in facts.split("; ") if fact not in pinned.get(subject, ())]
        if new:
            added.append(line(subject, *new))
    return added


def _is_wider(limit, facts):
    """Whether `limit`, such as `min 1`, has only been relaxed."""
    side, _, number = limit.partition(" ")
    if side not in _SIDES:
        return False
    now = [float(fact.split()[1]) for fact in facts if fact.startswith(f"{side} ")]
    return all(n <= float(number) if side == "min" else n >= float(number) for n in now)
