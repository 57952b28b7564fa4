"""The stepwise codec gives what the plain one does, and yields in proportion to the elements."""

import pytest

from floodmark.protocol import codec, framing
from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.compiler import ELEMENTS_PER_STEP
from floodmark.protocol.messages.api_versions import ApiVersionsResponse, SupportedFeatureKey
from floodmark.protocol.messages.metadata import MetadataRequest, MetadataRequestTopic
from tests.unit.protocol.samples import samples
from tools.generate_messages import APIS

LONG = MetadataRequest([MetadataRequestTopic(name=f"t{n}") for n in range(10 * ELEMENTS_PER_STEP)])


def finish(steps):
    """The result, and how many steps it took."""
    count = 0
    try:
        while True:
            next(steps)
            count += 1
    except StopIteration as finished:
        return finished.value, count


@pytest.mark.parametrize("api", APIS)
def test_every_version_agrees_with_the_plain_codec(api):
    for _, message, version, _ in samples(api, 1):
        data = codec.encode(message, version)
        assert b"".join(finish(codec.encode_in_steps(message, version))[0]) == data
        assert finish(codec.decode_in_steps(type(message), version, data))[0] == message


def test_long_message_takes_many_steps():
    data = codec.encode(LONG, 12)
    pieces, steps = finish(codec.encode_in_steps(LONG, 12))
    assert (b"".join(pieces), steps) == (data, 10)
    assert finish(codec.decode_in_steps(MetadataRequest, 12, data)) == (LONG, 10)


def test_long_message_that_ends_early_is_refused():
    with pytest.raises(MalformedMessage, match="ends too early"):
        finish(codec.decode_in_steps(MetadataRequest, 12, codec.encode(LONG, 12)[:-9]))


def test_long_array_in_a_tagged_field_keeps_its_length():
    features = [SupportedFeatureKey("f")] * (2 * ELEMENTS_PER_STEP)
    response = ApiVersionsResponse(supported_features=features)
    parts, _ = finish(framing.write_response_in_steps(response, 3, 7))
    assert b"".join(parts) == b"".join(framing.write_response(response, 3, 7))
