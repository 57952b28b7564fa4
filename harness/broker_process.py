"""A broker as a child process: one interface for Floodmark and Apache Kafka.

A process keeps its port and data across restarts, and is killed when Python exits at the latest.
"""

import atexit
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Self

from harness.ports import HOST, free_port
from harness.waiting import wait_until

Settings = Mapping[str, object]


class BrokerProcess(ABC):
    """`directory` takes the process's output and, unless `data_dir` is given, its data.

    `settings` and `data_dir` may be changed between a stop and the next start.
    """

    kind: ClassVar[str]
    _ready_text: ClassVar[str]

    def __init__(
        self,
        directory: Path,
        settings: Settings | None = None,
        port: int | None = None,
        *,
        node_id: int = 1,
        data_dir: Path | None = None,
    ) -> None:
        self.directory = directory
        self.settings = dict(settings or {})
        self.host = HOST
        self.port = port or free_port()
        self.node_id = node_id
        self.data_dir = data_dir or directory / "data"
        self.paused = False
        self._output_path = directory / f"{self.kind}-{node_id}.out"
        self._output_start = 0
        self._process: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def _prepare(self) -> list[str]:
        """Write what the broker needs in order to start, and return its command line."""

    @property
    def bootstrap(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def pid(self) -> int:
        return self._launched().pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def output(self) -> str:
        """Everything that the broker has printed, over all its runs."""
        if not self._output_path.exists():
            return ""
        return self._output_path.read_text(errors="replace")

    def launch(self) -> None:
        """Start the process without waiting for it to serve."""
        if self.running:
            raise RuntimeError(f"{self.kind} is running already")
        self.directory.mkdir(parents=True, exist_ok=True)
        command = self._prepare()
        with self._output_path.open("ab") as output:
            self._output_start = output.tell()
            self._process = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        atexit.register(self.kill)

    def wait_until_ready(self, timeout: float = 90) -> None:
        def ready() -> bool:
            if not self.running:
                raise ChildProcessError(f"exited with code {self._launched().returncode}")
            return self._ready_text.encode() in self._output_path.read_bytes()[self._output_start :]

        try:
            wait_until(ready, timeout, "it to be ready")
        except (ChildProcessError, TimeoutError) as error:
            self.kill()
            message = f"{self.kind} did not start: {error}\n{self.output()[-4000:]}"
            raise RuntimeError(message) from None

    def start(self) -> Self:
        """Start the broker and wait until it serves."""
        self.launch()
        self.wait_until_ready()
        return self

    def stop(self, timeout: float = 60) -> int:
        """Send SIGTERM and return the exit code. A broker that hangs is killed, and this raises."""
        process = self._launched()
        process.terminate()
        try:
            return process.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL and wait for the process to end. Does nothing if it is not running."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self.paused = False
            atexit.unregister(self.kill)

    def pause(self) -> None:
        """Send SIGSTOP. Connections stay open, and nothing is answered."""
        self._launched().send_signal(signal.SIGSTOP)
        self.paused = True

    def resume(self) -> None:
        self._launched().send_signal(signal.SIGCONT)
        self.paused = False

    def wait_for_exit(self, timeout: float = 60) -> int:
        """The exit code of a broker that is expected to end by itself."""
        return self._launched().wait(timeout)

    def restart(self) -> None:
        """Start again on the same port and data, after a clean stop if the broker is running."""
        if self.running:
            self.stop()
        self.start()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def _launched(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise RuntimeError(f"{self.kind} was never started")
        return self._process


def assignments(settings: Settings) -> list[str]:
    """Settings as `name=value`, with booleans spelled as Kafka spells them."""
    return [
        f"{name}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in settings.items()
    ]
