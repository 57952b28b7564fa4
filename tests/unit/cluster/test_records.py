"""Keys and values are a stored format, which every release must read."""

import pytest

from floodmark.cluster import records

ID = bytes(range(16))
TEXT = "AAECAwQFBgcICQoLDA0ODw"

EXAMPLES = {
    "cluster": records.Cluster("id"),
    "nodes/1": records.Node(1, "directory", 3),
    "bookmarks/0": records.Bookmark(0, 7),
    "brokers/1": records.Registration(1, "directory", 3, "host", 9092, listeners=(("A", "a", 1),)),
    "controller": records.ControllerLease(1, 3),
    "topics/orders": records.Topic("orders", ID, ((1, 2),), {"retention.ms": "1"}),
    f"deletions/{TEXT}": records.Deletion(ID, "orders", (1, 2)),
    f"partitions/{TEXT}/4": records.PartitionState(
        ID, 4, (1, 2), 2, reports=(records.LogReport(1, 9, True, 2),)
    ),
    "settings/cluster": records.Overrides(None),
    "settings/0": records.Overrides(0),
    "producer-ids": records.ProducerIds(1000),
    "restore": records.Restore(((1, 7),), 5),
    "directory-reports/1": records.DirectoryReport(1, 7, 0, ((2, 3),), {}),
    f"topic-reports/1/{TEXT}/4": records.TopicReport(
        1, ID, "orders", None, (records.HeldLog(4, 1, 7, 20, 1, 9),)
    ),
    "users/18fa15c442adf6103060e7577e202b4581b185ac52897931ab76233cc5aecb0b": records.User(
        "alice", ()
    ),
    "acls/d930a59d636dc9fb709cc85da53864acbf77fd58afd3616909971ba7c13bfe3e": records.Acl(
        2, "orders", 3, "User:alice", "*", 4, 3
    ),
}


@pytest.mark.parametrize("key", EXAMPLES)
def test_a_record_is_stored_under_its_key_and_read_back(key):
    record = EXAMPLES[key]
    change = record.put()
    assert change.key == key
    parsed = records.parse(key, change.value, 12)
    assert (parsed, parsed.guard()) == (record, (key, 12))
