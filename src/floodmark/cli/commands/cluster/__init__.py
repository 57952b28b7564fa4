"""`floodmark cluster`: runs several brokers on this machine."""

from floodmark.cli.commands.cluster.command import cluster

__all__ = ["cluster"]
