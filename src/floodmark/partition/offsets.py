"""Finds offsets in a leader's log, by position or by time."""

import functools

from floodmark.partition.partition import Partition
from floodmark.protocol.errors import ErrorCode, KafkaError
from floodmark.protocol.records import batches
from floodmark.protocol.records.batches import NO_TIMESTAMP, BatchHeader
from floodmark.protocol.schema import Buffer
from floodmark.storage.log.epochs import NO_EPOCH
from floodmark.storage.log.log import Log
from floodmark.storage.log.reader import LogReader, ReadRange, TimestampAndOffset
from floodmark.storage.log.retention import end_of_segments_older_than

LATEST, EARLIEST, MAX_TIMESTAMP, EARLIEST_LOCAL = -1, -2, -3, -4
NOT_FOUND = TimestampAndOffset(NO_TIMESTAMP, -1, NO_EPOCH)
_BATCHES_MAX = 64


async def find_offset(
    partition: Partition, reader: LogReader, timestamp: int, *, read_committed: bool = False
) -> TimestampAndOffset:
    leadership, log = partition.check_leader(), partition.log
    if timestamp in (EARLIEST, EARLIEST_LOCAL):
        is_empty = log.log_start_offset == log.log_end_offset
        epoch = leadership.epoch if is_empty else log.epochs.span_at(log.log_start_offset)[0]
        return TimestampAndOffset(NO_TIMESTAMP, log.log_start_offset, epoch)
    if timestamp < EARLIEST_LOCAL:
        return NOT_FOUND  # The rest concern tiered storage.
    high_watermark = log.high_watermark
    end_offset = log.last_stable_offset if read_committed else high_watermark
    if timestamp >= 0 and (found := await reader.offset_for_timestamp(log, timestamp, end_offset)):
        return found
    if high_watermark < leadership.start_offset:
        # The leader before may have given a higher answer (KIP-207).
        raise KafkaError(ErrorCode.OFFSET_NOT_AVAILABLE)
    if timestamp == LATEST:
        return TimestampAndOffset(NO_TIMESTAMP, end_offset, leadership.epoch)
    if timestamp == MAX_TIMESTAMP:
        return await reader.offset_of_max_timestamp(log, end_offset) or NOT_FOUND
    return NOT_FOUND


async def first_record_from(
    partition: Partition, reader: LogReader, offset: int, *, read_committed: bool
) -> TimestampAndOffset:
    """If it lies behind too many markers and aborted batches, it is given without a timestamp.

    A record of an open transaction counts, or those that it holds back would seem not to be there.
    """
    partition.check_leader()
    log = partition.log
    end_offset = log.high_watermark
    for _ in range(_BATCHES_MAX):
        offset = max(offset, log.log_start_offset)
        if offset >= end_offset:
            return NOT_FOUND
        found = await reader.read(log, ReadRange(offset, end_offset, 0))
        for header, batch in batches.split(found.records):
            is_withheld = read_committed and _is_aborted(log, header)
            if not (header.attributes & batches.CONTROL or is_withheld):
                look = functools.partial(_first_in, header, batch, offset)
                if first := await reader.workers.run(look):
                    return first
        offset = found.next_offset
        partition.check_leader()
    return TimestampAndOffset(NO_TIMESTAMP, offset, NO_EPOCH)


def _is_aborted(log: Log, header: BatchHeader) -> bool:
    return bool(header.attributes & batches.TRANSACTIONAL) and any(
        aborted.producer_id == header.producer_id
        for aborted in log.aborted.overlapping(header.base_offset, header.end_offset)
    )


def _first_in(header: BatchHeader, batch: Buffer, offset: int) -> TimestampAndOffset | None:
    for record in batches.read_records(batch):
        if record.offset >= offset:
            return TimestampAndOffset(record.timestamp, record.offset, header.leader_epoch)
    return None


def first_younger(partition: Partition, time_ms: int) -> TimestampAndOffset:
    """The first offset whose age, as retention counts it, begins after `time_ms`."""
    leadership, log = partition.check_leader(), partition.log
    offset = end_of_segments_older_than(log, log.high_watermark, time_ms)
    return TimestampAndOffset(NO_TIMESTAMP, offset, leadership.epoch)


def end_of_epoch(partition: Partition, epoch: int) -> tuple[int, int]:
    """The largest epoch at or below `epoch` and its end, or (-1, -1) for one that is unknown."""
    leadership, log = partition.check_leader(), partition.log
    if not 0 <= epoch <= leadership.epoch:
        return NO_EPOCH, -1
    if epoch == leadership.epoch:
        return epoch, log.log_end_offset
    return log.epochs.end_offset_for(epoch, log.log_end_offset)
