"""The errors that end a command, and librdkafka's errors put into words."""

import click
from confluent_kafka import KafkaError

from floodmark.cli.terminal import visible

_REMEDIES = {
    KafkaError.TOPIC_ALREADY_EXISTS: "Change it with `floodmark topics alter`.",
    KafkaError.UNKNOWN_TOPIC_OR_PART: "See `floodmark topics list`.",
    KafkaError.TOPIC_EXCEPTION: (
        "A name has up to 249 ASCII letters, digits, '.', '_' and '-', and is not an internal one."
    ),
    KafkaError.INVALID_REPLICATION_FACTOR: "Use no more replicas than there are brokers.",
    KafkaError.TOPIC_DELETION_DISABLED: "Set delete.topic.enable=true on the brokers.",
    KafkaError.GROUP_ID_NOT_FOUND: "See `floodmark groups list`.",
    KafkaError.NON_EMPTY_GROUP: "Stop its consumers first.",
    KafkaError.MSG_SIZE_TOO_LARGE: "Raise the topic's max.message.bytes, or lower -X batch.size.",
    KafkaError.NOT_ENOUGH_REPLICAS: "See the in-sync replicas in `floodmark topics describe`.",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "Check this user's ACLs.",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "Check this user's ACLs.",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "Check this user's ACLs.",
    KafkaError._MSG_TIMED_OUT: "The outcome is unknown: read the topic before sending again.",
    KafkaError._TIMED_OUT: "Check that the brokers are up at the addresses that they advertise.",
}


class Failure(click.ClickException):
    """The work could not be done. Each argument is one line."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(map(visible, lines)))


class BadInput(Failure):
    exit_code = 2


def explain(error: KafkaError) -> str:
    """The cause, and the remedy where there is a usual one."""
    cause = error.str().removeprefix("Broker: ").removeprefix("Local: ").strip()
    if not cause.endswith((".", "?")):
        cause += "."
    return f"{cause} {_REMEDIES.get(error.code(), '')}".rstrip()
