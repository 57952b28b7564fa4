"""Makes a share group safe before a member joins it, and finds when its broker gives a record up.

Apache Kafka's defaults skip the backlog and deliver aborted records. A setting that was left to
such a default is corrected. One that was given to the group is respected, or refused.
"""

import asyncio
import shlex
from typing import Literal, NamedTuple

from floodmark.client.errors import ConfigError
from floodmark.client.logs import log
from floodmark.client.share.brokers import NO_QUEUES, Address, Brokers
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.api_versions import ApiVersionsRequest
from floodmark.protocol.messages.describe_configs import (
    DescribeConfigsRequest,
    DescribeConfigsResource,
)
from floodmark.protocol.messages.incremental_alter_configs import (
    AlterableConfig,
    AlterConfigsResource,
    IncrementalAlterConfigsRequest,
)
from floodmark.protocol.messages.share_fetch import ShareFetchRequest

Reset = Literal["earliest", "latest"]

#: The first version of ShareFetch and ShareAcknowledge that renews, and keeps to a record limit.
SHARE_VERSION = 2

_RESET, _ISOLATION = "share.auto.offset.reset", "share.isolation.level"
_RENEW, _LIMIT = "share.renew.acknowledge.enable", "share.delivery.count.limit"
_BROKER, _GROUP = 4, 32
_DYNAMIC_GROUP_CONFIG = 8
_DEFAULT_LIMIT = 5
#: The most that Apache Kafka allows a group by default.
_ROOMY_LIMIT = 10
_DENIED = (ErrorCode.GROUP_AUTHORIZATION_FAILED, ErrorCode.CLUSTER_AUTHORIZATION_FAILED)
_REFUSED = (*_DENIED, ErrorCode.INVALID_CONFIG, ErrorCode.POLICY_VIOLATION)


class Policy(NamedTuple):
    delivery_limit: int
    #: Whether the broker writes a dead letter for a record that is rejected or reaches the limit.
    keeps_letters: bool
    #: Whether a partition that the group has yet to read begins after its start.
    skips_backlog: bool = False


class _Setting(NamedTuple):
    value: str
    #: Whether it was given to the group, and is not the broker's default.
    is_own: bool


async def make_safe(brokers: Brokers, reset: Reset | None) -> Policy:
    """Without `reset`, a new group starts at the earliest, unless it has a setting of its own."""
    is_floodmark = await _check_versions(brokers)
    await brokers.metadata([])
    group = brokers.group
    if (found := await _describe(brokers, None, _GROUP, group)) is None:
        if is_floodmark and reset != "latest":  # Its defaults are safe.
            return Policy(_DEFAULT_LIMIT, keeps_letters=True)
        raise ConfigError(
            f"Cannot check where group {group!r} starts, nor that it loses no job. "
            "Allow DescribeConfigs on the group."
        )
    wanted = {_ISOLATION: "read_committed"}
    if _RENEW in found:
        wanted[_RENEW] = "true"
    for name, value in wanted.items():
        if found[name].is_own and found[name].value != value:
            raise _unsafe(group, found, {name: value})
    if reset is not None or not found[_RESET].is_own:
        wanted[_RESET] = reset or "earliest"
    wrong = {name: value for name, value in wanted.items() if found[name].value != value}
    if wrong and not await _try_to_change(brokers, wrong):
        raise _unsafe(group, found, wrong)
    if not is_floodmark and _LIMIT in found and not found[_LIMIT].is_own:
        # Deliveries to spare, in which to find a job that kills its worker and write its letter.
        roomy = {_LIMIT: str(_ROOMY_LIMIT)}
        if int(found[_LIMIT].value) < _ROOMY_LIMIT and await _try_to_change(brokers, roomy):
            wanted |= roomy
    limits = await asyncio.gather(*(_confirm(brokers, node, wanted) for node in brokers.addresses))
    if not any(limits):
        raise ConnectionError("no broker answers at the address that it advertises")
    skips_backlog = wanted.get(_RESET, found[_RESET].value) != "earliest"
    return Policy(min(filter(None, limits)), is_floodmark, skips_backlog)


async def _check_versions(brokers: Brokers) -> bool:
    """Returns whether the broker is Floodmark."""
    response = await brokers.ask_any(ApiVersionsRequest(), 0)
    versions = {each.api_key: each.max_version for each in response.api_keys}
    if versions.get(ShareFetchRequest.API_KEY, -1) < SHARE_VERSION:
        raise ConfigError(f"The broker has no share groups whose locks can be renewed. {NO_QUEUES}")
    # An older broker lacks this version, and an earlier version leaves out the feature.
    response = await brokers.ask_any(ApiVersionsRequest("floodmark", "1"), 4)
    return any(feature.name == "floodmark.version" for feature in response.supported_features)


async def _confirm(brokers: Brokers, node: int, wanted: dict[str, str]) -> int | None:
    """The delivery limit of a broker that has the settings. None if it cannot be reached.

    Any of them may lead a partition, and the leader decides once and for all where a group starts.
    """
    address = brokers.addresses[node]
    try:
        found = await _describe(brokers, address, _GROUP, brokers.group) or {}
        if any(name not in found or found[name].value != value for name, value in wanted.items()):
            raise KafkaError(ErrorCode.INVALID_CONFIG, f"broker {node} lacks the group's settings")
        if _LIMIT in found:
            return int(found[_LIMIT].value)
        # In Apache Kafka 4.2, only the broker has the setting.
        if (found := await _describe(brokers, address, _BROKER, str(node)) or {}) == {}:
            raise ConfigError(
                "Cannot tell after how many deliveries this Kafka drops a job. "
                "Allow DescribeConfigs on the cluster."
            )
        return int(found[f"group.{_LIMIT}"].value)
    except OSError:
        return None


async def _describe(
    brokers: Brokers, address: Address | None, kind: int, name: str
) -> dict[str, _Setting] | None:
    """None if we may not ask."""
    request = DescribeConfigsRequest([DescribeConfigsResource(kind, name, None)])
    answer = brokers.ask_any(request, 4) if address is None else brokers.ask(address, request, 4)
    (result,) = (await answer).results
    if result.error_code in _DENIED:
        return None
    brokers.check(result.error_code, result.error_message)
    return {
        each.name: _Setting(each.value, each.config_source == _DYNAMIC_GROUP_CONFIG)
        for each in result.configs
        if each.value is not None
    }


async def _try_to_change(brokers: Brokers, settings: dict[str, str]) -> bool:
    changes = [AlterableConfig(name, 0, value) for name, value in settings.items()]
    request = IncrementalAlterConfigsRequest([AlterConfigsResource(_GROUP, brokers.group, changes)])
    (result,) = (await brokers.ask_any(request, 1)).responses
    if result.error_code in _REFUSED:
        return False
    brokers.check(result.error_code, result.error_message)
    log.warning("Gave group %r %s.", brokers.group, _listed(settings))
    return True


def _unsafe(group: str, found: dict[str, _Setting], wanted: dict[str, str]) -> ConfigError:
    present = _listed({name: found[name].value for name in wanted})
    flags = " ".join(f"--set {name}={value}" for name, value in wanted.items())
    return ConfigError(
        f"Group {group!r} has {present}, with which jobs would be skipped or wrongly delivered. "
        f"Run: floodmark groups alter {shlex.quote(group)} {flags}"
    )


def _listed(settings: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in settings.items())
