"""`floodmark verify`: the command around `floodmark.verify`."""

from floodmark.cli.commands.verify.command import verify

__all__ = ["verify"]
