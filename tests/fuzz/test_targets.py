"""The fuzz targets still run, without atheris, and still notice a fault."""

import importlib
import struct
from pathlib import Path
from random import Random

import pytest

from floodmark.protocol import codec, framing, wire
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.messages.fetch import FetchRequest
from floodmark.protocol.records import batches as batch_format
from floodmark.protocol.records import compression
from floodmark.server import registry
from floodmark.storage.log import cursor
from tests.fuzz import batches, data_codecs, recovery, requests

FAILURES = Path(requests.__file__).with_name("failures")


def run(target, changes):
    """Each seed, and some changes of one byte in each."""
    random = Random(0)
    for seed in target.seeds():
        target.check(seed)
        for _ in range(changes):
            changed = bytearray(seed)
            changed[random.randrange(len(seed))] = random.randrange(256)
            target.check(bytes(changed))


@pytest.mark.parametrize(
    ("target", "changes"), [(requests, 10), (data_codecs, 50), (batches, 100), (recovery, 1)]
)
def test_target_accepts_what_the_broker_does(target, changes):
    run(target, changes)


@pytest.mark.parametrize("path", sorted(FAILURES.glob("*/*")), ids=lambda path: path.name)
def test_input_that_once_failed_passes(path):
    importlib.import_module(f"tests.fuzz.{path.parent.name}").check(path.read_bytes())


@pytest.mark.interpreted
def test_kept_input_fails_without_its_fix(monkeypatch):
    monkeypatch.setattr(framing, "CLIENT_ID_BYTES_MAX", 2**15)
    with pytest.raises(struct.error):
        requests.check((FAILURES / "requests/client-id-that-triples-when-decoded").read_bytes())


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("owner", "method", "planted", "complaint"),
    [
        (wire.Reader, "array_length", wire.Reader.nullable_array_length, "read different things"),
        (wire.Writer, "no_tags", lambda writer: None, "write different things"),
    ],
)
def test_codec_target_notices_codecs_that_disagree(monkeypatch, owner, method, planted, complaint):
    monkeypatch.setattr(owner, method, planted)
    with pytest.raises(AssertionError, match=complaint):
        run(data_codecs, 50)


def test_request_target_covers_every_api():
    assert registry.APIS.keys() <= requests.REQUESTS.keys()


@pytest.mark.interpreted
def test_request_target_notices_an_error_that_escapes_the_decoder(monkeypatch):
    monkeypatch.setattr(codec, "MalformedMessage", RuntimeError)
    with pytest.raises(RuntimeError):
        run(requests, 10)


@pytest.mark.interpreted
def test_batch_target_gets_past_the_crc_into_each_codec(monkeypatch):
    refused, decompress = set(), compression.decompress

    def watched(codec, data, *limit, **options):
        try:
            return decompress(codec, data, *limit, **options)
        except Exception:
            refused.add(codec)
            raise

    monkeypatch.setattr(compression, "decompress", watched)
    run(batches, 100)
    assert refused >= {1, 2, 3, 4}


@pytest.mark.interpreted
def test_recovery_target_notices_a_start_that_trusts_a_damaged_batch(monkeypatch):
    class AnyCrc:
        def __ne__(self, other):
            return False

    monkeypatch.setattr(cursor, "crc32c", lambda data: AnyCrc())
    last_moment, in_a_value = len(recovery.history().moments) - 1, batch_format.HEADER_BYTES + 15
    with pytest.raises(AssertionError, match="never written"):
        for file in range(40):
            recovery.check(bytes([last_moment, 0, file, 0, in_a_value, 1, 0]))


def test_tagged_field_may_not_reach_beyond_its_size():
    """Each of 200,000 such fields could have the same 32 KiB decoded again."""
    start = codec.encode(FetchRequest(), 12)[:-1]
    assert codec.decode(FetchRequest, 12, start + b"\1\0\4\4abc").cluster_id == "abc"
    with pytest.raises(MalformedMessage, match="tagged field is too long"):
        codec.decode(FetchRequest, 12, start + b"\1\0\1\4abc")


def test_client_id_that_could_not_be_sent_back_is_refused():
    frame = bytes(8) + (20_000).to_bytes(2) + b"\xff" * 20_000
    with pytest.raises(MalformedMessage, match="client id has more than"):
        framing.read_request_header(bytearray(frame))
