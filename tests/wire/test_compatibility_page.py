"""docs/compatibility.md lists exactly the APIs and versions that the broker advertises."""

import re
from pathlib import Path

import pytest
from kio.schema.index import api_key_map

from floodmark.protocol.messages.api_versions import ApiVersionsRequest

PAGE = Path(__file__).parents[2] / "docs/compatibility.md"
ROW = re.compile(r"\| (\w+) \| (\d+) \| (\d+)(?:-(\d+))? \|$", re.MULTILINE)


@pytest.mark.floodmark_only
def test_page_agrees_with_api_versions(wire):
    documented = {
        (name, int(key), int(lowest), int(highest or lowest))
        for name, key, lowest, highest in ROW.findall(PAGE.read_text())
    }
    assert documented == {
        (api_key_map[a.api_key].title().replace("_", ""), a.api_key, a.min_version, a.max_version)
        for a in wire.call(ApiVersionsRequest(), 0).api_keys
    }
