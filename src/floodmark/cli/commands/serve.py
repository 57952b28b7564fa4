"""`floodmark serve`: turns flags, the environment and a file into settings, and runs a broker."""

import os
import re
import signal
from pathlib import Path

import click

from floodmark.admin.errors import BadInput, reported_as

_CONFIG_BYTES_MAX = 1 << 20
_PATH = click.Path(readable=False)


@click.command(context_settings={"allow_extra_args": True})
@click.option(
    "--config", type=_PATH, metavar="FILE", help="Settings in the format of server.properties."
)
@click.option(
    "--data-dir", type=_PATH, metavar="DIR", help="Where data is kept.  [default: ./floodmark-data]"
)
@click.option("--listen", metavar="HOST:PORT", help="For Kafka clients.  [default: localhost:9092]")
@click.option("--node-id", metavar="N", help="This broker's number.  [default: 1]")
@click.option("--metadata", metavar="URL", help="The metadata store.  [default: embedded]")
@click.option(
    "--http",
    metavar="HOST:PORT|off",
    help="For the console, metrics and health checks.  [default: localhost:9080]",
)
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Any other setting.")
def serve(
    config: str | None,
    data_dir: str | None,
    listen: str | None,
    node_id: str | None,
    metadata: str | None,
    http: str | None,
    assignments: tuple[str, ...],
) -> None:
    """Run a broker, until SIGTERM or Ctrl-C.

    A flag beats the environment (`FLOODMARK_NUM_PARTITIONS`), which beats the file. `localhost`
    binds IPv4 and IPv6, and port 0 picks a free port. Once the broker serves, it prints one line
    with its addresses. A refused start removes no data. A failed sync, or a stop that takes over 60
    s, gives exit code 1.

    \b
    Examples:
      floodmark serve
      floodmark serve --config server.properties --set num.partitions=6
    """
    if click.get_current_context().args:  # As kafka-server-start.sh would take it.
        raise BadInput("serve takes no arguments. Name a file of settings with --config FILE.")
    # Imports take a while. Until the broker takes the signals over, there is nothing to put away.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    from floodmark.config import SettingError, StaticSettings

    named = {
        "log.dirs": data_dir,
        "listeners": listen if listen is None else _listener(listen),
        "node.id": node_id,
        "metadata.store": metadata,
        "http.listener": http,
    }
    flags = parse_assignments(assignments)
    flags.update({name: value for name, value in named.items() if value is not None})
    with reported_as(BadInput, SettingError, lines=True):
        content = None if config is None else _read(config)
        settings = StaticSettings.load(content, config or "", os.environ, flags)
        if listen is not None:
            others = {name: flags[name] for name in flags if name != "listeners"}
            _check_nothing_is_opened(content, config or "", others | parse_assignments(assignments))
        from floodmark.runtime.collector import put_off_collections

        put_off_collections()  # The imports are most of a start.
        from floodmark.cli.broker_process import run_broker

        run_broker(settings)


def parse_assignments(assignments: tuple[str, ...]) -> dict[str, str]:
    flags = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            word = re.split(r"[\s:]", name.strip())[0]  # What follows may be a password.
            raise BadInput(f"--set {word[:80]!r} has no value. Write it as KEY=VALUE.")
        flags[name.strip()] = value
    return flags


def _check_nothing_is_opened(content: bytes | None, name: str, flags: dict[str, str]) -> None:
    """`--listen` replaces `listeners` with one in plain text."""
    from floodmark.config import SettingError, StaticSettings

    try:
        replaced = StaticSettings.load(content, name, os.environ, flags).listeners()
    except SettingError:
        return  # They are complete only with the other flags.
    if any(each.protocol != "PLAINTEXT" and each.name != "PLAINTEXT" for each in replaced):
        raise BadInput("--listen would replace a secured listener. Change `listeners` instead.")


def _listener(address: str) -> str:
    from floodmark.config import SettingError, parse_endpoint

    try:
        return f"PLAINTEXT://{parse_endpoint(address)}"
    except SettingError as error:
        raise BadInput(f"--listen: {error}.") from None


def _read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_CONFIG_BYTES_MAX + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    if len(content) > _CONFIG_BYTES_MAX:
        raise BadInput(f"{path} is over 1 MiB, which is too large for a settings file.")
    return content
