"""librdkafka's errors put into words, with the usual remedy."""

import re

from confluent_kafka import KafkaError

from floodmark.admin.wording import right_to_read

_SEE_ACLS = "An administrator can grant the right with `floodmark acls add`."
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
    KafkaError.TOPIC_AUTHORIZATION_FAILED: _SEE_ACLS,
    KafkaError.GROUP_AUTHORIZATION_FAILED: _SEE_ACLS,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: _SEE_ACLS,
    KafkaError._MSG_TIMED_OUT: "The outcome is unknown: read the topic before sending again.",
    KafkaError._TIMED_OUT: "Check that the brokers are up at the addresses that they advertise.",
}
#: By a phrase in librdkafka's refusal of a client's settings.
_SETTINGS_REMEDIES = {
    "GSSAPI": "Set sasl.mechanism to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.",
    "JAAS": "Use sasl.username and sasl.password in place of sasl.jaas.config.",
    "Java": "Name PEM files in ssl.ca.location, ssl.certificate.location and ssl.key.location.",
    ".location failed": "Check that the file is there, can be read and is in PEM format.",
    "No such configuration": "Use librdkafka's names, which are not always Java's.",
}


def explain(error: KafkaError) -> str:
    """The cause, and the remedy where there is a usual one."""
    if error.code() == KafkaError.SECURITY_DISABLED:
        remedy = "Set authorizer.class.name on the brokers, with yourself among super.users."
        return f"ACLs are off in this cluster. {remedy}"
    cause = error.str().removeprefix("Broker: ").removeprefix("Local: ").strip()
    if not cause.endswith((".", "?")):
        cause += "."
    return f"{cause} {_REMEDIES.get(error.code(), '')}".rstrip()


def cannot_read(topic: str, error: KafkaError) -> str:
    text = f"Cannot read '{topic}': {explain(error)}"
    if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
        return f"{text} It takes {right_to_read(topic)}."
    return text


def explain_settings(error: KafkaError) -> tuple[str, str]:
    """Why no client can be made from the user's settings, and the remedy."""
    text = error.str()
    remedies = (remedy for phrase, remedy in _SETTINGS_REMEDIES.items() if phrase in text)
    # What is cut is OpenSSL's error code, and advice for those who build librdkafka.
    cause = re.sub(r"^Failed to create [\w ]+: |(: error:|: recompile|,? [sS]ee http).*", "", text)
    remedy = next(remedies, "Correct them in -X or --client-config.")
    return f"Cannot use the client's settings: {cause.rstrip('.')}.", remedy
