"""`floodmark dlq`: lists and replays dead letters."""

from floodmark.cli.commands.dlq.command import dlq

__all__ = ["dlq"]
