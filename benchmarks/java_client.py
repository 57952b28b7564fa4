"""Java's clients in a JVM that stays warm, and load from Kafka's ProducerPerformance in one."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.loads import Load
from floodmark.testing.broker_process import Settings, assignments
from tests.support.java import KAFKA_JARS, START_SCRIPT_FLAGS, jvm_command


class JavaHost:
    """One JVM for all runs, which takes and answers lines. Compiling its class needs a JDK."""

    def __init__(self, directory: Path, class_name: str) -> None:
        name = class_name.rpartition(".")[2]
        self._output_path = directory / f"{name}.out"
        source, classes = Path(__file__).with_name(f"{name}.java"), directory / "classes"
        compiler = ["javac", "-proc:none", "-cp", str(KAFKA_JARS), "-d", str(classes)]
        subprocess.run([*compiler, str(source)], check=True)
        java = jvm_command(("-Xmx512M", *START_SCRIPT_FLAGS), (KAFKA_JARS, classes))
        with self._output_path.open("wb") as output:
            self._process = subprocess.Popen(
                [*java, class_name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )
        self.pid = self._process.pid

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _tell(self, *words: object) -> None:
        print(*words, sep="\t", file=self._process.stdin, flush=True)

    def _answer(self) -> str:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"the Java client failed:\n{self._output_path.read_text()[-4000:]}")
        return line


class JavaProducers(JavaHost):
    """They send many partitions in each produce request."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, "org.apache.kafka.tools.ProducerHost")
        self._directory = directory

    def start(
        self,
        bootstrap: str,
        topic: str,
        load: Load,
        security: Settings,
        seconds: float,
        records_max: int,
    ) -> Callable[[], int]:
        """Send as fast as the broker acknowledges. Returns once the producers are connected.

        The result waits until every record is answered, and gives their number.
        """
        payloads = self._directory / f"{load.name}.payloads"
        if not payloads.exists():  # The tool's own random values cost more than sending them.
            payloads.write_bytes(b"\n".join(load.payloads()))
        config = {**load.producer_config(), "buffer.memory": load.buffer_bytes, **security}
        words = (
            *(load.producers, seconds, load.partitions if load.transactional else 0),
            *("--bootstrap-server", bootstrap, "--topic", topic, "--payload-file", payloads),
            *("--num-records", records_max // load.producers + 1, "--throughput", -1),
            *("--command-property", *assignments(config)),
        )
        self._tell(*words)
        self._answer()
        return lambda: int(self._answer())
