"""The users who may log in with SASL, through Kafka's requests for SCRAM credentials."""

import secrets
from collections.abc import Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialDeletion,
    UserScramCredentialUpsertion,
)

from floodmark.admin.kafka.connection import Connection
from floodmark.admin.kafka.retries import code_of
from floodmark.security import scram
from floodmark.server.auth.users import ITERATIONS

_CODES = {name: ScramMechanism(each.code) for name, each in scram.MECHANISMS.items()}


class BrokerUsers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def mechanisms(self) -> dict[str, list[str]]:
        """Those that each user may log in with."""
        found = self._connection.ask(self._connection.admin.describe_user_scram_credentials)
        return {
            name: [info.mechanism.name.replace("_", "-") for info in user.scram_credential_infos]
            for name, user in found.items()
        }

    def add(self, name: str, password: str) -> bool:
        """Whether the user is new."""
        is_new = name not in self.mechanisms()
        upsertions = []
        for code in _CODES.values():
            info = ScramCredentialInfo(code, ITERATIONS)
            salt = secrets.token_bytes(scram.SALT_BYTES)
            upsertions.append(UserScramCredentialUpsertion(name, info, password.encode(), salt))
        self._alter(upsertions)
        return is_new

    def remove(self, name: str, mechanisms: Sequence[str]) -> None:
        self._alter([UserScramCredentialDeletion(name, _CODES[each]) for each in mechanisms])

    def _alter(self, alterations: list[Any]) -> None:
        alter = self._connection.admin.alter_user_scram_credentials
        try:
            self._connection.ask(alter, alterations)
        except KafkaException as error:
            if code_of(error) != KafkaError.DUPLICATE_RESOURCE:
                raise
            # Apache Kafka changes one credential of a user at a time.
            for alteration in alterations:
                self._connection.ask(alter, [alteration])
