"""The settings that bound what clients can make a broker hold or do."""

from dataclasses import dataclass

from floodmark.metadata.settings.declaration import INT_MAX, MIB, ConfigType, declare


@dataclass(frozen=True, slots=True, repr=False)
class LimitSettings:
    socket_request_max_bytes: int = declare(
        ConfigType.INT,
        100 * MIB,
        "The largest request; a larger one closes its connection.",
        unit="bytes",
        minimum=1,
    )
    fetch_max_bytes: int = declare(
        ConfigType.INT,
        55 * MIB,
        "The most that one fetch returns, unless its first batch is larger.",
        unit="bytes",
        minimum=1024,
    )
    group_max_size: int = declare(
        ConfigType.INT, INT_MAX, "The most members that a group may have.", minimum=1
    )
