"""Frames are cut the same however the bytes arrive, and headers agree with kio's."""

import struct
import tracemalloc
from dataclasses import astuple
from random import Random

import pytest

from floodmark.protocol import framing
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.framing import FrameSplitter
from floodmark.protocol.messages.metadata import MetadataRequest, MetadataResponse
from floodmark.protocol.schema import Request
from tests.unit.protocol.samples import kio_encode, sample, schemas
from tools.generate_messages import APIS

CONTENTS = [b"a", b"second", bytes(range(256)), b"last"]


def framed(content):
    return struct.pack(">i", len(content)) + content


STREAM = b"".join(map(framed, CONTENTS))


def read_request(kind, frame):
    header = framing.read_request_header(bytearray(frame))
    return header, framing.read_request(kind, header, bytearray(frame))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100, len(STREAM)])
def test_frames_are_the_same_in_pieces_of_any_size(size):
    splitter = FrameSplitter(256)
    pieces = [STREAM[at : at + size] for at in range(0, len(STREAM), size)]
    assert [frame for piece in pieces for frame in splitter.feed(piece)] == CONTENTS


@pytest.mark.parametrize("trailing", [1, 4, 6])
def test_trailing_data_waits_for_the_rest_of_its_frame(trailing):
    splitter, following = FrameSplitter(256), framed(b"following")
    assert splitter.feed(STREAM + following[:trailing]) == CONTENTS
    assert splitter.feed(following[trailing:]) == [b"following"]


@pytest.mark.parametrize("size", [0, -1, 257, 2**31 - 1])
def test_bad_length_is_refused_before_any_content(size):
    with pytest.raises(MalformedMessage):
        FrameSplitter(256).feed(struct.pack(">i", size))


def test_length_alone_takes_no_memory():
    tracemalloc.start()
    try:
        assert FrameSplitter(2**30).feed(struct.pack(">i", 2**30) + b"start") == []
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("api", APIS)
def test_headers_are_read_and_written_as_kio_does(api):
    for theirs, ours, version in schemas(api):
        entity, message = sample(theirs, ours, Random(version))
        if issubclass(ours, Request):
            header = theirs.__header_schema__(
                request_api_key=theirs.__api_key__,
                request_api_version=version,
                correlation_id=-7,
                client_id="cliént",
            )
            frame = kio_encode(header) + kio_encode(entity)
            assert framing.write_request(message, version, -7, "cliént") == framed(frame)
            read, request = read_request(ours, frame)
            assert (astuple(read)[:4], request) == (
                (theirs.__api_key__, version, -7, "cliént"),
                message,
            )
        else:
            frame = kio_encode(theirs.__header_schema__(correlation_id=-7)) + kio_encode(entity)
            assert b"".join(framing.write_response(message, version, -7)) == framed(frame)
            assert framing.read_response(ours, version, bytearray(frame)) == (-7, message)


def test_null_client_id_and_unknown_header_tags_are_accepted():
    frame = struct.pack(">hhih", 3, 12, 1, -1) + b"\x01\x05\x02hi" + b"\x00\x01\x00\x00"
    header, request = read_request(MetadataRequest, frame)
    assert (header.client_id, request) == ("", MetadataRequest(None))


def test_frame_that_is_cut_short_is_malformed():
    request = framing.write_request(MetadataRequest([]), 12, 1, "client")[4:]
    for size in range(len(request)):
        with pytest.raises(MalformedMessage):
            read_request(MetadataRequest, request[:size])
    response = bytearray(b"".join(framing.write_response(MetadataResponse(), 12, 1)))[4:]
    for size in range(len(response)):
        with pytest.raises(MalformedMessage):
            framing.read_response(MetadataResponse, 12, response[:size])


@pytest.mark.parametrize(
    "tags", [b"\xff\xff\xff\x7f", b"\xff" * 11, b"\x01\x00" + b"\xff" * 9 + b"\x7f"]
)
def test_header_with_endless_tags_is_malformed(tags):
    with pytest.raises(MalformedMessage):
        read_request(MetadataRequest, struct.pack(">hhih", 3, 12, 1, 0) + tags + bytes(4))
