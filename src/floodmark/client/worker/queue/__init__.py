"""What a worker does differently as a member of a share group.

Runners, retries, the breaker, dead letters and inboxes are those of any worker. `jobs` replaces
the schedule's offsets and lanes, `polling` the consumer, and `starting` the claim of a partition.
"""
