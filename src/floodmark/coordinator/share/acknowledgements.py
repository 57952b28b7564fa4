"""Reads what a request says of a member's records, and applies it to their share-partitions."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from floodmark.coordinator.share.dead_letters import EXCEPTIONS_MAX
from floodmark.coordinator.share.manager import SharePartitionManager
from floodmark.coordinator.share.sessions import ShareSession
from floodmark.coordinator.share.share_partition import no_locks
from floodmark.coordinator.share.window import Acknowledgement, AcknowledgeType
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.identifiers import PartitionId
from floodmark.protocol.messages import share_acknowledge, share_fetch
from floodmark.provenance.origins import Headers, exception_headers
from floodmark.runtime.tasks import paced

Batch = share_fetch.AcknowledgementBatch | share_acknowledge.AcknowledgementBatch
#: The outcome of each partition's acknowledgements: a refusal, or their commit.
Outcomes = dict[PartitionId, KafkaError | asyncio.Future[ErrorCode]]

#: Twice what one partition can have locked, so that no list is walked that cannot be right.
_ACKNOWLEDGED_MAX = 20_000


async def acknowledge(
    manager: SharePartitionManager,
    session: ShareSession,
    named: Iterable[tuple[PartitionId, Sequence[Batch]]],
    check_rights: Callable[[PartitionId], None],
    *,
    may_renew: bool,
) -> Outcomes:
    """A partition that is named twice has one outcome, which must hold for both mentions."""
    clock = manager.replicas.clock
    by_partition: dict[PartitionId, list[Batch]] = {}
    async for key, batches in paced(named, clock):
        if batches:
            by_partition.setdefault(key, []).extend(batches)
    outcomes: Outcomes = {}
    async for key, batches in paced(by_partition.items(), clock):
        try:
            check_rights(key)
            manager.replicas.leader(*key)
            acknowledgements = _read(batches, may_renew=may_renew)
            if (source := manager.find(session.group_id, key)) is None:
                raise no_locks()
            outcomes[key] = source.acknowledge(session.key, acknowledgements)
            for found in itertools.islice(_exceptions(batches), EXCEPTIONS_MAX):
                manager.letters.note_exception(session.group_id, source.partition, *found)
        except KafkaError as error:
            outcomes[key] = error
    return outcomes


def _exceptions(batches: Sequence[Batch]) -> Iterator[tuple[int, Headers]]:
    """The library's workers say why they reject a record, for its dead letter."""
    for each in batches:
        if (
            isinstance(each, share_acknowledge.AcknowledgementBatch)
            and each.exception_class
            and each.acknowledge_types[0] == AcknowledgeType.REJECT
        ):
            texts = each.exception_class, each.exception_message, each.exception_stack
            yield each.first_offset, exception_headers(texts)


def _read(batches: Sequence[Batch], *, may_renew: bool) -> list[Acknowledgement]:
    """A batch has one type for all its offsets, or one for each."""
    if sum(len(batch.acknowledge_types) for batch in batches) > _ACKNOWLEDGED_MAX:
        raise KafkaError(ErrorCode.INVALID_REQUEST, "More are acknowledged than can be locked.")
    highest = AcknowledgeType.RENEW if may_renew else AcknowledgeType.REJECT
    found: list[Acknowledgement] = []
    offset = 0
    for batch in batches:
        first, types = batch.first_offset, batch.acknowledge_types
        size = batch.last_offset - first + 1
        if size < 1 or first < offset or len(types) not in (1, size):
            reason = "The batches must ascend, and each needs one type or one for each offset."
            raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
        offset = first
        for kind, alike in itertools.groupby(types):
            if not 0 <= kind <= highest:
                reason = f"This request cannot have type {kind}."
                raise KafkaError(ErrorCode.INVALID_REQUEST, reason)
            count = size if len(types) == 1 else len(list(alike))
            found.append(Acknowledgement(offset, offset + count, kind))
            offset += count
    return found
