"""`floodmark produce`: writes a record for each line."""

from floodmark.cli.commands.produce.command import produce

__all__ = ["produce"]
