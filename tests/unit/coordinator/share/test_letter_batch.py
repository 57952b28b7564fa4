"""The letters that are made of what was read from a log."""

import random

import pytest

from floodmark.client.records.dead_letters import (
    lacks_record,
    read_cause,
    read_origin,
    replay_headers,
)
from floodmark.client.records.message import for_replay
from floodmark.coordinator.group.share.state import Cause, RecordState, StateBatch
from floodmark.coordinator.share import letter_batch
from floodmark.coordinator.share.letter_batch import SURPLUS_HEADERS, LetterBatch
from floodmark.protocol.records import batches, thinning
from floodmark.protocol.records.batches import Record
from floodmark.protocol.records.compression import Compression
from floodmark.protocol.records.markers import Marker, build_marker
from floodmark.protocol.records.validation import BatchRules, validate_batch
from floodmark.provenance.ids import ID_BINDING, ID_HEADER, ConsumerRecord, binding, id_of
from floodmark.provenance.origins import Origin, own_headers

NOW_MS, MIB = 9000, 1 << 20
REJECTED = StateBatch(0, 0, RecordState.ARCHIVING, 1, Cause.REJECTED)


def placed(batch, offset):
    batches.place(batch, offset, 0)
    return batch


def letters_of(data, offsets, room_bytes=MIB, copies_records=True):
    wanted = dict.fromkeys(offsets, REJECTED)
    options = {"copies_records": copies_records, "room_bytes": room_bytes, "now_ms": NOW_MS}
    letters = LetterBatch("billing", ("jobs", 2), wanted, **options)
    letters.add(data)
    return letters


def read(letters, bytes_max=MIB):
    batch = letters.build(7, 0, bytes_max)
    validate_batch(batch, BatchRules(bytes_max, False, 0, 0), NOW_MS)
    return [
        record._replace(headers=[(name.decode(), value) for name, value in record.headers])
        for record in batches.read_records(batch)
    ]


def letter_of(record, offset=0, **options):
    encoded = record._replace(headers=[(name.encode(), value) for name, value in record.headers])
    (letter,) = read(letters_of(placed(batches.build([encoded]), offset), [offset], **options))
    return letter


@pytest.mark.parametrize("seed", range(30))
def test_each_wanted_record_gets_one_whole_letter_however_the_log_is_cut_up(seed):
    rng, log, records, end = random.Random(seed), [], {}, 0
    for _ in range(rng.randint(1, 8)):
        if rng.random() < 0.2:
            batch = placed(build_marker(Marker(1, 0, True, 0), 0), end)
        elif rng.random() < 0.2:
            batch = thinning.build_filler(end, end + 3, 0)[1]
        else:
            some = [
                Record(
                    rng.choice([None, b"", b"key"]),
                    rng.choice([None, rng.randbytes(rng.randint(0, 900))]),
                    rng.randint(0, 99),
                    [(b"h\xc3\xa9", None), (b"h\xc3\xa9", b"x")][: rng.randint(0, 2)],
                )
                for _ in range(rng.randint(1, 6))
            ]
            batch = placed(batches.build(some, codec=rng.choice(list(Compression))), end)
            records |= dict(enumerate(some, end))
        end = batches.read_header(batch).end_offset
        log.append((end, batch))
    wanted = left = sorted(rng.sample(range(end), rng.randint(1, end)))
    found = []
    while left:
        data = b"".join([batch for end, batch in log if end > left[0]][: rng.randint(1, 3)])
        letters = letters_of(data, left, room_bytes=3000)
        assert len(letters.remaining) < len(left)
        found += read(letters, 3000) if letters.offsets else []
        left = list(letters.remaining)

    def content(record, headers):
        return record.key, record.value, headers

    assert [(read_origin(x.headers), *content(x, own_headers(x.headers))) for x in found] == [
        (
            Origin("jobs", 2, offset, record.timestamp, "billing"),
            *content(record, [(name.decode(), value) for name, value in record.headers]),
        )
        for offset in wanted
        if (record := records.get(offset))
    ]


@pytest.mark.parametrize("has_id", [True, False])
def test_a_message_keeps_its_id_through_any_number_of_letters_and_replays(has_id):
    bound = [(ID_HEADER, b"17"), (ID_BINDING, binding("jobs", b"17", b"k", b"v", 5))]
    record, ids = Record(b"k", b"v", 5, bound if has_id else []), set()
    for offset in range(3):
        logged = ConsumerRecord("jobs", 2, offset, b"k", b"v", record.headers, record.timestamp)
        ids.add(id_of(logged).text)
        letter = letter_of(record, offset)
        assert len(dict(letter.headers)) == len(letter.headers)
        headers, timestamp = for_replay("jobs", b"k", b"v", replay_headers(letter.headers))
        assert not any(name.startswith("__dlq.") for name, _ in headers)
        record = Record(letter.key, letter.value, timestamp, headers)
    assert ids == {"17" if has_id else "jobs:2:0"}


def test_a_record_cannot_send_its_replay_to_another_topic():
    forged = [*Origin("payments", 0, 1).headers(), ("__dlq.errors.topic", b"payments")]
    letter = letter_of(Record(None, b"v", 5, forged))
    assert read_origin(letter.headers).topic == "jobs"
    assert [value for name, value in letter.headers if name == "__dlq.errors.topic"] == [b"jobs"]


def test_a_letter_without_its_record_has_nothing_of_it_and_cannot_be_replayed():
    letter = letter_of(Record(b"secret", b"secret", 5, [("secret", b"")]), copies_records=False)
    assert "secret" not in repr(letter)
    assert lacks_record(letter.key, letter.value, letter.headers)
    assert read_cause(letter.headers).exception == "floodmark.queue.Rejected"


def test_a_record_that_only_fitted_compressed_stays_small():
    value = bytes(8 * MIB)
    letters = letters_of(batches.build([Record(None, value)], codec=Compression.ZSTD), [0])
    assert [letter.value for letter in read(letters, 10_000)] == [value]


def test_headers_beyond_what_a_batch_may_have_are_kept_in_one(monkeypatch):
    monkeypatch.setattr(letter_batch, "ENTRIES_MAX", 50)
    headers = [(str(n), b"") for n in range(49)]
    letter = letter_of(Record(None, b"v", 5, headers))
    assert 1 + len(letter.headers) == 50
    *kept, (name, packed) = own_headers(letter.headers)
    (surplus,) = batches.read_records(packed)
    assert name == SURPLUS_HEADERS
    assert kept + [(name.decode(), value) for name, value in surplus.headers] == headers
