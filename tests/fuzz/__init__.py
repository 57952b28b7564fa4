"""Fuzzing. Each target has `seeds()`, and `check(data)`, which raises on a fault.

`check` returns what was made of the input, as plain values, for the builds to be compared by. Only
`growing` needs atheris, so the tests can run the targets too. They also replay each input in
`failures/<target>/`.
"""

#: For each target, the packages whose branches guide it, and the longest input.
TARGETS = {
    "requests": (["floodmark.protocol"], 40_000),
    "data_codecs": (["floodmark.protocol"], 40_000),
    "batches": (["floodmark.protocol"], 4096),
    "recovery": (["floodmark.storage", "floodmark.protocol.records.markers"], 37),
}
INPUT_TIMEOUT_S = 20
RSS_MAX_MB = 1024
