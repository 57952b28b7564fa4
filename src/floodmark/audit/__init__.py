"""Finds the settings with which a system can lose, duplicate or reorder a message.

`files` reads what people wrote, `clients` and `brokers` add the defaults, and `rules` judges the
resulting `Setup`. Nothing here talks to a cluster.
"""
