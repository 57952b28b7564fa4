"""ListGroups: the groups that this broker coordinates. Clients ask every broker."""

import asyncio

from floodmark.coordinators.groups.core import GroupCore
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.list_groups import (
    ListedGroup,
    ListGroupsRequest,
    ListGroupsResponse,
)
from floodmark.server.api import Api, Call

CLASSIC = "classic"


async def handle(call: Call, request: ListGroupsRequest) -> ListGroupsResponse:
    states = {state.strip().lower() for state in request.states_filter}
    if request.types_filter and CLASSIC not in map(str.lower, request.types_filter):
        return ListGroupsResponse()

    def collect(core: GroupCore) -> ListGroupsResponse:
        return ListGroupsResponse(
            groups=[
                ListedGroup(group.group_id, group.protocol_type, group.state, CLASSIC)
                for group in core.groups.values()
                if not states or group.state.lower() in states
            ]
        )

    shards = call.broker.groups
    parts = await asyncio.gather(*(shards.submit_to(p, collect, _refuse) for p in shards.led))
    for part in parts:
        # The groups of a shard that has moved are in another broker's answer.
        if part.error_code not in (ErrorCode.NONE, ErrorCode.NOT_COORDINATOR):
            return part
    return ListGroupsResponse(groups=[group for part in parts for group in part.groups])


def _refuse(error: ErrorCode) -> ListGroupsResponse:
    return ListGroupsResponse(error_code=error)


API = Api(ListGroupsRequest, range(0, 6), handle)
