"""Floodmark: a Kafka-compatible broker that syncs before it acknowledges.

The public surface is the command line, the settings, the Kafka protocol, the HTTP routes, and the
names exported by `floodmark.client` and `floodmark.testing`. Every other module is internal.
"""

from floodmark.compiled import install_finder

__version__ = "0.1.0"

install_finder()
