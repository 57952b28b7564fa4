"""docs/reference/compatibility.md, from the broker's APIs and the declared differences."""

from floodmark.server.registry import APIS
from tests.conformance.answers.differences import DIFFERENCES
from tools.reference.markdown import fill, table


def span(versions: range) -> str:
    return f"{versions[0]}-{versions[-1]}" if len(versions) > 1 else str(versions[0])


def render() -> str:
    apis = [[APIS[key].name, str(key), span(APIS[key].versions)] for key in sorted(APIS)]
    differences = [[each.case, each.floodmark, each.kafka, each.reason] for each in DIFFERENCES]
    blocks = {
        "apis": table(["API", "Key", "Versions"], apis),
        "differences": table(["Case", "Floodmark", "Kafka 4.4", "Why"], differences),
    }
    return fill("compatibility", blocks)
