"""`floodmark audit`: can these settings lose, duplicate or reorder a message?"""

import difflib
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict

import click

from floodmark.admin.errors import BadInput, reported_as
from floodmark.admin.kafka.connection import Connection
from floodmark.admin.live_audit import read_live_cluster
from floodmark.admin.wording import counted
from floodmark.audit.brokers import SERVERS
from floodmark.audit.clients import LIBRARIES, parse_library
from floodmark.audit.files.client_files import ClientFiles
from floodmark.audit.files.deployments.broker_files import read_clusters
from floodmark.audit.model import Context, Finding, Library, Risk, Setup, Severity, Unreadable
from floodmark.audit.rules import RULES, judge
from floodmark.audit.rules.unknowns import not_judged, unknown_value
from floodmark.cli.options import cluster_command, is_bootstrap_given
from floodmark.cli.parameters import NAME, PAIR, PATH, Parsed, example, option, repeated
from floodmark.cli.terminal import note, print_outcome, visible, wants_json

_HEADINGS = {
    Risk.LOSS: "Loss",
    Risk.DUPLICATE: "Duplicates",
    Risk.REORDER: "Reordering",
    Risk.STALL: "Stalls",
}
_UNKNOWN = (unknown_value.name, not_judged.name)
_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow"}


def _library(text: str) -> Library:
    if (library := parse_library(text.strip())) is None:
        raise click.BadParameter(f"use one of {', '.join(LIBRARIES)}, or the likes of java@2.8.")
    return library


def _split(texts: Sequence[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


@click.command()
@repeated("--broker brokers", "Brokers' settings.", type=PATH, metavar="FILE")
@repeated("--producer producers", "Producers' settings.", type=PATH, metavar="[CLIENT:]FILE")
@repeated("--consumer consumers", "Consumers' settings.", type=PATH, metavar="[CLIENT:]FILE")
@option(
    "--client library",
    f"Whose defaults apply: {', '.join(LIBRARIES)}. Default: told from each file.",
    type=Parsed("NAME[@VERSION]", _library, LIBRARIES),
)
@option(
    "--server",
    "Whose defaults apply to --broker. Default: told from each file.",
    type=click.Choice(list(SERVERS), case_sensitive=False),
)
@repeated("--profile profiles", "An active Spring or Quarkus profile.", metavar="NAME")
@repeated("--var variables", "The value of a ${VARIABLE}.", type=PAIR)
@repeated("--topic topics", "With -b, only this topic.", type=NAME)
@repeated("--waive waived", "A rule whose findings are accepted.", type=Parsed("RULE", str, RULES))
@cluster_command
@example("floodmark audit --broker compose.yml --producer app.yml --consumer app.yml")
def audit(
    connection: Connection,
    brokers: Sequence[str],
    producers: Sequence[str],
    consumers: Sequence[str],
    library: Library | None,
    server: str | None,
    profiles: Sequence[str],
    variables: Sequence[tuple[str, str]],
    topics: Sequence[str],
    waived: Sequence[str],
) -> None:
    """Find the settings that can lose, duplicate or reorder a message.

    It reads files of settings, Compose files, Kubernetes' and operators' manifests and Helm values.
    It looks at a live Floodmark or Kafka cluster only when -b is given, and changes nothing there.
    An error gives exit code 1, and so does anything that it could not judge.
    """
    profiles, waived = _split(profiles), _split(waived)
    is_live = is_bootstrap_given()
    if not (is_live or brokers or producers or consumers):
        raise BadInput("Nothing to audit. Give --broker, --producer, --consumer or -b.")
    if (topics or connection.settings) and not is_live:
        raise BadInput("--topic and -X are for a live cluster. Name one with -b.")
    if unknown := [name for name in waived if name not in RULES]:
        close = difflib.get_close_matches(unknown[0], RULES, n=1)
        remedy = f"Did you mean '{close[0]}'?" if close else f"The rules are {', '.join(RULES)}."
        raise BadInput(f"There is no rule '{unknown[0]}'.", remedy)

    setup = Setup()
    context = Context(dict(variables), server, setup.notes, profiles)
    files = ClientFiles(context)
    with reported_as(BadInput, Unreadable):
        for argument in producers:
            setup.producers += files.read("producer", *_file_and_library(argument, library))
        for argument in consumers:
            for consumer in files.read("consumer", *_file_and_library(argument, library)):
                (setup.share_consumers if consumer.is_share else setup.consumers).append(consumer)
        if brokers:
            setup.clusters += read_clusters(brokers, context)
    if is_live:
        setup.clusters.append(read_live_cluster(connection, topics, setup.notes))

    findings = judge(setup)
    kept = [finding for finding in findings if finding.rule not in waived]
    _print_findings(setup, kept, [f for f in findings if f.rule in waived])
    if any(finding.severity is Severity.ERROR for finding in kept):
        raise SystemExit(1)


def _file_and_library(argument: str, default: Library | None) -> tuple[str, Library | None]:
    name, colon, file = argument.partition(":")
    library = parse_library(name) if colon else None
    return (file, library) if library else (argument, default)


for _option in audit.params:
    if isinstance(_option, click.Option) and _option.name == "bootstrap":
        _option.show_default = False  # Without -b, no cluster is asked.


def _print_findings(setup: Setup, findings: Sequence[Finding], waived: Sequence[Finding]) -> None:
    notes = [text for text in dict.fromkeys(setup.notes) if isinstance(text, str)]
    if waived:
        notes.append(f"Waived {counted(len(waived), 'finding')}: {_rules(waived)}.")
    consumers = setup.consumers + setup.share_consumers
    parts = {"brokers": setup.clusters, "producers": setup.producers, "consumers": consumers}
    if unseen := [name for name, found in parts.items() if not found]:
        notes.append(f"Not checked, so not part of the verdict: {' and '.join(unseen)}.")
    if wants_json():
        print_outcome(as_json={"findings": [asdict(finding) for finding in findings]})
        for text in notes:
            note(text)
        return

    for finding in findings:
        severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
        assignment = visible("=".join(filter(None, (finding.setting, finding.value))))
        click.echo(f"{severity} {finding.rule} ({finding.risk}): {assignment}")
        _paragraph("  From: ", finding.origin)
        _paragraph("  Why:  ", finding.why)
        _paragraph("  Fix:  ", finding.fix)
        click.echo()
    for text in notes:
        _paragraph("Note: ", text)
    if notes:
        click.echo()
    for risk, heading in _HEADINGS.items():
        _paragraph(f"{heading + ':':<12}", _verdict(risk, findings, waived))


def _verdict(risk: Risk, findings: Sequence[Finding], waived: Sequence[Finding]) -> str:
    own = [finding for finding in findings if finding.risk in (risk, Risk.ANY)]
    unknown = [finding for finding in own if finding.rule in _UNKNOWN]
    errors = [f for f in own if f.severity is Severity.ERROR and f.rule not in _UNKNOWN]
    accepted = [finding for finding in waived if finding.risk in (risk, Risk.ANY)]
    for verdict, reasons in (
        ("possible", errors),
        ("unknown", unknown),
        ("possible in some cases", own),
        ("waived", accepted),
    ):
        if reasons:
            return f"{verdict} ({_rules(reasons)})"
    return "no fault found"


def _rules(findings: Sequence[Finding]) -> str:
    return ", ".join(dict.fromkeys(finding.rule for finding in findings))


def _paragraph(label: str, text: str) -> None:
    lines = [visible(text)]
    if sys.stdout.isatty():
        width = max(40, min(shutil.get_terminal_size().columns, 110) - len(label))
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    click.echo(label + f"\n{' ' * len(label)}".join(lines))
