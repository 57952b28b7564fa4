"""Moves the metadata to another store, and restores it from a backup without losing messages.

A backup is older than the logs. So `copy` strips it of all that it claims about replicas, each
broker reports its logs as a `participant`, and `histories` and `plan` work out what came since.
`tails` takes out of the logs what does not belong to that history.
"""
