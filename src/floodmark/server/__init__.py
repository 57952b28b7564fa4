"""The broker, assembled: listeners, connections and one handler for each API."""
