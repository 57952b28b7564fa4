"""WriteTxnMarkers v1: from coordinators, and from an operator who aborts a transaction by hand."""

from floodmark.coordinators.transactions.marking import MarkerWrite
from floodmark.coordinators.transactions.messages import MarkersRequest
from floodmark.security.acls import Operation
from floodmark.server.access import OnCluster
from floodmark.server.api import Api, Call, Reply


def handle(call: Call, request: MarkersRequest) -> Reply:
    return MarkerWrite(call.broker.replicas, request.markers).response


API = Api(MarkersRequest, range(1, 2), handle, OnCluster(Operation.CLUSTER_ACTION, Operation.ALTER))
