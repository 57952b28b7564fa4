"""The modules that are compiled. CONTRIBUTING.md has the rules for writing one."""

COMPILED_MODULES = (
    "floodmark.protocol.records.compression",
    "floodmark.protocol.varints",
)
