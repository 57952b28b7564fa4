"""`floodmark work`: runs an application's Worker."""

from floodmark.cli.commands.work.command import work

__all__ = ["work"]
