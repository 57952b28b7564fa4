"""The command line: chooses what to measure, takes turns between the systems, and reports."""

import argparse
import shlex
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.disk import write_and_sync_rate
from benchmarks.loads import CLIENTS, FLOODMARK, JAVA, LOADS, SYSTEMS, Load
from benchmarks.report import Report, Series, figure
from harness.java import kafka_version
from harness.programs import find

RESULTS = Path(__file__).resolve().parent / "results"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure Floodmark beside Apache Kafka.",
        epilog="--load, --client, --system and --set may be repeated.",
    )
    add = parser.add_argument
    usual = "default: all but " + ", ".join(load.name for load in LOADS if load.on_request)
    add("--load", action="append", choices=[load.name for load in LOADS], help=usual)
    add("--client", action="append", choices=CLIENTS, help="default: both")
    add("--system", action="append", choices=SYSTEMS, help="default: all")
    add("--runs", type=int, default=3, help="measurements of each (default: 3)")
    add("--seconds", type=float, default=3, help="time limit of a measurement (default: 3)")
    add("--megabytes", type=int, default=1500, help="data limit of a measurement (default: 1500)")
    add("--directory", type=Path, default=RESULTS, help="where the brokers keep their data")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Floodmark")
    options = parser.parse_args()
    if min(options.runs, options.seconds, options.megabytes) <= 0:
        parser.error("--runs, --seconds and --megabytes must be above zero")
    if not all("=" in assignment for assignment in options.set):
        parser.error("--set takes KEY=VALUE")
    options.plan = plan(options)
    if not options.plan:
        parser.error("none of these loads runs with that client on that system")
    needs_java = any(
        client == JAVA or systems != [FLOODMARK] for _, client, systems in options.plan
    )
    if needs_java and not (find("java") and kafka_version()):
        parser.error("needs a JDK (17 or later) and Apache Kafka's jars: run `make kafka`")
    return options


def plan(options: argparse.Namespace) -> list[tuple[Load, str, list[str]]]:
    """Each chosen load and client, with the systems to run it on."""
    return [
        (load, client, systems)
        for load in LOADS
        if (load.name in options.load if options.load else not load.on_request)
        for client in load.clients
        if client in (options.client or CLIENTS)
        if (systems := [name for name in load.systems if name in (options.system or SYSTEMS)])
    ]


def compare(bench: Bench, load: Load, client: str, systems: list[str], runs: int) -> list[Series]:
    """The systems take turns, so that a drift in the machine's speed falls on all alike."""
    for system in systems:
        bench.warm_up(load, system, client)
    results = [Series(load, client, system) for system in systems]
    for _ in range(runs):
        for series in results:
            sample = bench.measure(load, series.system, client)
            series.samples.append(sample)
            figures = ", ".join(f"{figure(value)} {unit}" for unit, value in sample.items())
            print(f"{load.name}, {client}, {series.system}: {figures}", file=sys.stderr)
    return results


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that brokers and data go too.
    max_bytes = options.megabytes * 1_000_000
    settings = dict(assignment.split("=", 1) for assignment in options.set)
    stem = RESULTS / time.strftime("%Y%m%d-%H%M%S")
    for directory in (RESULTS, options.directory):
        directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="data-", dir=options.directory) as name:
        scratch = Path(name).resolve()
        rates = [write_and_sync_rate(scratch, 1, max_bytes) for _ in range(options.runs)]
        report = Report(shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]), rates)
        with closing(Bench(scratch, options.seconds, max_bytes, settings)) as bench:
            for load, client, systems in options.plan:
                report.series += compare(bench, load, client, systems, options.runs)
                report.write(stem)  # An interrupted run keeps what it has finished.
    print(report.markdown())
    print(f"Written to {stem}.md and .json", file=sys.stderr)


if __name__ == "__main__":
    main()
