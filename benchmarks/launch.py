"""Times a broker from its launch on an empty directory to its first acknowledgement."""

import os
import shutil
import socket
import time

from benchmarks.loads import LISTENING, SECONDS, Load, Sample
from tests.support import BrokerProcess, KafkaProcess, wait_until
from tests.support.clients import produce

# Not idempotent: librdkafka asks for a producer id only every half second.
_EAGER = {"retry.backoff.ms": 10, "retry.backoff.max.ms": 20, "linger.ms": 0, "log_level": 0}


def time_launch(broker: BrokerProcess, load: Load) -> Sample:
    """Kafka's directory is formatted first. The write creates its topic."""
    if isinstance(broker, KafkaProcess):
        broker.format()
    os.sync()
    try:
        start = time.perf_counter()
        broker.launch()
        wait_until(lambda: _accepts_connections(broker), 90, "a listener", interval=0.005)
        listening = time.perf_counter() - start
        produce(broker.bootstrap, "first", [bytes(load.record_bytes)], _EAGER)
        seconds = time.perf_counter() - start
    finally:
        broker.kill()
    shutil.rmtree(broker.directory)
    return {SECONDS: seconds, LISTENING: listening}


def _accepts_connections(broker: BrokerProcess) -> bool:
    if not broker.running:
        raise RuntimeError(f"{broker.kind} did not start:\n{broker.output()[-3000:]}")
    with socket.socket() as probe:
        return probe.connect_ex((broker.host, broker.port)) == 0
