"""Partition logs on disk, and the shared journal that makes them durable."""
