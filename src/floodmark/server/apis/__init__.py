"""One thin handler for each API. Each module defines `API`, with the versions that it serves."""
