"""Messages that exist only if a database transaction commits.

`outbox` writes rows into `tables`, and `relay` delivers those that `relay_store` picks. Only
`outbox` can be imported without SQLAlchemy.
"""

from floodmark.client.outbox.outbox import DEFAULT_TABLE, Outbox

__all__ = ["DEFAULT_TABLE", "Outbox"]
