"""docs/guarantees.md claims no outcome without a test, and the README quotes it rightly."""

import re

from floodmark.metadata.settings import StaticSettings
from floodmark.metadata.settings.declaration import DAY_MS
from floodmark.storage.producers import PRODUCERS_MAX
from tests.docs.prose import missing_from, rows

PAGE = "docs/guarantees.md"


def test_every_failure_and_every_limit_links_to_a_test():
    claims = rows(PAGE, "Failure", "Outcome", "Test") + rows(PAGE, "Cause", "What happens", "Test")
    assert [case for case, _, test in claims if not test.startswith("[`test_")] == []


def test_the_limits_have_the_defaults():
    assert StaticSettings().broker().producer_id_expiration_ms == DAY_MS
    assert not missing_from(PAGE, f"after a day of silence or [{PRODUCERS_MAX:,} others]")


def test_the_readme_quotes_the_loss_table():
    table = {fault: cells for fault, *cells in rows(PAGE, "Fault", "Floodmark")}
    ours, kafkas, _ = (re.sub(" lost$", "", cell) for cell in table["Every machine loses power"])
    assert not missing_from("README.md", ours, kafkas)
