"""Every test that takes `release` runs once for each release whose data is kept."""

import pytest

from tests.compatibility.kept import releases


@pytest.fixture(scope="module", params=releases(), ids=str)
def release(request):
    return request.param
