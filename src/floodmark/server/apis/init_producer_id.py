"""InitProducerId v0-5. Without a transactional id, each request gets a new id, as in Kafka."""

from floodmark.coordinators.transactions.core import Producer, TransactionCore
from floodmark.coordinators.transactions.records import Transaction
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.messages.init_producer_id import (
    InitProducerIdRequest,
    InitProducerIdResponse,
)
from floodmark.server.api import Api, Call
from floodmark.server.transaction_requests import decide


async def handle(call: Call, request: InitProducerIdRequest) -> InitProducerIdResponse:
    name = request.transactional_id
    try:
        if name == "" or (request.producer_id == -1) != (request.producer_epoch == -1):
            raise KafkaError(ErrorCode.INVALID_REQUEST)
        if name is None:
            return InitProducerIdResponse(producer_id=await call.broker.producer_ids.take())
        asker = Producer(name, request.producer_id, request.producer_epoch, call.connection)
        granted = await _admit(call, asker, request.transaction_timeout_ms)
    except KafkaError as error:
        return InitProducerIdResponse(error_code=error.code, producer_epoch=-1)
    return InitProducerIdResponse(
        producer_id=granted.producer_id, producer_epoch=granted.producer_epoch
    )


async def _admit(call: Call, asker: Producer, timeout_ms: int) -> Transaction:
    spare_id = None

    def init(core: TransactionCore) -> Transaction | None:
        return core.init_producer(asker, timeout_ms, spare_id)

    while not (granted := await decide(call, asker.transactional_id, init, fenced_since=4)):
        spare_id = await call.broker.producer_ids.take()
    return granted


API = Api(InitProducerIdRequest, range(0, 6), handle)
