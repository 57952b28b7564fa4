"""InitProducerId v0-5, for idempotent producers. Each request gets a new id, as in Kafka."""

from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.init_producer_id import (
    InitProducerIdRequest,
    InitProducerIdResponse,
)
from floodmark.server.api import Api, Call


async def handle(call: Call, request: InitProducerIdRequest) -> InitProducerIdResponse:
    try:
        is_half_given = (request.producer_id == -1) != (request.producer_epoch == -1)
        if is_half_given or request.transactional_id == "":
            raise KafkaError(ErrorCode.INVALID_REQUEST)
        if request.transactional_id is not None:
            # There are no transactions, and clients give up at once on this code.
            raise KafkaError(ErrorCode.TRANSACTIONAL_ID_AUTHORIZATION_FAILED)
        return InitProducerIdResponse(producer_id=await call.broker.producer_ids.take())
    except KafkaError as error:
        return InitProducerIdResponse(error_code=error.code, producer_epoch=-1)


API = Api(InitProducerIdRequest, range(0, 6), handle)
