"""AlterConfigs: replaces all the overrides of a topic or broker."""

from floodmark.controller.configuration import Alteration, replacing
from floodmark.protocol.messages.alter_configs import (
    AlterConfigsRequest,
    AlterConfigsResource,
    AlterConfigsResourceResponse,
    AlterConfigsResponse,
)
from floodmark.security.acls import Operation
from floodmark.server.access import Each
from floodmark.server.admin_requests import apply_each, configurable, configure, error_of
from floodmark.server.api import Api, Call


async def handle(call: Call, request: AlterConfigsRequest) -> AlterConfigsResponse:
    async def alter(resource: AlterConfigsResource) -> None:
        edit = replacing([Alteration(c.name, c.value) for c in resource.configs])
        await configure(call.broker, _identity(resource), edit, request.validate_only)

    return AlterConfigsResponse(
        responses=[
            AlterConfigsResourceResponse(*error_of(outcome), *_identity(resource))
            for resource, outcome in await apply_each(request.resources, _identity, alter)
        ]
    )


def _identity(resource: AlterConfigsResource) -> tuple[int, str]:
    return resource.resource_type, resource.resource_name


_NEEDS = Each("resources", configurable(Operation.ALTER_CONFIGS), "responses")


API = Api(AlterConfigsRequest, range(0, 3), handle, _NEEDS)
