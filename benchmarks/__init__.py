"""Floodmark beside Apache Kafka, on one machine, with the same clients. Run `make bench`."""
