"""`make surface`: adds what is new in the public surface to surface.txt, and drops nothing."""

import sys
import tempfile
from pathlib import Path

from tests.compatibility import pin
from tests.compatibility.declared import declared
from tests.compatibility.served import served

PIN = Path(__file__).with_name("surface.txt")
HEADING = [
    "# Floodmark's public surface. Every later release keeps all of it: see docs/upgrading.md.",
    "# `make surface` adds lines. Once a line has been released, it is never changed or removed.",
]
BROKEN = (
    "A program written against a release must keep working in every later one, and this change"
    " would break that promise. Keep the old form beside the new, and leave surface.txt as it is."
)


def present(directory):
    return sorted([*declared(), *served(directory)])


def pinned(path=PIN):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [line for line in lines if line not in HEADING]


def extend(path, lines):
    """Returns the lines that were added."""
    old = pinned(path)
    if broken := pin.breaks(old, lines):
        sys.exit("\n  ".join([BROKEN, *broken]))
    added = pin.additions(old, lines)
    whole = sorted([*old, *added], key=lambda line: line.partition(": ")[0])
    path.write_text("\n".join([*HEADING, *whole, ""]), encoding="utf-8")
    return added


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        added = extend(PIN, present(Path(scratch)))
    print(*added, f"Added {len(added)} lines to {PIN.name}.", sep="\n")
