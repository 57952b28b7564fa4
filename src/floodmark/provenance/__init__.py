"""What a record's headers say of where it came from, and of which message it is.

The library's workers and the broker's queues both write dead letters, and a replay of either must
be the message that failed. So they share these pure modules, which import nothing else.
"""
