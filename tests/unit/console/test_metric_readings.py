"""What a scrape serves of the groups' lag."""

import asyncio
from types import SimpleNamespace

from floodmark.admin.lag import GroupOffsets, Logs
from floodmark.console.metrics import readings


def test_only_the_largest_lags_are_served(monkeypatch):
    class Offsets:
        async def own_group_offsets(self):
            return {f"g{n}": GroupOffsets({("orders", 0): n * 7 % 10}) for n in range(10)}, 0

        async def first_records(self, heads):
            return {}

        async def logs(self, groups):
            return Logs({"orders": 1}, {("orders", 0): 0}, {("orders", 0): 10})

    monkeypatch.setattr(readings, "LAG_SERIES_MAX", 3)
    found = asyncio.run(
        readings._group_lag(Offsets(), SimpleNamespace(monotonic=lambda: 0, wall_ms=lambda: 0))
    )
    assert sorted(lag for _, lag in found["group_lag_records"]) == [8, 9, 10]
    assert found["group_lags_omitted"] == 7
