"""DescribeTransactions: the state of transactional ids that this broker coordinates."""

import asyncio

from floodmark.coordinators.transactions.core import TransactionCore
from floodmark.protocol.errors import ErrorCode
from floodmark.protocol.messages.describe_transactions import (
    DescribeTransactionsRequest,
    DescribeTransactionsResponse,
    TopicData,
    TransactionState,
)
from floodmark.server.api import Api, Call


async def handle(call: Call, request: DescribeTransactionsRequest) -> DescribeTransactionsResponse:
    states = await asyncio.gather(*(_describe(call, name) for name in request.transactional_ids))
    return DescribeTransactionsResponse(transaction_states=states)


def _describe(call: Call, name: str) -> asyncio.Future[TransactionState]:
    def refuse(error: ErrorCode) -> TransactionState:
        return TransactionState(error if name else ErrorCode.INVALID_REQUEST, name)

    def describe(core: TransactionCore) -> TransactionState:
        if (found := core.transactions.get(name)) is None:
            return refuse(ErrorCode.TRANSACTIONAL_ID_NOT_FOUND)
        return TransactionState(
            *(ErrorCode.NONE, name, found.state.label, found.timeout_ms, found.start_timestamp),
            *(found.producer_id, found.producer_epoch),
            [TopicData(topic.name, topic.partitions) for topic in found.topics or ()],
        )

    return call.broker.transactions.submit(name, describe, refuse)


API = Api(DescribeTransactionsRequest, range(0, 1), handle)
