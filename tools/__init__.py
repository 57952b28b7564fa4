"""Programs for developing Floodmark."""
