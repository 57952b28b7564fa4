"""The broker's HTTP routes: probes, metrics and the read-only console."""
