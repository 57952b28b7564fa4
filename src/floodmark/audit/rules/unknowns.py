"""The rule that keeps a value which cannot be seen from passing as safe."""

from collections.abc import Iterator

from floodmark.audit.model import Broker, Client, Setup
from floodmark.audit.rules.declaration import Fault, rule
from floodmark.audit.vocabulary import TERMS


@rule(None)
def unknown_value(setup: Setup) -> Iterator[Fault]:
    """A variable with no default decides a setting. An error if some value of it would be one."""
    why = "The value is decided at deployment, so it cannot be taken for safe."
    brokers = [broker for cluster in setup.clusters for broker in cluster.brokers.values()]
    parties: list[Client | Broker] = [*setup.producers, *setup.consumers, *brokers]
    for party in parties:
        for name, value in party.settings.items():
            if not value.is_known and name in TERMS and (term := TERMS[name]).risk:
                fix = f"Pass --var {value.text.strip('${}')}=VALUE, or give the variable a default."
                if value.text == "${template}":
                    fix = "Audit the file that the template renders."
                yield Fault(party.label, value, why, fix, term.is_decisive, term.risk)
