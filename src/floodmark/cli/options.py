"""The options and argument types that the commands which talk to a cluster share."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click
from confluent_kafka import KafkaException

from floodmark.cli.connection import Connection
from floodmark.cli.failures import Failure, explain
from floodmark.cli.terminal import visible


class Name(click.ParamType):  # type: ignore[type-arg]  # Not generic in click 8.2.
    """A topic or a group. Which names are legal is the broker's to say."""

    name = "name"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value or re.search("[\ud800-\udfff]", value):
            self.fail("a name is UTF-8 text, and not empty.", param, ctx)
        return value


class Pair(click.ParamType):  # type: ignore[type-arg]  # Not generic in click 8.2.
    name = "key=value"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, str]:
        key, equals, text = value.partition("=")
        if not equals or not key.strip() or re.search("[\ud800-\udfff]", value):
            # The text is not repeated, since it may be a password.
            self.fail("write it as KEY=VALUE, in UTF-8.", param, ctx)
        return key.strip(), text


class Separator(click.ParamType):  # type: ignore[type-arg]  # Not generic in click 8.2.
    name = "text"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> bytes:
        if not value or "\n" in value:
            self.fail("use at least one character, and no line break.", param, ctx)
        return value.replace("\\t", "\t").encode(errors="surrogateescape")


def _check_bootstrap(ctx: click.Context, param: click.Parameter, value: str) -> str:
    servers = [server.strip() for server in value.split(",")]
    for server in servers:
        match = re.fullmatch(r"(?:\w+://)?(?:\[[\w:.%]+\]|[\w.-]+)(?::([0-9]{1,5}))?", server)
        if match is None or (match[1] and not 0 < int(match[1]) < 65536):
            raise click.BadParameter(f"'{visible(server)}' is not HOST:PORT.")
    return ",".join(servers)


def cluster_command(function: Callable[..., None]) -> Callable[..., None]:
    """Adds -b, -X and --json. The function takes a `Connection` first, and `as_json`."""

    @click.option(
        "-b",
        "--bootstrap",
        default="localhost:9092",
        show_default=True,
        metavar="HOST:PORT",
        callback=_check_bootstrap,
        help="A broker of the cluster, or several with commas.",
    )
    @click.option(
        "-X",
        "client_settings",
        type=Pair(),
        multiple=True,
        help="A librdkafka setting; may repeat.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(function)
    def command(bootstrap: str, client_settings: list[tuple[str, str]], **options: Any) -> None:
        try:
            function(Connection(bootstrap, dict(client_settings)), **options)
        except KafkaException as error:
            raise Failure(explain(error.args[0])) from None

    return command
