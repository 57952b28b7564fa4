"""Many consumers share one partition of three brokers, under faults. `make queue-soak` runs it."""
