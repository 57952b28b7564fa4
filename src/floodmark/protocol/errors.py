"""The exception that carries one of Kafka's error codes to the handler that reports it."""

from floodmark.protocol.messages.error_codes import ErrorCode

__all__ = ["ErrorCode", "KafkaError"]


class KafkaError(Exception):
    def __init__(self, code: ErrorCode, message: str | None = None) -> None:
        super().__init__(message or code.name)
        self.code = code
        self.message = message
