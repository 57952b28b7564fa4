"""HOST:PORT, and Kafka's lists of named listeners."""

import re
from typing import NamedTuple

from floodmark.metadata.settings.declaration import SettingError, shown, split_list

_ENDPOINT = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*(?:%[\w.-]+)?)\]|(?P<host>[\w.-]*))"
    r":(?P<port>\d{1,5})"
)


class Endpoint(NamedTuple):
    host: str
    """Without brackets. Empty means every interface."""
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        """Whether the host stands for every interface, and so is no address for a client."""
        return not self.host.strip("0.:")


def parse_endpoint(text: str) -> Endpoint:
    match = _ENDPOINT.fullmatch(text.strip())
    if match is None or int(match["port"]) > 65535:
        raise SettingError(
            f"'{shown(text)}' is not HOST:PORT with a port up to 65535, "
            "such as localhost:9092 or [::1]:9092"
        )
    return Endpoint(match["ipv6"] or match["host"], int(match["port"]))


def parse_listeners(text: str) -> list[tuple[str, Endpoint]]:
    """The names, in upper case, and endpoints of `NAME://HOST:PORT,...`."""
    listeners = []
    for item in split_list(text):
        name, separator, address = item.partition("://")
        if not separator or not re.fullmatch(r"[\w-]+", name):
            raise SettingError("write a listener as PLAINTEXT://HOST:PORT")
        listeners.append((name.upper(), parse_endpoint(address)))
    return listeners


def only_client_listener(text: str, controller_names: str, protocol_map: str) -> str | None:
    """The one listener that is left without Kafka's controller listeners, if it is plaintext."""
    controllers = split_list(controller_names.upper())
    protocols = {name: name for name in ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")}
    for pair in split_list(protocol_map.upper()):
        name, _, protocol = pair.partition(":")
        protocols[name.strip()] = protocol.strip()
    kept = [(name, at) for name, at in parse_listeners(text) if name not in controllers]
    for name, _ in kept:
        if name not in protocols:
            raise SettingError(
                f"the protocol of {name} is not known; name it PLAINTEXT, "
                f"or add {name}:PLAINTEXT to listener.security.protocol.map"
            )
        if protocols[name] != "PLAINTEXT":
            raise SettingError(
                f"{shown(protocols[name])} listeners are not supported yet; use one PLAINTEXT "
                "listener, on a network that you trust"
            )
    if len(kept) > 1:
        raise SettingError("several listeners are not supported yet; keep one")
    return f"{kept[0][0]}://{kept[0][1]}" if kept else None
