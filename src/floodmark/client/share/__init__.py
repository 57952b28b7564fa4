"""A member of a share group (KIP-932), which keeps its locks for as long as it needs them.

librdkafka's cannot renew a lock, and takes no record until all earlier ones are acknowledged. So
this one speaks the protocol itself, and is the only part of the library that does.

`consumer` is the face for other threads. On its loop, `member` follows the group and the leaders,
and a `session` with each leader fetches, renews and acknowledges. `policy` runs before them all.
"""
