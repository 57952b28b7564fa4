"""Inboxes, which remember the messages that a worker has handled, so that none is handled twice."""
