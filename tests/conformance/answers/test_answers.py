"""Floodmark answers as Kafka does, in every version of every API, except where that is declared."""

import pytest
from kio.schema.index import api_key_map

from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.fetch import FetchRequest
from tests.conformance.answers.comparison import Comparison, Findings, story
from tests.conformance.answers.guarded.stories import STORIES as GUARDED_STORIES
from tests.conformance.answers.places import Place
from tests.conformance.answers.stories import STORIES
from tests.conformance.answers.stories.producing import batch
from tests.conformance.answers.talk import CLOSED
from tests.support import FloodmarkProcess

#: No request makes it fail on a healthy broker. ACLs only shorten its list.
INFALLIBLE = {"ListGroups"}


@pytest.fixture
def complete(comparison, guarded_comparison):
    for each in STORIES:
        comparison.undeclared(each)
    for each in GUARDED_STORIES:
        guarded_comparison.undeclared(each)
    return Findings(comparison, guarded_comparison)


def is_refusal(answer):
    if isinstance(answer, dict):
        return any(map(is_refusal, answer.values()))
    return answer == CLOSED or (answer != "NONE" and str(answer) in ErrorCode.__members__)


@pytest.mark.parametrize("played", STORIES, ids=lambda each: each.name)
def test_answers_are_the_same(comparison, played):
    if mismatches := comparison.undeclared(played):
        pytest.fail("\n".join(map(str, mismatches)), pytrace=False)


@pytest.mark.timeout(900)
def test_every_advertised_version_is_compared(comparison, complete):
    compared = {(exchange.request.API_KEY, exchange.version) for exchange in complete.exchanges}
    assert [
        (api_key_map[key], version)
        for key, versions in comparison.advertised.items()
        for version in versions
        if (key, version) not in compared
    ] == []


@pytest.mark.timeout(900)
def test_every_api_is_compared_when_it_refuses_and_when_it_serves(complete):
    refused = {e.api for e in complete.exchanges if is_refusal(e.answer)}
    served = {e.api for e in complete.exchanges if not is_refusal(e.answer)}
    assert served - refused == INFALLIBLE
    # It needs a second broker in order to succeed.
    assert refused - served == {"UnregisterBroker"}


@pytest.mark.timeout(900)
def test_every_declared_difference_still_occurs(complete):
    assert complete.unseen() == []


@story(FetchRequest)
def one_record(talk):
    topic = talk.topic()
    talk.ask("a record", talk.produce_request(topic, batch()))
    talk.ask("a record", talk.fetch_request(topic))


def test_a_broker_that_answers_otherwise_is_caught(brokers, tmp_path):
    """Deep inside a batch, and although clocks are normalized."""
    with FloodmarkProcess(tmp_path, {"log.message.timestamp.type": "LogAppendTime"}) as odd:
        comparison = Comparison(odd, brokers[1])
        found = {
            (m.exchange.api, m.field.split("/")[-1]) for m in comparison.undeclared(one_record)
        }
    assert found == {
        ("Produce", "log_append_time_ms"),
        *(("Fetch", field) for field in ("attributes", "max_timestamp", "timestamp")),
    }
    assert comparison.tally == {"undeclared": len(comparison.exchanges)}


def test_a_declared_difference_that_does_not_occur_is_caught(brokers):
    outdated = Place("Fetch", "a record", "*/high_watermark")
    comparison = Comparison(*brokers, [outdated])
    assert comparison.undeclared(one_record) == []
    assert comparison.unseen() == [outdated]
