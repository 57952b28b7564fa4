"""`floodmark log`: reads and mends a stopped broker's files."""

from floodmark.cli.commands.log.command import log

__all__ = ["log"]
