"""Re-exported from `floodmark.testing`, where it is internal."""

from floodmark.testing.broker_process import BrokerProcess, Settings, assignments

__all__ = ["BrokerProcess", "Settings", "assignments"]
