"""Every API that the broker serves. What it advertises is derived from the modules in apis/."""

import importlib
import pkgutil
import re

from floodmark.protocol.codec import MalformedMessage
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.framing import API_VERSIONS_KEY
from floodmark.protocol.messages.api_versions import (
    ApiVersion,
    ApiVersionsRequest,
    ApiVersionsResponse,
)
from floodmark.protocol.messages.produce import ProduceRequest
from floodmark.server import apis
from floodmark.server.access import ANYONE
from floodmark.server.api import Api, Call

_MODULES = [module.name for module in pkgutil.iter_modules(apis.__path__)]
_SOFTWARE_LABEL = re.compile(r"[a-zA-Z0-9](?:[a-zA-Z0-9.-]*[a-zA-Z0-9])?")


def _list_versions(call: Call, request: ApiVersionsRequest) -> ApiVersionsResponse:
    labels = request.client_software_name, request.client_software_version
    if call.version >= 3 and not all(map(_SOFTWARE_LABEL.fullmatch, labels)):
        return ApiVersionsResponse(ErrorCode.INVALID_REQUEST)
    return ApiVersionsResponse(api_keys=[_advertised(APIS[key]) for key in sorted(APIS)])


APIS: dict[int, Api] = {
    api.request.API_KEY: api
    for api in (
        Api(ApiVersionsRequest, range(0, 5), _list_versions, ANYONE),
        *(importlib.import_module(f"floodmark.server.apis.{name}").API for name in _MODULES),
    )
}


def refuse(api_key: int, version: int) -> ApiVersionsResponse:
    """Only ApiVersions has a way to refuse a version: a v0 reply with the range that works."""
    if api_key != API_VERSIONS_KEY:
        raise MalformedMessage(f"version {version} of API {api_key} is not supported")
    return ApiVersionsResponse(ErrorCode.UNSUPPORTED_VERSION, [_advertised(APIS[api_key])])


def _advertised(api: Api) -> ApiVersion:
    # librdkafka before 2.11.1 turns compression off unless it sees Produce v0 (KAFKA-18659).
    lowest = 0 if api.request is ProduceRequest else api.versions[0]
    return ApiVersion(api.request.API_KEY, lowest, api.versions[-1])
