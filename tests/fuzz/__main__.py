"""Fuzzes one target: `python -m tests.fuzz requests --seconds 600`.

atheris sees no branches in compiled code. So for half of the time it grows a corpus on the source.
Then that corpus, and random changes of it, go to the interpreted, the compiled and the sanitized
build, which must all pass and agree.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

from floodmark.compiled import SWITCH
from tests.fuzz import TARGETS
from tests.fuzz.builds import Fault, every_build
from tests.fuzz.mutations import mutated


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("target", choices=TARGETS)
    add("--seconds", type=int, default=600)
    add("--directory", type=Path, default=Path(".fuzz"), help="for the corpus and failing inputs")
    add("--replay", type=Path, help="run this one input on each build instead")
    options = parser.parse_args()
    if options.seconds < 2:
        parser.error("--seconds must be at least 2")
    return options


def inputs(target: str, corpus: Path, seconds: int) -> Iterator[bytes]:
    command = [sys.executable, "-m", "tests.fuzz.growing", target, corpus, str(seconds)]
    if subprocess.run(command, env=os.environ | {SWITCH: "1"}).returncode:
        sys.exit("The run under atheris failed.")
    grown = [path.read_bytes() for path in sorted(corpus.iterdir())]
    yield from grown
    random, deadline = Random(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield mutated(grown, random)[: TARGETS[target][1]]


def main() -> None:
    options = parse_options()
    corpus = options.directory / options.target
    if options.replay:
        chosen = iter([options.replay.read_bytes()])
    else:
        chosen = inputs(options.target, corpus, options.seconds // 2)
    count = 0
    with every_build(f"tests.fuzz.{options.target}", options.directory) as check:
        for data in chosen:
            count += 1
            try:
                check(data)
            except Fault as fault:
                saved = Path(f"{corpus}-builds-{hashlib.sha1(data).hexdigest()}")
                saved.write_bytes(data)
                sys.exit(f"{fault}\nThe input is saved as {saved}")
    print(f"{count:,} inputs gave the same outcome interpreted, compiled and sanitized.")


main()
