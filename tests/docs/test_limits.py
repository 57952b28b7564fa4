"""The tables of docs/reference/limits.md have the broker's defaults, bounds and labels."""

import re
from typing import get_args

from floodmark.cluster import quotas
from floodmark.cluster.controller import administration
from floodmark.config import BROKER_SETTINGS, TOPIC_SETTINGS
from floodmark.coordinator.group.classic import join
from floodmark.coordinator.group.consumer import (
    heartbeat,
    modern_group,
    planner,
    stored,
    subscriptions,
)
from floodmark.coordinator.group.share import assignor
from floodmark.coordinator.group.share import heartbeat as share_heartbeat
from floodmark.coordinator.share import dead_letters
from floodmark.coordinator.share.sessions import CONNECTION_PARTITIONS_MAX, SESSION_PARTITIONS_MAX
from floodmark.coordinator.transaction import metadata
from floodmark.partition.fetch import sessions
from floodmark.protocol import compiler, framing, patterns
from floodmark.protocol.records import compression, validation
from floodmark.runtime.meters import CLIENTS_MAX, Limit
from floodmark.server.auth import authorizer
from floodmark.server.network import client_quotas
from floodmark.server.requests import api, charges
from floodmark.storage.log.producers import PRODUCERS_MAX
from tests.support.manual import names_in, rows

PAGE = "docs/reference/limits.md"
LIMITS = rows(PAGE, "What", "Default", "Setting")
UNITS = {"MiB": 1 << 20, "KiB": 1 << 10, "min": 60_000, None: 1}
SETTINGS = BROKER_SETTINGS | TOPIC_SETTINGS
#: The rows that no setting moves, by their first words.
FIXED = {
    "Array elements": [compiler.REQUEST_ELEMENTS_MAX],
    "Repeats": [api.REPEATS_MAX],
    "Features in one": [api.SHORT_LIST_MAX],
    "A pattern": [
        patterns.PATTERN_BYTES_MAX,
        patterns.REPEATING_PATTERN_BYTES_MAX,
        patterns.REPETITIONS_MAX,
        patterns.UNICODE_CLASSES_MAX,
    ],
    "Entities with quotas": [quotas.QUOTAS_MAX, quotas.NAME_CHARS_MAX],
    "Rates that a broker": [client_quotas.BUCKETS_MAX],
    "One wait": [charges.WAIT_MAX_S * 1000],
    "Pairs of user": [CLIENTS_MAX],
    "Client id": [framing.CLIENT_ID_BYTES_MAX],
    "A batch, decompressed": [compression.DECOMPRESSED_BYTES_MAX],
    "Records and headers": [validation.ENTRIES_MAX],
    "New partitions": [administration.REQUEST_PARTITIONS_MAX],
    "Partitions of a topic": [administration.TOPIC_PARTITIONS_MAX],
    "Dead letters in one": [dead_letters.LETTERS_MAX, dead_letters.BATCH_BYTES_MAX],
    "Share-partitions whose last": [dead_letters.PRODUCERS_MAX],
    "Workers' exceptions": [dead_letters.EXCEPTIONS_MAX],
    "Dead-letter topics of": [authorizer.LETTER_DEPTH_MAX],
    "A topic's name": [administration.NAME_LENGTH_MAX],
    "A member's protocols": [join.PROTOCOLS_MAX, join.PROTOCOL_BYTES_MAX],
    "Topics that such": [heartbeat.TOPIC_NAMES_MAX, heartbeat.TOPIC_CHARACTERS_MAX],
    "The distinct lists": [modern_group.NAMES_BYTES_MAX, stored.NAME_BYTES],
    "Its assignment": [planner.SHARE_BYTES_MAX, planner.TOPIC_BYTES, planner.PARTITION_BYTES],
    "Topics in such": [planner.SUBSCRIBED_TOPICS_MAX],
    "The id of one": [share_heartbeat.MEMBER_ID_LENGTH_MAX],
    "A share group's members": [assignor.READERS_MAX],
    "Names that a broker": [subscriptions.MATCHES_MAX],
    "Member ids": [join.PENDING_MEMBERS_MAX],
    "Groups' scans": [subscriptions.SCANS_MAX, subscriptions.CLIENT_SCANS_MAX],
    "Producers that": [PRODUCERS_MAX],
    "Fetch sessions": [sessions.SESSIONS_MAX, sessions.PARTITIONS_MAX],
    "Partitions in share sessions": [SESSION_PARTITIONS_MAX, CONNECTION_PARTITIONS_MAX],
}


def numbers_in(cell):
    found = re.finditer(r"(\d[\d,]*)(?: (MiB|KiB|min))?", cell.partition("`")[0])
    return [int(each[1].replace(",", "")) * UNITS[each[2]] for each in found]


def default_of(what):
    (cell,) = [default for name, default, *_ in LIMITS if name.startswith(what)]
    return numbers_in(cell)


def test_each_setting_has_its_default():
    for what, default, setting, *_ in LIMITS:
        for name in names_in(setting):
            assert numbers_in(default) == [SETTINGS[name].default], what


def test_the_fixed_bounds_are_the_codes():
    assert {what: default_of(what) for what in FIXED} == FIXED


def test_the_labels_are_those_that_are_counted():
    assert {name for row in LIMITS for name in names_in(row[-1])} == set(get_args(Limit))


def test_a_quarter_of_a_million_partitions_fit_in_a_transactions_record():
    def size(partitions):
        topics = [
            metadata.TopicPartitions(f"topic-{n}", range(1000), b"i" * 16)
            for n in range(partitions // 1000)
        ]
        ongoing = metadata.TransactionMetadata(7, 0, 60_000, 1, topics)
        return len(metadata.to_record("billing", ongoing).value)

    assert size(250_000) < SETTINGS["message.max.bytes"].default < size(270_000)
