"""`floodmark serve`: runs a broker."""

from floodmark.cli.commands.serve.command import serve

__all__ = ["serve"]
