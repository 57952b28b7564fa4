"""Lets `python -m floodmark` stand in for the `floodmark` command."""

from floodmark.cli.main import main

main()
