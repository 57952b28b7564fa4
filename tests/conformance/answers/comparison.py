"""Plays stories on two brokers, and sorts each exchange as identical, declared or undeclared."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.testing.wire import Connection
from tests.conformance.answers.differences import DIFFERENCES
from tests.conformance.answers.places import ABSENT
from tests.conformance.answers.talk import Exchange, Talk

PLACES = tuple(place for difference in DIFFERENCES for place in difference.places)

_plays = itertools.count()


class Story(NamedTuple):
    """`tell` is played until each of the `subjects` has been asked in all of its versions."""

    tell: Callable
    subjects: tuple

    @property
    def name(self):
        return self.tell.__name__


def story(*subjects):
    return lambda tell: Story(tell, subjects)


class Mismatch(NamedTuple):
    exchange: Exchange
    field: str
    floodmark: object
    kafka: object

    def __str__(self):
        api, version, case, *_ = self.exchange
        values = f"Floodmark {self.floodmark!r:.300}, Kafka {self.kafka!r:.300}"
        return f"{api} v{version}, {case}: {self.field or 'the answer'}: {values}"


def differing_fields(ours, theirs, path=""):
    """The path and both values of each place where two answers in normal form part."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            inner = f"{path}/{key}" if path else str(key)
            yield from differing_fields(ours.get(key, ABSENT), theirs.get(key, ABSENT), inner)
    elif ours != theirs:
        yield path, ours, theirs


def advertised(broker):
    with Connection(broker.bootstrap) as connection:
        apis = connection.call(ApiVersionsRequest(), 0).api_keys
    return {api.api_key: range(api.min_version, api.max_version + 1) for api in apis}


class Findings:
    """What was compared, on one pair of brokers or on several."""

    def __init__(self, *parts, places=PLACES):
        self.tally = sum((part.tally for part in parts), Counter())
        #: Kafka's side of everything that was compared.
        self.exchanges = [exchange for part in parts for exchange in part.exchanges]
        self._seen = {place for part in parts for place in part._seen}
        self._places = places

    def unseen(self):
        """The declared places in which no mismatch has been seen so far."""
        return [place for place in self._places if place not in self._seen]

    def figure(self):
        versions = {(exchange.api, exchange.version) for exchange in self.exchanges}
        cases = {(exchange.api, exchange.case) for exchange in self.exchanges}
        apis = {api for api, _ in versions}
        return [
            f"{len(self.exchanges):6,} exchanges compared:"
            f" {len(cases)} cases, in {len(versions)} versions of {len(apis)} APIs",
            f"{self.tally['identical']:6,} identical",
            f"{self.tally['declared']:6,} with only declared differences",
            f"{self.tally['undeclared']:6,} with an undeclared difference",
        ]


class Comparison(Findings):
    def __init__(self, floodmark, kafka, places=PLACES, talk=Talk):
        super().__init__(places=places)
        self.advertised = advertised(floodmark)
        self._brokers = floodmark, kafka
        self._talk = talk
        self._undeclared = {}

    def undeclared(self, story):
        """The mismatches that no declaration covers. A story is played only when first asked."""
        if story not in self._undeclared:
            self._undeclared[story] = [
                mismatch
                for versions in self._versions(story)
                for mismatch in self._play(story, versions)
            ]
        return self._undeclared[story]

    def _versions(self, story):
        """The subjects climb together from their lowest versions. Other APIs use their highest."""
        highest = {key: versions[-1] for key, versions in self.advertised.items()}
        ladders = {
            subject.API_KEY: [v for v in self.advertised[subject.API_KEY] if v in subject.VERSIONS]
            for subject in story.subjects
        }
        for step in range(max(map(len, ladders.values()), default=1)):
            yield highest | {key: ladder[: step + 1][-1] for key, ladder in ladders.items()}

    def _play(self, story, versions):
        prefix, transcripts = f"play{next(_plays)}-", []
        for broker in self._brokers:
            with self._talk(broker, prefix, versions) as talk:
                try:
                    story.tell(talk)
                except Exception as error:
                    error.add_note(f"On {broker.kind}, after {talk.transcript[-1:]}")
                    raise
            transcripts.append(talk.transcript)
        for ours, theirs in zip(*transcripts, strict=True):
            assert ours[:3] == theirs[:3], "the story took another turn on each broker"
            yield from self._judge(ours, theirs)

    def _judge(self, ours, theirs):
        mismatches = [Mismatch(ours, *f) for f in differing_fields(ours.answer, theirs.answer)]
        places = [place for place in self._places if any(map(place.covers, mismatches))]
        if deciding := [place for place in places if place.decides_answer]:
            places, undeclared = deciding, []
        else:
            undeclared = [m for m in mismatches if not any(place.covers(m) for place in places)]
        self._seen.update(places)
        self.exchanges.append(theirs)
        if undeclared:
            self.tally["undeclared"] += 1
        else:
            self.tally["declared" if places else "identical"] += 1
        return undeclared
