"""Queues (share groups): their consumers, and what must become of each job."""
