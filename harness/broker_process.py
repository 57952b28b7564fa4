"""A broker as a child process: one interface for Floodmark and Apache Kafka."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from harness.child_process import ChildProcess
from harness.ports import HOST, free_port

Settings = Mapping[str, object]


class BrokerProcess(ChildProcess):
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
        super().__init__(directory, f"{self.kind}-{node_id}", data_dir or directory / "data")
        self.settings = dict(settings or {})
        self.host = HOST
        self.port = port or free_port()
        self.node_id = node_id

    @property
    def bootstrap(self) -> str:
        return f"{self.host}:{self.port}"

    def _is_ready(self) -> bool:
        return self._ready_text.encode() in self._output_path.read_bytes()[self._output_start :]


def assignments(settings: Settings) -> list[str]:
    """Settings as `name=value`, with booleans spelled as Kafka spells them."""
    return [
        f"{name}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in settings.items()
    ]
