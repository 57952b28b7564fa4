"""The `floodmark` command, with one module for each subcommand."""
