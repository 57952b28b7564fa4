"""The codecs of Produce and Fetch say what the general codec says, on any bytes."""

from random import Random

import pytest

from floodmark.protocol import codec, framing
from floodmark.protocol.codec import MalformedMessage, TooManyElements
from floodmark.protocol.compiler import REQUEST_ELEMENTS_MAX
from floodmark.protocol.messages.fetch import (
    FetchableTopicResponse,
    FetchRequest,
    FetchResponse,
    ForgottenTopic,
    PartitionData,
)
from floodmark.protocol.schema import Request
from tests.unit.protocol.samples import samples

COPIED = PartitionData(
    purged_offset=5,
    appended_ms=2**41,
    begins_segment=True,
    thinned_offset=-(2**63),
    thinned_epoch=3,
)


def messages():
    for api in ("produce", "fetch"):
        for _, message, version, _ in samples(api, 6):
            yield message, version
    yield FetchResponse(responses=[FetchableTopicResponse(partitions=[COPIED])]), 17


def framed(message, version):
    """The frame without its length, and where its body begins."""
    if isinstance(message, Request):
        whole = framing.write_request(message, version, 1, "")
    else:
        whole = b"".join(framing.write_response(message, version, 1))
    return bytearray(whole[4:]), len(whole) - 4 - len(codec.encode(message, version))


def read(kind, version, frame):
    if issubclass(kind, Request):
        return framing.read_request(kind, framing.read_request_header(frame), frame)
    return framing.read_response(kind, version, frame)[1]


def outcome(decode, *arguments):
    try:
        return decode(*arguments)
    except MalformedMessage:
        return None


def test_messages_are_written_as_by_the_general_codec():
    for message, version in messages():
        frame, start = framed(message, version)
        assert frame[start:] == codec.encode(message, version), f"v{version} of {message}"


def test_sound_and_damaged_bytes_are_read_as_by_the_general_codec():
    random, refused, accepted = Random(0), 0, 0
    for message, version in messages():
        kind, (sound, start) = type(message), framed(message, version)
        for changes in (0, *[1] * 20, *[3] * 5):
            frame = bytearray(sound)
            for _ in range(changes):
                at = random.randrange(start, max(len(frame), start + 1))
                byte = random.choice((0, 1, 2, 0x7F, 0x80, 0xFF, random.randrange(256)))
                frame[at : at + random.choice((0, 1, 1, 1, 9999))] = [byte] * random.randrange(3)
            found = outcome(read, kind, version, frame)
            assert found == outcome(codec.decode, kind, version, bytes(frame), start)
            refused, accepted = refused + (found is None), accepted + (found is not None)
    assert min(refused, accepted) > 1000


def test_number_of_elements_is_bounded_even_if_the_bytes_are_there():
    forgotten = ForgottenTopic(partitions=range(REQUEST_ELEMENTS_MAX))
    frame, _ = framed(FetchRequest(forgotten_topics_data=[forgotten]), 12)
    with pytest.raises(TooManyElements):
        read(FetchRequest, 12, frame)
