"""Running the classes in Apache Kafka's jars, which `make kafka` fetches."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tests.support.programs import require, unavailable

CHECKOUT = Path(__file__).resolve().parents[2]
_LIBS = CHECKOUT / ".kafka" / "libs"
KAFKA_JARS = _LIBS / "*"
MIRROR_MAKER_JARS = _LIBS / "mirror-maker" / "*"
_LOGGING = CHECKOUT / "tools" / "kafka" / "log4j2.properties"

# For short runs, where starting soon matters more than peak speed.
QUICK_START_FLAGS = ("-Xmx512M", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
# What kafka-run-class.sh gives every class, apart from the heap.
START_SCRIPT_FLAGS = (
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-Djava.awt.headless=true",
)


def kafka_version() -> str | None:
    """The release whose jars have been fetched, if any."""
    jars = _LIBS.glob("kafka-clients-*.jar")
    return next((jar.stem.removeprefix("kafka-clients-") for jar in jars), None)


def require_kafka() -> None:
    """Skip the running test (in CI, fail it) unless Java and Kafka's jars are there."""
    __tracebackhide__ = True
    require("java")
    if kafka_version() is None:
        unavailable("needs Apache Kafka's jars: install Maven and run `make kafka`")


def jvm_command(flags: Sequence[str], classes: Sequence[Path] = (KAFKA_JARS,)) -> list[str]:
    """`java` with Kafka's jars and logging, short of the class to run."""
    class_path = os.pathsep.join(map(str, classes))
    return ["java", *flags, f"-Dlog4j2.configurationFile={_LOGGING}", "-cp", class_path]


def java_command(
    class_name: str, *arguments: object, jvm_flags: Sequence[str] = QUICK_START_FLAGS
) -> list[str]:
    """The command line for a class. A name is relative to `org.apache.kafka.tools`, unless it
    starts with `kafka.` or `org.`."""
    if not class_name.startswith(("kafka.", "org.")):
        class_name = f"org.apache.kafka.tools.{class_name}"
    return [*jvm_command(jvm_flags), class_name, *map(str, arguments)]


def run_java_tool(
    class_name: str,
    *arguments: object,
    stdin: bytes = b"",
    timeout: float = 120,
    check: bool = True,
) -> subprocess.CompletedProcess[bytes]:
    """Run one of Kafka's tools to its end and capture what it prints."""
    command = java_command(class_name, *arguments)
    result = subprocess.run(command, input=stdin, capture_output=True, timeout=timeout)
    if check and result.returncode != 0:
        printed = (result.stdout[-2000:] + result.stderr[-4000:]).decode(errors="replace")
        raise RuntimeError(f"{class_name} exited with code {result.returncode}:\n{printed}")
    return result
