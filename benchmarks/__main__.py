"""The command line: chooses what to measure, takes turns between the systems, and reports."""

import argparse
import shlex
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.loads import (
    CLIENTS,
    FLOODMARK,
    JAVA,
    KAFKA,
    KAFKA_SYNCED,
    LOADS,
    SYSTEMS,
    Load,
    Sample,
    figure,
)
from benchmarks.report import Report, Series
from benchmarks.studies import STUDIES
from benchmarks.study import Setup, Study
from tests.support.java import kafka_version
from tests.support.programs import find

RESULTS = Path(__file__).resolve().parent / "results"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure Floodmark beside Apache Kafka.",
        epilog="--load, --client, --system and --set may be repeated.",
    )
    add = parser.add_argument
    choices: list[Load | Study] = [*LOADS, *STUDIES]
    usual = "default: all but " + ", ".join(each.name for each in choices if each.on_request)
    names = [each.name for each in choices]
    add("--load", action="append", choices=names, help=usual)
    add("--client", action="append", choices=CLIENTS, help="default: both")
    add(
        "--system",
        action="append",
        choices=SYSTEMS,
        help="default: those that a load's targets need",
    )
    add("--runs", type=int, default=3, help="measurements of each (default: 3)")
    add("--seconds", type=float, default=10, help="length of a measurement (default: 10)")
    add("--directory", type=Path, default=RESULTS, help="where the brokers keep their data")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Floodmark")
    options = parser.parse_args()
    if min(options.runs, options.seconds) <= 0:
        parser.error("--runs and --seconds must be above zero")
    if not all("=" in assignment for assignment in options.set):
        parser.error("--set takes KEY=VALUE")
    options.plan = plan(options)
    options.studies = plan_studies(options)
    if not options.plan and not options.studies:
        parser.error("none of these loads runs with that client on that system")
    needs_java = any(
        client == JAVA or {KAFKA, KAFKA_SYNCED} & set(systems)
        for _, client, systems in options.plan
    ) or any(KAFKA in cases for _, cases in options.studies)
    if needs_java and not (find("javac") and kafka_version()):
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
        if (systems := list(filter(load.can_run_on, dict.fromkeys(options.system or load.systems))))
    ]


def plan_studies(options: argparse.Namespace) -> list[tuple[Study, tuple[str, ...]]]:
    """Each chosen study, with its cases."""
    left_out = set(SYSTEMS) - set(options.system or SYSTEMS)
    return [
        (study, tuple(case for case in study.cases if case not in left_out))
        for study in STUDIES
        if (
            study.name in options.load if options.load else not (options.client or study.on_request)
        )
        if FLOODMARK not in left_out
    ]


def compare(bench: Bench, load: Load, client: str, systems: list[str], runs: int) -> list[Series]:
    results = [Series(load, client, system) for system in systems]
    # Kafka comes first, since its long warm-up warms the Java client too.
    for series in reversed(results):
        series.warm_up = warm_up = bench.warm_up(load, series.system, client)
        if warm_up:
            speeds = " ".join(map(figure, warm_up.speeds))
            log(series, f"warmed for {warm_up.seconds:.0f} s, at speeds of {speeds}")
    take_turns(results, lambda system: bench.measure(load, system, client), runs)
    bench.end_load()
    return results


def conduct(study: Study, setup: Setup, runs: int) -> list[Series]:
    results = [Series(study, "", case) for case in setup.cases]
    with study.prepare(setup) as measure:
        take_turns(results, measure, runs)
    return results


def take_turns(results: list[Series], measure: Callable[[str], Sample], runs: int) -> None:
    """So that a drift in the machine's speed falls on all alike."""
    for _ in range(runs):
        for series in results:
            series.samples.append(sample := measure(series.system))
            log(series, ", ".join(f"{figure(value)} {unit}" for unit, value in sample.items()))


def log(series: Series, text: str) -> None:
    name = ", ".join(filter(None, (series.load.name, series.client, series.system)))
    print(f"{time.strftime('%X')} {name}: {text}", file=sys.stderr)


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that brokers and data go too.
    settings = dict(assignment.split("=", 1) for assignment in options.set)
    stem = RESULTS / time.strftime("%Y%m%d-%H%M%S")
    for directory in (RESULTS, options.directory):
        directory.mkdir(parents=True, exist_ok=True)
    report = Report(shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]))
    start = time.perf_counter()

    @contextmanager
    def step(name: str) -> Iterator[None]:
        """A load that fails does not end the run, and an interrupted run keeps what it has."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            report.failures.append(f"{name}: {error!r}")
            bench.close()
        report.minutes = (time.perf_counter() - start) / 60
        report.write(stem)

    with tempfile.TemporaryDirectory(prefix="data-", dir=options.directory) as name:
        scratch = Path(name).resolve()
        with closing(Bench(scratch, options.seconds, settings)) as bench:
            for load, client, systems in options.plan:
                with step(f"{load.name}, {client}"):
                    report.series += compare(bench, load, client, systems, options.runs)
        for study, cases in options.studies:
            with step(study.name), tempfile.TemporaryDirectory(dir=scratch) as own:
                setup = Setup(Path(own), options.seconds, settings, cases)
                report.series += conduct(study, setup, options.runs)
    print(report.markdown())
    print(f"Written to {stem}.md, .json and .svg", file=sys.stderr)
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
