"""The rules that keep what could not be seen or understood from passing as safe."""

from collections.abc import Iterator

from floodmark.audit.model import Broker, Client, NotJudged, Risk, Setup, ShareGroup, Topic, Value
from floodmark.audit.rules.declaration import Fault, rule
from floodmark.audit.vocabulary import TERMS

_FIXES = {
    "${template}": "Audit the file that the template renders.",
    "${unreadable}": "Look at what the cluster reports for it, which is not one of Kafka's values.",
}


@rule(None)
def unknown_value(setup: Setup) -> Iterator[Fault]:
    """A variable with no default decides a setting. An error."""
    why = "The value is decided at deployment, so it cannot be taken for safe."
    brokers = [broker for cluster in setup.clusters for broker in cluster.brokers.values()]
    groups = [group for cluster in setup.clusters for group in cluster.share_groups or ()]
    clients = (*setup.producers, *setup.consumers, *setup.share_consumers)
    parties: list[Client | Broker | Topic | ShareGroup] = [*clients, *brokers, *setup.topics]
    for party in (*parties, *groups):
        for value in party.settings.values():
            risk = TERMS[value.name].risk if value.name in TERMS else Risk.LOSS
            if risk and not value.is_known:
                fix = f"Pass --var {value.text.strip('${}')}=VALUE, or give the variable a default."
                yield Fault(party.label, value, why, _FIXES.get(value.text, fix), True, risk)


@rule(Risk.ANY)
def not_judged(setup: Setup) -> Iterator[Fault]:
    """Something that bears on the verdict could not be read or understood. An error."""
    for note in setup.notes:
        if isinstance(note, NotJudged):
            yield Fault("", Value(note.what, "", note.place), note.why, note.fix, is_error=True)
