"""`floodmark users`: manages the users who log in with SASL."""

from floodmark.cli.commands.users.command import users

__all__ = ["users"]
