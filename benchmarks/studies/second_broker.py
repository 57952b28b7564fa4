"""What a second broker process on the same machine adds under fan-out."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from benchmarks.flood import Flood
from benchmarks.loads import BROKER_CORES, CLIENT_CORES, CPU, LOADS, MEMORY, RATE, Sample
from benchmarks.pair import Pair
from benchmarks.stored_records import count_records
from benchmarks.study import Measure, Setup, Study
from benchmarks.usage import Usage

CASES = {"2 brokers": 2, "1 broker": 1}

_FAN_OUT = next(load for load in LOADS if load.name == "fan-out")


@contextmanager
def prepare(setup: Setup) -> Iterator[Measure]:
    serials = itertools.count()

    def measure(case: str) -> Sample:
        topic, holders = f"spread{next(serials)}", pair.brokers[: CASES[case]]
        pair.create_topic_on(holders, topic, _FAN_OUT.partitions)
        os.sync()
        with (
            closing(Flood(pair.bootstrap, topic, _FAN_OUT, {})) as flood,
            Usage([holder.pid for holder in holders], [os.getpid()]) as usage,
        ):
            size = flood.run(setup.seconds, 10_000_000) * _FAN_OUT.record_bytes
        if (stored := count_records(pair.brokers, topic)) != flood.sent:
            raise RuntimeError(f"{topic} holds {stored} records, but {flood.sent} were sent")
        pair.remove_topic(topic)
        return {RATE: size / 1e6 / usage.seconds} | usage.costs(size)

    with Pair(setup.directory, setup.floodmark_settings) as pair:
        yield measure


_UNITS = RATE, CPU, MEMORY, BROKER_CORES, CLIENT_CORES
STUDIES = (Study("second-broker", tuple(CASES), _UNITS, (), prepare, on_request=True),)
