"""The errors of the client library. Each message names the cause, and the remedy if any."""

import importlib
from types import ModuleType


class ClientError(Exception):
    """The base of every error that the library raises."""


class ConfigError(ClientError, ValueError):
    """A setting or an argument is not valid, or would void a guarantee."""


class MissingExtra(ClientError):
    """An optional dependency is not installed."""


class ClusterUnavailable(ClientError):
    """The cluster did not answer in time."""


class DeliveryFailed(ClientError):
    """The message was surely not written, so sending it again makes no duplicate."""


class OutcomeUnknown(ClientError):
    """The message or the transaction may have been written, or may be yet."""


class TransactionAborted(DeliveryFailed):
    """Nothing of the transaction was committed, and the producer can begin another."""


class ProducerFailed(ClientError):
    """The producer was fenced or cannot go on. What raised this was not written or committed."""


class WorkerFailed(ClientError):
    """The worker stopped rather than skip a message."""


class DoNotRetry(Exception):
    """A handler raises this, or a subclass, when another attempt cannot help."""


# Tracebacks and dead letters name a class by its module, and this one is internal.
for _error in (ClientError, *ClientError.__subclasses__(), TransactionAborted, DoNotRetry):
    _error.__module__ = "floodmark.client"


def require_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"Cannot import {module}. In Floodmark's source folder, run: pip install '.[{extra}]'"
        ) from error
