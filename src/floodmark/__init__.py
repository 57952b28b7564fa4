"""Floodmark: a Kafka-compatible broker that syncs before it acknowledges.

The public surface is the command line, the settings, the Kafka protocol and the HTTP routes.
Every module of this package is internal.
"""

__version__ = "0.1.0"
