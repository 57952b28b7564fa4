"""Turns the `metadata.store` URL into a store."""

import posixpath
from collections.abc import Callable
from typing import NamedTuple

from floodmark.metadata.settings import SettingError
from floodmark.metadata.stores.interface import Store
from floodmark.runtime.environment import Environment

EMBEDDED_FILE = "metadata.db"


class StoreLocation(NamedTuple):
    #: Fit to show: it holds no password.
    description: str
    open: Callable[[Environment], Store]
    #: What topics get unless `default.replication.factor` is set.
    replication_factor: int = 1


def locate(url: str, data_dir: str) -> StoreLocation:
    """An empty URL stands for the embedded store in the data directory."""
    scheme, _, rest = (url or f"sqlite://{data_dir}/{EMBEDDED_FILE}").partition("://")
    if scheme.lower() == "sqlite" and rest.startswith("/") and rest.strip("/"):
        from floodmark.metadata.stores.sqlite import SqliteStore

        path = posixpath.normpath("/" + rest.lstrip("/"))
        return StoreLocation(f"sqlite://{path}", lambda environment: SqliteStore(environment, path))
    raise SettingError("The metadata store's URL is not supported. Write it as sqlite:///PATH.")
