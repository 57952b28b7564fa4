"""A broker as a child process: an address, settings, and a line that says it is ready."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from floodmark.testing.child_process import ChildProcess
from floodmark.testing.ports import HOST, free_port
from floodmark.testing.wire import Connection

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

    def connect(self, client_id: str = "wire") -> Connection:
        return Connection(self.bootstrap, client_id=client_id)

    def _is_ready(self) -> bool:
        return self._ready_text.encode() in self._output_path.read_bytes()[self._output_start :]


def as_texts(settings: Settings) -> dict[str, str]:
    """Values spelled as Kafka spells them."""

    def text(value: object) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(text, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    return {name: text(value) for name, value in settings.items()}


def assignments(settings: Settings) -> list[str]:
    return [f"{name}={text}" for name, text in as_texts(settings).items()]
