"""What a consumer makes of clusters that the tests cannot start, or lack the rights on."""

import asyncio
from types import SimpleNamespace as Fields

import pytest

from floodmark.client import ConfigError
from floodmark.client.share.policy import Policy, make_safe
from floodmark.protocol.errors import ErrorCode, KafkaError

DEFAULTS = {"share.auto.offset.reset": "latest", "share.isolation.level": "read_uncommitted"}


class Kafka42:
    """Two brokers, on which only the broker has a delivery limit."""

    group = "g"

    def __init__(self, denied=(), fetch_version=2, own=(), is_second_behind=False):
        self.addresses = {1: "first", 2: "second"}
        self.own = dict(own)
        self._denied, self._fetch_version = denied, fetch_version
        self._is_second_behind = is_second_behind

    async def metadata(self, topics):
        pass

    def check(self, code, message):
        assert not code

    async def ask_any(self, request, version):
        return await self.ask("first", request, version)

    async def ask(self, address, request, version):
        if request.API_KEY == 18:
            keys = [Fields(api_key=78, max_version=self._fetch_version)]
            return Fields(api_keys=keys, supported_features=[])
        [resource] = request.resources
        right = (
            "alter"
            if request.API_KEY == 44
            else {4: "cluster", 32: "group"}[resource.resource_type]
        )
        code = ErrorCode.GROUP_AUTHORIZATION_FAILED * (right in self._denied)
        result = Fields(error_code=code, error_message=None)
        if right == "alter":
            self.own |= {} if code else {each.name: each.value for each in resource.configs}
            return Fields(responses=[result])
        own = {} if address == "second" and self._is_second_behind else self.own
        values = DEFAULTS | own if right == "group" else {"group.share.delivery.count.limit": "6"}
        result.configs = [
            Fields(name=name, value=value, config_source=8 if name in own else 5)
            for name, value in values.items()
        ]
        return Fields(results=[result])


@pytest.mark.parametrize("reset", [None, "by_duration:PT1H"])
def test_defaults_are_corrected_and_a_start_that_the_group_was_given_stays(reset):
    kafka = Kafka42(own={"share.auto.offset.reset": reset} if reset else {})
    assert asyncio.run(make_safe(kafka, None)) == Policy(6, False, skips_backlog=bool(reset))
    assert sorted(kafka.own.values()) == [reset or "earliest", "read_committed"]


def test_the_group_is_not_safe_until_every_broker_has_its_settings():
    with pytest.raises(KafkaError, match="broker 2"):
        asyncio.run(make_safe(Kafka42(is_second_behind=True), None))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fetch_version": 1}, "Apache Kafka 4.2 or later"),
        ({"denied": ["group"]}, "Allow DescribeConfigs on the group"),
        ({"denied": ["cluster"]}, "Allow DescribeConfigs on the cluster"),
        ({"denied": ["alter"]}, "groups alter g .*--set share.auto.offset.reset=earliest"),
    ],
)
def test_a_group_that_cannot_be_made_safe_is_refused_with_the_remedy(options, words):
    with pytest.raises(ConfigError, match=words):
        asyncio.run(make_safe(Kafka42(**options), None))
