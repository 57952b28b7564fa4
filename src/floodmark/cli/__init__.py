"""The `floodmark` command. Each subcommand is in `commands`, and the rest is what they share."""
