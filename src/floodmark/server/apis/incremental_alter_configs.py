"""IncrementalAlterConfigs: changes some overrides of a topic or broker, and keeps the rest."""

from floodmark.controller.configuration import Alteration, amending
from floodmark.protocol.messages.incremental_alter_configs import (
    AlterConfigsResource,
    AlterConfigsResourceResponse,
    IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse,
)
from floodmark.security.acls import Operation
from floodmark.server.access import Each
from floodmark.server.admin_requests import apply_each, configurable, configure, error_of
from floodmark.server.api import Api, Call


async def handle(
    call: Call, request: IncrementalAlterConfigsRequest
) -> IncrementalAlterConfigsResponse:
    async def alter(resource: AlterConfigsResource) -> None:
        edit = amending([Alteration(c.name, c.value, c.config_operation) for c in resource.configs])
        await configure(call.broker, _identity(resource), edit, request.validate_only)

    return IncrementalAlterConfigsResponse(
        responses=[
            AlterConfigsResourceResponse(*error_of(outcome), *_identity(resource))
            for resource, outcome in await apply_each(request.resources, _identity, alter)
        ]
    )


def _identity(resource: AlterConfigsResource) -> tuple[int, str]:
    return resource.resource_type, resource.resource_name


_NEEDS = Each("resources", configurable(Operation.ALTER_CONFIGS), "responses")


API = Api(IncrementalAlterConfigsRequest, range(0, 2), handle, _NEEDS)
