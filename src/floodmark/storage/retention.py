"""How much of a log's beginning may go. A pure decision."""

from floodmark.storage.log import Log


def new_start_offset(log: Log, retention_ms: int, retention_bytes: int, now_ms: int) -> int:
    """Whole segments go, oldest first, and none that reaches past the high watermark.

    A limit of -1 is no limit.
    """
    start_offset = log.start_offset
    excess = log.size_bytes - retention_bytes
    for segment in log.segments:
        if not segment.size or segment.end_offset > log.high_watermark:
            break
        is_surplus = retention_bytes >= 0 and segment.size <= excess
        is_expired = 0 <= retention_ms < now_ms - segment.newest_ms
        if not (is_surplus or is_expired or segment.end_offset <= start_offset):
            break
        excess -= segment.size
        start_offset = max(start_offset, segment.end_offset)
    return start_offset
