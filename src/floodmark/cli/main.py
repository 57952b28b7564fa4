"""The entry point. A subcommand's module is imported only when it is needed."""

import importlib

import click

from floodmark import __version__

COMMANDS = (
    "serve",
    "cluster",
    "topics",
    "produce",
    "consume",
    "groups",
    "dlq",
    "brokers",
    "partitions",
    "users",
    "acls",
    "metadata",
    "log",
    "outbox",
    "audit",
    "verify",
    "work",
)


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"floodmark.cli.commands.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="floodmark")
def main() -> None:
    """A Kafka-compatible broker that syncs before it acknowledges, and tools for any Kafka."""
