"""Where a ZooKeeper ensemble is and how to log in, from a URL and the settings beside it.

No message here repeats any part of the URL: in a mistyped one, any part may be the password.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from floodmark.metadata.settings import BrokerSettings, Endpoint, SettingError, parse_endpoint

DEFAULT_PATH = "/floodmark"


@dataclass(frozen=True, slots=True)
class ZooKeeperAddress:
    endpoints: tuple[Endpoint, ...]
    path: str
    #: USER:PASSWORD, for the digest scheme.
    login: str | None = field(repr=False)

    def __str__(self) -> str:
        return f"zookeeper://{','.join(map(str, self.endpoints))}{self.path}"


def parse_zookeeper_url(url: str, settings: BrokerSettings) -> ZooKeeperAddress:
    """The settings supply the user and the password where the URL has none."""
    login, _, place = url.partition("://")[2].rpartition("@")
    user, _, password = login.partition(":")
    hosts, _, path = place.partition("/")
    try:
        endpoints = tuple(dict.fromkeys(map(parse_endpoint, hosts.split(","))))
    except SettingError:
        endpoints = ()
    if not endpoints or "/" in user or not all(host and port for host, port in endpoints):
        raise SettingError(
            "The metadata store's URL is malformed. Write it as"
            " zookeeper://[USER[:PASSWORD]@]HOST:PORT[,HOST:PORT...][/PATH]."
        )
    path = f"/{path.strip('/')}" if path.strip("/") else DEFAULT_PATH
    if not re.fullmatch(r"(?!/zookeeper(/|$))(/[A-Za-z0-9_-][A-Za-z0-9_.-]*)+", path):
        raise SettingError(
            "The path in the metadata store's URL must lie outside /zookeeper, and its names must"
            " be of letters, digits and _ . - with no dot first."
        )
    if (
        settings.metadata_store_ca_file
        or settings.metadata_store_certificate_file
        or settings.metadata_store_key_file
    ):
        raise SettingError(
            "TLS to ZooKeeper is not supported. Remove the metadata.store.*.file settings,"
            " or use an etcds:// URL."
        )
    return ZooKeeperAddress(
        endpoints,
        path,
        _login(
            unquote(user) or settings.metadata_store_user,
            unquote(password) or settings.metadata_store_password,
        ),
    )


def _login(user: str | None, password: str | None) -> str | None:
    if user and not password:
        raise SettingError(
            "The metadata store's user has no password. Set metadata.store.password."
        )
    if password and not user:
        raise SettingError("The metadata store's password has no user. Set metadata.store.user.")
    if user and ":" in user:
        raise SettingError("ZooKeeper allows no colon in metadata.store.user.")
    return f"{user}:{password}" if user else None
