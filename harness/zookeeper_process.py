"""ZooKeeper as a child process, on a loopback port that was free.

It keeps its port and data across restarts, and is killed when Python exits at the latest.
"""

import atexit
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from typing import Self

from harness.ports import HOST, free_port
from harness.programs import require, require_zookeeper
from harness.waiting import wait_until


class ZooKeeperProcess:
    """`directory` takes the data and output. Timeouts and limits are ZooKeeper's usual ones."""

    def __init__(self, directory: Path, *, name: str = "zookeeper") -> None:
        self.directory = directory
        self.name = name
        self.port = free_port()
        self.data_dir = directory / f"{name}-data"
        self._output_path = directory / f"{name}.out"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def url(self) -> str:
        return f"zookeeper://{self.address}"

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def output(self) -> str:
        return self._output_path.read_text(errors="replace")

    def launch(self) -> None:
        """Start the process without waiting for it to serve."""
        if self.running:
            raise RuntimeError(f"{self.name} is running already")
        command = [require("java"), "-Xmx128m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        command += ["-XX:-UsePerfData", "-cp", require_zookeeper()]
        command += ["org.apache.zookeeper.server.ZooKeeperServerMain", str(self._configure())]
        with self._output_path.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                env={"PATH": os.environ.get("PATH", "")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        atexit.register(self.kill)

    def wait_until_ready(self, timeout: float = 60) -> None:
        def ready() -> bool:
            if not self.running:
                raise ChildProcessError("it exited")
            try:
                with socket.create_connection((HOST, self.port), timeout=1) as connection:
                    connection.sendall(b"srvr")
                    return b"Mode: " in connection.makefile("rb").read()
            except OSError:
                return False

        try:
            wait_until(ready, timeout, "it to serve")
        except (ChildProcessError, TimeoutError) as error:
            self.kill()
            output = self.output()[-4000:]
            raise RuntimeError(f"ZooKeeper did not start: {error}\n{output}") from None

    def start(self) -> Self:
        self.launch()
        self.wait_until_ready()
        return self

    def stop(self, timeout: float = 30) -> None:
        """Send SIGTERM and wait. A server that hangs is killed, and this raises."""
        if self._process is not None:
            self._process.terminate()
            self.resume()
            try:
                self._process.wait(timeout)
            finally:
                self.kill()

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            atexit.unregister(self.kill)

    def restart(self) -> None:
        """Start again on the same port and data, after a clean stop if it is running."""
        self.stop()
        self.start()

    def pause(self) -> None:
        assert self._process is not None
        self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        assert self._process is not None
        self._process.send_signal(signal.SIGCONT)

    def wipe(self) -> None:
        self.kill()
        shutil.rmtree(self.data_dir, ignore_errors=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def _configure(self) -> Path:
        settings = {
            "tickTime": 2000,
            "dataDir": self.data_dir,
            "clientPortAddress": HOST,
            "clientPort": self.port,
            "admin.enableServer": "false",
            "preAllocSize": 1024,  # KiB of transaction log.
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        path = self.directory / f"{self.name}.cfg"
        path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return path
