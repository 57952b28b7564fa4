"""`floodmark topics`: creates, shows, changes and deletes topics."""

from floodmark.cli.commands.topics.command import topics

__all__ = ["topics"]
