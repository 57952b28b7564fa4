"""What is measured, on which systems, and the targets that the results are held against."""

import base64
import random
from dataclasses import dataclass, field, replace
from typing import Literal

from tests.support import Settings

KIB = 1024
MIB = 1024 * KIB

FLOODMARK, FLOODMARK_TLS = "floodmark", "floodmark-tls"
KAFKA, KAFKA_SYNCED = "kafka", "kafka-synced"
DISK = "disk"  # A plain file that is written and synced.
SYSTEMS = FLOODMARK, FLOODMARK_TLS, KAFKA, KAFKA_SYNCED, DISK
LIBRDKAFKA, JAVA = CLIENTS = ("librdkafka", "java")

RATE = "MB/s"
P99 = "p99 ms"
P50 = "p50 ms"
SMALL_SYNC = "ms a small sync"
SECONDS = "seconds"
TIMED = "timed seconds"
LISTENING = "s to listen"
WRITABLE = "s until a new leader takes a write"
MEMORY = "resident MB"
CPU = "CPU s/GB"
BROKER_CORES = "cores for brokers"
CLIENT_CORES = "cores for clients"
COST = "CPU µs a message"
MESSAGES = "messages/s"
RECORDS = "records/s"
TRANSACTIONS = "transactions/s"
CREATION = "s to create"

# One run's figures, by unit.
Sample = dict[str, float]


def is_rate(unit: str) -> bool:
    return unit.endswith("/s")


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Target:
    """A floor for a rate, and a ceiling for the rest.

    It holds for the subject's median over the peer's, or for the median itself if there is no peer.
    """

    unit: str
    peer: str | None
    bound: float
    subject: str = FLOODMARK
    #: None is every client.
    client: str | None = None
    #: This many small syncs are added to the peer's milliseconds.
    small_syncs: int = 0


@dataclass(frozen=True)
class Load:
    name: str
    method: Literal["produce", "consume", "queue", "latency", "launch", "failover"]
    unit: str
    targets: tuple[Target, ...]
    systems: tuple[str, ...] = (FLOODMARK, KAFKA)  # Unless --system names others.
    replicated: bool = False  # On three brokers, with three replicas and a minimum ISR of two.
    kills_controller: bool = False  # Whether the leader that is killed is the controller too.
    read_along: bool = False  # Whether a consumer group must read each record too.
    transactional: bool = False  # Whether transactions write one record to each partition.
    on_request: bool = False  # Left out unless --load names it.
    partitions: int = 6
    producers: int = 1
    record_bytes: int = KIB
    batch_bytes: int = 1_000_000
    buffer_bytes: int = 32 * MIB  # What each producer may hold unacknowledged.
    linger_ms: int = 5
    compression: str = "none"
    floodmark_topic: Settings = field(default_factory=dict)

    @property
    def clients(self) -> tuple[str, ...]:
        if self.transactional:
            return (JAVA,)  # librdkafka lacks version 2 of the protocol.
        return CLIENTS if self.method in ("produce", "queue") else (LIBRDKAFKA,)

    @property
    def units(self) -> tuple[str, ...]:
        others = P50, SMALL_SYNC, LISTENING, WRITABLE, CPU, MEMORY, BROKER_CORES, CLIENT_CORES
        return self.unit, *others

    def can_run_on(self, system: str) -> bool:
        if system == KAFKA_SYNCED:
            return self.method in ("produce", "latency")
        if system == FLOODMARK_TLS:
            return self.method not in ("launch", "queue") and not self.replicated
        return system in self.systems

    def producer_config(self) -> dict[str, object]:
        """The settings that librdkafka and Java's producer spell alike."""
        return {
            "acks": "all",
            "enable.idempotence": True,
            "batch.size": self.batch_bytes,
            "linger.ms": self.linger_ms,
            "compression.type": self.compression,
        }

    def topic_settings(self, system: str) -> Settings:
        if system in (FLOODMARK, FLOODMARK_TLS):
            return self.floodmark_topic
        return {"flush.messages": 1} if system == KAFKA_SYNCED else {}

    def payloads(self) -> list[bytes]:
        """Random values, printable because ProducerPerformance reads them from a text file.

        Under compression half of each is constant, or librdkafka would send them uncompressed.
        """
        noise = random.Random(0)
        size = self.record_bytes if self.compression == "none" else self.record_bytes // 2
        return [
            base64.b85encode(noise.randbytes(size))[:size].ljust(self.record_bytes, b"-")
            for _ in range(2000)
        ]


_FAN_OUT = Load(
    "fan-out",
    "produce",
    RATE,
    (),
    partitions=100,
    producers=8,
    batch_bytes=4 * KIB,
    buffer_bytes=MIB,
)

# Launch comes while no other broker runs, and fan-out before bulk data has swollen any heap.
# The replicated loads come last, since the single brokers are stopped for them.
LOADS = (
    Load("launch", "launch", SECONDS, (Target(SECONDS, KAFKA, 0.15),)),
    replace(
        _FAN_OUT,
        targets=(
            Target(RATE, KAFKA, 1.2, client=LIBRDKAFKA),
            Target(RATE, KAFKA, 1, client=JAVA),
            Target(CPU, KAFKA, 0.6),
            Target(MEMORY, KAFKA, 0.15),
            Target(RATE, FLOODMARK, 0.8, FLOODMARK_TLS),
        ),
        systems=(FLOODMARK, FLOODMARK_TLS, KAFKA),
    ),
    replace(
        _FAN_OUT, name="fan-out-with-group", targets=(Target(RATE, KAFKA, 1),), read_along=True
    ),
    Load(
        "latency",
        "latency",
        P99,
        (Target(P99, KAFKA, 1), Target(P50, KAFKA, 1, small_syncs=3)),
        partitions=100,
        linger_ms=0,
    ),
    Load(
        "small-records",
        "produce",
        RATE,
        (Target(RATE, KAFKA, 0.85),),
        record_bytes=100,
        batch_bytes=64 * KIB,
        buffer_bytes=8 * MIB,
        compression="lz4",
    ),
    Load(
        "bulk",
        "produce",
        RATE,
        (Target(RATE, DISK, 0.75),),
        systems=(FLOODMARK, KAFKA, DISK),
        linger_ms=50,
    ),
    Load(
        "bulk-relaxed",
        "produce",
        RATE,
        (Target(RATE, KAFKA, 0.9),),
        on_request=True,
        linger_ms=50,
        floodmark_topic={"durability": "relaxed"},
    ),
    Load(
        "transactions",
        "produce",
        TRANSACTIONS,
        (Target(TRANSACTIONS, KAFKA_SYNCED, 1),),
        systems=(FLOODMARK, KAFKA_SYNCED),
        transactional=True,
        partitions=4,
        producers=8,
        batch_bytes=16 * KIB,
    ),
    Load("consume", "consume", RATE, (Target(RATE, KAFKA, 1),), linger_ms=50),
    Load(
        "queue",
        "queue",
        RECORDS,
        (Target(RECORDS, KAFKA, 0.7),),
        partitions=1,
        batch_bytes=16 * KIB,
    ),
    replace(
        _FAN_OUT, name="replicated-fan-out", targets=(Target(RATE, KAFKA, 0.9),), replicated=True
    ),
    *(
        Load(
            name,
            "failover",
            SECONDS,
            (Target(SECONDS, KAFKA, 0.2),),
            replicated=True,
            kills_controller=kills_controller,
            on_request=kills_controller,
            partitions=1,
        )
        for name, kills_controller in (("leader-kill", False), ("leader-and-controller-kill", True))
    ),
)
