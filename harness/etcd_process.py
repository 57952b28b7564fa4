"""etcd as a child process, alone or in a cluster, on loopback ports that were free.

A member keeps its ports and data across restarts, and is killed when Python exits at the latest.
"""

import atexit
import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from harness.ports import HOST, free_port
from harness.programs import require
from harness.waiting import wait_until


class Certificates(NamedTuple):
    """A private authority, and one certificate from it that suits both servers and clients."""

    authority: Path
    certificate: Path
    key: Path

    @classmethod
    def create(cls, directory: Path) -> Self:
        directory.mkdir(parents=True, exist_ok=True)
        request = [require("openssl"), "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec"]
        request += ["-pkeyopt", "ec_paramgen_curve:prime256v1"]
        for arguments in (
            "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign",
            "-subj /O=member -keyout member.key -out member.pem -CA ca.pem -CAkey ca.key"
            f" -addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE",
        ):
            command = [*request, *arguments.split()]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return cls(directory / "ca.pem", directory / "member.pem", directory / "member.key")


class EtcdProcess:
    """`directory` takes the data and output. With `tls`, clients must show a certificate too."""

    def __init__(
        self,
        directory: Path,
        *,
        name: str = "etcd",
        tls: Certificates | None = None,
        arguments: Sequence[str] = (),
    ) -> None:
        self.directory = directory
        self.name = name
        self.tls = tls
        self.port = free_port()
        self.data_dir = directory / f"{name}-data"
        self.members: Sequence[EtcdProcess] = [self]
        self._peer_url = f"http://{HOST}:{free_port()}"
        self._arguments = arguments
        self._output_path = directory / f"{name}.out"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'etcds' if self.tls else 'etcd'}://{self.address}"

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
        command = self._command()
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._output_path.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                # etcd would take settings and proxies from the environment.
                env={"ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine == "aarch64" else {},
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
                return int(self.call("maintenance/status").get("leader", 0)) != 0
            except (OSError, http.client.HTTPException, ValueError):
                return False

        try:
            wait_until(ready, timeout, "it to have a leader")
        except (ChildProcessError, TimeoutError) as error:
            self.kill()
            raise RuntimeError(f"etcd did not start: {error}\n{self.output()[-4000:]}") from None

    def start(self) -> Self:
        self.launch()
        self.wait_until_ready()
        return self

    def stop(self, timeout: float = 30) -> None:
        """Send SIGTERM and wait. A member that hangs is killed, and this raises."""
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
        """Start again on the same ports and data, after a clean stop if it is running."""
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

    def is_leader(self) -> bool:
        status = self.call("maintenance/status")
        return bool(status.get("leader") == status["header"]["member_id"])

    def call(self, method: str, request: Mapping[str, object] | None = None) -> Any:
        """One request to the JSON gateway, such as `kv/compaction`. A refusal is a ValueError."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=5)
        if self.tls:
            context = ssl.create_default_context(cafile=self.tls.authority)
            context.load_cert_chain(self.tls.certificate, self.tls.key)
            connection = http.client.HTTPSConnection(HOST, self.port, timeout=5, context=context)
        try:
            connection.request("POST", f"/v3/{method}", json.dumps(request or {}))
            response = connection.getresponse()
            if response.status != 200:
                raise ValueError(f"{method}: {response.read().decode()}")
            return json.load(response)
        finally:
            connection.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def _command(self) -> list[str]:
        client_url = f"{'https' if self.tls else 'http'}://{self.address}"
        flags: dict[str, object] = {
            "name": self.name,
            "data-dir": self.data_dir,
            "listen-client-urls": client_url,
            "advertise-client-urls": client_url,
            "listen-peer-urls": self._peer_url,
            "initial-advertise-peer-urls": self._peer_url,
            "initial-cluster": ",".join(f"{m.name}={m._peer_url}" for m in self.members),
        }
        if self.tls:
            flags["trusted-ca-file"], flags["cert-file"], flags["key-file"] = self.tls
            flags["client-cert-auth"] = "true"
        return [require("etcd"), *(f"--{k}={v}" for k, v in flags.items()), *self._arguments]


class EtcdCluster:
    """Members that know each other. Keywords go to each `EtcdProcess`."""

    def __init__(self, directory: Path, size: int = 3, **options: Any) -> None:
        self.members = [EtcdProcess(directory, name=f"etcd-{n}", **options) for n in range(size)]
        for member in self.members:
            member.members = self.members

    @property
    def url(self) -> str:
        first, *others = self.members
        return ",".join([first.url, *(member.address for member in others)])

    def start(self) -> Self:
        """Start the members that are not running, and wait until all have a leader."""
        try:
            for member in self.members:
                if not member.running:
                    member.launch()
            for member in self.members:
                member.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.kill()
