"""Reads the files in which people keep Kafka's settings."""
