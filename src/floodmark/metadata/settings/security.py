"""The settings of listeners, TLS, SASL and ACLs."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from floodmark.metadata.settings.declaration import ConfigType, declare
from floodmark.metadata.settings.limits import LimitSettings

PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN")

_AUTHORIZERS = (
    "standard",
    "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "kafka.security.authorizer.AclAuthorizer",
)


def _check_authorizer(text: str) -> None:
    if text and text.lower() not in map(str.lower, _AUTHORIZERS):
        raise ValueError("other authorizers are not supported; use standard, for Kafka's ACLs")


def _check_principals(text: str) -> None:
    for principal in filter(None, map(str.strip, text.split(";"))):
        if not re.fullmatch(r"User:.+", principal) or re.search(r",\s*User:", principal):
            raise ValueError("write it as User:NAME;User:NAME, with semicolons")


@dataclass(frozen=True, slots=True, repr=False)
class SecuritySettings(LimitSettings):
    authorizer_class_name: str = declare(
        ConfigType.STRING,
        "",
        "`standard`, or the name of Kafka's StandardAuthorizer or AclAuthorizer class, turns on"
        " ACLs.",
        check=_check_authorizer,
    )
    super_users: str = declare(
        ConfigType.STRING,
        "",
        "Principals that ACLs do not restrict, as `User:admin;User:broker`.",
        check=_check_principals,
    )
    allow_everyone_if_no_acl_found: bool = declare(
        ConfigType.BOOLEAN, False, "Whether a resource that no ACL names is open to everyone."
    )

    @property
    def has_acls(self) -> bool:
        return bool(self.authorizer_class_name)
