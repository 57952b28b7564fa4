"""ListGroups: the groups that this broker coordinates. Clients ask every broker."""

from floodmark.coordinators.groups.core import GroupCore
from floodmark.protocol.errors import KafkaError
from floodmark.protocol.messages.list_groups import (
    ListedGroup,
    ListGroupsRequest,
    ListGroupsResponse,
)
from floodmark.security.acls import Operation, ResourceType
from floodmark.server.access import Listed, Unless
from floodmark.server.api import Api, Call

CLASSIC = "classic"


async def handle(call: Call, request: ListGroupsRequest) -> ListGroupsResponse:
    states = {state.strip().lower() for state in request.states_filter}
    if request.types_filter and CLASSIC not in map(str.lower, request.types_filter):
        return ListGroupsResponse()

    def collect(core: GroupCore) -> list[ListedGroup]:
        return [
            ListedGroup(group.group_id, group.protocol_type, group.state, CLASSIC)
            for group in core.groups.values()
            if not states or group.state.lower() in states
        ]

    try:
        return ListGroupsResponse(groups=await call.broker.groups.collect(collect))
    except KafkaError as error:
        return ListGroupsResponse(error_code=error.code)


_NEEDS = Unless(Operation.DESCRIBE, Listed("groups", ResourceType.GROUP, "group_id"))


API = Api(ListGroupsRequest, range(0, 6), handle, _NEEDS)
