"""Where an etcd cluster is and how to log in, from a URL and the settings beside it.

No message here repeats any part of the URL: in a mistyped one, any part may be the password.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from floodmark.metadata.settings import BrokerSettings, Endpoint, SettingError, parse_endpoint
from floodmark.metadata.stores.interface import PREFIX_BYTES_MAX

DEFAULT_PREFIX = "/floodmark"


@dataclass(frozen=True, slots=True)
class EtcdAddress:
    endpoints: tuple[Endpoint, ...]
    prefix: str
    tls: bool
    user: str | None
    password: str | None = field(repr=False)
    ca_file: str | None
    certificate_file: str | None
    key_file: str | None

    def __str__(self) -> str:
        endpoints = ",".join(map(str, self.endpoints))
        return f"{'etcds' if self.tls else 'etcd'}://{endpoints}{self.prefix}"


def parse_etcd_url(url: str, settings: BrokerSettings) -> EtcdAddress:
    """The settings supply the user and the password where the URL has none."""
    scheme, _, rest = url.partition("://")
    login, _, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    hosts, _, path = place.partition("/")
    try:
        endpoints = tuple(dict.fromkeys(map(parse_endpoint, hosts.split(","))))
    except SettingError:
        endpoints = ()
    if not endpoints or "/" in user or not all(host and port for host, port in endpoints):
        raise SettingError(
            "The metadata store's URL is malformed. Write it as"
            " etcd://[USER[:PASSWORD]@]HOST:PORT[,HOST:PORT...][/PREFIX], or with etcds:// for TLS."
        )
    prefix = f"/{path.strip('/')}" if path.strip("/") else DEFAULT_PREFIX
    if len(prefix) >= PREFIX_BYTES_MAX or not re.fullmatch(r"[A-Za-z0-9_./-]+", prefix):
        raise SettingError(
            f"The prefix in the metadata store's URL must be shorter than {PREFIX_BYTES_MAX}"
            " characters, all of them letters, digits or one of _ . / -"
        )
    address = EtcdAddress(
        endpoints,
        prefix,
        scheme.lower() == "etcds",
        unquote(user) or settings.metadata_store_user,
        unquote(password) or settings.metadata_store_password,
        settings.metadata_store_ca_file,
        settings.metadata_store_certificate_file,
        settings.metadata_store_key_file,
    )
    _check(address)
    return address


def _check(address: EtcdAddress) -> None:
    if not address.tls and (address.ca_file or address.certificate_file or address.key_file):
        raise SettingError("Certificates are set for the metadata store. Use an etcds:// URL.")
    if address.key_file and not address.certificate_file:
        raise SettingError("metadata.store.key.file needs metadata.store.certificate.file too.")
    if address.user and not address.password:
        raise SettingError(
            "The metadata store's user has no password. Set metadata.store.password."
        )
    if address.password and not address.user:
        raise SettingError("The metadata store's password has no user. Set metadata.store.user.")
