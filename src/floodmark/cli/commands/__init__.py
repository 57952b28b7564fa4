"""A module for each command, or a package that starts at its `command.py`."""
