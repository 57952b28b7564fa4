"""Kafka's wire format: frames, messages, record batches and error codes. No I/O."""
