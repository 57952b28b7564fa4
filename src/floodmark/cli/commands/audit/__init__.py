"""`floodmark audit`: the command around `floodmark.audit`."""

from floodmark.cli.commands.audit.command import audit

__all__ = ["audit"]
