"""`floodmark acls`: manages who may do what."""

from floodmark.cli.commands.acls.command import acls

__all__ = ["acls"]
