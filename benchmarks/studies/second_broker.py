"""What a second broker process on the same machine adds under fan-out."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from benchmarks.librdkafka_client import Producers, read_back
from benchmarks.loads import CPU, LOADS, MEMORY, RATE, Sample
from benchmarks.pair import Pair
from benchmarks.study import Measure, Setup, Study
from benchmarks.usage import Usage

CASES = {"2 brokers": 2, "1 broker": 1}
BROKER_CORES = "cores for brokers"
CLIENT_CORES = "cores for the client"

_FAN_OUT = next(load for load in LOADS if load.name == "fan-out")


@contextmanager
def prepare(setup: Setup) -> Iterator[Measure]:
    serials = itertools.count()

    def measure(case: str) -> Sample:
        topic, holders = f"spread{next(serials)}", pair.brokers[: CASES[case]]
        pair.create_topic_on(holders, topic, _FAN_OUT.partitions)
        os.sync()
        with (
            closing(Producers(pair.bootstrap, topic, _FAN_OUT)) as producers,
            Usage([holder.pid for holder in holders]) as brokers,
            Usage([os.getpid()]) as client,
        ):
            size = producers.flood(setup.seconds, 10_000_000) * _FAN_OUT.record_bytes
        read_back(pair.bootstrap, topic, _FAN_OUT.partitions, producers.sent)
        pair.remove_topic(topic)
        rate = size / 1e6 / brokers.seconds
        return brokers.costs(size) | {
            RATE: rate,
            BROKER_CORES: brokers.costs(size)[CPU] * rate / 1000,
            CLIENT_CORES: client.costs(size)[CPU] * rate / 1000,
        }

    with Pair(setup.directory, setup.floodmark_settings) as pair:
        yield measure


STUDIES = (
    Study(
        "second-broker", tuple(CASES), (RATE, CPU, MEMORY, BROKER_CORES, CLIENT_CORES), (), prepare
    ),
)
