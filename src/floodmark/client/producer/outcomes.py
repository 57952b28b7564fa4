"""Whether a failure proves that a message was not written.

The Python binding hides librdkafka's persistence status, and an error describes only the last
attempt. So a failure counts as certain only if no attempt can have succeeded.
"""

from confluent_kafka import KafkaError

from floodmark.client.errors import (
    ClientError,
    ClusterUnavailable,
    DeliveryFailed,
    OutcomeUnknown,
)

# These judge the batch itself, which is the same at each attempt, or say that it has no log.
_REFUSED_EVERY_TIME = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE,
    KafkaError._UNKNOWN_PARTITION,
}
_REMEDIES = {
    KafkaError.MSG_SIZE_TOO_LARGE: (
        " The limits are the producer's message.max.bytes and the topic's max.message.bytes."
    ),
    KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER: " An earlier message's failure can cause this once.",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: " Check this user's ACLs.",
}


class NeverReached(DeliveryFailed, ClusterUnavailable):
    """The message was not sent, because the cluster did not answer."""


def words(error: KafkaError) -> str:
    cause = error.str().removeprefix("Unable to produce message: ")
    cause = cause.removeprefix("Broker: ").removeprefix("Local: ").strip().rstrip(".")
    return f"{cause}.{_REMEDIES.get(error.code(), '')}"


def not_written(topic: str, cause: str) -> DeliveryFailed:
    return DeliveryFailed(f"The message for {topic} was not written: {cause}")


def judge(topic: str, error: KafkaError, had_partition: bool, context: str) -> ClientError:
    """For a message that librdkafka had accepted. Without a partition, it was in no request."""
    cause = f"{words(error)} {context}".rstrip()
    if error.code() in _REFUSED_EVERY_TIME or not had_partition:
        return not_written(topic, cause)
    return OutcomeUnknown(f"The message for {topic} may or may not have been written: {cause}")
